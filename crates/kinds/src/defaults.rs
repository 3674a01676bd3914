use std::sync::LazyLock;

use skeg_api::{Element, Quantity, Value};
use skeg_schema::{Defaulter, Defaults};

use crate::*;

pub(crate) type Defaulters = &'static [(&'static str, Defaulter)];

/// The defaults of every built-in type, besides those that the schema table has.
pub fn defaults() -> &'static Defaults {
    static ALL: LazyLock<Defaults> = LazyLock::new(|| {
        let groups = [
            admission::DEFAULTS,
            apps::DEFAULTS,
            autoscaling::DEFAULTS,
            batch::DEFAULTS,
            core::DEFAULTS,
            custom::DEFAULTS,
            devices::DEFAULTS,
            flowcontrol::DEFAULTS,
            networking::DEFAULTS,
            pod::DEFAULTS,
            rbac::DEFAULTS,
            registration::DEFAULTS,
            scheduling::DEFAULTS,
            storage::DEFAULTS,
        ];
        Defaults::new(groups.into_iter().flatten().copied())
    });
    &ALL
}

/// Sets a dotted path that holds nothing or an empty string.
pub(crate) fn fill(object: &mut Value, path: &str, default: impl Into<Value>) {
    #[cfg(test)]
    testing::assert_known_fields(path);
    let current = object.at(path);
    if current.is_null() || current == "" {
        let default = default.into();
        if default.is_set() {
            *object.at_mut(path) = default;
        }
    }
}

/// Removes a field of a feature that 1.34 has switched off, as upstream does.
pub(crate) fn drop_disabled(object: &mut Value, fields: &[&str]) {
    fields.iter().for_each(|field| drop(object.remove(field)));
}

/// Rounds each amount of these resource lists up to a thousandth.
pub(crate) fn round_resources(object: &mut Value, lists: &[&str]) {
    for list in lists {
        let rounded = |amount: &Value| {
            Quantity::read(amount)
                .map(|exact| (exact, exact.round_up_to_milli()))
                .filter(|(exact, rounded)| exact != rounded)
        };
        if object[*list].entries().values().any(|amount| rounded(amount).is_some()) {
            for (_, amount) in object[*list].map_mut().iter_mut() {
                *amount = rounded(amount).map_or(amount.clone(), |(_, rounded)| rounded.into());
            }
        }
    }
}

/// Adds to the map at `to` the entries of the map at `from` that it lacks.
pub(crate) fn inherit(object: &mut Value, to: &str, from: &str) {
    let lacking = object.at(from).entries().iter().filter(|(key, _)| object.at(to)[key.as_str()].is_null());
    let lacking: Vec<_> = lacking.map(|(key, value)| (key.clone(), value.clone())).collect();
    if !lacking.is_empty() {
        object.at_mut(to).map_mut().extend(lacking);
    }
}

/// Changes the items of the list at a dotted path, copying nothing if `change` changes nothing.
pub(crate) fn change_items(object: &mut Value, path: &str, mut change: impl FnMut(&mut Value)) {
    for index in 0..object.at(path).items().len() {
        let mut item = object.at(path)[index].clone();
        change(&mut item);
        if item != object.at(path)[index] {
            object.at_mut(path).items_mut()[index] = item;
        }
    }
}
