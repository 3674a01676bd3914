//! The tests that look at one node alone.

use skeg_api::{
    Text,
    core::{Node, Taint},
};

use crate::{
    cluster::{Host, Load},
    refusal::Refusal,
    shape::Shape,
};

pub fn check(shape: &Shape, node: &Node, host: &Host, load: &Load) -> Result<(), Refusal> {
    admits(shape, node)?;
    let mut rivals = host.nominees.values().filter(|nominee| nominee.priority >= shape.priority).peekable();
    if rivals.peek().is_none() {
        return has_room(shape, host, load);
    }
    let mut promised = load.clone();
    rivals.for_each(|rival| promised.add(rival, 1));
    has_room(shape, host, &promised)
}

fn admits(shape: &Shape, node: &Node) -> Result<(), Refusal> {
    let cordon = || Taint::new().with_key("node.kubernetes.io/unschedulable").with_effect("NoSchedule");
    if node.spec().unschedulable() && !shape.spec().tolerates(&cordon()) {
        Err(Refusal::lasting(Text::new_static("node(s) were unschedulable")))
    } else if shape.spec().repelling_taint(node).is_some() {
        Err(Refusal::lasting(Text::new_static("node(s) had untolerated taint(s)")))
    } else if !shape.spec().selects(node) {
        Err(Refusal::lasting(Text::new_static("node(s) didn't match Pod's node affinity/selector")))
    } else {
        Ok(())
    }
}

fn has_room(shape: &Shape, host: &Host, load: &Load) -> Result<(), Refusal> {
    if !shape.host_ports.is_empty() && load.shapes.values().any(|(other, _)| shape.clashes_with(other)) {
        return Err(Refusal::curable("node(s) didn't have free ports for the requested pod ports"));
    }
    let mut refusal = Refusal { reasons: Vec::new(), is_curable: true };
    if i128::from(load.pods) >= host.allocatable("pods") {
        refusal.reasons.push("Too many pods".into());
    }
    for (name, wanted) in &shape.requests {
        let (wanted, allocatable) = (i128::from(*wanted), host.allocatable(name));
        if wanted > allocatable - load.requested(name) {
            refusal.reasons.push(format!("Insufficient {name}").into());
            refusal.is_curable &= wanted <= allocatable;
        }
    }
    if refusal.reasons.is_empty() { Ok(()) } else { Err(refusal) }
}
