//! The servers that the API server calls: webhooks and aggregated APIs.

mod trust;

use std::{
    error::Error,
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{Request, Response, Uri, header};
use http_body_util::{BodyExt, Limited};
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::{ClientConfig, pki_types::ServerName};
use skeg_api::{Element, Object, Text, Value, core::Service, discovery::EndpointSlice};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;
pub use trust::Trust;

use crate::{Body, full_body, server::Core};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_KEPT_CONNECTIONS: usize = 64;
/// A conversion's reply holds hundreds of objects.
const MAX_REPLY_BYTES: usize = 64 << 20;

type Outcome<T> = Result<T, String>;
/// A host and a port.
type Address = (Text, u16);

pub struct Remote {
    /// Has either a `url` or a `service`.
    location: Value,
    trust: Trust,
    tls: OnceLock<Outcome<Arc<ClientConfig>>>,
    connections: Mutex<Vec<(Address, SendRequest<Body>)>>,
}

/// The first version of a review that both sides know.
pub fn review_version(offered: &Value) -> &str {
    offered.strs().find(|version| matches!(*version, "v1" | "v1beta1")).unwrap_or("v1")
}

fn explain(error: impl Error) -> String {
    std::iter::successors(Some(&error as &dyn Error), |error| (*error).source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

impl Remote {
    pub fn new(location: &Value, trust: Trust) -> Self {
        Self { location: location.clone(), trust, tls: OnceLock::new(), connections: Mutex::default() }
    }

    pub fn webhook(client_config: &Value) -> Self {
        Self::new(client_config, Trust { bundle: Vec::<u8>::read(&client_config["caBundle"]), ..Trust::default() })
    }

    /// Posts a review, and gives the `response` in the reply.
    pub async fn review(&self, core: &Core, review: &Value, limit: Duration) -> Outcome<Value> {
        let path = self.url()?.map_or(self.location["service"]["path"].str().into(), |url| url.path().to_owned());
        let path = format!("/{}?timeout={}s", path.trim_start_matches('/'), limit.as_secs());
        let request = || {
            let head = Request::post(&path).header(header::CONTENT_TYPE, "application/json");
            head.header(header::ACCEPT, "application/json").body(full_body(review.to_json()))
        };
        let reply = timeout(limit, self.fetch(core, request)).await.unwrap_or(Err("context deadline exceeded".into()));
        let reply = reply.map_err(|why| format!("POST {path}: {why}"))?;
        let is_answer =
            reply["response"]["uid"] == review["request"]["uid"] || review["apiVersion"].str().ends_with("beta1");
        reply
            .get("response")
            .filter(|_| is_answer)
            .cloned()
            .ok_or_else(|| "the reply has no response with the request's uid".into())
    }

    /// The JSON of a successful reply. The request is safe to repeat.
    pub async fn fetch(&self, core: &Core, request: impl Fn() -> http::Result<Request<Body>>) -> Outcome<Value> {
        let was_connected = !self.connections.lock().is_empty();
        let response = match self.send(core, request().map_err(explain)?).await {
            // The other side may have been closing an idle connection just then.
            Err(_) if was_connected => {
                self.connections.lock().clear();
                self.send(core, request().map_err(explain)?).await?
            }
            outcome => outcome?,
        };
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_REPLY_BYTES)
            .collect()
            .await
            .map_err(|error| error.to_string())?
            .to_bytes();
        if !status.is_success() {
            return Err(format!(
                "it answered {status}: {}",
                String::from_utf8_lossy(&body[..body.len().min(200)]).trim()
            ));
        }
        Value::from_json(&body).map_err(|error| format!("its reply is not JSON: {error}"))
    }

    pub async fn send(&self, core: &Core, mut request: Request<Body>) -> Outcome<Response<Incoming>> {
        let ((name, port), addresses) = self.resolve(core)?;
        request.headers_mut().insert(header::HOST, format!("{name}:{port}").parse().map_err(explain)?);
        let idle = {
            let mut connections = self.connections.lock();
            connections.retain(|(address, sender)| !sender.is_closed() && addresses.contains(address));
            connections.iter().position(|(_, sender)| sender.is_ready()).map(|at| connections.swap_remove(at))
        };
        let (address, mut sender) = match idle {
            Some(connection) => connection,
            None => {
                let address = core.random.lock().choice(addresses).ok_or_else(|| {
                    format!("no endpoints available for service {:?}", self.location["service"]["name"].str())
                })?;
                let connected =
                    timeout(CONNECT_TIMEOUT, self.connect(&name, &address)).await.unwrap_or(Err("no answer".into()));
                (
                    address.clone(),
                    connected
                        .map_err(|why| format!("cannot connect to {name} at {}:{}: {why}", address.0, address.1))?,
                )
            }
        };
        let response = sender.send_request(request).await.map_err(explain)?;
        let mut connections = self.connections.lock();
        if connections.len() < MAX_KEPT_CONNECTIONS {
            connections.push((address, sender));
        }
        Ok(response)
    }

    fn url(&self) -> Outcome<Option<Uri>> {
        self.location["url"].as_str().map(str::parse).transpose().map_err(explain)
    }

    /// The name that its certificate must have, and where it can be reached. A Service is reached at its endpoints,
    /// which works before any proxy has caught up.
    fn resolve(&self, core: &Core) -> Outcome<(Address, Vec<Address>)> {
        if let Some(url) = self.url()? {
            let address =
                (url.host().unwrap_or_default().trim_matches(['[', ']']).into(), url.port_u16().unwrap_or(443));
            return Ok((address.clone(), vec![address]));
        }
        let wanted = &self.location["service"];
        let (namespace, name, port) = (wanted["namespace"].str(), wanted["name"].str(), wanted["port"].int());
        let service =
            core.cache.get::<Service>(namespace, name).ok_or_else(|| format!("service {name:?} not found"))?;
        let known_as = (format!("{name}.{namespace}.svc").into(), port as u16);
        if service.spec().r#type() == "ExternalName" {
            return Ok((known_as, vec![(service.spec().external_name().into(), port as u16)]));
        }
        let port_name = service
            .spec()
            .ports()
            .iter()
            .find(|own| own.port() == port)
            .ok_or_else(|| format!("service {name:?} has no port {port}"))?
            .name();
        let mut addresses = Vec::new();
        for slice in core
            .cache
            .all::<EndpointSlice>(namespace)
            .iter()
            .filter(|slice| slice.labels().get("kubernetes.io/service-name") == Some(name))
        {
            let port = slice
                .ports()
                .iter()
                .find(|port| port.name() == Some(port_name))
                .and_then(|port| u16::try_from(port.port()?).ok());
            let ready = slice.endpoints().iter().filter(|endpoint| endpoint.conditions().ready() != Some(false));
            addresses.extend(ready.filter_map(|endpoint| Some((endpoint.addresses().first()?.into(), port?))));
        }
        Ok((known_as, addresses))
    }

    async fn connect(&self, name: &str, (host, port): &Address) -> Outcome<SendRequest<Body>> {
        let tls = self.tls.get_or_init(|| self.trust.client_config()).clone()?;
        let stream = TcpStream::connect((host.as_str(), *port)).await.map_err(explain)?;
        stream.set_nodelay(true).map_err(explain)?;
        let stream = TlsConnector::from(tls)
            .connect(ServerName::try_from(name.to_owned()).map_err(explain)?, stream)
            .await
            .map_err(explain)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(explain)?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }
}
