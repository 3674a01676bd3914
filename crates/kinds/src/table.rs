//! The columns and cells that `kubectl get` prints.

use std::fmt::Display;

use skeg_api::{Element, Selector, Time, Value, View, value};

use crate::Kind;

pub(crate) const NONE: &str = "<none>";

fn parse(columns: &str) -> impl Iterator<Item = (&str, &str, bool)> {
    columns.split(", ").map(|column| {
        let (head, is_wide) = column.strip_suffix('*').map_or((column, false), |head| (head, true));
        let (name, cell_type) = head.split_once(':').unwrap_or((head.trim_end_matches('!'), "string"));
        (name, cell_type, is_wide)
    })
}

/// Column definitions from a list such as `Name, Desired:integer, Images*`, where `*` marks those of `-o wide`.
/// `Name!` is a name that the kind's own cells supply.
pub fn columns(columns: &str) -> Value {
    parse(columns)
        .map(|(name, cell_type, is_wide)| {
            column(name, cell_type, if name == "Name" { "name" } else { "" }, name, is_wide.into())
        })
        .collect()
}

pub fn column(name: &str, cell_type: &str, format: &str, description: &str, priority: i64) -> Value {
    value!({"name": name, "type": cell_type, "format": format, "description": description, "priority": priority})
}

pub fn cells(kind: &Kind, object: &Value, now: Time) -> Value {
    let (own, metadata) = ((kind.cells)(object, now), &object["metadata"]);
    let mut own = own.items().iter().cloned();
    let is_named = kind.columns.starts_with("Name!");
    let cell = |(name, ..): (&str, &str, bool)| match name {
        "Name" if is_named => own.next(),
        "Name" => Some(metadata["name"].clone()),
        "Age" => Some(age(&metadata["creationTimestamp"], now).into()),
        "Created At" => Some(metadata["creationTimestamp"].clone()),
        _ => own.next(),
    };
    parse(kind.columns).filter_map(cell).collect()
}

pub fn age(since: &Value, now: Time) -> String {
    Time::read(since).map_or("<unknown>".into(), |since| duration(now.duration_since(since).as_secs()))
}

/// Two or three significant figures: `90s`, `5m3s`, `26h`, `3d4h`.
pub(crate) fn duration(seconds: i64) -> String {
    let two_units = |large: i64, large_unit, small: i64, small_unit| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86400);
    match () {
        () if seconds < -1 => "<invalid>".into(),
        () if minutes < 2 => format!("{}s", seconds.max(0)),
        () if minutes < 10 => two_units(minutes, "m", seconds % 60, "s"),
        () if hours < 3 => format!("{minutes}m"),
        () if hours < 8 => two_units(hours, "h", minutes % 60, "m"),
        () if days < 2 => format!("{hours}h"),
        () if days < 8 => two_units(days, "d", hours % 24, "h"),
        () if days < 2 * 365 => format!("{days}d"),
        () => two_units(days / 365, "y", if days < 8 * 365 { days % 365 } else { 0 }, "d"),
    }
}

/// A string or a number as text, or `fallback` for nothing.
pub(crate) fn or(value: &Value, fallback: &str) -> String {
    match value {
        Value::Null => fallback.into(),
        Value::Str(text) if text.is_empty() => fallback.into(),
        Value::Str(text) => text.to_string(),
        other => other.to_string(),
    }
}

/// With commas between, or `fallback` for none.
pub(crate) fn joined(items: impl IntoIterator<Item = impl Display>, fallback: &str) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { fallback.into() } else { items.join(",") }
}

/// The first three, and how many more there are.
pub(crate) fn abridged(items: impl IntoIterator<Item = impl Display>, fallback: &str) -> String {
    let mut items = items.into_iter();
    match (joined(items.by_ref().take(3), fallback), items.count()) {
        (shown, 0) => shown,
        (shown, more) => format!("{shown} + {more} more..."),
    }
}

/// One field of each item of a list.
pub(crate) fn pluck<'a>(list: &'a Value, path: &'a str) -> impl Iterator<Item = &'a str> {
    list.items().iter().map(move |item| item.at(path).str())
}

pub(crate) fn labels(labels: &Value) -> String {
    joined(labels.entries().iter().map(|(key, value)| format!("{key}={}", value.str())), NONE)
}

pub(crate) fn selector(selector: &Value) -> String {
    let selector: &skeg_api::meta::LabelSelector = View::of(selector);
    or(&Selector::from(selector).to_string().into(), NONE)
}

pub(crate) fn containers(template: &Value) -> String {
    joined(pluck(&template["spec"]["containers"], "name"), "")
}

pub(crate) fn images(template: &Value) -> String {
    joined(pluck(&template["spec"]["containers"], "image"), "")
}

/// The condition of this type in an object's status.
pub(crate) fn condition<'a>(object: &'a Value, wanted: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].items().iter();
    conditions.find(|condition| condition["type"] == wanted).unwrap_or(const { &Value::Null })
}

pub(crate) fn is_true(object: &Value, condition_type: &str) -> bool {
    condition(object, condition_type)["status"] == "True"
}

pub(crate) fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_set()
}

#[cfg(test)]
mod tests {
    #[test]
    fn durations_keep_two_or_three_figures() {
        let shown = [0, 119, 120, 303, 3600, 3 * 3600 + 60, 26 * 3600, 76 * 3600, 400 * 86400].map(super::duration);
        assert_eq!(shown, ["0s", "119s", "2m", "5m3s", "60m", "3h1m", "26h", "3d4h", "400d"]);
    }
}
