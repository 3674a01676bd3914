//! JSON patch, merge patch and strategic merge patch. Server-side apply is in [`crate::ownership`].

mod json;
mod strategic;

pub use json::{MAX_OPERATIONS, json};
use skeg_api::{Map, Value};
pub use strategic::strategic;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PatchError {
    /// The patch is not one of its type, whatever it is applied to.
    #[error("{0}")]
    Malformed(String),
    /// The patch does not fit this object.
    #[error("{0}")]
    Failed(String),
    #[error("{0}")]
    TooLarge(String),
}

/// RFC 7386.
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Map(changes) = patch else {
        *target = patch.clone();
        return;
    };
    let merged = changes.iter().map(|(key, change)| {
        let mut member = target[key.as_str()].clone();
        merge(&mut member, change);
        (key.clone(), member)
    });
    overlay(target, merged.collect::<Vec<_>>());
}

/// Sets each entry and removes the null ones, in time that stays near linear however many there are.
fn overlay(target: &mut Value, changes: impl IntoIterator<Item = (skeg_api::Text, Value)>) {
    let (changes, map): (Map, _) = (changes.into_iter().collect(), target.map_mut());
    if changes.values().any(Value::is_null) {
        map.retain(|key, _| !changes.contains(key));
    }
    map.extend(changes.into_iter().filter(|(_, change)| change.is_set()));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use skeg_api::value;

    use super::*;
    use crate::{builtin, conform, testing};

    #[test]
    fn merge_patch_removes_nulls_and_replaces_lists() {
        let mut target = value!({"a": {"b": 1, "c": null}, "d": [1, 2], "e": 1});
        merge(&mut target, &value!({"a": {"b": null}, "d": [3], "e": {"f": {"g": null}}}));
        assert_eq!(target, value!({"a": {"c": null}, "d": [3], "e": {"f": {}}}));
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn merging_twice_changes_nothing_more(first in any::<u64>(), second in any::<u64>()) {
            let shape = builtin::named("apps.v1.Deployment");
            let (target, patch) = (testing::sample(&shape, first), testing::sample(&shape, second));
            let merges: [&dyn Fn(&mut Value); 2] =
                [&|target| merge(target, &patch), &|target| strategic(target, &patch, &shape).unwrap()];
            for apply in merges {
                let mut once = target.clone();
                apply(&mut once);
                let mut twice = once.clone();
                apply(&mut twice);
                prop_assert_eq!(&once, &twice);
                prop_assert!(conform(&once, &shape, &Value::Null).unwrap().unknown_fields.is_empty());
            }
        }
    }
}
