//! From objects to sets of paths: the fields that a configuration names, and those that a write changes.

use std::collections::BTreeMap;

use skeg_api::{Map, Text, Value};

use super::set::{FieldSet, field_step, join};
use crate::{DecodeError, ListKind, ListShape, Path, Shape, conform};

#[derive(Default)]
pub(super) struct Changes {
    /// Added or modified.
    pub changed: FieldSet,
    pub removed: FieldSet,
}

/// The step that leads to an item of a granular list. A key that is missing takes its default.
pub(super) fn item_step(item: &Value, list: &ListShape) -> Text {
    let ListKind::Map(keys) = &list.kind else { return format!("v:{item}").into() };
    let key_value =
        |key: &Text| item.get(key).or(list.item.field(key).map(|field| &field.default)).filter(|value| value.is_set());
    let identity: Map = keys.iter().filter_map(|key| Some((key.clone(), key_value(key)?))).collect();
    let mut step = b"k:".to_vec();
    Value::Map(identity).write_json(&mut step);
    String::from_utf8_lossy(&step).into()
}

pub(super) fn objects(old: &Value, new: &Value, shape: &Shape) -> Changes {
    let without_owners = |object: &Value| {
        let mut object = object.clone();
        object.get_mut("metadata").map(|metadata| metadata.remove("managedFields"));
        object
    };
    if old["metadata"]["managedFields"] == new["metadata"]["managedFields"] {
        values(Some(old), Some(new), shape)
    } else {
        values(Some(&without_owners(old)), Some(&without_owners(new)), shape)
    }
}

fn values(old: Option<&Value>, new: Option<&Value>, shape: &Shape) -> Changes {
    if old == new {
        return Changes::default();
    }
    let [before, after] = [old, new].map(|side| side.unwrap_or(const { &Value::Null }));
    let (mut changed, mut removed) = (Vec::new(), Vec::new());
    let mut visit = |step: &dyn Fn() -> Text, changes: Changes| {
        for (side, set) in [(&mut changed, changes.changed), (&mut removed, changes.removed)] {
            side.extend((!set.is_empty()).then(|| (step(), set.0)));
        }
    };
    if shape.is_granular_map() {
        for (key, old, new) in join(before.entries(), after.entries()).filter(|(_, old, new)| old != new) {
            visit(&|| field_step(key), values(old, new, shape.child(key).unwrap_or(&Shape::Any)));
        }
    }
    if let Some(list) = shape.granular_list() {
        let mut items = BTreeMap::<Text, [Vec<&Value>; 2]>::new();
        for (side, items_of_side) in [before, after].into_iter().enumerate() {
            items_of_side
                .items()
                .iter()
                .for_each(|item| items.entry(item_step(item, list)).or_default()[side].push(item));
        }
        for (step, [old, new]) in items.into_iter().filter(|(_, [old, new])| old != new) {
            // Updates may repeat a key. Such items have one owner between them.
            let item = if old.len() > 1 || new.len() > 1 { &Shape::Opaque } else { &list.item };
            let [old, new] = [old, new].map(|same| {
                if let [one] = same[..] { Some(one.clone()) } else { (!same.is_empty()).then(|| same.into()) }
            });
            visit(&|| step.clone(), values(old.as_ref(), new.as_ref(), item));
        }
    }
    let has_parts = |value: &Value| match value {
        Value::Map(_) => shape.is_granular_map(),
        Value::List(_) => shape.granular_list().is_some(),
        other => other.is_null(),
    };
    let is_leaf = !has_parts(before) || !has_parts(after) || before.is_zero() && after.is_zero();
    Changes {
        changed: FieldSet::node(new.is_some() && (old.is_none() || is_leaf), changed),
        removed: FieldSet::node(new.is_none(), removed),
    }
}

/// The fields that an apply configuration names. Unlike an object, it may have no unknown field and no repeated key.
pub(super) fn fields_of(configuration: &Value, shape: &Shape) -> Result<FieldSet, DecodeError> {
    named(configuration, shape, false, &Path::Root)
}

fn named(value: &Value, shape: &Shape, is_member: bool, path: &Path) -> Result<FieldSet, DecodeError> {
    let fail = |path: &Path, problem: String| DecodeError { path: format!(".{path}"), problem };
    let mut children = Vec::new();
    match (value, shape) {
        (Value::Map(map), _) if shape.object().is_some() || matches!(shape, Shape::Any) => {
            for (key, member) in map {
                let path = Path::Field(path, key);
                let child = shape.child(key).ok_or_else(|| fail(&path, "field not declared in schema".into()))?;
                let is_member =
                    shape.field(key).is_none() || member.is_null() || member.as_map().is_some_and(Map::is_empty);
                let set = named(member, child, is_member, &path)?;
                children.extend((!set.is_empty()).then(|| (field_step(key), set.0)));
            }
            Ok(if shape.is_granular_map() { FieldSet::node(is_member, children) } else { FieldSet::MEMBER })
        }
        (Value::List(items), Shape::List(list)) => {
            for (index, item) in items.iter().enumerate() {
                let set = named(item, &list.item, true, &Path::Index(path, index))?;
                children.extend((list.kind != ListKind::Atomic).then(|| (item_step(item, list), set.0)));
            }
            children.sort_by(|a, b| a.0.cmp(&b.0));
            if children.iter().any(|(step, _)| step == "k:{}") {
                return Err(fail(path, "associative list with keys has an element that omits all key fields".into()));
            }
            if let Some([(step, _), _]) = children.array_windows().find(|[a, b]| a.0 == b.0) {
                return Err(fail(path, format!("duplicate entries for key {}", &step[2..])));
            }
            Ok(if list.kind == ListKind::Atomic { FieldSet::MEMBER } else { FieldSet::node(is_member, children) })
        }
        _ => match conform(value, shape, &Value::Null) {
            Ok(_) => Ok(FieldSet::MEMBER),
            Err(error) => Err(fail(path, error.problem)),
        },
    }
}
