//! The `metrics.k8s.io` API, answered from the nodes' summaries at the time of asking.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures_util::future::BoxFuture;
use skeg_api::core::{Node, Pod};
use skeg_api::{
    AnyObject, Api, ApiError, ApiResult, Object, Quantity, Reason, Request, Resource, Value, Verb, WatchStream, value,
};

use super::Hub;

pub const GROUP: &str = "metrics.k8s.io";
pub const VERSION: &str = "v1beta1";
const API_VERSION: &str = "metrics.k8s.io/v1beta1";
/// A node that has not answered by then is left out.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn discovery() -> Value {
    let resource = |name: &str, kind: &str, namespaced: bool| value!({"name": name, "singularName": "", "kind": kind, "namespaced": namespaced, "verbs": ["get", "list"]});
    let resources = value!([resource("nodes", "NodeMetrics", false), resource("pods", "PodMetrics", true)]);
    value!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": API_VERSION, "resources": resources})
}

/// The hub's own client, with the metrics API added. An in-process client alone does not reach extensions.
impl Api for Hub {
    fn call(&self, request: Request) -> BoxFuture<'_, ApiResult<Value>> {
        if self.serves_metrics && request.resource.group == GROUP {
            Box::pin(self.metrics(request))
        } else {
            self.client.api().call(request)
        }
    }

    fn watch(&self, request: Request) -> BoxFuture<'_, ApiResult<WatchStream>> {
        self.client.api().watch(request)
    }

    fn get_path<'a>(&'a self, path: &'a str) -> BoxFuture<'a, ApiResult<Value>> {
        self.client.api().get_path(path)
    }
}

fn usage(stats: &Value) -> Value {
    let cpu = Quantity::from_nanos(stats["cpu"]["usageNanoCores"].int().into());
    let memory = Quantity::from_bytes(stats["memory"]["workingSetBytes"].int());
    value!({"cpu": cpu.to_string(), "memory": memory.to_string()})
}

impl Hub {
    /// Answers a get or a list of `nodes` or `pods`.
    pub(super) async fn metrics(&self, request: Request) -> ApiResult<Value> {
        let Request { verb, resource, namespace, name, options, .. } = request;
        let missing = || {
            ApiError::new(Reason::NotFound, format_args!("{resource} {name:?} not found")).about(
                GROUP,
                &resource.plural,
                &name,
            )
        };
        let (of_pods, kind, id) = match resource.plural.as_str() {
            "pods" => (true, "PodMetrics", Pod::ID),
            "nodes" => (false, "NodeMetrics", Node::ID),
            _ => return Err(missing()),
        };
        if !matches!(verb, Verb::Get | Verb::List) {
            return Err(ApiError::new(Reason::MethodNotAllowed, "metrics can only be got and listed"));
        }
        let options = skeg_api::Options {
            label_selector: options.label_selector,
            field_selector: options.field_selector,
            ..Default::default()
        };
        let found = self.client.call(Request::new(verb.clone(), id, &namespace, &name).options(options)).await?;
        let objects =
            AnyObject::slice(if name.is_empty() { found["items"].items() } else { std::slice::from_ref(&found) });
        let node_of =
            |object: &AnyObject| if of_pods { object.raw()["spec"]["nodeName"].text() } else { object.name().into() };

        let (wanted, connected): (BTreeSet<_>, _) = (objects.iter().map(node_of).collect(), self.connected());
        let ask = |node| async move {
            let answer =
                tokio::time::timeout(PATIENCE, self.get_json(node, "/stats/summary?only_cpu_and_memory=true")).await;
            Some((node, answer.ok()?.inspect_err(|error| tracing::debug!("no metrics from {node}: {error}")).ok()?))
        };
        let asks: Vec<_> =
            connected.iter().filter(|node| wanted.contains(*node)).map(|node| ask(node.as_str())).collect();
        let summaries: HashMap<_, _> = futures_util::future::join_all(asks).await.into_iter().flatten().collect();
        let mut by_pod = HashMap::new();
        for (node, summary) in &summaries {
            by_pod.extend(
                summary["pods"]
                    .items()
                    .iter()
                    .map(|pod| ((*node, pod["podRef"]["namespace"].str(), pod["podRef"]["name"].str()), pod)),
            );
        }
        let describe = |object: &AnyObject| {
            let node = node_of(object);
            let summary = summaries.get(node.as_str())?;
            let time = &summary["node"]["cpu"]["time"];
            let mut metadata = value!({"name": object.name(), "creationTimestamp": time});
            ["namespace", "labels"].iter().for_each(|field| metadata.set(field, &object.meta().raw()[*field]));
            let window = format!("{}s", summary["windowMillis"].int() as f64 / 1000.0);
            let mut metrics = value!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "timestamp": time, "window": window});
            if of_pods {
                let containers = by_pod.get(&(node.as_str(), object.namespace(), object.name()))?["containers"].items();
                containers.first()?;
                metrics.set(
                    "containers",
                    containers
                        .iter()
                        .map(|stats| value!({"name": stats["name"], "usage": usage(stats)}))
                        .collect::<Value>(),
                );
            } else {
                metrics.set("usage", usage(&summary["node"]));
            }
            Some(metrics)
        };
        let mut items = objects.iter().filter_map(describe);
        if !name.is_empty() {
            return items.next().ok_or_else(missing);
        }
        Ok(
            value!({"apiVersion": API_VERSION, "kind": format!("{kind}List"), "metadata": {}, "items": items.collect::<Value>()}),
        )
    }
}
