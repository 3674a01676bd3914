//! From an object to the Services, workloads and budgets that select it.

use skeg_api::{Object, Selector, Value, View, meta::LabelSelector};

use super::{Cache, Index};

/// By one label that the selector requires, or by namespace alone if it requires none.
const SELECTOR: Index = Index {
    name: "selector",
    terms: |object, emit| {
        let namespace = object["metadata"]["namespace"].str();
        if let Some(selector) = selector_of(object) {
            match selector.fixed_labels().last() {
                Some((key, value)) => emit(&[namespace, key, value]),
                None => emit(&[namespace]),
            }
        }
    },
};

/// What an object's `spec.selector` selects, in either of its forms. `None` selects nothing.
pub fn selector_of(object: &Value) -> Option<Selector> {
    let selector = object["spec"].get("selector")?;
    match object["kind"].str() {
        "Service" | "ReplicationController" => (!selector.is_zero()).then(|| Selector::from_labels(View::of(selector))),
        _ => Some(LabelSelector::of(selector).into()),
    }
}

impl<T: Object> Cache<T> {
    /// The objects whose `spec.selector` matches `member`, in no set order but always the same one.
    pub fn selecting(&self, member: &impl Object) -> Vec<T> {
        if self.is_empty() {
            return Vec::new();
        }
        let (namespace, labels) = (member.namespace(), member.labels());
        let mut found = self.lookup(SELECTOR, &[namespace]);
        found.extend(labels.iter().flat_map(|(key, value)| self.lookup(SELECTOR, &[namespace, key, value])));
        found.retain(|object| selector_of(object.as_ref()).is_some_and(|selector| selector.matches(labels)));
        found
    }
}
