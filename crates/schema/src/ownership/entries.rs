//! The entries of `metadata.managedFields`.

use std::hash::BuildHasher;

use parking_lot::Mutex;
use skeg_api::{Text, Value, value};

use super::{Conflict, FieldSet, Writer};

/// Past this many, the oldest updaters are merged into one.
const MAX_UPDATERS: usize = 10;

#[derive(Default)]
pub(super) struct Entries(Vec<Entry>);

#[derive(Default)]
pub(super) struct Entry {
    manager: Text,
    operation: Text,
    subresource: Text,
    pub api_version: Text,
    pub time: Value,
    pub fields: FieldSet,
    /// The entry as it was read, which is written back if nothing changed.
    original: Value,
}

impl Entries {
    /// `None` if an entry is malformed.
    pub fn read(list: &Value) -> Option<Self> {
        let read = |entry: &Value| {
            let is_known = matches!(entry["operation"].str(), "Apply" | "Update") && entry["fieldsType"] == "FieldsV1";
            (is_known && !entry["apiVersion"].is_zero()).then_some(Entry {
                manager: entry["manager"].text(),
                operation: entry["operation"].text(),
                subresource: entry["subresource"].text(),
                api_version: entry["apiVersion"].text(),
                time: entry["time"].clone(),
                fields: FieldSet::read(&entry["fieldsV1"])?,
                original: entry.clone(),
            })
        };
        list.items().iter().map(read).collect::<Option<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The writer's entry, added if it has none. An applier keeps one entry across versions, and an updater one each.
    pub fn own(&mut self, writer: &Writer, operation: &'static str) -> &mut Entry {
        let at = self.0.iter().position(|entry| {
            (entry.manager == writer.manager && entry.operation == operation && entry.subresource == writer.subresource)
                && (operation == "Apply" || entry.api_version == writer.api_version)
        });
        let at = at.unwrap_or_else(|| {
            let (manager, subresource, api_version) =
                (writer.manager.into(), writer.subresource.into(), writer.api_version.into());
            self.0.push(Entry {
                manager,
                operation: Text::new_static(operation),
                subresource,
                api_version,
                ..Entry::default()
            });
            self.0.len() - 1
        });
        &mut self.0[at]
    }

    pub fn all_fields(&self) -> FieldSet {
        self.0.iter().fold(FieldSet::default(), |all, entry| all.union(&entry.fields))
    }

    pub fn take_away(&mut self, fields: &FieldSet) {
        self.0.iter_mut().for_each(|entry| entry.fields = entry.fields.without(fields));
    }

    pub fn conflicts(&self, changed: &FieldSet) -> Vec<Conflict> {
        let of_entry = |entry: &Entry| {
            let mut manager = format!("{:?}", entry.manager);
            if !entry.subresource.is_empty() {
                manager += &format!(" with subresource {:?}", entry.subresource);
            }
            if entry.operation == "Update" {
                manager += &format!(" using {}", entry.api_version);
            }
            entry
                .fields
                .intersection(changed)
                .paths()
                .into_iter()
                .map(move |path| Conflict { manager: manager.clone(), path })
        };
        self.0.iter().flat_map(of_entry).collect()
    }

    pub fn write(mut self, object: &mut Value) {
        self.0.retain(|entry| !entry.fields.is_empty());
        self.0.sort_by(|a, b| a.order().cmp(&b.order()));
        self.merge_oldest_updaters();
        let list: Value = self.0.into_iter().map(Entry::into_value).collect();
        object["metadata"].set("managedFields", Some(list).filter(|list| !list.is_zero()));
    }

    fn merge_oldest_updaters(&mut self) {
        let oldest = self.0.partition_point(|entry| entry.operation == "Apply");
        let surplus = (self.0.len() - oldest).saturating_sub(MAX_UPDATERS);
        if surplus > 0 {
            let merged =
                self.0.drain(oldest..oldest + surplus).fold(FieldSet::default(), |all, entry| all.union(&entry.fields));
            let kept = &mut self.0[oldest];
            (kept.fields, kept.manager, kept.subresource) =
                (kept.fields.union(&merged), "ancient-changes".into(), Text::default());
        }
    }
}

impl Entry {
    fn order(&self) -> [&str; 5] {
        [&self.operation, self.time.str(), &self.manager, &self.api_version, &self.subresource]
    }

    fn into_value(self) -> Value {
        let mut entry = if self.original.is_set() {
            self.original
        } else {
            value!({"fieldsType": "FieldsV1", "operation": self.operation})
        };
        if entry["fieldsV1"] != self.fields.0 {
            entry.set("fieldsV1", shared(self.fields.0));
        }
        entry.set("time", self.time);
        for (key, text) in
            [("apiVersion", self.api_version), ("manager", self.manager), ("subresource", self.subresource)]
        {
            entry.set(key, Some(text).filter(|text| !text.is_empty()));
        }
        entry
    }
}

/// An equal set that a recent write stored, if there is one. The pods of one template then hold one set between them.
fn shared(fields: Value) -> Value {
    static RECENT: [Mutex<Value>; 64] = [const { Mutex::new(Value::Null) }; 64];
    let hash = foldhash::fast::FixedState::default().hash_one(&fields);
    let mut recent = RECENT[hash as usize % RECENT.len()].lock();
    if *recent != fields {
        *recent = fields;
    }
    recent.clone()
}
