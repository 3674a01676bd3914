//! Custom resources. A CRD's schema gives a custom kind what the table and this crate's functions give a built-in one.

mod constraints;
mod definition;
mod prune;
mod rules;
mod shape;
mod structural;

use std::sync::OnceLock;

pub(crate) use definition::{DEFAULTS, DEFINITION};
use skeg_api::Value;
use skeg_schema::{Conformed, DecodeError, Path, Shape};

use crate::{At, Kind};

const PRESERVE: &str = "x-kubernetes-preserve-unknown-fields";
const EMBEDDED: &str = "x-kubernetes-embedded-resource";
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
const LIST_TYPE: &str = "x-kubernetes-list-type";
const LIST_KEYS: &str = "x-kubernetes-list-map-keys";
const MAP_TYPE: &str = "x-kubernetes-map-type";
const RULES: &str = "x-kubernetes-validations";

/// What every custom kind shares.
pub static CUSTOM: Kind =
    Kind { needs_version: true, status_keeps: &["spec", "metadata"], columns: "Name, Age:date", ..Kind::PLAIN };

/// One version's `openAPIV3Schema`, which is read in place.
pub struct Schema {
    pub root: Value,
    rules: OnceLock<rules::Compiled>,
}

impl Schema {
    pub fn new(root: Value) -> Self {
        Self { root, rules: OnceLock::new() }
    }

    pub fn shape(&self) -> Shape {
        shape::of(&self.root, true)
    }

    /// Drops unknown fields and fills in defaults. Types are left to [`Schema::validate`].
    pub fn conform(&self, object: &Value, known: &Value) -> Result<Conformed, DecodeError> {
        let mut unknown_fields = Vec::new();
        let value = prune::settle(object, known, &self.root, true, &Path::Root, &mut unknown_fields)?;
        Ok(Conformed { value, unknown_fields })
    }

    /// A value that an update leaves as it was is not checked again, so a stricter schema strands no object.
    pub fn validate(&self, root: At) {
        constraints::check(root, &self.root);
        self.rules.get_or_init(|| rules::Compiled::new(&self.root)).check(root, &self.root);
    }
}

/// Whether the node is a whole object, with `apiVersion`, `kind` and `metadata`.
fn is_resource(schema: &Value, is_root: bool) -> bool {
    is_root || schema[EMBEDDED].is_true()
}

/// The schema under a key of an object.
fn member_schema<'a>(schema: &'a Value, key: &str) -> Option<&'a Value> {
    schema["properties"]
        .get(key)
        .or(schema.get("additionalProperties").filter(|additional| additional.as_map().is_some()))
}

/// Visits a list's items. Only in a list with keys does an item have an old value.
fn each_item(at: At, schema: &Value, mut visit: impl FnMut(At)) {
    let keys = &schema[LIST_KEYS];
    let old: foldhash::HashMap<_, _> =
        at.old.items().iter().filter(|_| keys.is_set()).map(|item| (identity(item, keys), item)).collect();
    at.each(|item| {
        visit(item.with_old(old.get(&identity(item.value, keys)).copied().unwrap_or(const { &Value::Null })))
    });
}

fn identity(item: &Value, keys: &Value) -> Value {
    Value::Map(keys.strs().map(|key| (key, &item[key])).collect())
}

#[cfg(test)]
mod tests;
