//! One request, from a client to an endpoint and back.

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::uri::{Authority, PathAndQuery};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::body::Relayed;
use super::router::{Route, Router, normalise};
use super::site::Settings;
use super::upstream::Lease;

const CONNECT_SECONDS: u32 = 5;
const PAUSE_SECONDS: u32 = 60;
const MOST_ENDPOINTS_TRIED: usize = 3;
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

pub type Reply = Response<Either<Relayed, Full<Bytes>>>;

#[derive(Clone)]
pub struct Client {
    pub address: Ipv4Addr,
    pub address_text: HeaderValue,
    pub is_tls: bool,
}

fn seconds(setting: Option<u32>, default: u32) -> Duration {
    Duration::from_secs(setting.unwrap_or(default).into())
}

fn plain(status: StatusCode) -> Reply {
    let mut reply = Response::new(Either::Right(format!("{status}\n").into()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}

pub async fn answer(router: &RwLock<Option<Router>>, client: Client, request: Request<Incoming>) -> Reply {
    forward(router, &client, request).await.unwrap_or_else(plain)
}

fn authority_of(request: &Request<Incoming>) -> Option<Authority> {
    let mut hosts = request.headers().get_all(header::HOST).iter();
    let authority = match (request.uri().authority(), hosts.next(), hosts.next()) {
        (Some(authority), ..) => authority.clone(),
        (None, Some(host), None) => Authority::try_from(host.as_bytes()).ok()?,
        (None, None, _) if request.version() == Version::HTTP_10 => Authority::from_static("localhost"),
        _ => return None,
    };
    (!authority.as_str().contains('@')).then_some(authority)
}

async fn forward(
    router: &RwLock<Option<Router>>,
    client: &Client,
    mut request: Request<Incoming>,
) -> Result<Reply, StatusCode> {
    let authority = authority_of(&request).ok_or(StatusCode::BAD_REQUEST)?;
    let uri = request.uri();
    let path = normalise(uri.path()).ok_or(StatusCode::BAD_REQUEST)?;
    let host = authority.host().trim_end_matches('.').to_ascii_lowercase();
    let route = router.read().as_ref().and_then(|router| router.route(&host, &path)).ok_or(StatusCode::NOT_FOUND)?;
    let settings = &*route.settings;
    let holds_client = |ranges: &Vec<ipnet::Ipv4Net>| ranges.iter().any(|range| range.contains(&client.address));
    if settings.is_refused || holds_client(&settings.denied) || !settings.allowed.as_ref().is_none_or(holds_client) {
        return Err(StatusCode::FORBIDDEN);
    }
    let mut target = uri.path_and_query().ok_or(StatusCode::BAD_REQUEST)?.clone();
    // cert-manager proves a name over plain HTTP.
    if route.wants_tls && !client.is_tls && !path.starts_with("/.well-known/acme-challenge/") {
        let mut reply = plain(StatusCode::PERMANENT_REDIRECT);
        reply
            .headers_mut()
            .insert(header::LOCATION, format!("https://{host}{target}").try_into().or(Err(StatusCode::BAD_REQUEST))?);
        return Ok(reply);
    }
    if settings.largest_body.is_some_and(|largest| request.body().size_hint().lower() > largest) {
        return Err(StatusCode::PAYLOAD_TOO_LARGE);
    }
    if let Some(rewritten) = route.rewrite(&path, uri.query()) {
        target = rewritten.try_into().or(Err(StatusCode::BAD_REQUEST))?;
    }

    // Only WebSocket: after an upgrade to HTTP/2, a client could ask the backend for paths that no route allows.
    let is_websocket =
        request.headers().get(header::UPGRADE).is_some_and(|wish| wish.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let tunnel = is_websocket.then(|| hyper::upgrade::on(&mut request));
    readdress(&mut request, client, authority, target, settings).ok_or(StatusCode::BAD_REQUEST)?;
    if is_websocket {
        ask_for_websocket(request.headers_mut());
    }
    let progress = (!request.body().is_end_stream()).then(Arc::<Notify>::default);
    let request = request.map(|body| {
        let pause = seconds(settings.send_seconds, PAUSE_SECONDS);
        progress
            .clone()
            .map(|progress| Relayed::upload(body, settings.largest_body, pause, progress))
            .unwrap_or_default()
    });

    let (mut response, lease) = exchange(&route, request, progress.as_deref()).await?;
    remove_hop_headers(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(splice(tunnel.ok_or(StatusCode::BAD_GATEWAY)?, hyper::upgrade::on(&mut response)));
        ask_for_websocket(response.headers_mut());
        return Ok(response.map(|_| Either::Left(Relayed::default())));
    }
    Ok(response.map(|body| Either::Left(Relayed::download(body, seconds(settings.read_seconds, PAUSE_SECONDS), lease))))
}

fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

fn remove_hop_headers(headers: &mut HeaderMap) {
    if let Some(connection) = headers.remove(header::CONNECTION) {
        let named = connection.to_str().unwrap_or_default().split(',').map(str::trim);
        named.chain(["keep-alive"]).for_each(|name| drop(headers.remove(name)));
    }
    headers.remove(header::UPGRADE);
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
}

/// Removes what only a proxy may say. CGI and its heirs read `_` in a name as `-`.
fn remove_proxy_claims(headers: &mut HeaderMap) {
    let is_claim = |name: &&HeaderName| {
        let mut words = name.as_str().split(['-', '_']);
        matches!(
            [words.next(), words.next(), words.next()],
            [Some("forwarded"), None, _] | [Some("x"), Some("forwarded"), _] | [Some("x"), Some("real"), Some("ip")]
        )
    };
    for name in headers.keys().filter(is_claim).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// Turns the client's request into the backend's. What the client claims about its own address is overwritten.
fn readdress(
    request: &mut Request<Incoming>,
    client: &Client,
    authority: Authority,
    target: PathAndQuery,
    settings: &Settings,
) -> Option<()> {
    let (host, was_http2) = (HeaderValue::from_str(authority.as_str()).ok()?, request.version() == Version::HTTP_2);
    let has_unknown_length = request.body().size_hint().exact().is_none();
    let headers = request.headers_mut();
    remove_hop_headers(headers);
    remove_proxy_claims(headers);
    headers.remove(header::PROXY_AUTHORIZATION);
    let (scheme, port) = if client.is_tls { ("https", "443") } else { ("http", "80") };
    headers.insert(FORWARDED_FOR, client.address_text.clone());
    headers.insert(REAL_IP, client.address_text.clone());
    headers.insert(FORWARDED_HOST, host.clone());
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static(scheme));
    headers.insert(FORWARDED_PORT, HeaderValue::from_static(port));
    if settings.protocol.is_http2 {
        headers.remove(header::HOST);
        let scheme = if settings.protocol.is_tls { "https" } else { "http" };
        *request.uri_mut() = Uri::builder().scheme(scheme).authority(authority).path_and_query(target).build().ok()?;
        *request.version_mut() = Version::HTTP_2;
        return Some(());
    }
    // HTTP/2 splits cookies, and HTTP/1.1 wants them on one line.
    if was_http2 && headers.contains_key(header::COOKIE) {
        let cookies: Vec<&[u8]> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        headers.insert(header::COOKIE, cookies.join(&b"; "[..]).try_into().ok()?);
    }
    if has_unknown_length {
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    headers.insert(header::HOST, host);
    *request.uri_mut() = target.into();
    *request.version_mut() = Version::HTTP_11;
    Some(())
}

/// A copy to send again, if doing so can do no harm.
fn spare(request: &Request<Relayed>) -> Option<Request<Relayed>> {
    (request.method().is_idempotent() && request.body().is_end_stream()).then(|| {
        let mut copy = Request::new(Relayed::default());
        (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
        (*copy.version_mut(), *copy.headers_mut()) = (request.version(), request.headers().clone());
        copy
    })
}

/// Tries another endpoint when one cannot be reached, and a new connection when an old one turns out to be closed.
async fn exchange(
    route: &Route,
    mut request: Request<Relayed>,
    upload: Option<&Notify>,
) -> Result<(Response<Incoming>, Lease), StatusCode> {
    let mut status = StatusCode::SERVICE_UNAVAILABLE;
    for upstream in route.upstreams().take(MOST_ENDPOINTS_TRIED) {
        let mut kept = upstream.reuse();
        loop {
            let mut lease = match kept.take() {
                Some(lease) => lease,
                None => match timeout(
                    seconds(route.settings.connect_seconds, CONNECT_SECONDS),
                    Box::pin(upstream.connect()),
                )
                .await
                {
                    Ok(Ok(lease)) => lease,
                    failure => {
                        status = if failure.is_ok() { StatusCode::BAD_GATEWAY } else { StatusCode::GATEWAY_TIMEOUT };
                        break;
                    }
                },
            };
            let spare = spare(&request);
            match while_active(lease.send(request), seconds(route.settings.read_seconds, PAUSE_SECONDS), upload).await?
            {
                Ok(response) => return Ok((response, lease)),
                Err(mut failure) => {
                    status = status_for(failure.error());
                    request = failure.take_message().or(spare).ok_or(status)?;
                }
            }
            if !lease.is_reused {
                break;
            }
        }
    }
    Err(status)
}

/// The wait for an answer starts afresh with each part of an upload.
async fn while_active<T>(
    answer: impl Future<Output = T>,
    patience: Duration,
    upload: Option<&Notify>,
) -> Result<T, StatusCode> {
    let mut answer = pin!(answer);
    loop {
        let progress = async {
            upload?.notified().await;
            Some(())
        };
        tokio::select! {
            biased;
            answer = &mut answer => return Ok(answer),
            Some(()) = progress => {}
            () = tokio::time::sleep(patience) => return Err(StatusCode::GATEWAY_TIMEOUT),
        }
    }
}

fn status_for(error: &hyper::Error) -> StatusCode {
    match error
        .source()
        .and_then(|cause| cause.downcast_ref::<io::Error>())
        .filter(|_| error.is_user())
        .map(io::Error::kind)
    {
        Some(io::ErrorKind::FileTooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
        Some(io::ErrorKind::TimedOut) => StatusCode::REQUEST_TIMEOUT,
        _ => StatusCode::BAD_GATEWAY,
    }
}

async fn splice(client: OnUpgrade, backend: OnUpgrade) -> io::Result<(u64, u64)> {
    let (client, backend) = tokio::try_join!(client, backend).map_err(io::Error::other)?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(backend)).await
}
