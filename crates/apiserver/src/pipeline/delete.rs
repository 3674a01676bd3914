//! Deletion: at once, or by marking an object that has finalizers or a grace period.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::SignedDuration;
use skeg_api::{
    AnyObject, ApiError, ApiResult, Object, Reason, Request, Resource as _, Time, Value, Verb, View,
    core::{Endpoints, Pod},
    meta::DeleteOptions,
    value,
};
use skeg_kinds::Fault;

use super::{Call, Reply};
use crate::{
    admission::{Admission, Operation},
    cache::{Commit, Stored},
    errors,
    registry::Resource,
    server::Core,
};

const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";
pub const CUSTOM_CLEANUP: &str = "customresourcecleanup.apiextensions.k8s.io";
/// Enough at once for the store to commit them in large groups.
const COLLECTION_CONCURRENCY: usize = 128;
/// A hundred years, which keeps a deadline within the times that can be written.
const MAX_GRACE_SECONDS: i64 = 100 * 365 * 86400;

/// Whether the object was deleted and nothing holds it any longer.
pub(super) fn is_released(resource: &Resource, object: &Value) -> bool {
    let metadata = &object["metadata"];
    metadata["deletionTimestamp"].is_set()
        && metadata["finalizers"].is_zero()
        && metadata["deletionGracePeriodSeconds"].is_zero()
        && (!resource.is("", "namespaces") || object["spec"]["finalizers"].is_zero())
}

impl Core {
    pub(super) async fn delete(&self, call: &Call, options: &DeleteOptions) -> ApiResult<Reply> {
        let (object, is_gone) = self.remove(call, options, true).await?;
        if !is_gone || call.resource.rules.returns_deleted {
            return Ok(Reply::object(object));
        }
        let (id, mut status) = (&call.resource.id, Reply::success());
        status["details"] = value!({"name": call.name, "kind": id.plural, "uid": object.value["metadata"]["uid"]});
        status["details"].set("group", Some(&id.group).filter(|group| !group.is_empty()));
        Ok(Reply::object(Stored::transient(status)))
    }

    pub(super) async fn delete_collection(&self, call: &Call, options: &DeleteOptions) -> ApiResult<Reply> {
        let Reply::List { objects, metadata } = self.list(call).await? else { return Err(errors::wrong_method()) };
        let delete_one = async |object: Arc<Stored>| {
            let one =
                call.redirect(Verb::Delete(options.clone()), call.resource.clone(), object.namespace(), object.name());
            match self.remove(&one, options, true).await {
                Err(error) if !error.is(Reason::NotFound) => Err(error),
                _ => Ok(()),
            }
        };
        stream::iter(objects.clone())
            .map(Ok)
            .try_for_each_concurrent(COLLECTION_CONCURRENCY, |object| Box::pin(delete_one(object)))
            .await?;
        Ok(Reply::List { objects, metadata })
    }

    /// Gives the object as it was left, and whether it is gone.
    pub(super) async fn remove(
        &self,
        call: &Call,
        options: &DeleteOptions,
        is_admitted_here: bool,
    ) -> ApiResult<(Arc<Stored>, bool)> {
        check_options(options)?;
        let resource = &call.resource;
        loop {
            let stored = call.stored()?;
            check_preconditions(call, options, View::of(&stored.value))?;
            if is_admitted_here {
                let current = self.current(call, Some(stored.clone())).await?;
                let admission = Admission::new(call, Operation::Delete, &current.working);
                self.admit_mutating(&admission, &mut Value::Null).await?;
                self.admit_validating(&admission, &Value::Null).await?;
            }

            let marked = mark(resource, &stored.value, options, self.now())?;
            let is_removal = is_released(resource, &marked);
            // An object that was never seen to linger is not shown as marked, except that a pod always is.
            let object = if is_removal && !resource.is("", "pods") { stored.value.clone() } else { marked };
            let left = if call.is_dry_run() || !is_removal && object == stored.value {
                Some(Stored::transient(object))
            } else {
                self.commit(
                    &resource.collection,
                    Commit { object, is_apply: false, replaces: stored.revision, is_removal, held: None },
                )
                .await?
            };
            let Some(left) = left else { continue };
            if is_removal && resource.is("", "services") && !call.is_dry_run() {
                self.delete_endpoints(call).await;
            }
            return Ok((self.present(resource, left).await?, is_removal));
        }
    }

    async fn delete_endpoints(&self, call: &Call) {
        if self.cache.get::<Endpoints>(&call.namespace, &call.name).is_some() {
            let request = Request::new(Verb::Delete(DeleteOptions::new()), Endpoints::ID, &call.namespace, &call.name);
            if let Some(error) = self.request(request).await.err().filter(|error| !error.is(Reason::NotFound)) {
                tracing::warn!("cannot delete the Endpoints of Service {}/{}: {error}", call.namespace, call.name);
            }
        }
    }
}

fn check_options(options: &DeleteOptions) -> ApiResult<()> {
    let refuse = |fault, field, value: &Value, why| Err(errors::bad_option("DeleteOptions", fault, field, value, why));
    let policy = &options.raw()["propagationPolicy"];
    match options.propagation_policy() {
        Some(_) if options.orphan_dependents().is_some() => refuse(
            Fault::Invalid,
            "propagationPolicy",
            policy,
            "orphanDependents and deletionPropagation cannot be both set",
        ),
        _ if options.dry_run().iter().any(|stage| stage != "All") => {
            refuse(Fault::NotSupported, "dryRun", options.dry_run().raw(), "supported values: \"All\"")
        }
        None | Some("Foreground" | "Background" | "Orphan") => Ok(()),
        Some(_) => refuse(
            Fault::NotSupported,
            "propagationPolicy",
            policy,
            "supported values: \"Foreground\", \"Background\", \"Orphan\", \"nil\"",
        ),
    }
}

pub(super) fn check_preconditions(call: &Call, options: &DeleteOptions, object: &AnyObject) -> ApiResult<()> {
    for (key, label) in [("uid", "UID"), ("resourceVersion", "ResourceVersion")] {
        let actual = &object.meta().raw()[key];
        if let Some(wanted) = options.raw()["preconditions"].get(key).filter(|wanted| *wanted != actual) {
            let why = format!(
                "the {label} in the precondition ({}) does not match the {label} in record ({})",
                wanted.str(),
                actual.str()
            );
            return Err(errors::conflict(&call.resource.id, &call.name, why));
        }
    }
    Ok(())
}

/// The object with its deletion written into it.
fn mark(resource: &Resource, object: &Value, options: &DeleteOptions, now: Time) -> ApiResult<Value> {
    let mut marked = AnyObject::from(object.clone());
    let is_first = !marked.is_terminating();
    if !resource.is("", "events") && !resource.is("events.k8s.io", "events") {
        choose_propagation(&mut marked, options, resource.rules.orphans_by_default);
    }
    let grace = if resource.is("", "pods") { grace_period(View::of(object), options) } else { 0 };
    let metadata = marked.meta_mut();
    let previous_grace = metadata.deletion_grace_period_seconds().unwrap_or_default();
    if is_first || grace < previous_grace {
        let extra = SignedDuration::from_secs(grace - if is_first { 0 } else { previous_grace });
        metadata.set_deletion_timestamp(
            metadata.deletion_timestamp().unwrap_or(now).checked_add(extra).map_err(ApiError::bad_request)?,
        );
        if !resource.is("", "namespaces") && !resource.is("apiextensions.k8s.io", "customresourcedefinitions") {
            metadata.set_deletion_grace_period_seconds(grace);
            metadata.set_generation(if metadata.generation() > 0 && is_first {
                metadata.generation() + 1
            } else {
                metadata.generation()
            });
        }
    }

    let mut marked = Value::from(marked);
    if is_first && resource.is("", "namespaces") {
        marked["status"].set("phase", "Terminating");
    }
    if is_first && resource.is("apiextensions.k8s.io", "customresourcedefinitions") {
        marked["metadata"]["finalizers"].list_mut().push(CUSTOM_CLEANUP.into());
        marked["status"]["conditions"].list_mut().push(value!({
            "type": "Terminating", "status": "True", "lastTransitionTime": now,
            "reason": "InstanceDeletionPending", "message": "CustomResourceDefinition marked for deletion; CustomResource deletion will begin soon",
        }));
    }
    Ok(marked)
}

/// Tells the garbage collector what to do with the dependents, by a finalizer.
fn choose_propagation(object: &mut AnyObject, options: &DeleteOptions, orphans_by_default: bool) {
    let existing = [ORPHAN, FOREGROUND].into_iter().find(|name| object.finalizers().contains(name));
    let wanted = match (options.orphan_dependents(), options.propagation_policy()) {
        (Some(true), _) | (_, Some("Orphan")) => Some(ORPHAN),
        (_, Some("Foreground")) => Some(FOREGROUND),
        (None, None) => existing.or((orphans_by_default && !object.is_terminating()).then_some(ORPHAN)),
        _ => None,
    };
    if wanted != existing {
        let kept: Vec<String> =
            object.finalizers().iter().filter(|name| Some(*name) != existing).chain(wanted).map(String::from).collect();
        object.meta_mut().set_finalizers(kept);
    }
}

/// A pod that no node is running has nothing to wait for.
fn grace_period(pod: &Pod, options: &DeleteOptions) -> i64 {
    let standing = pod.meta().deletion_grace_period_seconds().or(pod.spec().termination_grace_period_seconds());
    match options.grace_period_seconds().or(standing).unwrap_or_default() {
        _ if pod.spec().node_name().is_empty() || pod.is_finished() => 0,
        ..0 => 1,
        seconds => seconds.min(MAX_GRACE_SECONDS),
    }
}
