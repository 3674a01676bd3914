//! LimitRanges: default requests and limits, and bounds on them.

use skeg_api::{
    ApiResult, Quantity, Value,
    core::{LimitRange, LimitRangeItem, PersistentVolumeClaim, Pod},
    pod::Amounts,
};

use super::{Admission, Operation};
use crate::server::Core;

fn items(core: &Core, admission: &Admission) -> Vec<LimitRangeItem> {
    core.cache
        .all::<LimitRange>(&admission.call.namespace)
        .iter()
        .flat_map(|range| range.spec().limits())
        .cloned()
        .collect()
}

pub fn add_defaults(core: &Core, admission: &Admission, pod: &mut Value) -> ApiResult<()> {
    if !admission.creates("pods") {
        return Ok(());
    }
    let (items, mut notes) = (items(core, admission), Vec::new());
    for item in items.iter().filter(|item| item.r#type() == "Container") {
        for (list, role) in [("containers", "container"), ("initContainers", "init container")] {
            for container in pod["spec"].get_mut(list).map(Value::items_mut).unwrap_or_default() {
                for (side, defaults, word) in
                    [("requests", "defaultRequest", "request"), ("limits", "default", "limit")]
                {
                    let lacking: Vec<_> = item.raw()[defaults]
                        .entries()
                        .iter()
                        .filter(|(name, _)| container["resources"][side][name.as_str()].is_null())
                        .collect();
                    if !lacking.is_empty() {
                        let names: Vec<_> = lacking.iter().map(|(name, _)| name.as_str()).collect();
                        notes.push(format!("{} {word} for {role} {}", names.join(", "), container["name"].str()));
                        container["resources"][side]
                            .map_mut()
                            .extend(lacking.into_iter().map(|(name, amount)| (name.clone(), amount)));
                    }
                }
            }
        }
    }
    if !notes.is_empty() {
        pod["metadata"]["annotations"]
            .set("kubernetes.io/limit-ranger", format!("LimitRanger plugin set: {}", notes.join("; ")));
    }
    Ok(())
}

pub fn enforce(core: &Core, admission: &Admission, object: &Value) -> ApiResult<()> {
    let is_pod = admission.creates("pods") || admission.updates("pods/resize");
    let is_claim = admission.is("persistentvolumeclaims")
        && admission.operation != Operation::Delete
        && object["spec"]["resources"] != admission.old["spec"]["resources"];
    if !is_pod && !is_claim {
        return Ok(());
    }
    let amounts =
        |list: &skeg_api::MapOf<Quantity>| list.iter().map(|(name, amount)| (name.into(), amount)).collect::<Amounts>();
    let (spec, mut breaches) = (Pod::of(object).spec(), Vec::new());
    for item in items(core, admission) {
        match item.r#type() {
            "Container" if is_pod => {
                for resources in
                    spec.containers().iter().chain(spec.init_containers()).map(|container| container.resources())
                {
                    breaches.extend(check(&item, &amounts(resources.requests()), Some(&amounts(resources.limits()))));
                }
            }
            "Pod" if is_pod => breaches.extend(check(&item, &spec.total_requests(), Some(&spec.total_limits()))),
            "PersistentVolumeClaim" if is_claim => breaches.extend(check(
                &item,
                &amounts(PersistentVolumeClaim::of(object).spec().resources().requests()),
                None,
            )),
            _ => {}
        }
    }
    match &breaches[..] {
        [] => Ok(()),
        [only] => Err(admission.forbid(object, only)),
        several => Err(admission.forbid(object, format!("[{}]", several.join(", ")))),
    }
}

/// A claim has no limits, so its request stands in for them.
fn check(item: &LimitRangeItem, requests: &Amounts, limits: Option<&Amounts>) -> Vec<String> {
    let (unit, mut breaches) = (item.r#type(), Vec::new());
    let (request, limit) = (("request", requests), limits.map_or(("request", requests), |limits| ("limit", limits)));
    // The first side must be given, and the second is checked if it is.
    for (bounds, word, sides, wrong) in [
        (item.min(), "minimum", [request, limit], std::cmp::Ordering::Less),
        (item.max(), "maximum", [limit, request], std::cmp::Ordering::Greater),
    ] {
        for (name, bound) in bounds.iter() {
            let rule = format!("{word} {name} usage per {unit} is {bound}");
            let outside = sides.iter().find_map(|(side, amounts)| {
                Some((side, amounts.get(name).filter(|amount| (**amount).cmp(&bound) == wrong)?))
            });
            match outside {
                _ if !sides[0].1.contains_key(name) => {
                    breaches.push(format!("{rule}.  No {} is specified", sides[0].0))
                }
                Some((side, amount)) => breaches.push(format!("{rule}, but {side} is {amount}")),
                None => {}
            }
        }
    }
    for (name, most) in item.max_limit_request_ratio().iter() {
        let rule = format!("{name} max limit to request ratio per {unit} is {most}");
        match [request, limit]
            .map(|(_, amounts)| amounts.get(name).map(|amount| amount.as_float()).filter(|amount| *amount > 0.0))
        {
            [Some(request), Some(limit)] if limit / request <= most.as_float() => {}
            [Some(request), Some(limit)] => {
                breaches.push(format!("{rule}, but provided ratio is {:.6}", limit / request))
            }
            _ => breaches.push(format!("{rule}, but no request or no limit is specified")),
        }
    }
    breaches
}
