//! A read-only OCI registry over TLS, at `registry.test`.

use super::GATEWAY;
use super::https::{Answer, Call, HttpsServer};
use super::image::{MANIFEST_TYPE, contents, digest};

pub fn start() -> HttpsServer {
    contents();
    HttpsServer::start((GATEWAY, 443), "registry.test", answer)
}

fn answer(Call { path, .. }: &Call) -> Answer {
    let found = path.strip_prefix("/v2/box/").and_then(|rest| contents().get(rest.split_once('/')?.1));
    let (status, body) = match found {
        Some(body) => (200, &body[..]),
        None if path == "/v2/" => (200, &b"{}"[..]),
        None => (404, &br#"{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}"#[..]),
    };
    let kind = if path.contains("/manifests/") { MANIFEST_TYPE } else { "application/octet-stream" };
    (status, format!("Content-Type: {kind}\r\nDocker-Content-Digest: {}\r\n", digest(body)), body.into())
}
