//! Keeps each ResourceQuota's usage true to what exists. Admission raises it; only this lowers it.

use jiff::SignedDuration;
use skeg_api::{
    AnyObject, Object, Request, Resource, Time, Verb,
    core::{Pod, ResourceQuota, ResourceQuotaStatus},
    pod::Amounts,
    quota,
};
use skeg_client::{Cache, Context, Driver, Key, Plan};

use crate::shared::{
    Memory, after,
    catalog::{Kinds, Librarian},
    has_come,
};

/// Admission charges for an object before it exists. So usage is lowered only once the quota has lain untouched this
/// long, by when such objects have reached the caches.
const SETTLING: SignedDuration = SignedDuration::from_millis(200);

pub fn run(context: &Context, librarian: &mut Librarian) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "resourcequota-controller");
    let quotas: Cache<ResourceQuota> = driver.primary();
    let (catalog, queue, watched, clock) =
        (librarian.catalog.clone(), driver.queue().clone(), quotas.clone(), context.clock);
    librarian.requeue_on_refresh(&quotas, &queue);
    librarian.listen(move |kind, change| {
        for quota in change.latest().map(|object| watched.in_namespace(object.namespace())).unwrap_or_default() {
            let now = clock.now();
            if change
                .alters(|object| (quota::charge(&quota, &kind.resource, object.raw(), now), object.is_terminating()))
            {
                queue.push(Key::of(&quota));
            }
        }
    });
    let last_change = Memory::<(u64, Time)>::default();
    driver.run(move |key, plan| {
        let seen = last_change.recall(key);
        let (Some(quota), Some(kinds)) = (quotas.at(key), catalog.kinds()) else { return };
        let seen = seen.filter(|(revision, _)| *revision == quota.revision()).unwrap_or((quota.revision(), plan.now));
        last_change.keep(key, seen);
        let Some(mut used) = measure(plan, &quota, &kinds) else { return };
        for (name, amount) in &mut used {
            let charged = quota.status().used().get(name).unwrap_or_default();
            if *amount == charged || *amount < charged && !has_come(plan, seen.1 + SETTLING) {
                *amount = charged;
            }
        }
        let status = ResourceQuotaStatus::new().with_hard(quota.spec().hard().clone());
        plan.set_status(&quota, status.with_used(used.into_iter().collect()));
    })
}

fn measure(plan: &mut Plan, quota: &ResourceQuota, kinds: &Kinds) -> Option<Amounts> {
    let mut used = Amounts::new();
    for kind in kinds.iter().filter(|kind| kind.is_namespaced) {
        let charged = Some((&*kind.resource.group, &*kind.resource.plural));
        let names: Vec<&str> =
            quota.spec().hard().keys().filter(|name| quota::charged_resource(name) == charged).collect();
        if names.is_empty() {
            continue;
        }
        used.extend(names.into_iter().map(|name| (name.into(), Default::default())));
        let objects = match kind.cache.as_ref().filter(|cache| cache.is_synced()) {
            Some(cache) => cache.in_namespace(quota.namespace()),
            None => {
                plan.retry();
                let list = plan.read(Request::new(Verb::List, kind.resource.clone(), quota.namespace(), ""))?.ok()?;
                AnyObject::slice(list["items"].items()).to_vec()
            }
        };
        for object in objects {
            if let Some(released) = quota::released_at(object.cast()).filter(|_| kind.resource == Pod::ID) {
                has_come(plan, after(released, 1));
            }
            for (name, amount) in quota::charge(quota, &kind.resource, object.raw(), plan.now) {
                *used.entry(name).or_default() += amount;
            }
        }
    }
    Some(used)
}
