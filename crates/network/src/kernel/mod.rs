//! Netlink, spoken directly: one kept socket makes a change in a fraction of a millisecond.

pub mod conntrack;
pub mod links;
pub mod netlink;
