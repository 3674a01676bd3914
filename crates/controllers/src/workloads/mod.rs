//! Controllers that make pods.

pub mod deployment;
pub mod replica_set;
