//! Whether a node suits a pod, in the ways that the scheduler, the DaemonSet controller and the node all judge.

use crate::{
    Object, Requirement, condition_is_true,
    core::{Node, NodeSelector, NodeSelectorTerm, PodSpec, Taint},
};

impl Node {
    pub fn is_ready(&self) -> bool {
        condition_is_true(self.status().conditions(), "Ready")
    }
}

impl NodeSelectorTerm {
    /// An empty term matches no node.
    pub fn matches(&self, node: &Node) -> bool {
        let (labels, fields) = (self.match_expressions(), self.match_fields());
        !(labels.is_empty() && fields.is_empty())
            && labels.iter().all(|label| Requirement::from_expression(label).accepts(node.labels().get(label.key())))
            && fields.iter().all(|field| {
                Requirement::from_expression(field).accepts((field.key() == "metadata.name").then(|| node.name()))
            })
    }
}

impl NodeSelector {
    pub fn matches(&self, node: &Node) -> bool {
        self.node_selector_terms().iter().any(|term| term.matches(node))
    }
}

impl PodSpec {
    pub fn required_node_affinity(&self) -> Option<&NodeSelector> {
        self.affinity()?.node_affinity()?.required_during_scheduling_ignored_during_execution()
    }

    /// Whether the node meets `nodeSelector` and the required node affinity.
    pub fn selects(&self, node: &Node) -> bool {
        self.node_selector().iter().all(|(key, value)| node.labels().get(key) == Some(value))
            && self.required_node_affinity().is_none_or(|required| required.matches(node))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations().iter().any(|toleration| toleration.tolerates(taint))
    }

    /// The node's first taint that keeps this pod from being scheduled there.
    pub fn repelling_taint<'a>(&self, node: &'a Node) -> Option<&'a Taint> {
        node.spec().taints().iter().find(|taint| taint.effect() != "PreferNoSchedule" && !self.tolerates(taint))
    }
}
