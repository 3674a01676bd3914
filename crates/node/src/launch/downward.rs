//! The downward API: a pod's own fields and resources as text.

use anyhow::{Context, Result, bail};
use skeg_api::core::{Pod, ResourceFieldSelector};
use skeg_api::{MapOf, Object, Quantity, Text, Value};

use crate::{Agent, register};

pub fn field(pod: &Pod, path: &str) -> Result<String> {
    let listing = |map: &MapOf<Text>| {
        map.iter().map(|(key, value)| format!("{key}={}", Value::from(value))).collect::<Vec<_>>().join("\n")
    };
    let (path, key) =
        path.strip_suffix("']").and_then(|path| path.split_once("['")).map_or((path, None), |(p, k)| (p, Some(k)));
    Ok(match (path, key) {
        ("metadata.labels", None) => listing(pod.labels()),
        ("metadata.annotations", None) => listing(pod.annotations()),
        ("metadata.labels" | "metadata.annotations", Some(key)) => pod.raw().at(path)[key].str().into(),
        (
            "metadata.name" | "metadata.namespace" | "metadata.uid" | "spec.nodeName" | "spec.serviceAccountName",
            None,
        ) => pod.raw().at(path).str().into(),
        _ => bail!("unsupported fieldPath: {path}"),
    })
}

/// A request or limit in units of the divisor, rounded up. A missing limit is the pod's, or else all that the node offers.
pub fn resource(agent: &Agent, pod: &Pod, own_name: &str, selector: &ResourceFieldSelector) -> Result<String> {
    let name = if selector.container_name().is_empty() { own_name } else { selector.container_name() };
    let container = pod.spec().all_containers().find(|container| container.name() == name);
    let resources = container.with_context(|| format!("container {name:?} not found"))?.resources();
    let set = |amounts: &MapOf<Quantity>, resource| amounts.get(resource).filter(|amount| !amount.is_zero());
    let amount = match selector.resource().split_once('.') {
        Some(("requests", resource)) => resources.requests().get(resource),
        Some(("limits", resource)) => set(resources.limits(), resource)
            .or_else(|| set(pod.spec().resources()?.limits(), resource))
            .or_else(|| register::resources(agent, &Default::default()).1.get(resource)),
        _ => bail!("unsupported container resource: {}", selector.resource()),
    };
    let divisor = selector.divisor().filter(|divisor| !divisor.is_zero()).unwrap_or(Quantity::from_units(1));
    Ok(amount.unwrap_or_default().nanos().unsigned_abs().div_ceil(divisor.nanos().unsigned_abs()).to_string())
}
