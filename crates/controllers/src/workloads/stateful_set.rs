//! StatefulSets: pods with lasting names and claims. The name is the lock: the server holds at most one pod of each.

use std::collections::{BTreeMap, BTreeSet};

use skeg_api::{
    Object, Resource, Selector,
    apps::{ControllerRevision, StatefulSet},
    core::{PersistentVolumeClaim, Pod},
    meta::OwnerReference,
    value,
};
use skeg_client::{Action, Cache, Change, Context, Driver, Key, Plan};

use crate::shared::{
    Cooldown, Memory, count,
    history::{History, REVISION_LABEL, template_of},
    ownership::{claim_members, watch_dependents},
    pods,
};

const NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

type Cooldowns = BTreeMap<i64, Cooldown>;

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "statefulset-controller");
    let sets: Cache<StatefulSet> = driver.primary();
    let all_pods: Cache<Pod> = watch_dependents(&mut driver, &sets);
    let revisions: Cache<ControllerRevision> = watch_dependents(&mut driver, &sets);
    // A pod of another owner may hold one of a set's names.
    driver.follow(&all_pods, |change, queue| {
        let gone = change.old.filter(|_| change.new.is_none()).filter(|pod| pod.labels().contains(NAME_LABEL));
        queue.extend(gone.and_then(|pod| Some(Key::new(pod.namespace(), pod.name().rsplit_once('-')?.0))));
    });
    let users = sets.clone();
    let claims = driver.watch(move |change: Change<PersistentVolumeClaim>, queue| {
        if change.alters(|claim| claim.meta().owner_references()) {
            queue.extend(change.latest().iter().flat_map(|claim| users.selecting(*claim)).map(|set| Key::of(&set)));
        }
    });
    let memory = Memory::<Cooldowns>::default();
    driver.run(move |key, plan| {
        let mut cooldowns = memory.recall(key).unwrap_or_default();
        let Some(set) = sets.at(key) else { return };
        if let Some(history) = History::of(plan, &set, &revisions, "controller.kubernetes.io/hash")
            && let Some(members) = claim_members(plan, &set, &all_pods, |pod| ordinal(&set, pod).is_some(), None)
        {
            let members = members.into_iter().filter_map(|pod| Some((ordinal(&set, &pod)?, pod))).collect();
            Members::new(&set, &history, &claims, members).decide(plan, &mut cooldowns);
        }
        cooldowns.retain(|_, cooldown| !cooldown.is_over(plan.now));
        memory.keep(key, cooldowns);
    })
}

fn ordinal(set: &StatefulSet, pod: &Pod) -> Option<i64> {
    let digits = pod.name().strip_prefix(set.name())?.strip_prefix('-')?;
    digits.parse::<u32>().ok().filter(|number| number.to_string() == digits).map(i64::from)
}

struct Members<'a> {
    set: &'a StatefulSet,
    history: &'a History,
    /// The revision that a rollout is moving from.
    current: &'a ControllerRevision,
    claims: &'a Cache<PersistentVolumeClaim>,
    pods: BTreeMap<i64, Pod>,
    wanted: std::ops::Range<i64>,
    /// The lowest ordinal that gets the newest revision.
    partition: i64,
}

impl<'a> Members<'a> {
    fn new(
        set: &'a StatefulSet,
        history: &'a History,
        claims: &'a Cache<PersistentVolumeClaim>,
        pods: BTreeMap<i64, Pod>,
    ) -> Self {
        let start = set.spec().ordinals().map_or(0, |ordinals| ordinals.start());
        let held_back =
            set.spec().update_strategy().rolling_update().and_then(|rolling| rolling.partition()).unwrap_or(0);
        let current =
            history.old.iter().find(|old| old.name() == set.status().current_revision()).unwrap_or(&history.newest);
        let wanted = start..start + set.spec().replicas().unwrap_or(1);
        Self { set, history, current, claims, pods, wanted, partition: start + held_back }
    }

    fn decide(&self, plan: &mut Plan, cooldowns: &mut Cooldowns) {
        let (set, newest) = (self.set, self.history.newest.name());
        let available: BTreeSet<i64> = (self.pods.iter())
            .filter(|(_, pod)| pods::is_active(pod) && pods::is_available(plan, pod, set.spec().min_ready_seconds()))
            .map(|(ordinal, _)| *ordinal)
            .collect();
        if !set.is_terminating() {
            self.pods.iter().for_each(|(ordinal, pod)| self.tend(plan, *ordinal, pod));
            self.advance(plan.then(), &available, cooldowns);
        }

        let is_of =
            |revision: &str, pod: &Pod| !pod.is_terminating() && pod.labels().get(REVISION_LABEL) == Some(revision);
        let (total, ready) = (self.pods.len() as i64, count(self.pods.values(), Pod::is_ready));
        let updated = count(self.pods.values(), |pod| is_of(newest, pod));
        let is_complete = [total, ready, updated] == [self.wanted.end - self.wanted.start; 3];
        let current = if is_complete { newest } else { self.current.name() };
        let status = (set.status().clone().with_observed_generation(set.meta().generation()))
            .with_collision_count(set.status().collision_count().unwrap_or(0))
            .with_replicas(total)
            .with_ready_replicas(ready)
            .with_available_replicas(available.len() as i64)
            .with_current_revision(current)
            .with_current_replicas(count(self.pods.values(), |pod| is_of(current, pod)))
            .with_update_revision(newest)
            .with_updated_replicas(updated);
        plan.regardless().set_status(set, status);
        self.history.trim(plan, set.spec().revision_history_limit(), |old| {
            old.name() == self.current.name()
                || self.pods.values().any(|pod| pod.labels().get(REVISION_LABEL) == Some(old.name()))
        });
    }

    /// Creates upward, deletes downward, and then updates downward. In order, it stops at the first pod that is not well.
    fn advance(&self, plan: &mut Plan, available: &BTreeSet<i64>, cooldowns: &mut Cooldowns) {
        let is_ordered = self.set.spec().pod_management_policy() != "Parallel";
        let mut missing = Vec::new();
        let mut is_well = true;
        for ordinal in self.wanted.clone() {
            match self.pods.get(&ordinal) {
                None => missing.push(ordinal),
                Some(pod) if pod.is_finished() && !pod.is_terminating() => {
                    if cooldowns.entry(ordinal).or_default().allows(plan) {
                        self.delete(plan, pod);
                    }
                }
                Some(_) => {}
            }
            is_well &= available.contains(&ordinal);
            if is_ordered && !is_well || missing.len() == pods::BURST {
                break;
            }
        }
        missing.retain(|ordinal| self.provide_claims(plan, *ordinal));
        plan.then();
        for ordinal in missing {
            let pod = self.new_pod(plan, ordinal);
            let name = pod.name().to_owned();
            self.announce(plan.create(pod), "create", &format!("Pod {name}"));
        }
        if is_ordered && !is_well {
            return;
        }

        let surplus: Vec<_> = self.pods.iter().rev().filter(|(ordinal, _)| !self.wanted.contains(ordinal)).collect();
        if let Some(((ordinal, last), others)) = surplus.split_first().filter(|_| is_ordered) {
            let is_first_unwell = || others.iter().all(|(other, _)| available.contains(other));
            if !last.is_terminating() && (available.contains(ordinal) || last.is_finished() || is_first_unwell()) {
                self.delete(plan, last);
            }
            return;
        }
        surplus
            .iter()
            .filter(|(_, pod)| !pod.is_terminating())
            .take(pods::BURST)
            .for_each(|(_, pod)| self.delete(plan, pod));

        if self.set.spec().update_strategy().r#type() == "OnDelete" {
            return;
        }
        // Only one pod is down at a time, so one that is down already takes the turn.
        let mut downward = (self.partition..self.wanted.end).rev();
        let is_outdated = |ordinal: &i64| {
            self.pods.get(ordinal).is_some_and(|pod| {
                pods::is_active(pod) && pod.labels().get(REVISION_LABEL) != Some(self.history.newest.name())
            })
        };
        let next = downward.clone().find(|ordinal| !available.contains(ordinal)).or_else(|| downward.find(is_outdated));
        if let Some(pod) = next.filter(is_outdated).and_then(|ordinal| self.pods.get(&ordinal)) {
            self.delete(plan, pod);
        }
    }

    fn delete(&self, plan: &mut Plan, pod: &Pod) {
        self.announce(pods::remove(plan, pod), "delete", &format!("Pod {}", pod.name()));
    }

    fn announce(&self, action: &mut Action, verb: &str, what: &str) {
        let [success, failure] =
            if verb == "create" { ["SuccessfulCreate", "FailedCreate"] } else { ["SuccessfulDelete", "FailedDelete"] };
        let deed = format!("{verb} {what} in StatefulSet {}", self.set.name());
        action.noting(self.set, success, format!("{deed} successful")).or_warn(
            self.set,
            failure,
            format!("{deed} failed error"),
        );
    }

    fn claim_name(&self, template: &PersistentVolumeClaim, ordinal: i64) -> String {
        format!("{}-{}-{ordinal}", template.name(), self.set.name())
    }

    fn new_pod(&self, plan: &mut Plan, ordinal: i64) -> Pod {
        let revision = if ordinal < self.partition { self.current } else { &self.history.newest };
        let mut pod = pods::from_template(plan, self.set, template_of(revision));
        pod.meta_mut().set_name(format!("{}-{ordinal}", self.set.name()));
        pod.meta_mut().labels_mut().insert(REVISION_LABEL, revision.name());
        let (name, templates) = (pod.name().to_owned(), self.set.spec().volume_claim_templates());
        let claimed = templates.iter().map(|template| {
            value!({"name": template.name(), "persistentVolumeClaim": {"claimName": self.claim_name(template, ordinal)}})
        });
        let others =
            pod.spec().volumes().iter().filter(|volume| templates.iter().all(|one| one.name() != volume.name()));
        let volumes: Vec<_> = claimed.chain(others.map(|volume| volume.raw().clone())).collect();
        pod.spec_mut().set_volumes(volumes);
        pod.spec_mut().set_hostname(name);
        pod.spec_mut().set_subdomain(self.set.spec().service_name());
        identified(&pod, ordinal)
    }

    /// Plans the claims that this ordinal lacks. False if one of them is on its way out, which a new pod must wait for.
    fn provide_claims(&self, plan: &mut Plan, ordinal: i64) -> bool {
        let mut are_usable = true;
        for template in self.set.spec().volume_claim_templates() {
            let name = self.claim_name(template, ordinal);
            if let Some(claim) = self.claims.get(self.set.namespace(), &name) {
                let has_pod_owner = claim.meta().owner_references().iter().any(|owner| self.is_pod(owner, ordinal));
                are_usable &= !claim.is_terminating() && (self.pods.contains_key(&ordinal) || !has_pod_owner);
                continue;
            }
            let mut claim =
                PersistentVolumeClaim::named(self.set.namespace(), &name).with_spec(template.spec().clone());
            let (metadata, selector) =
                (claim.meta_mut(), self.set.spec().selector().map(Selector::from).unwrap_or_default());
            metadata.set_labels(template.labels().iter().chain(selector.fixed_labels()).collect());
            metadata.set_annotations(template.annotations().clone());
            metadata.set_owner_references(self.claim_owner(ordinal));
            self.announce(plan.create(claim), "create", &format!("Claim {name} Pod {}-{ordinal}", self.set.name()));
        }
        are_usable
    }

    fn is_pod(&self, owner: &OwnerReference, ordinal: i64) -> bool {
        owner.kind() == Pod::KIND && owner.name() == format!("{}-{ordinal}", self.set.name())
    }

    /// Whose deletion takes this ordinal's claims with it.
    fn claim_owner(&self, ordinal: i64) -> Option<OwnerReference> {
        let policy = self.set.spec().persistent_volume_claim_retention_policy()?;
        match self.pods.get(&ordinal) {
            Some(pod) if policy.when_scaled() == "Delete" && !self.wanted.contains(&ordinal) => {
                Some(pod.controller_reference())
            }
            _ => (policy.when_deleted() == "Delete").then(|| self.set.controller_reference()),
        }
    }

    /// Keeps an existing pod's labels and claims as they should be.
    fn tend(&self, plan: &mut Plan, ordinal: i64, pod: &Pod) {
        let labelled = identified(pod, ordinal);
        if labelled != *pod {
            plan.patch(pod, "", value!({"metadata": {"labels": labelled.labels()}}));
        }
        if pod.status().phase() == "Pending" && !pod.is_terminating() && self.wanted.contains(&ordinal) {
            self.provide_claims(plan, ordinal);
        }
        for template in self.set.spec().volume_claim_templates() {
            let Some(mut claim) = self.claims.get(self.set.namespace(), &self.claim_name(template, ordinal)) else {
                continue;
            };
            let before = claim.meta().owner_references().to_vec();
            let is_ours = |owner: &OwnerReference| owner.uid() == self.set.uid() || owner.uid() == pod.uid();
            let mut owners: Vec<_> = before.iter().filter(|owner| !is_ours(owner)).cloned().collect();
            if owners.iter().all(|other| other.controller() != Some(true)) {
                owners.extend(self.claim_owner(ordinal));
            }
            if owners.len() != before.len() || owners.iter().any(|owner| !before.contains(owner)) {
                claim.meta_mut().set_owner_references(owners);
                plan.update(claim);
            }
        }
    }
}

fn identified(pod: &Pod, ordinal: i64) -> Pod {
    let mut labelled = pod.clone();
    for (label, text) in [(NAME_LABEL, pod.name()), (INDEX_LABEL, &ordinal.to_string())] {
        labelled.meta_mut().labels_mut().raw_mut().set(label, text);
    }
    labelled
}
