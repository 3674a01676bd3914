//! Emptying a namespace that is being deleted. Pods go first, so that none outlives the policies that confine it.

use std::collections::BTreeMap;

use skeg_api::{
    AnyObject, Object, Request, Resource, Verb,
    core::{Namespace, NamespaceStatus, Pod},
    meta::DeleteOptions,
};
use skeg_client::{Cache, Context, Driver, Key, Plan, found};

use crate::shared::{
    catalog::{Kind, Kinds, Librarian},
    conditions::Condition,
};

const FINALIZER: &str = "kubernetes";

pub fn run(context: &Context, librarian: &mut Librarian) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "namespace-controller");
    let namespaces: Cache<Namespace> = driver.primary();
    let (catalog, queue, watched) = (librarian.catalog.clone(), driver.queue().clone(), namespaces.clone());
    librarian.requeue_on_refresh(&namespaces, &queue);
    librarian.listen(move |_, change| {
        if let Some(object) = change.latest().filter(|_| change.alters(Object::finalizers)) {
            let emptying = watched.get("", object.namespace()).filter(Namespace::is_terminating);
            queue.extend(emptying.as_ref().map(Key::of));
        }
    });
    driver.run(move |key, plan| {
        if let Some(namespace) = namespaces.at(key).filter(Namespace::is_terminating)
            && let Some(kinds) = catalog.kinds()
        {
            decide(plan, &namespace, &kinds);
        }
    })
}

#[derive(Default)]
struct Contents<'a> {
    objects: Vec<(&'a Kind, Vec<AnyObject>)>,
    errors: Vec<String>,
}

fn decide(plan: &mut Plan, namespace: &Namespace, kinds: &Kinds) -> Option<()> {
    if !namespace.spec().finalizers().contains(FINALIZER) {
        if namespace.spec().finalizers().is_empty() && namespace.finalizers().is_empty() {
            plan.delete(namespace);
        }
        return None;
    }
    // A stale cache could be showing an earlier namespace of this name.
    crate::shared::read_live::<Namespace>(plan, "", namespace.name())?.filter(|live| live.uid() == namespace.uid())?;
    let (pods, others): (Vec<&Kind>, Vec<&Kind>) =
        kinds.iter().filter(|kind| kind.is_namespaced).partition(|kind| kind.resource == Pod::ID);
    let mut contents = survey(plan, namespace.name(), &pods)?;
    if contents.objects.is_empty() && contents.errors.is_empty() {
        contents = survey(plan, namespace.name(), &others)?;
    }
    if contents.objects.is_empty() && contents.errors.is_empty() && kinds.failures.is_empty() {
        let mut finalized = namespace.clone();
        finalized.spec_mut().set_finalizers(namespace.spec().finalizers().iter().filter(|name| *name != FINALIZER));
        plan.act(Namespace::ID, namespace, "finalize", Verb::Update(finalized.into()));
        return None;
    }

    let how = DeleteOptions::new().with_propagation_policy("Background");
    for (kind, objects) in &contents.objects {
        let mut standing = objects.iter().filter(|object| !object.is_terminating()).peekable();
        if kind.deletes_collections && standing.peek().is_some() {
            let everything = Verb::DeleteCollection(how.clone());
            plan.regardless().send(Request::new(everything, kind.resource.clone(), namespace.name(), ""), "");
        } else {
            plan.regardless();
            for object in standing {
                plan.delete_with(kind.resource.clone(), object, how.clone());
            }
        }
    }
    contents.errors.extend(plan.last_failure.as_ref().map(|failure| failure.error.message.clone()));
    // Conditions name what is in the way, and objects that are only now being deleted are not.
    if plan.actions().next().is_none() || !contents.errors.is_empty() {
        let status = report(plan, namespace, &contents, &kinds.failures);
        plan.regardless().set_status(namespace, status);
    }
    // What only the server showed may go without an event.
    plan.retry();
    Some(())
}

/// A cache is believed when it shows objects. That there are none, only the server can say.
fn survey<'a>(plan: &mut Plan, namespace: &str, kinds: &[&'a Kind]) -> Option<Contents<'a>> {
    let look = |kind: &&'a Kind| {
        let cached = kind.cache.as_ref().map(|cache| cache.in_namespace(namespace)).filter(|all| !all.is_empty());
        let objects = cached.map(Ok).or_else(|| {
            let list = found(plan.read(Request::new(Verb::List, kind.resource.clone(), namespace, ""))?);
            Some(list.map(|list| AnyObject::slice(list.unwrap_or_default()["items"].items()).to_vec()))
        });
        (*kind, objects)
    };
    let mut contents = Contents::default();
    for (kind, objects) in kinds.iter().map(look).collect::<Vec<_>>() {
        match objects? {
            Ok(objects) if objects.is_empty() => {}
            Ok(objects) => contents.objects.push((kind, objects)),
            Err(error) => contents.errors.push(error.message),
        }
    }
    Some(contents)
}

fn report(plan: &Plan, namespace: &Namespace, contents: &Contents, undiscovered: &[String]) -> NamespaceStatus {
    let mut finalizers = BTreeMap::<&str, usize>::new();
    let objects = contents.objects.iter().flat_map(|(_, objects)| objects);
    objects.flat_map(|object| object.finalizers().iter()).for_each(|name| *finalizers.entry(name).or_default() += 1);
    let finalizers: Vec<_> =
        finalizers.iter().map(|(name, count)| format!("{name} in {count} resource instances")).collect();
    let remaining: Vec<_> = (contents.objects.iter())
        .map(|(Kind { resource, .. }, all)| {
            format!("{}.{} has {} resource instances", resource.plural, resource.group, all.len())
        })
        .collect();

    let mut status = namespace.status().clone().with_phase("Terminating");
    let mut judge =
        |kind, problems: &[String], (bad_reason, preamble): (&str, &str), (good_reason, all_well): (&str, &str)| {
            let message = format!("{preamble}: {}", problems.join(", "));
            let (reason, message) = if problems.is_empty() { (good_reason, all_well) } else { (bad_reason, &*message) };
            Condition::new(kind, !problems.is_empty(), reason, message).set(&mut status, plan.now);
        };
    judge(
        "NamespaceDeletionDiscoveryFailure",
        undiscovered,
        ("DiscoveryFailed", "Discovery failed for some groups"),
        ("ResourcesDiscovered", "All resources successfully discovered"),
    );
    judge(
        "NamespaceDeletionGroupVersionParsingFailure",
        &[],
        ("", ""),
        ("ParsedGroupVersions", "All legacy kube types successfully parsed"),
    );
    judge(
        "NamespaceDeletionContentFailure",
        &contents.errors,
        ("ContentDeletionFailed", "Failed to delete all resource types"),
        ("ContentDeleted", "All content successfully deleted, may be waiting on finalization"),
    );
    judge(
        "NamespaceContentRemaining",
        &remaining,
        ("SomeResourcesRemain", "Some resources are remaining"),
        ("ContentRemoved", "All content successfully removed"),
    );
    judge(
        "NamespaceFinalizersRemaining",
        &finalizers,
        ("SomeFinalizersRemain", "Some content in the namespace has finalizers remaining"),
        ("ContentHasNoFinalizers", "All content-preserving finalizers finished"),
    );
    status
}
