//! Filtering and scoring for one shape. What it learns of a node holds for the next pod, until that node changes.

use std::sync::Arc;

use crate::{
    cluster::Cluster,
    filters,
    observed::Observed,
    refusal::Refusal,
    scores::{self, Candidate, Merit},
    shape::Shape,
    topology::{Counts, Rules, Totals},
    volumes::Needs,
};

pub struct Ranking {
    pub shape: Arc<Shape>,
    pub rules: Rules,
    /// By slot, as the cluster's hosts are.
    pub assessments: Vec<Assessment>,
    pub totals: Totals,
    /// The cluster's layout when the totals were last made from nothing.
    layout: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Assessment {
    version: u64,
    refusal: Option<Refusal>,
    merit: Merit,
    pub counts: Counts,
}

/// Each node's slot and answer, when every one was no.
pub type Refusals = Vec<(usize, Refusal)>;

/// As upstream: all of up to 100 nodes, and of more a share that falls from a half to a twentieth.
fn enough_candidates(nodes: usize) -> usize {
    (nodes * 50_usize.saturating_sub(nodes / 125).max(5) / 100).max(100)
}

impl Ranking {
    pub fn new(shape: Arc<Shape>, observed: &Observed) -> Self {
        let rules = Rules::new(shape.clone(), observed);
        Self { totals: rules.no_totals(), rules, shape, assessments: Vec::new(), layout: None }
    }

    /// The slot of the best node, which is the nominated one if that will do.
    pub fn choose(
        &mut self,
        cluster: &Cluster,
        observed: &Observed,
        needs: &Needs,
        nominated: Option<usize>,
        random: &mut fastrand::Rng,
    ) -> Result<usize, Refusals> {
        self.refresh(cluster, observed);
        let Self { rules, assessments, totals, .. } = &*self;
        let later_refusal = |slot: usize| {
            let (host, node) = (&cluster.hosts[slot], cluster.hosts[slot].node.as_ref()?);
            let of_volumes = if needs.is_empty() { None } else { needs.meet(node, host, &[], observed).err() };
            of_volumes.or_else(|| rules.check(node, &assessments[slot].counts, totals, observed).err())
        };
        let fits = |slot: &usize| {
            cluster.hosts[*slot].node.is_some()
                && assessments[*slot].refusal.is_none()
                && later_refusal(*slot).is_none()
        };
        if let Some(slot) = nominated.filter(fits) {
            return Ok(slot);
        }
        let start = random.usize(..=assessments.len());
        let slots = (start..assessments.len()).chain(0..start);
        let feasible: Vec<usize> = slots.clone().filter(fits).take(enough_candidates(cluster.node_count)).collect();
        let weights = rules.spread_weights(feasible.iter().map(|slot| &assessments[*slot].counts));
        let candidates = feasible.iter().filter_map(|slot| {
            let Assessment { merit, counts, .. } = &assessments[*slot];
            Some(Candidate {
                slot: *slot,
                merit: *merit,
                crowding: rules.crowding(counts, totals, &weights),
                attraction: rules.attraction(cluster.hosts[*slot].node.as_ref()?, counts, totals),
            })
        });
        let refusal = |slot: usize| Some((slot, assessments[slot].refusal.clone().or_else(|| later_refusal(slot))?));
        scores::best(&candidates.collect::<Vec<_>>(), random).ok_or_else(|| slots.filter_map(refusal).collect())
    }

    fn refresh(&mut self, cluster: &Cluster, observed: &Observed) {
        self.assessments.resize_with(cluster.hosts.len(), Assessment::default);
        // Taking a node's counts away cannot tell that its domain has gone.
        let is_from_nothing = self.layout.replace(cluster.layout) != Some(cluster.layout);
        if is_from_nothing {
            self.totals = self.rules.no_totals();
        }
        for (assessment, host) in self.assessments.iter_mut().zip(&cluster.hosts) {
            let is_stale = assessment.version != host.version;
            if is_stale {
                let old = std::mem::replace(assessment, Assessment { version: host.version, ..Assessment::default() });
                if !is_from_nothing {
                    self.rules.add(&mut self.totals, &old.counts, -1);
                }
                if let Some(node) = &host.node {
                    assessment.counts = self.rules.count(node, &host.load, observed);
                    match filters::check(&self.shape, node, host, &host.load) {
                        Ok(()) => assessment.merit = scores::merit(&self.shape, node, host, cluster),
                        Err(refusal) => assessment.refusal = Some(refusal),
                    }
                }
            }
            if is_stale || is_from_nothing {
                self.rules.add(&mut self.totals, &assessment.counts, 1);
            }
        }
        self.rules.find_floors(&mut self.totals);
    }
}
