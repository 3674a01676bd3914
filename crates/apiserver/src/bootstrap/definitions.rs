//! The life of a CustomResourceDefinition: its names are accepted, it is established, and at the end it is emptied.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use skeg_api::{
    ApiResult, Object, Reason, Request, Resource, Text, Value, Verb,
    apiextensions::CustomResourceDefinition as Definition, apiregistration::APIService, condition_is_true, value,
};
use tokio::task::{AbortHandle, JoinSet};

use super::{RETRY, objects::local_api_service};
use crate::{
    cache::{Filter, Watcher},
    errors,
    pipeline::{CUSTOM_CLEANUP, set_condition},
    registry::{custom_resource, identify},
    server::Core,
};

const AUTOMANAGED: &str = "kube-aggregator.kubernetes.io/automanaged";

/// What has been done about each definition, by its name.
#[derive(Default)]
struct Progress {
    served_as: HashMap<Text, u64>,
    emptying: HashMap<Text, AbortHandle>,
    tasks: JoinSet<()>,
}

pub async fn establish(core: Arc<Core>) {
    let (core, progress) = (&core, &parking_lot::Mutex::new(Progress::default()));
    super::follow(core.cache.of::<Definition>(), async |(_, changed)| {
        let changed = Definition::of(&changed.value);
        progress.lock().note(core, changed);
        // A name that one gives up may be what another is waiting for.
        let group = changed.spec().group();
        for definition in of_group(core, group) {
            accept_names(core, &definition)
                .await
                .or_else(|error| if error.code == 404 || error.code == 409 { Ok(()) } else { Err(error) })?;
        }
        register_versions(core, group).await
    })
    .await;
}

fn of_group(core: &Core, group: &str) -> Vec<Definition> {
    core.cache.all::<Definition>("").into_iter().filter(|definition| definition.spec().group() == group).collect()
}

impl Progress {
    fn note(&mut self, core: &Arc<Core>, changed: &Definition) {
        let (name, current) = (Text::from(changed.name()), core.cache.get::<Definition>("", changed.name()));
        let id = current
            .as_ref()
            .filter(|definition| {
                condition_is_true(definition.status().conditions(), "Established") && !definition.is_terminating()
            })
            .map(identify);
        let is_emptying = current.as_ref().is_some_and(Object::is_terminating);
        // Open watches hold the old schema. Those of a definition that is being emptied hear the deletions first.
        if !is_emptying && self.served_as.get(&name).is_some_and(|known| Some(*known) != id) {
            core.cache.collection(changed.spec().group(), changed.spec().names().plural()).close_watches();
            self.served_as.remove(&name);
        }
        self.served_as.extend(id.map(|id| (name.clone(), id)));

        match current.filter(|definition| definition.finalizers().contains(CUSTOM_CLEANUP) && is_emptying) {
            Some(definition) => {
                self.emptying.entry(name).or_insert_with(|| self.tasks.spawn(empty(core.clone(), definition)));
            }
            None => self.emptying.remove(&name).into_iter().for_each(|task| task.abort()),
        }
        while self.tasks.try_join_next().is_some() {}
    }
}

async fn accept_names(core: &Core, definition: &Definition) -> ApiResult<()> {
    let (spec, now, mut updated) = (definition.spec(), core.now(), definition.raw().clone());
    let mut others = of_group(core, spec.group());
    others.retain(|other| other.name() != definition.name());
    let is_taken = |keys: &[&str], name: &str| {
        let accepted =
            others.iter().flat_map(|other| keys.iter().map(|key| &other.status().accepted_names().raw()[*key]));
        accepted.flat_map(|names| names.as_str().into_iter().chain(names.strs())).any(|taken| taken == name)
    };
    let (resources, kinds): (&[&str], &[&str]) = (&["plural", "singular", "shortNames"], &["kind", "listKind"]);
    let mut verdict =
        value!({"type": "NamesAccepted", "status": "True", "reason": "NoConflicts", "message": "no conflicts found"});
    let claims = [
        ("plural", "Plural", resources),
        ("singular", "Singular", resources),
        ("shortNames", "ShortNames", resources),
        ("kind", "Kind", kinds),
        ("listKind", "ListKind", kinds),
        ("categories", "", &[]),
    ];
    for (key, label, rivals) in claims {
        let wanted = &spec.names().raw()[key];
        let is_builtin = |name| key == "plural" && core.is_builtin(spec.group(), name);
        match wanted.as_str().into_iter().chain(wanted.strs()).find(|name| is_taken(rivals, name) || is_builtin(name)) {
            Some(name) => {
                verdict = value!({"type": "NamesAccepted", "status": "False", "reason": format!("{label}Conflict"), "message": format!("{name:?} is already in use")})
            }
            None => updated["status"]["acceptedNames"].set(key, wanted),
        }
    }
    let established = if verdict["status"] == "True"
        || condition_is_true(definition.status().conditions(), "Established")
    {
        value!({"type": "Established", "status": "True", "reason": "InitialNamesAccepted", "message": "the initial names have been accepted"})
    } else {
        value!({"type": "Established", "status": "False", "reason": "NotAccepted", "message": "not all names are accepted"})
    };
    let approval = definition.annotations().get("api-approved.kubernetes.io").map(|approval| {
        let (status, reason) = if approval.starts_with("unapproved") { ("False", "UnapprovedAnnotation") } else { ("True", "ApprovedAnnotation") };
        value!({"type": "KubernetesAPIApprovalPolicyConformant", "status": status, "reason": reason, "message": approval})
    });
    approval
        .into_iter()
        .chain([verdict, established])
        .for_each(|condition| set_condition(&mut updated, condition, now));
    if updated != *definition.raw() {
        core.request(Request::new(Verb::Update(updated), Definition::ID, "", definition.name()).subresource("status"))
            .await?;
    }
    Ok(())
}

/// Keeps an APIService for each version that the group's definitions serve.
async fn register_versions(core: &Core, group: &str) -> ApiResult<()> {
    let definitions = of_group(core, group);
    let served: BTreeSet<_> = definitions
        .iter()
        .flat_map(|definition| definition.spec().versions())
        .filter(|version| version.served())
        .map(|version| version.name())
        .collect();
    for version in &served {
        core.create_if_missing(local_api_service(&format!("{group}/{version}"), 1000, "true")).await?;
    }
    for service in core.cache.all::<APIService>("") {
        if service.spec().group() == group
            && service.labels().get(AUTOMANAGED) == Some("true")
            && !served.contains(service.spec().version())
        {
            core.request(Request::new(Verb::Delete(Default::default()), APIService::ID, "", service.name())).await?;
        }
    }
    Ok(())
}

async fn empty(core: Arc<Core>, definition: Definition) {
    while let Err(error) = try_to_empty(&core, &definition).await {
        tracing::warn!("cannot delete the objects of {}: {error}", definition.name());
        tokio::time::sleep(5 * RETRY).await;
    }
}

async fn try_to_empty(core: &Core, definition: &Definition) -> ApiResult<()> {
    let call = core.own_call(Request::new(Verb::Get, Definition::ID, "", definition.name()))?;
    if !core.is_builtin(definition.spec().group(), definition.spec().names().plural()) {
        let resource = Arc::new(custom_resource(definition, &core.cache).ok_or_else(errors::no_such_route)?);
        let mut watcher = Watcher::new(&resource.collection, Filter::default(), None, false)?;
        core.execute(&call.redirect(Verb::DeleteCollection(Default::default()), resource.clone(), "", "")).await?;
        while resource.collection.len() > 0 {
            // One that was being created as the deletion began has to be deleted too.
            if watcher.next().await.transpose()?.is_none_or(|(event_type, _)| event_type == "ADDED") {
                return Err(errors::conflict(&resource.id, "", "more objects have appeared"));
            }
        }
    }
    let release = |definition: &mut Value| {
        definition["metadata"]["finalizers"].list_mut().retain(|finalizer| *finalizer != CUSTOM_CLEANUP);
        Ok(())
    };
    core.amend(&call, release)
        .await
        .map(drop)
        .or_else(|error| if error.is(Reason::NotFound) { Ok(()) } else { Err(error) })
}
