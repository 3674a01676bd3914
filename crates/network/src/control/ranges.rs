//! A pod range for each node that asks for one. A Node that no agent stands behind never asks, and so uses none up.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;
use skeg_api::core::Node;
use skeg_api::{Object, value};
use skeg_client::{Context, Driver, Key, Plan};

/// The agent sets it to the range that the node's pods already use, or to `any`.
pub const REQUEST: &str = "skeg.dev/pod-range";
const NODE_PREFIX_LENGTH: u8 = 24;

fn is_waiting(node: &Node) -> bool {
    node.spec().pod_cidr().is_empty() && node.annotations().contains(REQUEST)
}

pub async fn run(context: &Context, pods: Ipv4Net) {
    let mut driver = Driver::new(context, "pod-ranges");
    let nodes = driver.watch(|change: skeg_client::Change<Node>, queue| {
        let frees_a_range = change.new.is_none() && change.old.is_some_and(|old| !old.spec().pod_cidr().is_empty());
        if frees_a_range || change.new.is_some_and(is_waiting) {
            queue.push(Key::default());
        }
    });
    driver.run(move |_, plan| assign(&nodes.list(), pods, plan)).await;
}

fn assign(nodes: &[Node], pods: Ipv4Net, plan: &mut Plan) {
    let mut taken: BTreeSet<Ipv4Net> = nodes.iter().filter_map(|node| node.spec().pod_cidr().parse().ok()).collect();
    for node in nodes.iter().filter(|node| is_waiting(node)) {
        let all = pods.subnets(NODE_PREFIX_LENGTH).into_iter().flatten();
        let is_free = |range: &Ipv4Net| !taken.iter().any(|used| used.contains(range) || range.contains(used));
        let former = node.annotations().get(REQUEST).and_then(|range| range.parse::<Ipv4Net>().ok());
        match all.clone().filter(|range| Some(*range) == former).chain(all).find(is_free) {
            Some(range) => {
                taken.insert(range);
                plan.patch(node, "", value!({"spec": {"podCIDR": range.to_string(), "podCIDRs": [range.to_string()]}}));
            }
            None => plan.warn(
                node,
                "CIDRNotAvailable",
                format!("Every /{NODE_PREFIX_LENGTH} of {pods} is taken; delete unused Nodes"),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use skeg_api::{Time, Verb};

    use super::*;

    #[test]
    fn only_nodes_that_ask_get_a_range_and_their_former_one_if_it_is_free() {
        let asking = |range: &str| Node::from(value!({"metadata": {"annotations": {"skeg.dev/pod-range": range}}}));
        let holder = Node::from(value!({"spec": {"podCIDR": "10.0.0.0/24"}}));
        let nodes = [Node::new(), holder, asking("10.0.3.0/24"), asking("10.0.0.0/24"), asking("any"), asking("any")];
        let mut plan = Plan::new(Time::UNIX_EPOCH, fastrand::Rng::with_seed(0));
        assign(&nodes, "10.0.0.0/22".parse().unwrap(), &mut plan);
        let given = plan.actions().map(|action| match &action.request.verb {
            Verb::Patch(_, patch) => patch["spec"]["podCIDR"].str(),
            other => panic!("{other:?}"),
        });
        assert_eq!(given.collect::<Vec<_>>(), ["10.0.3.0/24", "10.0.1.0/24", "10.0.2.0/24"]);
    }
}
