//! Which objects a workload controls: adoption, release, and who hears of a change.

use skeg_api::{AnyObject, Object, Resource, Value, View, value};
use skeg_client::{Cache, Change, Driver, Index, Key, Plan, selector_of};

use super::read_live;

/// Objects with no controller, by namespace and by each label.
const ORPHANS: Index = Index {
    name: "orphans",
    terms: |object, emit| {
        if AnyObject::of(object).controller().is_none() {
            emit(&[AnyObject::of(object).namespace()]);
            (Index::LABEL.terms)(object, emit);
        }
    },
};

/// The key of the object's controller, if that is an `Owner`.
pub fn controller_key<Owner: Resource>(object: &impl Object) -> Option<Key> {
    let owner = object.controller().filter(|owner| owner.kind() == Owner::KIND)?;
    Some(Key::new(object.namespace(), owner.name()))
}

pub fn controller_in<Owner: Resource>(owners: &Cache<Owner>, object: &impl Object) -> Option<Owner> {
    owners.at(&controller_key::<Owner>(object)?).filter(|owner| is_controlled_by(object, owner))
}

pub fn is_controlled_by(object: &impl Object, owner: &impl Object) -> bool {
    object.controller().is_some_and(|controller| controller.uid() == owner.uid())
}

pub fn controlled_by<T: Object>(cache: &Cache<T>, owner: &impl Object) -> Vec<T> {
    let mut owned = cache.owned_by(owner.uid());
    owned.retain(|object| is_controlled_by(object, owner) && object.namespace() == owner.namespace());
    owned
}

/// A change to a dependent queues its controller or, if it has none, each owner that could adopt it.
pub fn watch_dependents<Owner: Resource, Tag: 'static>(driver: &mut Driver, owners: &Cache<Owner>) -> Cache<View<Tag>>
where
    View<Tag>: Resource,
{
    let owners = owners.clone();
    driver.watch(move |change: Change<View<Tag>>, queue| {
        queue.extend(change.states().filter_map(controller_key::<Owner>));
        if let Some(orphan) = change.new.filter(|object| object.controller().is_none())
            && change.alters(|object| (object.labels(), object.controller()))
        {
            queue.extend(owners.selecting(orphan).iter().map(Key::of));
        }
    })
}

/// The objects that `owner` controls, once that agrees with its selector. Until then it plans adoptions and releases.
pub fn claim<T: Resource>(plan: &mut Plan, owner: &impl Resource, cache: &Cache<T>) -> Option<Vec<T>> {
    claim_members(plan, owner, cache, |_| true, None)
}

/// [`claim`], where members must pass a further test, and adopted ones get a finalizer.
pub fn claim_members<Owner: Resource, T: Resource>(
    plan: &mut Plan,
    owner: &Owner,
    cache: &Cache<T>,
    is_member: impl Fn(&T) -> bool,
    finalizer: Option<&str>,
) -> Option<Vec<T>> {
    let selector = selector_of(owner.as_ref()).filter(|selector| !selector.is_empty())?;
    let belongs = |object: &T| selector.matches(object.labels()) && is_member(object);
    let (members, strays): (Vec<T>, Vec<T>) = controlled_by(cache, owner).into_iter().partition(belongs);
    if owner.is_terminating() {
        return Some(members);
    }
    let mut orphans = match selector.fixed_labels().last() {
        Some((key, value)) => cache.lookup(ORPHANS, &[owner.namespace(), key, value]),
        None => cache.lookup(ORPHANS, &[owner.namespace()]),
    };
    orphans.retain(|orphan| belongs(orphan) && !orphan.is_terminating());
    if orphans.is_empty() && strays.is_empty() {
        return Some(members);
    }
    // The orphans may be ones that the garbage collector has just freed from this very owner.
    read_live::<Owner>(plan, owner.namespace(), owner.name())?
        .filter(|live| live.uid() == owner.uid() && !live.is_terminating())?;
    for orphan in &orphans {
        let mut metadata = value!({"ownerReferences": [owner.controller_reference()]});
        metadata.set("finalizers", finalizer.map(|finalizer| Value::list_from([finalizer.into()])));
        plan.patch(orphan, "", value!({"metadata": metadata}));
    }
    for stray in &strays {
        plan.patch(stray, "", value!({"metadata": {"ownerReferences": [{"$patch": "delete", "uid": owner.uid()}]}}));
    }
    None
}
