//! The ControllerRevisions that record each template of a DaemonSet or a StatefulSet.

use skeg_api::{Object, Resource, Value, apps::ControllerRevision, core::PodTemplateSpec, value};
use skeg_client::{Cache, Key, Plan};

use super::{length, ownership::claim, template_hash};

/// On pods: which revision they are of.
pub const REVISION_LABEL: &str = "controller-revision-hash";
const LONGEST_STEM: usize = 223;

pub struct History {
    /// Oldest first, without the newest.
    pub old: Vec<ControllerRevision>,
    /// That of the owner's present template.
    pub newest: ControllerRevision,
}

pub fn template_of(revision: &ControllerRevision) -> &PodTemplateSpec {
    PodTemplateSpec::of(&revision.data()["spec"]["template"])
}

impl History {
    /// `None` until the present template is recorded as the newest revision, which it then plans.
    pub fn of(
        plan: &mut Plan,
        owner: &impl Resource,
        cache: &Cache<ControllerRevision>,
        hash_label: &str,
    ) -> Option<Self> {
        let mut old = claim(plan, owner, cache)?;
        old.sort_by_key(ControllerRevision::revision);
        let (template, status) = (&owner.as_ref()["spec"]["template"], &owner.as_ref()["status"]);
        // This is the patch that `kubectl rollout undo` applies.
        let mut data: Value = value!({"spec": {"template": template}});
        data["spec"]["template"].set("$patch", "replace");
        let newest = old.iter().rposition(|revision| *revision.data() == data).map(|at| old.remove(at));
        let number = old.last().map_or(0, ControllerRevision::revision).saturating_add(1);
        match newest {
            Some(newest) if newest.revision() >= number || owner.is_terminating() => return Some(Self { old, newest }),
            Some(again) => _ = plan.update(again.with_revision(number)),
            None if owner.is_terminating() => {}
            None => {
                let collisions = status["collisionCount"].as_int();
                let hash = template_hash(template, collisions);
                let stem = &owner.name()[..owner.name().floor_char_boundary(LONGEST_STEM)];
                let mut revision = ControllerRevision::named(owner.namespace(), &format!("{stem}-{hash}"));
                if cache.at(&Key::of(&revision)).is_some() {
                    let mut status = status.clone();
                    status.set("collisionCount", collisions.unwrap_or(0) + 1);
                    plan.set_status(owner, status);
                    return None;
                }
                let metadata = revision.meta_mut();
                metadata.set_labels(PodTemplateSpec::of(template).metadata().labels().clone());
                metadata.labels_mut().insert(hash_label, hash);
                metadata.set_annotations(owner.annotations().clone());
                metadata.set_owner_references([owner.controller_reference()]);
                let revision = revision.with_data(data).with_revision(number);
                plan.create(revision).or_warn(owner, "FailedCreate", "Error creating revision");
            }
        }
        None
    }

    /// Deletes the oldest revisions that nothing uses, down to the limit.
    pub fn trim(&self, plan: &mut Plan, limit: Option<i64>, is_in_use: impl Fn(&ControllerRevision) -> bool) {
        let limit = limit.map_or(usize::MAX, length);
        if self.old.len() > limit {
            let unused: Vec<_> =
                self.old.iter().filter(|revision| !revision.is_terminating() && !is_in_use(revision)).collect();
            for revision in &unused[..unused.len().saturating_sub(limit)] {
                plan.delete(*revision);
            }
        }
    }
}
