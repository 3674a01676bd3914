//! Filtering and scoring for one shape. What it learns of a node holds for the next pod, until that node changes.

use std::sync::Arc;

use skeg_api::core::Node;

use crate::{
    cluster::{Cluster, Host},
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
}

#[derive(Clone, Default)]
pub struct Assessment {
    version: u64,
    refusal: Option<Refusal>,
    merit: Merit,
    pub counts: Counts,
}

/// Every node's answer, when each was no.
pub struct Deadlock {
    pub refusals: Vec<(usize, Refusal)>,
    pub totals: Box<Totals>,
}

impl Ranking {
    pub fn new(shape: Arc<Shape>, observed: &Observed) -> Self {
        Self { rules: Rules::new(shape.clone(), observed), shape, assessments: Vec::new() }
    }

    /// The slot of the best node, which is the nominated one if that will do.
    pub fn choose(
        &mut self,
        cluster: &Cluster,
        observed: &Observed,
        needs: &Needs,
        nominated: Option<&Host>,
        random: &mut fastrand::Rng,
    ) -> Result<usize, Deadlock> {
        self.refresh(cluster, observed);
        let totals = self.rules.total(self.assessments.iter().map(|assessment| &assessment.counts));
        let verdict = |node: &Node, host: &Host, assessment: &Assessment| {
            if !needs.is_empty() {
                needs.meet(node, host, &[], observed)?;
            }
            self.rules.check(node, &assessment.counts, &totals, observed)
        };
        let nodes = || {
            let slots = cluster.hosts.iter().zip(&self.assessments).enumerate();
            slots.filter_map(|(slot, (host, assessment))| Some((slot, host.node.as_ref()?, host, assessment)))
        };
        let feasible: Vec<_> = nodes()
            .filter(|(_, node, host, assessment)| {
                assessment.refusal.is_none() && verdict(node, host, assessment).is_ok()
            })
            .collect();
        if let Some((slot, ..)) =
            nominated.and_then(|wanted| feasible.iter().find(|one| one.2.version == wanted.version))
        {
            return Ok(*slot);
        }
        let weights = self.rules.spread_weights(feasible.iter().map(|(.., assessment)| &assessment.counts));
        let candidates = feasible.iter().map(|(slot, node, _, Assessment { merit, counts, .. })| Candidate {
            slot: *slot,
            merit: *merit,
            crowding: self.rules.crowding(counts, &totals, &weights),
            attraction: self.rules.attraction(node, counts, &totals),
        });
        if let Some(slot) = scores::best(&candidates.collect::<Vec<_>>(), random) {
            return Ok(slot);
        }
        let refusals = nodes().filter_map(|(slot, node, host, assessment)| {
            Some((slot, assessment.refusal.clone().or_else(|| verdict(node, host, assessment).err())?))
        });
        Err(Deadlock { refusals: refusals.collect(), totals: totals.into() })
    }

    fn refresh(&mut self, cluster: &Cluster, observed: &Observed) {
        self.assessments.resize_with(cluster.hosts.len(), Assessment::default);
        for (assessment, host) in self.assessments.iter_mut().zip(&cluster.hosts) {
            if assessment.version == host.version {
                continue;
            }
            *assessment = Assessment { version: host.version, ..Assessment::default() };
            if let Some(node) = &host.node {
                assessment.counts = self.rules.count(node, &host.load, observed);
                match filters::check(&self.shape, node, host, &host.load) {
                    Ok(()) => assessment.merit = scores::merit(&self.shape, node, host, cluster),
                    Err(refusal) => assessment.refusal = Some(refusal),
                }
            }
        }
    }
}
