//! Making room for a pod by removing the fewest and least important others, within their budgets where possible.

use std::{cmp::Reverse, collections::BTreeMap};

use skeg_api::{Object, Text, Time, core::Pod};
use skeg_client::Key;

use crate::{
    cluster::{Cluster, Load, Resident},
    filters,
    observed::Observed,
    ranking::{Ranking, Refusals},
    refusal::{Refusal, summary},
    topology::Totals,
    volumes::Needs,
};

/// The search ends once it has this many nodes, if one of them breaks no budget.
const ENOUGH_OPTIONS: usize = 100;
pub const NOT_HELPFUL: &str = "Preemption is not helpful for scheduling";

pub struct Eviction {
    pub node: Text,
    /// The most important first.
    pub victims: Vec<Pod>,
    broken_budgets: usize,
}

pub struct Search<'a> {
    pub ranking: &'a Ranking,
    pub cluster: &'a Cluster,
    pub observed: &'a Observed,
    pub needs: &'a Needs,
}

fn priority(pod: &Pod) -> i64 {
    pod.spec().priority().unwrap_or(0)
}

fn importance(pod: &Pod) -> (i64, Reverse<Time>) {
    (priority(pod), Reverse(pod.status().start_time().unwrap_or(Time::MAX)))
}

impl Search<'_> {
    /// The least harmful way, or why there is none.
    pub fn run(&self, refusals: Refusals) -> Result<Eviction, String> {
        let mut totals = self.ranking.totals.clone();
        let (mut options, mut reasons) = (Vec::<Eviction>::new(), Vec::new());
        for (slot, refusal) in refusals {
            if options.len() >= ENOUGH_OPTIONS && options.iter().any(|option| option.broken_budgets == 0) {
                break;
            }
            if !refusal.is_curable {
                reasons.push(Text::new_static(NOT_HELPFUL));
                continue;
            }
            match self.clear(slot, &mut totals) {
                Ok(option) => options.push(option),
                Err(refusal) => reasons.extend(refusal.reasons),
            }
        }
        let harm = |option: &Eviction| {
            // Priorities may be negative, and one more victim must never look like less harm.
            let sum: i64 = option.victims.iter().map(|victim| priority(victim) + (1 << 31)).sum();
            let first = option.victims.first().map(importance);
            (option.broken_budgets, first.map(|(priority, _)| priority), sum, option.victims.len(), first)
        };
        options
            .into_iter()
            .min_by_key(harm)
            .ok_or_else(|| summary(self.cluster.node_count, reasons.iter().map(Text::as_str)))
    }

    /// Takes away every lesser pod, then puts back as many as leave room.
    fn clear(&self, slot: usize, totals: &mut Totals) -> Result<Eviction, Refusal> {
        let (host, Ranking { shape, rules, assessments, .. }) = (&self.cluster.hosts[slot], self.ranking);
        let mut lesser: Vec<&Resident> =
            host.residents.values().filter(|one| one.shape.priority < shape.priority).collect();
        let Some(node) = host.node.as_ref().filter(|_| !lesser.is_empty()) else {
            return Err(Refusal::curable("No preemption victims found for incoming pod"));
        };
        let mut fits = |load: &Load, leaving: &[&Pod]| {
            filters::check(shape, node, host, load)?;
            if !self.needs.is_empty() {
                self.needs.meet(node, host, leaving, self.observed)?;
            }
            let (before, after) = (&assessments[slot].counts, &rules.count(node, load, self.observed));
            rules.add(totals, before, -1);
            rules.add(totals, after, 1);
            let verdict = rules.check(node, after, totals, self.observed);
            rules.add(totals, after, -1);
            rules.add(totals, before, 1);
            verdict
        };
        let mut load = host.load.clone();
        lesser.iter().for_each(|one| load.add(&one.shape, -1));
        let mut leaving: Vec<&Pod> = lesser.iter().map(|one| &one.pod).collect();
        fits(&load, &leaving)?;

        lesser.sort_by_cached_key(|one| Reverse(importance(&one.pod)));
        let mut allowances = BTreeMap::new();
        let mut lesser: Vec<_> =
            lesser.into_iter().map(|one| (self.overdraws(&one.pod, &mut allowances), one)).collect();
        lesser.sort_by_key(|(is_protected, _)| !is_protected);
        let mut broken_budgets = 0;
        for (is_protected, one) in lesser {
            load.add(&one.shape, 1);
            leaving.retain(|pod| !std::ptr::eq(*pod, &one.pod));
            if fits(&load, &leaving).is_err() {
                load.add(&one.shape, -1);
                leaving.push(&one.pod);
                broken_budgets += usize::from(is_protected);
            }
        }
        leaving.sort_by_cached_key(|pod| Reverse(importance(pod)));
        Ok(Eviction { node: node.name().into(), victims: leaving.into_iter().cloned().collect(), broken_budgets })
    }

    /// Charges the pod to its budgets, and says whether any is now overdrawn.
    fn overdraws(&self, pod: &Pod, allowances: &mut BTreeMap<Key, i64>) -> bool {
        let mut is_overdrawn = false;
        for budget in self.observed.budgets.selecting(pod) {
            if !budget.status().disrupted_pods().contains(pod.name()) {
                let left = allowances.entry(Key::of(&budget)).or_insert(budget.status().disruptions_allowed());
                *left -= 1;
                is_overdrawn |= *left < 0;
            }
        }
        is_overdrawn
    }
}
