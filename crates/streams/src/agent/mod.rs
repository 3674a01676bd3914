//! The node's HTTP API. It trusts its caller, since only a server can reach it, through the channel.

mod exec;
mod forward;
mod logs;

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;

use http::HeaderValue;
use hyper_util::rt::TokioIo;
use skeg_api::{ApiError, ApiResult, Object, Reason, Value, value};
use skeg_node::{Node, Snapshot, dial};

use crate::web::{self, Io, Query, Request, Response};

/// The first path segments that the node proxy lets through. The others need the pod's own subresources.
pub const PUBLIC: [&str; 5] = ["healthz", "pods", "stats", "metrics", "containerLogs"];
/// What a connection switches to when it becomes a plain stream to a pod.
pub const RAW_PROTOCOL: &str = "skeg-raw";

pub async fn serve(node: Arc<Node>, io: Box<dyn Io>) {
    let service = hyper::service::service_fn(move |request| {
        let node = node.clone();
        async move { Ok::<_, Infallible>(route(&node, request).await.unwrap_or_else(|error| web::failure(&error))) }
    });
    if let Err(error) =
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(io), service).with_upgrades().await
    {
        tracing::debug!("a request from the server was cut: {error}");
    }
}

async fn route(node: &Node, mut request: Request) -> ApiResult<Response> {
    let uri = request.uri().clone();
    let (query, path) = (Query::of(&uri), uri.path().split('/').filter(|part| !part.is_empty()).collect::<Vec<_>>());
    let pod = |namespace: &str, name: &str| {
        node.pod(namespace, name).ok_or_else(|| {
            ApiError::new(Reason::NotFound, format_args!("pod {name:?} does not exist on node {}", node.name()))
        })
    };
    let summary = async |with_disks: bool| node.summary(with_disks).await.map_err(web::internal);
    match path[..] {
        ["healthz"] => Ok(web::reply("text/plain", web::full("ok"))),
        ["pods"] => {
            let items: Value = node.pods().into_iter().map(|snapshot| snapshot.pod).collect();
            Ok(web::json(&value!({"apiVersion": "v1", "kind": "PodList", "metadata": {}, "items": items})))
        }
        ["stats", "summary"] => Ok(web::json(&summary(!query.flag("only_cpu_and_memory")).await?)),
        ["metrics"] | ["metrics", "resource"] => {
            let text = resource_metrics(&summary(false).await?).map_err(web::internal)?;
            Ok(web::reply("text/plain; version=0.0.4", web::full(text)))
        }
        ["containerLogs", namespace, name, container] => {
            logs::serve(pod(namespace, name), container, &query, request).await
        }
        ["exec", namespace, name, container] => exec::serve(pod(namespace, name)?, container, &query, true, request),
        ["attach", namespace, name, container] => exec::serve(pod(namespace, name)?, container, &query, false, request),
        ["portForward", namespace, name] => forward::serve(pod(namespace, name)?, &query, request),
        ["dial", namespace, name, port] => {
            // The address is the node's own record, so editing a pod's status cannot aim this anywhere else.
            let Snapshot { pod, .. } = pod(namespace, name)?;
            let ip = Some(pod.status().pod_ip()).filter(|ip| !ip.is_empty() && !pod.is_finished());
            let ip = ip.ok_or_else(|| ApiError::bad_request(format_args!("pod {} has no address", pod.name())))?;
            let connection = dial::connect(ip, port.parse().map_err(ApiError::bad_request)?, query.flag("tls")).await;
            let connection = connection
                .map_err(|error| ApiError::unavailable(format_args!("error trying to reach service: {error:#}")))?;
            Ok(web::switch(&mut request, HeaderValue::from_static(RAW_PROTOCOL), |io| web::splice(io, connection)))
        }
        ["applied"] => {
            node.network().applied(query.parsed("revision")?.unwrap_or(0)).await;
            Ok(web::json(&Value::object()))
        }
        _ => Err(ApiError::new(Reason::NotFound, format_args!("the node serves nothing at {}", uri.path()))),
    }
}

/// The kubelet's resource metrics, in Prometheus' text format.
fn resource_metrics(summary: &Value) -> Result<String, std::fmt::Error> {
    let of_pod = |pod: &Value| format!("namespace={},pod={}", pod["podRef"]["namespace"], pod["podRef"]["name"]);
    let pods = summary["pods"].items().iter();
    let containers = pods.clone().flat_map(|pod| {
        pod["containers"].items().iter().map(move |c| (format!("{{container={},{}}}", c["name"], of_pod(pod)), c))
    });
    let families = [
        ("node", vec![(String::new(), &summary["node"])]),
        ("pod", pods.map(|pod| (format!("{{{}}}", of_pod(pod)), pod)).collect()),
        ("container", containers.collect()),
    ];
    let metrics = [
        ("cpu_usage_seconds_total", "counter", "cpu.usageCoreNanoSeconds", 1e9),
        ("memory_working_set_bytes", "gauge", "memory.workingSetBytes", 1.0),
    ];
    let mut text = String::new();
    for (scope, members) in &families {
        for (name, kind, field, unit) in metrics {
            writeln!(text, "# TYPE {scope}_{name} {kind}")?;
            members.iter().try_for_each(|(labels, stats)| {
                writeln!(text, "{scope}_{name}{labels} {}", stats.at(field).int() as f64 / unit)
            })?;
        }
    }
    Ok(text)
}
