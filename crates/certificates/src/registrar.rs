//! The server's side of joining.
//!
//! A node's name is tied to its key by a ConfigMap. While a Node of that name exists, no other key can have the name;
//! deleting the Node frees it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use skeg_api::core::{ConfigMap, Node};
use skeg_api::{ApiError, ApiResult, Object, Reason, Resource, Time, Value, names, value};
use skeg_apiserver::{Access, Attributes, Body, Extension, full_body};
use skeg_client::Client;
use skeg_network::{NODE_GROUP, Ranges};
use skeg_pki::{Authority, Profile, Request, Subject};

/// Open to anyone: the token is in the body.
pub const JOIN_PATH: &str = "/skeg/v1/join";
/// For a node, by the certificate that it has.
pub const RENEW_PATH: &str = "/skeg/v1/renew";

pub(crate) const NODE_PREFIX: &str = "system:node:";
pub(crate) const NODES: &str = "system:nodes";
const LARGEST_BODY: usize = 16 << 10;
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
const CLAIMS: &str = "kube-system";
/// How long a name stays reserved for a node that has joined but not yet registered.
const RESERVATION: Duration = Duration::from_secs(10);

pub fn node_subject(name: &str) -> Subject {
    Subject::new(format!("{NODE_PREFIX}{name}"), &[NODES, NODE_GROUP])
}

pub struct Registrar {
    pub authority: Arc<Authority>,
    pub client: Client,
    pub ranges: Ranges,
    pub certificate_lifetime: Duration,
}

fn claim_name(node: &str) -> String {
    format!("skeg-node.{node}")
}

fn read_request(body: &Value) -> ApiResult<(String, Request)> {
    let request = Request::parse(body["request"].str().as_bytes()).map_err(ApiError::bad_request)?;
    let name = request.subject().name.strip_prefix(NODE_PREFIX).unwrap_or_default().to_owned();
    match names::dns_subdomain(&name) {
        None => Ok((name, request)),
        Some(problem) => Err(ApiError::bad_request(format!("{name:?} cannot name a node: {problem}"))),
    }
}

fn taken(name: &str) -> ApiError {
    let mend = format!("choose another with --node-name, or free it with `kubectl delete node {name}`");
    ApiError::new(Reason::Conflict, format!("the node name {name} is in use; {mend}"))
}

impl Extension for Registrar {
    fn claims(&self, attributes: &Attributes) -> Option<Access> {
        match attributes.path.as_str() {
            JOIN_PATH => Some(Access::Public),
            RENEW_PATH => Some(Access::Authenticated),
            _ => None,
        }
    }

    fn handle(
        &self,
        attributes: Attributes,
        request: http::Request<Incoming>,
    ) -> BoxFuture<'_, ApiResult<http::Response<Body>>> {
        Box::pin(async move {
            let body = tokio::time::timeout(PATIENCE, Limited::new(request.into_body(), LARGEST_BODY).collect()).await;
            let body = body.map_err(ApiError::bad_request)?.map_err(ApiError::bad_request)?.to_bytes();
            let body = Value::from_json(&body).map_err(ApiError::bad_request)?;
            let grant = match attributes.path.as_str() {
                JOIN_PATH => self.join(&body).await?,
                _ => self.renew(attributes.user.username(), &body).await?,
            };
            let reply = http::Response::builder().header(http::header::CONTENT_TYPE, "application/json");
            reply.body(full_body(grant.to_json())).map_err(ApiError::internal)
        })
    }
}

impl Registrar {
    async fn join(&self, body: &Value) -> ApiResult<Value> {
        let token = body["token"].str().parse();
        let check = token.and_then(|token| self.authority.check_join_token(&token, SystemTime::now()));
        check.map_err(|error| ApiError::new(Reason::Unauthorized, error))?;
        let (name, request) = read_request(body)?;
        self.claim(&name, &request.key_fingerprint()).await?;
        self.certify(&name, request)
    }

    async fn renew(&self, user: &str, body: &Value) -> ApiResult<Value> {
        let (name, request) = read_request(body)?;
        let claim = self.client.find::<ConfigMap>(CLAIMS, &claim_name(&name)).await?;
        let holds_the_name = claim.is_some_and(|claim| claim.data().get("key") == Some(&request.key_fingerprint()));
        if user != node_subject(&name).name || !holds_the_name {
            return Err(ApiError::new(
                Reason::Forbidden,
                format!("{user} does not hold the node name {name}; join again"),
            ));
        }
        self.certify(&name, request)
    }

    async fn claim(&self, name: &str, key: &str) -> ApiResult<()> {
        let before = self.client.find::<ConfigMap>(CLAIMS, &claim_name(name)).await?;
        if before.as_ref().is_some_and(|claim| claim.data().get("key") == Some(key)) {
            return Ok(());
        }
        let since = before.as_ref().and_then(|claim| claim.data().get("since")?.parse::<Time>().ok());
        let is_reserved = since.is_some_and(|since| Time::now().duration_since(since).unsigned_abs() < RESERVATION);
        if is_reserved || self.client.find::<Node>("", name).await?.is_some() {
            return Err(taken(name));
        }
        let claim = before.unwrap_or_else(|| ConfigMap::named(CLAIMS, &claim_name(name)));
        let claim = claim.with_data([("key", key), ("since", &Time::now().to_string())].into_iter().collect());
        match if claim.revision() == 0 { self.client.create(&claim).await } else { self.client.update(&claim).await } {
            Err(error) if error.is(Reason::AlreadyExists) || error.is(Reason::Conflict) => Err(taken(name)),
            outcome => outcome.map(drop),
        }
    }

    fn certify(&self, name: &str, request: Request) -> ApiResult<Value> {
        let lifetime = self.certificate_lifetime;
        let profile = Profile { lifetime, backdate: Profile::CLIENT.backdate.min(lifetime / 4), ..Profile::CLIENT };
        let certificate =
            request.renamed(&node_subject(name)).and_then(|request| self.authority.sign(&request, profile));
        Ok(value!({
            "certificate": certificate.map_err(ApiError::internal)?.pem(),
            "authority": self.authority.certificate().pem(),
            "podRange": self.ranges.pods.to_string(),
            "serviceRange": self.ranges.services.to_string(),
        }))
    }
}
