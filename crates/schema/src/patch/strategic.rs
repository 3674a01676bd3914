//! Strategic merge patch: a merge patch whose lists merge by a key, steered by `$` directives.

use foldhash::{HashMap, HashSet};
use skeg_api::{Map, Text, Value};

use super::{PatchError, overlay};
use crate::{PatchRule, Shape};

const DIRECTIVE: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const ORDER: &str = "$setElementOrder/";
const DELETE_SCALARS: &str = "$deleteFromPrimitiveList/";

pub fn strategic(target: &mut Value, patch: &Value, shape: &Shape) -> Result<(), PatchError> {
    let patch = patch.as_map().ok_or_else(|| PatchError::Malformed("a strategic merge patch is a map".into()))?;
    *target = merge_map(target, patch, shape)?;
    Ok(())
}

fn is_directive(key: &str) -> bool {
    key == DIRECTIVE || key == RETAIN_KEYS || key.starts_with(ORDER) || key.starts_with(DELETE_SCALARS)
}

fn unknown_directive(directive: &Value) -> PatchError {
    PatchError::Failed(format!("unknown patch type {directive}: {DIRECTIVE} is replace, delete or merge"))
}

fn merge_map(original: &Value, patch: &Map, shape: &Shape) -> Result<Value, PatchError> {
    let mut merged = match patch.get(DIRECTIVE) {
        None => original.clone(),
        Some(directive) if directive == "replace" => Value::Null,
        Some(directive) if directive == "delete" => return Ok(original.as_map().map(|_| Value::object()).into()),
        Some(directive) => return Err(unknown_directive(directive)),
    };
    if let Some(retained) = patch.get(RETAIN_KEYS) {
        let retained: HashSet<&str> = retained.strs().collect();
        let is_stray =
            |(key, change): &(&Text, &Value)| change.is_set() && !is_directive(key) && !retained.contains(key.as_str());
        if let Some((key, _)) = patch.iter().find(is_stray) {
            return Err(PatchError::Malformed(format!("the patch sets {key:?}, which {RETAIN_KEYS} leaves out")));
        }
        merged.map_mut().retain(|key, _| retained.contains(key.as_str()));
    }

    let mut touched: Vec<&str> =
        patch.keys().map(|key| key.strip_prefix(ORDER).or(key.strip_prefix(DELETE_SCALARS)).unwrap_or(key)).collect();
    touched.retain(|key| !is_directive(key));
    touched.sort_unstable();
    touched.dedup();
    let changes = touched.into_iter().map(|key| Ok((key.into(), merge_member(&merged[key], patch, key, shape)?)));
    let changes = changes.collect::<Result<Vec<_>, _>>()?;
    overlay(&mut merged, changes);
    Ok(merged)
}

fn merge_member(original: &Value, patch: &Map, key: &str, parent: &Shape) -> Result<Value, PatchError> {
    let rule = parent.field(key).map(|field| field.patch).unwrap_or_default();
    let shape = parent.child(key).unwrap_or(&Shape::Any);
    let list = ListMerge { key: if let PatchRule::MergeBy(key) = rule { Some(key) } else { None }, item: shape.item() };
    let is_list = matches!(shape, Shape::List(_));
    let directive = |prefix: &str| is_list.then(|| patch.get(&format!("{prefix}{key}"))).flatten().map(Value::items);
    let mut merged = match (patch.get(key), rule) {
        (Some(Value::Map(changes)), PatchRule::Replace) => merge_map(&Value::Null, changes, shape)?,
        (Some(Value::Map(changes)), _) => merge_map(original, changes, shape)?,
        (Some(Value::List(changes)), PatchRule::MergeBy(_) | PatchRule::MergeScalars) => {
            list.merge(original.items(), changes, directive(ORDER))?
        }
        (Some(replacement), _) => replacement.clone(),
        (None, _) if original.is_null() => Value::Null,
        (None, _) => list.merge(original.items(), &[], directive(ORDER))?,
    };
    if let Some(deleted) = directive(DELETE_SCALARS).filter(|_| merged.is_set()) {
        let deleted: HashSet<&Value> = deleted.iter().collect();
        merged.list_mut().retain(|item| !deleted.contains(item));
    }
    Ok(merged)
}

struct ListMerge<'a> {
    /// The field that identifies an item, or none for scalars.
    key: Option<&'a str>,
    item: &'a Shape,
}

impl ListMerge<'_> {
    fn identity<'v>(&self, item: &'v Value) -> &'v Value {
        self.key.map_or(item, |key| &item[key])
    }

    /// Where each identity first stands.
    fn places<'v>(&self, items: impl IntoIterator<Item = &'v Value>) -> HashMap<&'v Value, usize> {
        let mut places = HashMap::default();
        for (place, item) in items.into_iter().enumerate() {
            places.entry(self.identity(item)).or_insert(place);
        }
        places
    }

    fn merge(&self, mut original: &[Value], patch: &[Value], order: Option<&[Value]>) -> Result<Value, PatchError> {
        let (mut changes, mut deleted) = (Vec::new(), HashSet::default());
        for item in patch {
            match (item.get(DIRECTIVE), self.key) {
                (Some(directive), _) if directive == "replace" => original = &[],
                (_, Some(key)) if item[key].is_null() => {
                    return Err(PatchError::Failed(format!("map: {item} does not contain declared merge key: {key}")));
                }
                (Some(directive), _) if directive == "delete" => drop(deleted.insert(self.identity(item))),
                (Some(directive), _) => return Err(unknown_directive(directive)),
                (None, _) => changes.push(item),
            }
        }
        let wanted_places = order.map_or_else(|| self.places(changes.iter().copied()), |order| self.places(order));
        let change_places: Vec<_> = changes.iter().map(|item| wanted_places.get(self.identity(item))).collect();
        if order.is_some() && (change_places.contains(&None) || !change_places.is_sorted()) {
            return Err(PatchError::Failed(format!("the patch's list does not match its {ORDER} directive")));
        }

        let kept: Vec<&Value> = original.iter().filter(|item| !deleted.contains(self.identity(item))).collect();
        let original_places = self.places(kept.iter().copied());
        let (mut places, mut merged) = (original_places.clone(), kept.into_iter().cloned().collect::<Vec<_>>());
        for change in changes {
            let place = *places.entry(self.identity(change)).or_insert(merged.len());
            merged.resize(merged.len().max(place + 1), Value::Null);
            merged[place] =
                change.as_map().map_or(Ok(change.clone()), |map| merge_map(&merged[place], map, self.item))?;
        }
        Ok(self.arrange(merged, &wanted_places, &original_places))
    }

    /// Items that the patch names take its order. Each other one goes ahead of those that it used to precede.
    fn arrange(&self, items: Vec<Value>, wanted: &HashMap<&Value, usize>, original: &HashMap<&Value, usize>) -> Value {
        let (mut named, others): (Vec<_>, Vec<_>) =
            items.into_iter().partition(|item| wanted.contains_key(self.identity(item)));
        named.sort_by_key(|item| wanted.get(self.identity(item)).copied());
        let (mut arranged, mut others) = (Vec::new(), others.into_iter().peekable());
        let old_place = |item: &Value| original.get(self.identity(item)).copied();
        for item in named {
            arranged.extend(std::iter::from_fn(|| others.next_if(|other| old_place(other) < old_place(&item))));
            arranged.push(item);
        }
        arranged.into_iter().chain(others).collect()
    }
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::*;
    use crate::builtin;

    fn env_after(patch: Value) -> Result<String, PatchError> {
        let mut container = value!({"env": [{"name": "A"}, {"name": "B"}, {"name": "C"}]});
        strategic(&mut container, &patch, &builtin::named("core.v1.Container"))?;
        Ok(container["env"]
            .items()
            .iter()
            .map(|variable| [variable["name"].str(), variable["value"].str()].concat())
            .collect())
    }

    #[test]
    fn lists_merge_by_key_in_upstreams_order() {
        assert_eq!(env_after(value!({"env": [{"name": "B", "value": "1"}, {"name": "D"}]})).unwrap(), "AB1DC");
        assert_eq!(env_after(value!({"env": [{"name": "D"}]})).unwrap(), "DABC");
        assert_eq!(env_after(value!({"env": [{"name": "B", "$patch": "delete"}]})).unwrap(), "AC");
        assert_eq!(env_after(value!({"env": [{"name": "Z"}, {"$patch": "replace"}]})).unwrap(), "Z");
        assert_eq!(env_after(value!({"$setElementOrder/env": [{"name": "C"}, {"name": "A"}]})).unwrap(), "BCA");
        assert!(env_after(value!({"env": [{"value": "1"}]})).is_err());
    }

    #[test]
    fn map_directives() {
        let mut deployment = value!({
            "metadata": {"finalizers": ["a", "b"], "labels": {"a": "b"}},
            "spec": {"strategy": {"type": "RollingUpdate", "rollingUpdate": {}}},
        });
        let patch = value!({
            "metadata": {"$deleteFromPrimitiveList/finalizers": ["a"], "labels": {"$patch": "replace", "c": "d"}},
            "spec": {"strategy": {"$retainKeys": ["type"], "type": "Recreate"}},
        });
        strategic(&mut deployment, &patch, &builtin::named("apps.v1.Deployment")).unwrap();
        let wanted = value!({"metadata": {"finalizers": ["b"], "labels": {"c": "d"}}, "spec": {"strategy": {"type": "Recreate"}}});
        assert_eq!(deployment, wanted);
    }
}
