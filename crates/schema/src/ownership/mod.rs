//! Who owns which field (`metadata.managedFields`), and server-side apply, which is built on it.

mod compare;
mod entries;
mod merge;
mod set;

use skeg_api::{Text, Time, Value};

pub use self::set::FieldSet;
use self::{compare::Changes, entries::Entries};
use crate::{DecodeError, Shape};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// One write, and what is needed to account for it.
pub struct Writer<'a> {
    pub manager: &'a str,
    pub api_version: &'a str,
    pub subresource: &'a str,
    pub now: Time,
    pub shape: &'a Shape,
    /// What a create is compared with: the zero object.
    pub blank: &'a Value,
    /// Fields that this route cannot change, such as `status` on the main one. The writer never comes to own them.
    pub ignored: &'a FieldSet,
}

#[derive(Debug, PartialEq)]
pub enum ApplyError {
    /// The configuration does not fit the shape.
    Mistyped(DecodeError),
    Conflicts(Vec<Conflict>),
}

#[derive(Debug, PartialEq)]
pub struct Conflict {
    /// Such as `"kubectl-edit" using apps/v1`.
    pub manager: String,
    /// Such as `.spec.containers[name="web"].image`.
    pub path: String,
}

impl Writer<'_> {
    /// Gives the writer each field that `new` changes, taking it from any other owner. `old` is null on create.
    pub fn update(&self, old: &Value, new: &mut Value) {
        let sent = &new["metadata"]["managedFields"];
        let is_reset = old.is_set() && self.subresource.is_empty() && sent.items().len() == 1 && sent[0].is_zero();
        let offered = Entries::read(sent).filter(|entries| self.subresource.is_empty() && !entries.is_empty());
        let mut entries = offered.or_else(|| Entries::read(&old["metadata"]["managedFields"])).unwrap_or_default();
        // An object whose owners were cleared stays untracked until someone applies to it.
        if is_reset || entries.is_empty() && old.is_set() {
            new["metadata"].remove("managedFields");
            return;
        }
        self.record_update(&mut entries, if old.is_set() { old } else { self.blank }, new);
        entries.write(new);
    }

    fn record_update(&self, entries: &mut Entries, old: &Value, new: &Value) {
        let Changes { changed, removed } = self.changes(old, new);
        let changed = changed.without_tree(FieldSet::unowned()).without_root_metadata();
        entries.take_away(&changed.union(&removed));
        if !changed.is_empty() {
            let own = entries.own(self, "Update");
            own.fields = own.fields.union(&changed);
            // Upstream gives no time for a write through `scale`.
            own.time = (self.subresource != "scale").then_some(self.now).into();
        }
    }

    fn changes(&self, old: &Value, new: &Value) -> Changes {
        let Changes { changed, removed } = compare::objects(old, new, self.shape);
        Changes { changed: changed.without_tree(self.ignored), removed: removed.without_tree(self.ignored) }
    }

    /// Merges the writer's whole intent into `live`, which is null if there is no object yet.
    pub fn apply(&self, live: &Value, configuration: &Value, force: bool) -> Result<Value, ApplyError> {
        let wanted = compare::fields_of(configuration, self.shape).map_err(ApplyError::Mistyped)?;
        let mut entries = Entries::read(&live["metadata"]["managedFields"]).unwrap_or_default();
        if entries.is_empty() && live.is_set() {
            Writer { manager: "before-first-apply", ..*self }.record_update(&mut entries, self.blank, live);
        }
        let base = if live.is_set() { live } else { self.blank };
        let previous = std::mem::take(&mut entries.own(self, "Apply").fields);

        let mut merged = merge::overlay(base, configuration, self.shape);
        merge::prune(&mut merged, self.shape, &previous, &entries.all_fields().union(&wanted));
        let Changes { changed, removed } = self.changes(base, &merged);
        if !force {
            let conflicts = entries.conflicts(&changed.without(&self.inherited_by_kubectl(live)));
            if !conflicts.is_empty() {
                return Err(ApplyError::Conflicts(conflicts));
            }
        }
        entries.take_away(&changed.union(&removed));

        let own = entries.own(self, "Apply");
        own.fields = wanted.without_tree(self.ignored).without_tree(FieldSet::unowned()).without_root_metadata();
        own.api_version = self.api_version.into();
        if merged != *base {
            own.time = self.now.into();
        }
        entries.write(&mut merged);
        self.refresh_last_applied(&mut merged, configuration);
        Ok(merged)
    }

    /// What client-side `kubectl apply` set and no one has changed since, which its server-side form takes over.
    fn inherited_by_kubectl(&self, live: &Value) -> FieldSet {
        let annotation = live["metadata"]["annotations"][LAST_APPLIED].as_str().filter(|_| self.manager == "kubectl");
        let Some(applied) = annotation.and_then(|json| Value::from_json(json.as_bytes()).ok()) else {
            return FieldSet::default();
        };
        let Changes { changed, removed } = compare::objects(&applied, live, self.shape);
        compare::fields_of(&applied, self.shape).unwrap_or_default().without(&changed).without(&removed)
    }

    /// Keeps the annotation true, so that kubectl can go back to client-side apply.
    fn refresh_last_applied(&self, merged: &mut Value, configuration: &Value) {
        const MAX_ANNOTATION_BYTES: usize = 256 << 10;
        if self.manager != "kubectl" || merged["metadata"]["annotations"][LAST_APPLIED].is_zero() {
            return;
        }
        let mut configuration = configuration.clone();
        if let Some(annotations) = configuration["metadata"].get_mut("annotations") {
            annotations.remove(LAST_APPLIED);
        }
        let (json, annotations) = (format!("{configuration}\n"), &mut merged["metadata"]["annotations"]);
        annotations.remove(LAST_APPLIED);
        let others: usize = annotations.entries().iter().map(|(key, text)| key.len() + text.str().len()).sum();
        annotations.set(
            LAST_APPLIED,
            Some(Text::from(json)).filter(|json| others + LAST_APPLIED.len() + json.len() <= MAX_ANNOTATION_BYTES),
        );
    }
}

/// Whether two `managedFields` lists differ at most in their times, which alone do not make a write worth storing.
pub fn same_but_for_times(old: &Value, new: &Value) -> bool {
    let timeless = |entry: &Value| {
        entry.entries().iter().filter(|(key, _)| *key != "time").map(|(_, value)| value.clone()).collect::<Vec<_>>()
    };
    old == new
        || old.items().len() == new.items().len()
            && old.items().iter().all(|ours| new.items().iter().any(|theirs| timeless(ours) == timeless(theirs)))
}

#[cfg(test)]
mod tests;
