//! The two halves of an apply: lay the configuration over the object, then remove what its manager no longer wants.

use foldhash::{HashMap, HashSet};
use skeg_api::{Text, Value};

use super::{
    compare::item_step,
    set::{FieldSet, field_step, join},
};
use crate::{ListShape, Shape};

pub(super) fn overlay(live: &Value, wanted: &Value, shape: &Shape) -> Value {
    match (live, wanted, shape.granular_list()) {
        _ if live == wanted => live.clone(),
        (Value::Map(ours), Value::Map(_) | Value::Null, _) if shape.is_granular_map() && !ours.is_empty() => {
            let merged = join(ours, wanted.entries()).map(|(key, live, wanted)| match (live, wanted) {
                (Some(live), Some(wanted)) => {
                    (key.clone(), overlay(live, wanted, shape.child(key).unwrap_or(&Shape::Any)))
                }
                (live, wanted) => (key.clone(), live.or(wanted).into()),
            });
            Value::Map(merged.collect())
        }
        (Value::List(ours), Value::List(_) | Value::Null, Some(list)) if !ours.is_empty() => {
            overlay_items(ours, wanted.items(), list)
        }
        _ => wanted.clone(),
    }
}

/// The configuration's items keep its order. The others stay where they were among those that both have.
fn overlay_items(live: &[Value], wanted: &[Value], list: &ListShape) -> Value {
    let steps = |items: &[Value]| items.iter().map(|item| item_step(item, list)).collect::<Vec<Text>>();
    let (live_steps, wanted_steps) = (steps(live), steps(wanted));
    let places: HashMap<&Text, usize> = live_steps.iter().enumerate().map(|(place, step)| (step, place)).collect();
    let is_wanted: HashSet<&Text> = wanted_steps.iter().collect();
    let mut unwanted = (0..live.len()).filter(|place| !is_wanted.contains(&live_steps[*place])).peekable();

    // A new item waits for the others' items up to the next one that both have.
    let mut limits = vec![live.len(); wanted.len() + 1];
    for (at, step) in wanted_steps.iter().enumerate().rev() {
        limits[at] = places.get(step).copied().unwrap_or(limits[at + 1]);
    }
    let mut merged = Vec::new();
    for ((item, step), limit) in wanted.iter().zip(&wanted_steps).zip(limits) {
        merged.extend(std::iter::from_fn(|| unwanted.next_if(|place| *place < limit)).map(|place| live[place].clone()));
        merged.push(places.get(step).map_or_else(|| item.clone(), |place| overlay(&live[*place], item, &list.item)));
    }
    merged.into_iter().chain(unwanted.map(|place| live[place].clone())).collect()
}

/// Removes what is in `previous`, the manager's last configuration, and no longer `owned` by anyone.
pub(super) fn prune(value: &mut Value, shape: &Shape, previous: &FieldSet, owned: &FieldSet) {
    if previous.without(owned).is_empty() {
        return;
    }
    if let (Value::Map(map), true) = (&mut *value, shape.is_granular_map()) {
        map.retain(|key, member| {
            let step = field_step(key);
            let (previous, owned) = (previous.child(&step), owned.child(&step));
            let had_parts = !member.is_zero();
            prune(member, shape.child(key).unwrap_or(&Shape::Any), &previous, &owned);
            previous.is_empty() || !owned.is_empty() && (owned.is_member() || !had_parts || !member.is_zero())
        });
    } else if let (Value::List(items), Some(list)) = (value, shape.granular_list()) {
        items.retain(|item| {
            let step = item_step(item, list);
            let (previous, owned) = (previous.child(&step), owned.child(&step));
            prune(item, &list.item, &previous, &owned);
            !previous.is_member() || owned.is_member()
        });
    }
}
