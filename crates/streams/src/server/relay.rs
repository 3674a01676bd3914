//! Passes a client's request on, and the reply back, including a switch of protocols.

use http::header::{CONNECTION, HOST, UPGRADE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use skeg_api::{ApiError, ApiResult};

use crate::web::{self, Io, Request, Response};

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<String> = web::tokens(headers, "connection").map(str::to_owned).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// Sends `request` over `io` for `path`, keeping its query.
pub async fn relay(io: Box<dyn Io>, path: &str, mut request: Request) -> ApiResult<Response> {
    let target = format!("{path}{}", request.uri().query().map(|query| format!("?{query}")).unwrap_or_default());
    let mut headers = request.headers().clone();
    let upgrade = web::upgrade_of(&headers).and_then(|_| headers.get(UPGRADE).cloned());
    remove_hop_by_hop(&mut headers);
    let host = request.uri().authority().and_then(|authority| authority.as_str().try_into().ok());
    headers.entry(HOST).or_insert(host.unwrap_or(HeaderValue::from_static("localhost")));
    let mut onward = http::Request::new(web::full(""));
    (*onward.method_mut(), *onward.uri_mut(), *onward.headers_mut()) =
        (request.method().clone(), target.parse().map_err(ApiError::bad_request)?, headers);

    let mut response = if let Some(protocol) = upgrade {
        onward.headers_mut().extend([(CONNECTION, HeaderValue::from_static("Upgrade")), (UPGRADE, protocol.clone())]);
        let mut response = web::send(io, onward).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let far = TokioIo::new(hyper::upgrade::on(&mut response).await.map_err(ApiError::unavailable)?);
            let mut switched = web::switch(&mut request, protocol, |near| web::splice(near, far));
            switched.headers_mut().extend(response.into_parts().0.headers);
            return Ok(switched);
        }
        response
    } else {
        *onward.body_mut() = request.into_body().map_err(std::io::Error::other).boxed_unsync();
        web::send(io, onward).await?
    };
    remove_hop_by_hop(response.headers_mut());
    let (head, body) = response.into_parts();
    let mut relayed = Response::new(body.map_err(std::io::Error::other).boxed_unsync());
    (*relayed.status_mut(), *relayed.headers_mut()) = (head.status, head.headers);
    Ok(relayed)
}
