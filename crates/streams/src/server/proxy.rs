//! `pods/proxy`, `services/proxy` and `nodes/proxy`. The pod's own node makes the connection, so the server needs no
//! route to pods, and cannot be aimed at an address that is not a pod's.

use http::header::{ACCEPT, ACCEPT_ENCODING, CONNECTION, LOCATION, UPGRADE};
use http::{HeaderValue, Method, StatusCode};
use hyper_util::rt::TokioIo;
use skeg_api::core::{Node, Pod, Service};
use skeg_api::discovery::EndpointSlice;
use skeg_api::{ApiError, ApiResult, Object, Options, Reason};
use skeg_client::Client;

use super::relay::relay;
use super::{Hub, links, pods};
use crate::agent;
use crate::web::{self, Io, Request, Response};

/// `[SCHEME:]NAME[:PORT]`
struct Address<'a> {
    tls: bool,
    name: &'a str,
    port: &'a str,
}

impl<'a> Address<'a> {
    fn parse(text: &'a str) -> ApiResult<Self> {
        match text.split(':').collect::<Vec<_>>()[..] {
            [name] => Ok(Self { tls: false, name, port: "" }),
            [name, port] | ["" | "http", name, port] => Ok(Self { tls: false, name, port }),
            ["https", name, port] => Ok(Self { tls: true, name, port }),
            _ => Err(ApiError::bad_request(format_args!("invalid request {text:?}; expected [SCHEME:]NAME[:PORT]"))),
        }
    }
}

impl Hub {
    pub(super) async fn proxy(
        &self,
        resource: &str,
        namespace: &str,
        name: &str,
        mut request: Request,
    ) -> ApiResult<Response> {
        // `/api/v1/nodes/NAME/proxy`, with two more segments for a namespace.
        let (whole, depth) = (request.uri().path().to_owned(), if resource == "nodes" { 5 } else { 7 });
        let (prefix, path) = whole.split_at(whole.match_indices('/').nth(depth).map_or(whole.len(), |(at, _)| at));
        let (client, address) = (&self.client, Address::parse(name)?);
        let (pod, port) = match resource {
            "nodes" => {
                let node: Node = client.get("", address.name).await?;
                if !agent::PUBLIC.contains(&path.split('/').nth(1).unwrap_or_default()) {
                    return Err(ApiError::new(
                        Reason::NotFound,
                        format_args!("a node serves only /{}", agent::PUBLIC.join(", /")),
                    ));
                }
                return relay(self.dial(node.name()).await?, path, request).await;
            }
            "pods" => pod_and_port(client.get(namespace, address.name).await?, &address)?,
            _ => choose_endpoint(client, namespace, &address).await?,
        };
        if path.is_empty()
            && matches!(*request.method(), Method::GET | Method::HEAD)
            && web::upgrade_of(request.headers()).is_none()
        {
            let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
            let moved = http::Response::builder()
                .status(StatusCode::MOVED_PERMANENTLY)
                .header(LOCATION, format!("{prefix}/{query}"));
            return moved.body(web::full("")).map_err(web::internal);
        }
        if web::tokens(request.headers(), ACCEPT.as_str()).any(|kind| kind.starts_with("text/html"))
            || !request.headers().contains_key(ACCEPT)
        {
            // Links cannot be rewritten in a compressed page.
            request.headers_mut().remove(ACCEPT_ENCODING);
        }
        request.headers_mut().insert("x-forwarded-uri", whole.as_str().try_into().map_err(ApiError::bad_request)?);
        request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
        let io = self.dial_pod(&pod, port, address.tls).await?;
        Ok(links::rewrite(relay(io, if path.is_empty() { "/" } else { path }, request).await?, prefix))
    }

    async fn dial_pod(&self, pod: &Pod, port: i64, tls: bool) -> ApiResult<Box<dyn Io>> {
        let request = http::Request::get(format!("/dial/{}/{}/{port}?tls={tls}", pod.namespace(), pod.name()))
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, agent::RAW_PROTOCOL);
        let response =
            web::send(self.dial(pods::host_of(pod)?).await?, request.body(web::full("")).map_err(web::internal)?)
                .await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(web::read_json(response)
                .await
                .err()
                .unwrap_or_else(|| web::internal("the node did not connect")));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(ApiError::unavailable)?)))
    }
}

fn pod_and_port(pod: Pod, address: &Address) -> ApiResult<(Pod, i64)> {
    let mut ports = pod.spec().containers().iter().flat_map(|container| container.ports());
    let port = match address.port {
        "" => Some(ports.next().map_or(if address.tls { 443 } else { 80 }, |port| port.container_port())),
        given => {
            given.parse().ok().or_else(|| ports.find(|port| port.name() == given).map(|port| port.container_port()))
        }
    };
    let port =
        port.ok_or_else(|| ApiError::bad_request(format_args!("pod {} has no port {:?}", address.name, address.port)))?;
    Ok((pod, port))
}

async fn choose_endpoint(client: &Client, namespace: &str, address: &Address<'_>) -> ApiResult<(Pod, i64)> {
    let service: Service = client.get(namespace, address.name).await?;
    let port_name = match address.port.parse::<i64>() {
        Ok(number) => service
            .spec()
            .ports()
            .iter()
            .find(|port| port.port() == number)
            .map(|port| port.name())
            .ok_or_else(|| {
                ApiError::unavailable(format_args!("no service port {number} found for service {:?}", service.name()))
            })?,
        Err(_) => address.port,
    };
    let options = Options {
        label_selector: format!("kubernetes.io/service-name={}", service.name()).into(),
        ..Options::default()
    };
    let slices: Vec<EndpointSlice> = client.list(namespace, options).await?;
    let mut candidates = Vec::new();
    for slice in &slices {
        let port =
            slice.ports().iter().find(|port| port.name().unwrap_or_default() == port_name).and_then(|port| port.port());
        let ready = slice.endpoints().iter().filter(|endpoint| endpoint.conditions().ready() != Some(false));
        candidates.extend(
            ready.filter_map(|endpoint| Some((endpoint.target_ref().filter(|target| target.kind() == "Pod")?, port?))),
        );
    }
    fastrand::shuffle(&mut candidates);
    for (target, port) in candidates {
        if let Some(pod) = client.find(namespace, target.name()).await? {
            return Ok((pod, port));
        }
    }
    let shown =
        if address.port.is_empty() { address.name.to_owned() } else { format!("{}:{}", address.name, address.port) };
    Err(ApiError::unavailable(format_args!("no endpoints available for service {shown:?}")))
}
