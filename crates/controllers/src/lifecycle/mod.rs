//! Controllers that clear away what has ended or been lost.

pub mod events;
pub mod garbage;
pub mod namespaces;
pub mod nodes;
pub mod pod_gc;
pub mod taint_eviction;
