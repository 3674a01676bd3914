//! ResourceQuotas. Usage is added to a quota's status before the write, so two writes cannot both take the last unit.
//! The quota controller takes off what is freed, and what a write that then failed had added.

use skeg_api::{
    ApiResult, Object, Quantity, Request, Resource, Value, Verb, View,
    core::{Pod, ResourceQuota},
    pod::Amounts,
    quota,
};

use super::{Admission, Operation};
use crate::server::Core;

pub async fn charge(core: &Core, admission: &Admission<'_>, object: &Value) -> ApiResult<()> {
    let (call, now) = (admission.call, core.now());
    let may_use_more = matches!(admission.operation, Operation::Create | Operation::Update)
        && matches!(call.subresource.as_str(), "" | "resize");
    if !may_use_more || call.is_bootstrap || !call.resource.namespaced {
        return Ok(());
    }
    let mut charges = Vec::new();
    for quota in core
        .cache
        .all::<ResourceQuota>(&call.namespace)
        .into_iter()
        .filter(|quota| quota::is_in_scope(quota, &call.resource.id, object))
    {
        if admission.creates("pods") {
            check_is_bounded(&quota, View::of(object)).map_err(|why| admission.forbid(object, why))?;
        }
        let before = if admission.old.is_set() {
            quota::charge(&quota, &call.resource.id, admission.old, now)
        } else {
            Amounts::new()
        };
        let mut more = quota::charge(&quota, &call.resource.id, object, now);
        more.iter_mut().for_each(|(name, amount)| *amount = *amount - before.get(name).copied().unwrap_or_default());
        more.retain(|_, amount| *amount > Quantity::ZERO);
        charges.extend((!more.is_empty()).then(|| (quota.name().to_owned(), more)));
    }
    if charges.is_empty() {
        return Ok(());
    }

    // In turn, so that a burst of writes does not race for one status. Every quota is tried before any is charged.
    let _turn = core.admission.quota_turn.lock().await;
    for is_trial in [true, false]
        .into_iter()
        .filter(|is_trial| if *is_trial { charges.len() > 1 || call.is_dry_run() } else { !call.is_dry_run() })
    {
        for (name, more) in &charges {
            let mut edit = core.own_call(Request::new(Verb::Get, ResourceQuota::ID, &call.namespace, name))?;
            edit.options.dry_run = is_trial;
            Box::pin(core.amend(&edit, |quota| {
                add_usage(View::of_mut(quota), more).map_err(|why| admission.forbid(object, why))
            }))
            .await?;
        }
    }
    Ok(())
}

/// A quota on CPU or memory can count only containers that say how much they take.
fn check_is_bounded(quota: &ResourceQuota, pod: &Pod) -> Result<(), String> {
    let lacking = quota.spec().hard().keys().filter_map(|name| {
        let (side, resource) = name.split_once('.').unwrap_or(("requests", name));
        let is_given = |resources: &Value| resources[side][resource].is_set();
        let containers = pod.spec().containers().iter().chain(pod.spec().init_containers());
        let silent: Vec<_> = containers
            .filter(|container| !is_given(container.resources().raw()))
            .map(|container| container.name())
            .collect();
        let is_needed = matches!(resource, "cpu" | "memory") && !is_given(&pod.spec().raw()["resources"]);
        (is_needed && !silent.is_empty()).then(|| format!("{name} for: {}", silent.join(",")))
    });
    let lacking = lacking.collect::<Vec<_>>().join("; ");
    if lacking.is_empty() { Ok(()) } else { Err(format!("failed quota: {}: must specify {lacking}", quota.name())) }
}

fn add_usage(quota: &mut ResourceQuota, more: &Amounts) -> Result<(), String> {
    let (mut exceeded, status) = (Vec::new(), quota.status().clone());
    for (name, amount) in more {
        let Some(hard) = status.hard().get(name) else { continue };
        let used = status
            .used()
            .get(name)
            .ok_or_else(|| format!("status unknown for quota: {}, resources: {name}", quota.name()))?;
        exceeded.extend((used + *amount > hard).then_some((name, [*amount, used, hard])));
        quota.status_mut().used_mut().insert(name.clone(), used + *amount);
    }
    let [requested, used, limited] = [0, 1, 2].map(|at| {
        exceeded.iter().map(|(name, amounts)| format!("{name}={}", amounts[at])).collect::<Vec<_>>().join(",")
    });
    if exceeded.is_empty() {
        Ok(())
    } else {
        Err(format!("exceeded quota: {}, requested: {requested}, used: {used}, limited: {limited}", quota.name()))
    }
}
