//! Everything that follows from a kind's shape alone: decoding, protobuf, patches and field ownership.
//!
//! A built-in kind's [`Shape`] comes from the schema table and a custom resource's from its CRD. Nothing here knows
//! which it has.

#![forbid(unsafe_code)]

pub mod builtin;
mod conform;
pub mod jsonpath;
pub mod ownership;
pub mod patch;
mod path;
pub mod protobuf;
mod shape;
#[cfg(test)]
mod testing;
pub mod yaml;

pub use conform::{Conformed, DecodeError, Defaulter, Defaults, conform, exceeds_nesting, zero};
pub use path::Path;
pub use shape::{Field, ListKind, ListShape, ObjectShape, PatchRule, Presence, Shape};

/// How deep an object may nest. The deepest CRDs in common use reach about 40.
pub const MAX_NESTING: usize = 100;
