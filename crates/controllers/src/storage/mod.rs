//! Claims and volumes: binding, protection, and the `local-storage` add-on.

pub mod binder;
pub mod ephemeral;
pub mod folders;
pub mod local;
pub mod protection;

use skeg_api::{Object, core::Pod};
use skeg_client::{Index, Key};

/// Pods, by namespace and the name of each claim that they use.
const BY_CLAIM: Index = Index {
    name: "claims",
    terms: |pod, emit| Pod::of(pod).claims().for_each(|claim| emit(&[Pod::of(pod).namespace(), &claim])),
};

fn claim_keys(pod: &Pod) -> impl Iterator<Item = Key> {
    pod.claims().map(|claim| Key::new(pod.namespace(), &claim))
}
