//! What all objects have in common: metadata, an address in the API, and conditions.

use crate::{
    ListOf, MapOf, ResourceId, Text, Value, View,
    meta::{ObjectMeta, OwnerReference},
    value,
};

pub enum AnyTag {}

/// An object of a kind that is known only at run time.
pub type AnyObject = View<AnyTag>;

/// Shortcuts into `metadata`. They are for whole objects: on a view of a part they read as empty.
pub trait Object: AsRef<Value> + AsMut<Value> + From<Value> + Into<Value> + Clone + Send + Sync + 'static {
    fn meta(&self) -> &ObjectMeta {
        View::of(&self.as_ref()["metadata"])
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        View::of_mut(&mut self.as_mut()["metadata"])
    }

    fn name(&self) -> &str {
        self.meta().name()
    }

    fn namespace(&self) -> &str {
        self.meta().namespace()
    }

    fn uid(&self) -> &str {
        self.meta().uid()
    }

    fn labels(&self) -> &MapOf<Text> {
        self.meta().labels()
    }

    fn annotations(&self) -> &MapOf<Text> {
        self.meta().annotations()
    }

    fn finalizers(&self) -> &ListOf<Text> {
        self.meta().finalizers()
    }

    /// The resourceVersion as a number, or 0.
    fn revision(&self) -> u64 {
        self.meta().resource_version().parse().unwrap_or_default()
    }

    fn is_terminating(&self) -> bool {
        self.meta().raw()["deletionTimestamp"].is_set()
    }

    fn controller(&self) -> Option<&OwnerReference> {
        self.meta().owner_references().iter().find(|owner| owner.controller() == Some(true))
    }
}

impl<Tag: 'static> Object for View<Tag> {}

/// A built-in kind that the API serves.
pub trait Resource: Object {
    const API_VERSION: &'static str;
    const KIND: &'static str;
    const NAMESPACED: bool;
    const ID: ResourceId;

    /// A new object. An empty namespace or name is left out.
    fn named(namespace: &str, name: &str) -> Self {
        let metadata = ObjectMeta::new().with_namespace(namespace).with_name(name);
        value!({"apiVersion": Self::API_VERSION, "kind": Self::KIND, "metadata": metadata}).into()
    }

    /// The reference by which this object's dependents name it as their controller.
    fn controller_reference(&self) -> OwnerReference {
        let named = OwnerReference::new().with_api_version(Self::API_VERSION).with_kind(Self::KIND);
        named.with_name(self.name()).with_uid(self.uid()).with_controller(true).with_block_owner_deletion(true)
    }
}

/// The condition of this type, in any kind's list of conditions.
pub fn condition<'a, Tag>(conditions: &'a [View<Tag>], wanted: &str) -> Option<&'a View<Tag>> {
    conditions.iter().find(|condition| condition.raw()["type"] == wanted)
}

pub fn condition_is_true<Tag>(conditions: &[View<Tag>], wanted: &str) -> bool {
    condition(conditions, wanted).is_some_and(|condition| condition.raw()["status"] == "True")
}
