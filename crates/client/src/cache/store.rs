//! The objects of one cache, and their indexes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    hash::BuildHasher,
};

use foldhash::quality::RandomState;
use skeg_api::{Text, Value};

/// An object's address within its resource.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: Text,
    pub name: Text,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(object: &impl AsRef<Value>) -> Self {
        Self::of_value(object.as_ref())
    }

    pub fn of_value(object: &Value) -> Self {
        let metadata = &object["metadata"];
        Self { namespace: metadata["namespace"].text(), name: metadata["name"].text() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}{}{}", self.namespace, if self.namespace.is_empty() { "" } else { "/" }, self.name)
    }
}

type Emit<'a> = &'a mut dyn FnMut(&[&str]);

/// A way to look objects up. A cache builds it when it is first used, and then keeps it current.
#[derive(Clone, Copy)]
pub struct Index {
    /// Tells it from the cache's other indexes.
    pub name: &'static str,
    /// Emits each term that the object is to be found under.
    pub terms: fn(&Value, Emit),
}

impl Index {
    /// By `[uid]` of each owner.
    pub const OWNER: Self = Self {
        name: "owner",
        terms: |object, emit| {
            object["metadata"]["ownerReferences"].items().iter().for_each(|owner| emit(&[owner["uid"].str()]));
        },
    };

    /// By `[spec.nodeName]`.
    pub const NODE: Self = Self { name: "node", terms: |object, emit| emit(&[object["spec"]["nodeName"].str()]) };

    /// By `[namespace, key, value]` of each label.
    pub const LABEL: Self = Self {
        name: "label",
        terms: |object, emit| {
            let namespace = object["metadata"]["namespace"].str();
            object["metadata"]["labels"].entries().iter().for_each(|(key, value)| emit(&[namespace, key, value.str()]));
        },
    };
}

/// Terms are held as 64-bit hashes under a secret seed, so an entry's size does not depend on its term.
struct Built {
    index: Index,
    entries: BTreeSet<(u64, Key)>,
}

#[derive(Default)]
pub(super) struct Store {
    pub objects: BTreeMap<Key, Value>,
    indexes: Vec<Built>,
    hasher: RandomState,
}

impl Store {
    /// Replaces or removes an object, and gives the old one.
    pub fn put(&mut self, key: &Key, new: Option<&Value>) -> Option<Value> {
        let old = match new {
            Some(new) => self.objects.insert(key.clone(), new.clone()),
            None => self.objects.remove(key),
        };
        for Built { index, entries } in &mut self.indexes {
            let [before, after] = [old.as_ref(), new].map(|object| hashed_terms(&self.hasher, *index, object));
            if before != after {
                for term in before {
                    entries.remove(&(term, key.clone()));
                }
                entries.extend(after.into_iter().map(|term| (term, key.clone())));
            }
        }
        old
    }

    pub fn has(&self, index: Index) -> bool {
        self.indexes.iter().any(|built| built.index.name == index.name)
    }

    pub fn build(&mut self, index: Index) {
        if !self.has(index) {
            let entries = self.objects.iter().flat_map(|(key, object)| {
                hashed_terms(&self.hasher, index, Some(object)).into_iter().map(|term| (term, key.clone()))
            });
            self.indexes.push(Built { index, entries: entries.collect() });
        }
    }

    pub fn keys_under(&self, index: Index, term: &[&str]) -> impl Iterator<Item = &Key> + use<'_> {
        let term = self.hasher.hash_one(term);
        let built = self.indexes.iter().find(|built| built.index.name == index.name);
        let onward = built.into_iter().flat_map(move |built| built.entries.range((term, Key::default())..));
        onward.take_while(move |(other, _)| *other == term).map(|(_, key)| key)
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Value> {
        let onward = self.objects.range(Key::new(namespace, "")..);
        onward.take_while(move |(key, _)| key.namespace == namespace).map(|(_, object)| object)
    }

    /// The keys under whichever of these labels is rarest, found in time proportional to their number.
    pub fn under_rarest<'a>(
        &self,
        namespace: &str,
        labels: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Option<impl Iterator<Item = &Key>> {
        let terms: Vec<_> = labels.map(|(key, value)| [namespace, key, value]).collect();
        let mut runners: Vec<_> = terms.iter().map(|term| self.keys_under(Index::LABEL, term)).collect();
        let rarest = loop {
            if runners.len() < 2 {
                break 0;
            }
            if let Some(exhausted) = runners.iter_mut().position(|runner| runner.next().is_none()) {
                break exhausted;
            }
        };
        Some(self.keys_under(Index::LABEL, terms.get(rarest)?))
    }
}

fn hashed_terms(hasher: &RandomState, index: Index, object: Option<&Value>) -> Vec<u64> {
    let mut terms = Vec::new();
    if let Some(object) = object {
        (index.terms)(object, &mut |term| terms.push(hasher.hash_one(term)));
    }
    terms
}
