//! The paths that name no resource: health, discovery, OpenAPI, OpenID and metrics.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use parking_lot::Mutex;
use skeg_api::{ApiError, ApiResult, Value, value};

use super::{media, metrics, reply, target::Target};
use crate::{Body, KUBERNETES_VERSION, access::tokens, discovery, errors, full_body, registry::Resource, server::Core};

const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";
const PROTOBUF_V2: &str = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf";
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const ROOT_PATHS: &str = "/.well-known/openid-configuration /api /apis /healthz /livez /metrics /openapi/v2 /openapi/v3 /openid/v1/jwks /readyz /version";

/// The OpenAPI document that was last asked for, since kubectl asks for the same one again and again.
#[derive(Default)]
pub struct Cached(Mutex<Option<(String, Bytes)>>);

pub fn serve<B>(core: &Core, target: &Target, request: &Request<B>) -> ApiResult<Response<Body>> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return Err(errors::wrong_method());
    }
    let (path, headers) = (request.uri().path(), request.headers());
    let text = |text: String| Ok(reply::response(StatusCode::OK, TEXT, full_body(text)));
    let json =
        |media_type, document: Value| Ok(reply::response(StatusCode::OK, media_type, full_body(document.to_json())));
    let wants_aggregated = || {
        media::offers(headers)
            .iter()
            .any(|offer| offer.parameter("as") == Some("APIGroupDiscoveryList") && offer.parameter("v") == Some("v2"))
    };

    match path.trim_matches('/').split('/').collect::<Vec<_>>()[..] {
        // The server listens only once its store is open, so answering is the whole check.
        [check @ ("healthz" | "livez" | "readyz")] if target.parameter("verbose").is_some() => {
            text(format!("[+]ping ok\n{check} check passed\n"))
        }
        ["healthz" | "livez" | "readyz"] | ["healthz" | "livez" | "readyz", "ping"] => text("ok".into()),
        ["metrics"] => text(metrics::render(core).map_err(ApiError::internal)?),
        [""] => json(JSON, value!({"paths": ROOT_PATHS.split(' ').collect::<Value>()})),
        [".well-known", "openid-configuration"] => json(JSON, openid_configuration(core)),
        ["openid", "v1", "jwks"] => json("application/jwk-set+json", value!({"keys": [tokens::public_key(core)]})),
        [root @ ("api" | "apis")] if wants_aggregated() => json(AGGREGATED, discovery::aggregated(core, root == "api")),
        ["openapi", "v2"]
            if media::offers(headers)
                .iter()
                .any(|offer| offer.media_type().starts_with("application/com.github.proto-openapi.spec.v2")) =>
        {
            Ok(openapi(core, request, &core.resources(), PROTOBUF_V2, |served| {
                skeg_openapi::v2_protobuf(&skeg_openapi::v2(served, KUBERNETES_VERSION))
            }))
        }
        ["openapi", "v2"] => Ok(openapi(core, request, &core.resources(), JSON, |served| {
            skeg_openapi::v2(served, KUBERNETES_VERSION).to_json()
        })),
        ["openapi", "v3"] => {
            let link = |(path, resources): (String, Vec<_>)| {
                (
                    path.clone(),
                    value!({"serverRelativeURL": format!("/openapi/v3/{path}?hash={}", fingerprint(&resources))}),
                )
            };
            json(JSON, value!({"paths": Value::Map(by_group_version(core).into_iter().map(link).collect())}))
        }
        ["openapi", "v3", ref steps @ ..] => {
            let resources = by_group_version(core).remove(&steps.join("/")).ok_or_else(errors::no_such_route)?;
            let mut response = openapi(core, request, &resources, JSON, |served| {
                skeg_openapi::v3(served, KUBERNETES_VERSION).to_json()
            });
            if target.parameter("hash").is_some_and(|hash| *hash == fingerprint(&resources)) {
                response
                    .headers_mut()
                    .insert(header::CACHE_CONTROL, HeaderValue::from_static("public, max-age=31536000, immutable"));
            }
            Ok(response)
        }
        _ => json(JSON, discovery::document(core, path).ok_or_else(errors::no_such_route)?),
    }
}

/// What upstream answers outside any group that it knows.
pub fn not_found() -> Response<Body> {
    reply::response(StatusCode::NOT_FOUND, TEXT, full_body("404 page not found\n"))
}

fn openid_configuration(core: &Core) -> Value {
    value!({
        "issuer": tokens::ISSUER,
        "jwks_uri": format!("https://{}/openid/v1/jwks", core.config.advertised),
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["ES256"],
    })
}

fn by_group_version(core: &Core) -> BTreeMap<String, Vec<Arc<Resource>>> {
    let mut documents = BTreeMap::<_, Vec<_>>::new();
    for resource in core.resources() {
        documents
            .entry(format!("{}/{}", if resource.id.group.is_empty() { "api" } else { "apis" }, resource.api_version))
            .or_default()
            .push(resource);
    }
    documents
}

/// Changes whenever the document of these resources would.
fn fingerprint(resources: &[Arc<Resource>]) -> String {
    let mut hasher = DefaultHasher::new();
    KUBERNETES_VERSION.hash(&mut hasher);
    resources.iter().for_each(|resource| (&resource.id, &resource.kind, resource.definition_id()).hash(&mut hasher));
    format!("{:016X}", hasher.finish())
}

fn openapi<B>(
    core: &Core,
    request: &Request<B>,
    resources: &[Arc<Resource>],
    media_type: &'static str,
    build: impl FnOnce(&[skeg_openapi::Served]) -> Vec<u8>,
) -> Response<Body> {
    let tag = format!("\"{}-{}\"", fingerprint(resources), media_type.len());
    let mut response = if request.headers().get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        reply::response(StatusCode::NOT_MODIFIED, media_type, full_body(""))
    } else {
        let (mut cached, key) = (core.http.documents.0.lock(), format!("{}{tag}", request.uri().path()));
        let document = match cached.take().filter(|(known, _)| *known == key) {
            Some((_, document)) => document,
            None => build(&resources.iter().map(|resource| resource.for_openapi()).collect::<Vec<_>>())
                .into_boxed_slice()
                .into(),
        };
        *cached = Some((key, document.clone()));
        reply::sized(
            StatusCode::OK,
            media_type,
            std::iter::once(document.clone()),
            document.len(),
            media::takes_gzip(request.headers()),
        )
    };
    response.headers_mut().extend(tag.parse().ok().map(|tag| (header::ETAG, tag)));
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("Accept"));
    response
}
