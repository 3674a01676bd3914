//! Why a node cannot take a pod, in the words that node autoscalers and people know from upstream.

use std::collections::BTreeMap;

use skeg_api::Text;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub reasons: Vec<Text>,
    /// Whether removing other pods could lift it.
    pub is_curable: bool,
}

impl Refusal {
    pub fn lasting(reason: impl Into<Text>) -> Self {
        Self { reasons: vec![reason.into()], is_curable: false }
    }

    pub fn curable(reason: &'static str) -> Self {
        Self { reasons: vec![Text::new_static(reason)], is_curable: true }
    }
}

/// `0/3 nodes are available: 1 Insufficient cpu, 2 Too many pods.`
pub fn summary<'a>(nodes: usize, reasons: impl Iterator<Item = &'a str>) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    reasons.for_each(|reason| *counts.entry(reason).or_default() += 1);
    let mut parts: Vec<String> = counts.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
    parts.sort();
    format!("0/{nodes} nodes are available: {}.", parts.join(", "))
}
