//! The HTTP plumbing that both ends use.

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::header::{CONNECTION, CONTENT_TYPE, UPGRADE};
use http::{HeaderMap, HeaderValue, StatusCode, Uri};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use skeg_api::{ApiError, ApiResult, Value};

pub use skeg_apiserver::{Body, full_body as full};
pub use skeg_node::dial::Io;

pub type Request = http::Request<Incoming>;
pub type Response = http::Response<Body>;

pub const CHUNK: usize = 64 << 10;
const LARGEST_DOCUMENT: usize = 64 << 20;

pub fn streamed(chunks: impl Stream<Item = anyhow::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data).map_err(std::io::Error::other))).boxed_unsync()
}

pub fn reply(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json(value: &Value) -> Response {
    reply("application/json", full(value.to_json()))
}

pub fn failure(error: &ApiError) -> Response {
    let mut response = json(&error.to_status());
    *response.status_mut() = StatusCode::from_u16(error.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
}

pub fn internal(error: impl std::fmt::Display) -> ApiError {
    ApiError::internal(format_args!("{error:#}"))
}

/// The JSON of a successful reply, or the error that a failed one carries.
pub async fn read_json(response: http::Response<Incoming>) -> ApiResult<Value> {
    let succeeded = response.status().is_success();
    let body = Limited::new(response.into_body(), LARGEST_DOCUMENT).collect().await.map_err(ApiError::unavailable)?;
    let value = Value::from_json(&body.to_bytes()).map_err(internal)?;
    if succeeded { Ok(value) } else { Err(ApiError::from_status(&value)) }
}

/// Every item of a header that is a comma-separated list.
pub fn tokens<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','))
        .map(str::trim)
}

/// The protocol that the request asks to switch to.
pub fn upgrade_of(headers: &HeaderMap) -> Option<&str> {
    tokens(headers, "upgrade")
        .next()
        .filter(|_| tokens(headers, "connection").any(|token| token.eq_ignore_ascii_case("upgrade")))
}

/// Agrees to switch protocols, and hands the connection to `serve` once the reply has gone out.
pub fn switch<Served: Future<Output = ()> + Send>(
    request: &mut Request,
    protocol: HeaderValue,
    serve: impl FnOnce(Box<dyn Io>) -> Served + Send + 'static,
) -> Response {
    let upgrade = hyper::upgrade::on(request);
    tokio::spawn(async move {
        match upgrade.await {
            Ok(connection) => serve(Box::new(TokioIo::new(connection))).await,
            Err(error) => tracing::debug!("a connection was lost as it switched protocols: {error}"),
        }
    });
    let mut response = Response::new(full(""));
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().extend([(CONNECTION, HeaderValue::from_static("Upgrade")), (UPGRADE, protocol)]);
    response
}

/// Copies both ways until both have ended.
pub async fn splice(mut one: impl Io, mut other: impl Io) {
    if let Err(error) = tokio::io::copy_bidirectional_with_sizes(&mut one, &mut other, CHUNK, CHUNK).await {
        tracing::debug!("a stream was cut: {error}");
    }
}

/// Sends one HTTP/1.1 request over a connection of its own.
pub async fn send(io: Box<dyn Io>, request: http::Request<Body>) -> ApiResult<http::Response<Incoming>> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        builder.title_case_headers(true).handshake(TokioIo::new(io)).await.map_err(ApiError::unavailable)?;
    // Its errors also reach the request or the body that they concern.
    tokio::spawn(connection.with_upgrades());
    sender
        .send_request(request)
        .await
        .map_err(|error| ApiError::unavailable(format_args!("{:#}", anyhow::Error::from(error))))
}

/// A request's query parameters.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(uri: &Uri) -> Self {
        Self(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn text<'a>(&'a self, name: &'a str) -> &'a str {
        self.all(name).next().unwrap_or_default()
    }

    /// As upstream reads it: present, and neither `0` nor `false`.
    pub fn flag(&self, name: &str) -> bool {
        self.all(name).next().is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn parsed<T: std::str::FromStr>(&self, name: &str) -> ApiResult<Option<T>> {
        let parse =
            |text: &str| text.parse().map_err(|_| ApiError::bad_request(format_args!("{name} cannot be {text:?}")));
        self.all(name).next().map(parse).transpose()
    }
}
