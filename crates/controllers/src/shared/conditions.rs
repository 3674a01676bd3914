//! Editing the `conditions` of any kind's status.

use skeg_api::{Time, Value, View};

pub struct Condition<'a> {
    pub kind: &'a str,
    pub status: &'a str,
    pub reason: &'a str,
    pub message: &'a str,
}

impl<'a> Condition<'a> {
    pub fn new(kind: &'a str, holds: bool, reason: &'a str, message: &'a str) -> Self {
        Self { kind, status: if holds { "True" } else { "False" }, reason, message }
    }

    /// Puts it in its place, and gives that. The transition time moves only when the status does.
    pub fn set<'s, Tag>(&self, status: &'s mut View<Tag>, now: Time) -> &'s mut Value {
        let conditions = status.raw_mut()["conditions"].list_mut();
        let at = conditions.iter().position(|other| other["type"] == self.kind).unwrap_or_else(|| {
            conditions.push(Value::object());
            conditions.len() - 1
        });
        let condition = &mut conditions.make_mut()[at];
        if condition["status"] != self.status {
            condition.set("lastTransitionTime", now);
        }
        let fields = [("type", self.kind), ("status", self.status), ("reason", self.reason), ("message", self.message)];
        for (field, text) in fields {
            condition.set(field, Some(text).filter(|text| !text.is_empty()));
        }
        condition
    }
}

pub fn remove<Tag>(status: &mut View<Tag>, kind: &str) {
    let kept: Value = status.raw()["conditions"].items().iter().filter(|other| other["type"] != kind).collect();
    status.raw_mut().set("conditions", Some(kept).filter(|kept| !kept.is_zero()));
}
