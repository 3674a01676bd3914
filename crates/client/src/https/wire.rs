//! Requests and replies as HTTP carries them.

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::{Method, header};
use http_body_util::{BodyExt, Collected, Full, Limited};
use hyper::body::Incoming;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use skeg_api::{ApiError, ApiResult, Request, Value, Verb, WatchEvent, WatchStream, value};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const LARGEST_EVENT: usize = 32 << 20;

/// Text as one segment of a path, or one value in a query.
pub fn escaped(text: &str) -> impl Iterator<Item = &str> {
    utf8_percent_encode(text, RESERVED)
}

/// The path and query that a request has in the API.
pub fn path_of(request: &Request) -> String {
    let Request { resource, namespace, name, subresource, options, .. } = request;
    let mut path = String::from(if resource.group.is_empty() { "/api" } else { "/apis" });
    let within = if namespace.is_empty() { "" } else { "namespaces" };
    let segments: [&str; 7] =
        [&resource.group, &resource.version, within, namespace, &resource.plural, name, subresource];
    for segment in segments.into_iter().filter(|segment| !segment.is_empty()) {
        path.push('/');
        path.extend(escaped(segment));
    }
    let number = |number: u64| if number == 0 { String::new() } else { number.to_string() };
    let flag = |flag: Option<bool>| flag.map_or("", |flag| if flag { "true" } else { "false" });
    let parameters: [(&str, &str); 13] = [
        ("labelSelector", &options.label_selector),
        ("fieldSelector", &options.field_selector),
        ("resourceVersion", &options.resource_version),
        ("resourceVersionMatch", &options.resource_version_match),
        ("limit", &number(options.limit)),
        ("continue", &options.continue_token),
        ("timeoutSeconds", &number(options.timeout_seconds)),
        ("allowWatchBookmarks", flag(options.allow_watch_bookmarks.then_some(true))),
        ("sendInitialEvents", flag(options.send_initial_events)),
        ("dryRun", if options.dry_run { "All" } else { "" }),
        ("fieldManager", &options.field_manager),
        ("fieldValidation", &options.field_validation),
        ("force", flag(options.force)),
    ];
    for (at, (key, value)) in parameters.into_iter().filter(|(_, value)| !value.is_empty()).enumerate() {
        path.extend([if at == 0 { "?" } else { "&" }, key, "="]);
        path.extend(escaped(value));
    }
    path
}

pub fn watch_path_of(request: &Request) -> String {
    let path = path_of(request);
    format!("{path}{}watch=true", if path.contains('?') { '&' } else { '?' })
}

pub fn encode(verb: &Verb, path: &str) -> ApiResult<http::Request<Full<Bytes>>> {
    let json = "application/json";
    let (method, body, media_type) = match verb {
        Verb::Get | Verb::List => (Method::GET, None, json),
        Verb::Create(object) => (Method::POST, Some(object), json),
        Verb::Update(object) => (Method::PUT, Some(object), json),
        Verb::Patch(kind, patch) => (Method::PATCH, Some(patch), kind.media_type()),
        Verb::Delete(options) | Verb::DeleteCollection(options) => (Method::DELETE, Some(options.raw()), json),
    };
    let head = http::Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, media_type);
    let body = Full::from(body.map(Value::to_json).unwrap_or_default());
    head.header(header::ACCEPT, "application/json, */*").body(body).map_err(ApiError::bad_request)
}

pub async fn read_body(body: Incoming) -> ApiResult<Bytes> {
    Ok(body.collect().await.map_err(cut_short)?.to_bytes())
}

pub async fn refusal(response: http::Response<Incoming>) -> ApiError {
    let code = response.status().as_u16();
    let body = Limited::new(response.into_body(), LARGEST_EVENT).collect().await;
    match body.map(Collected::to_bytes) {
        Ok(body) => ApiError::from_status(
            &Value::from_json(&body)
                .ok()
                .filter(|status| status["kind"] == "Status")
                .unwrap_or_else(|| value!({"code": code, "message": String::from_utf8_lossy(&body).trim()})),
        ),
        Err(error) => ApiError::from_status(&value!({"code": code, "message": error.to_string()})),
    }
}

pub fn decode(json: &[u8]) -> ApiResult<Value> {
    let mut reply =
        Value::from_json(json).map_err(|error| ApiError::internal(format!("a reply is not JSON: {error}")))?;
    let (api_version, kind) = (reply["apiVersion"].clone(), reply["kind"].text());
    if let (Some(kind), Some(items)) = (kind.strip_suffix("List"), reply.get_mut("items")) {
        for item in items.items_mut().iter_mut().filter(|item| item["kind"].is_null()) {
            item.set("apiVersion", &api_version);
            item.set("kind", kind);
        }
    }
    Ok(reply)
}

/// One event for each line.
pub fn events(body: Incoming) -> WatchStream {
    let next = |(mut body, mut buffer): (Incoming, BytesMut)| async move {
        let mut searched = 0;
        loop {
            if let Some(end) = buffer[searched..].iter().position(|byte| *byte == b'\n') {
                let line = buffer.split_to(searched + end + 1);
                return Ok(Some((event(&line)?, (body, buffer))));
            }
            searched = buffer.len();
            if searched > LARGEST_EVENT {
                return Err(ApiError::internal(format!("a watch event is larger than {LARGEST_EVENT} bytes")));
            }
            let Some(frame) = body.frame().await else { return Ok(None) };
            buffer.extend_from_slice(&frame.map_err(cut_short)?.into_data().unwrap_or_default());
        }
    };
    stream::try_unfold((body, BytesMut::new()), next).boxed()
}

fn event(line: &[u8]) -> ApiResult<WatchEvent> {
    let event = decode(line)?;
    let object = event["object"].clone();
    match event["type"].str() {
        "ADDED" => Ok(WatchEvent::Added(object)),
        "MODIFIED" => Ok(WatchEvent::Modified(object)),
        "DELETED" => Ok(WatchEvent::Deleted(object)),
        "BOOKMARK" => Ok(WatchEvent::Bookmark(object)),
        _ => Err(ApiError::from_status(&object)),
    }
}

pub fn cut_short(error: hyper::Error) -> ApiError {
    let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}")).unwrap_or_default();
    ApiError::unavailable(format!("the connection to the server failed: {error}{cause}"))
}
