//! What the cluster must look like once the faults have stopped.

use anyhow::{Result, ensure};
use skeg_api::{
    AnyObject, Object, Options, Request, Resource, Value, Verb,
    apps::{ControllerRevision, ReplicaSet},
    condition_is_true,
    core::{Namespace, Pod},
    discovery::EndpointSlice,
    policy::PodDisruptionBudget,
};
use skeg_client::found;

use crate::{
    ledger::has_live_owner,
    users::User,
    workloads::{NAMESPACE, NODES, Workload},
};

pub async fn check(user: &User) -> Result<()> {
    let client = &user.client;
    if user.has_deleted_namespace {
        ensure!(client.find::<Namespace>("", NAMESPACE).await?.is_none(), "the namespace is still there");
    }
    for resource in [Pod::ID, ReplicaSet::ID, ControllerRevision::ID, EndpointSlice::ID] {
        let list = client.call(Request::new(Verb::List, resource, NAMESPACE, "")).await?;
        for object in AnyObject::slice(list["items"].items()) {
            ensure!(!object.is_terminating() && !user.has_deleted_namespace, "{} is not gone", object.name());
            let is_garbage = object.controller().is_some() && !has_live_owner(client, object).await?;
            ensure!(!is_garbage, "{} was not collected", object.name());
        }
    }
    for workload in &user.workloads {
        let request = Request::new(Verb::Get, workload.main.resource.clone(), NAMESPACE, workload.name);
        if let Some(object) = found(client.call(request).await)? {
            check_workload(user, workload, &object.into()).await?;
        }
    }
    Ok(())
}

async fn check_workload(user: &User, Workload { name, .. }: &Workload, object: &AnyObject) -> Result<()> {
    let (spec, status) = (&object.raw()["spec"], &object.raw()["status"]);
    ensure!(!object.is_terminating(), "{name} is not gone");
    if *name == "batch" {
        return check_job(user, object).await;
    }
    let its = Options { label_selector: format!("app={name}").into(), ..Options::default() };
    let mut pods = user.client.list::<Pod>(NAMESPACE, its).await?;
    pods.retain(|pod| !pod.is_finished());
    let wanted = spec["replicas"].as_int().unwrap_or(NODES);
    let image = |spec: &Value| spec["containers"][0]["image"].text();
    let is_right = |pod: &Pod| pod.is_ready() && image(pod.spec().raw()) == image(&spec["template"]["spec"]);
    ensure!(
        pods.len() as i64 == wanted && pods.iter().all(is_right),
        "{name} lacks {wanted} ready, current pods: {status}"
    );
    let reported = status["availableReplicas"].int() + status["numberAvailable"].int();
    ensure!(
        reported == wanted && status["observedGeneration"].int() == object.meta().generation(),
        "{name} reports {status}"
    );

    if *name == "web" {
        let slices = user.client.list::<EndpointSlice>(NAMESPACE, Options::default()).await?;
        let mut listed: Vec<&str> =
            slices.iter().flat_map(EndpointSlice::endpoints).map(|one| one.raw()["targetRef"]["name"].str()).collect();
        listed.sort_unstable();
        ensure!(listed.iter().copied().eq(pods.iter().map(Object::name)), "the endpoints are {listed:?}");
    }
    if *name == "guarded" {
        let budget = user.client.get::<PodDisruptionBudget>(NAMESPACE, name).await?;
        ensure!(budget.status().disruptions_allowed() == 1, "the budget reports {:?}", budget.status());
    }
    Ok(())
}

async fn check_job(user: &User, job: &AnyObject) -> Result<()> {
    let (completions, status) = (job.raw()["spec"]["completions"].int(), &job.raw()["status"]);
    let is_complete = condition_is_true(AnyObject::slice(status["conditions"].items()), "Complete");
    ensure!(is_complete && status["succeeded"].int() == completions, "the Job reports {status}");
    let ledger = user.ledger.lock().await;
    let ended = |phase: &str| {
        ledger.endings.iter().filter(|((owner, _), how)| owner == job.uid() && *how == phase).count() as i64
    };
    let (truth, counted) = ([ended("Succeeded"), ended("Failed")], [completions, status["failed"].int()]);
    ensure!(
        ledger.has_suspended || truth == counted,
        "pods that succeeded and failed are {truth:?}, but the Job counts {counted:?}"
    );
    Ok(())
}
