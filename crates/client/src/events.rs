//! Events are advice: recording one never waits, and past a bound they are dropped.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
};

use foldhash::HashMap;
use skeg_api::{
    ApiResult, Object, PatchType, Resource, Text, Time,
    core::{Event, EventSource, ObjectReference},
    value,
};
use tokio::sync::mpsc;

use crate::{Client, Clock, Task, found};

const MOST_WAITING: usize = 8192;
const MOST_REMEMBERED: usize = 2048;
const LONGEST_MESSAGE: usize = 1024;
/// One object may have this many events of one reason at once, and then one for each [`SECONDS_PER_EVENT`].
const BURST: i64 = 25;
const SECONDS_PER_EVENT: i64 = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Severity {
    Normal,
    Warning,
}

#[derive(Clone)]
pub struct Recorder {
    sender: mpsc::Sender<(Occurrence, Time)>,
    clock: Clock,
    component: Text,
    host: Text,
    _writer: Arc<Task>,
}

struct Occurrence {
    about: ObjectReference,
    severity: Severity,
    reason: Text,
    message: Text,
    component: Text,
    host: Text,
}

/// An object's reference, for which it needs its `apiVersion` and `kind`.
pub fn reference_to(object: &impl Object) -> ObjectReference {
    let mut reference = value!({"apiVersion": object.as_ref()["apiVersion"], "kind": object.as_ref()["kind"]});
    for field in ["name", "namespace", "resourceVersion", "uid"] {
        reference.set(field, &object.meta().raw()[field]);
    }
    reference.into()
}

impl Recorder {
    pub fn start(client: Client, clock: Clock) -> Self {
        let (sender, mut receiver) = mpsc::channel(MOST_WAITING);
        let mut writer = Writer { client, series: Recent::default(), paid_until: Recent::default(), last_stamp: 0 };
        let task = Task::spawn(async move {
            while let Some((occurrence, time)) = receiver.recv().await {
                if let Err(error) = writer.write(occurrence, time).await {
                    tracing::debug!("an event was not recorded: {error}");
                }
            }
        });
        Self { sender, clock, component: "skeg".into(), host: Text::default(), _writer: Arc::new(task) }
    }

    /// The same recorder, naming another component as the source.
    #[must_use]
    pub fn named(&self, component: &str) -> Self {
        Self { component: component.into(), ..self.clone() }
    }

    #[must_use]
    pub fn on_host(&self, host: &str) -> Self {
        Self { host: host.into(), ..self.clone() }
    }

    pub fn normal(&self, about: &impl Object, reason: &str, message: impl AsRef<str>) {
        self.record(reference_to(about), Severity::Normal, reason, message);
    }

    pub fn warning(&self, about: &impl Object, reason: &str, message: impl AsRef<str>) {
        self.record(reference_to(about), Severity::Warning, reason, message);
    }

    /// For a part of an object, give the reference a `fieldPath` such as `spec.containers{web}`.
    pub fn record(&self, about: ObjectReference, severity: Severity, reason: &str, message: impl AsRef<str>) {
        let message = message.as_ref();
        let message = message[..message.floor_char_boundary(LONGEST_MESSAGE)].into();
        let (component, host) = (self.component.clone(), self.host.clone());
        let occurrence = Occurrence { about, severity, reason: reason.into(), message, component, host };
        if self.sender.try_send((occurrence, self.clock.now())).is_err() {
            tracing::debug!("a {reason} event was dropped, because too many are waiting");
        }
    }
}

/// Writes one event at a time, which leaves the store to more urgent work.
struct Writer {
    client: Client,
    /// The stamp in the name, and the count, of the Event that stands for each distinct message. No stamp is 0.
    series: Recent<(u64, i64)>,
    paid_until: Recent<i64>,
    last_stamp: u64,
}

impl Writer {
    async fn write(&mut self, occurrence: Occurrence, time: Time) -> ApiResult<()> {
        let Occurrence { about, severity, reason, message, component, host } = occurrence;
        let part = |field: &str| about.raw()[field].str();
        let topic = [part("uid"), part("name"), part("fieldPath"), &reason];
        let paid_until = self.paid_until.entry(topic);
        let owed_until = time.as_second().max(*paid_until) + SECONDS_PER_EVENT;
        let is_allowed = owed_until <= time.as_second() + BURST * SECONDS_PER_EVENT;
        let (stamp, count) = self.series.entry((topic, &message));
        *count += 1;
        if !is_allowed {
            return Ok(());
        }
        *paid_until = owed_until;

        let namespace = if about.namespace().is_empty() { "default" } else { about.namespace() };
        let stem = Some(about.name()).filter(|name| name.len() < 230 && skeg_api::names::dns_subdomain(name).is_none());
        let name = |stamp: u64| format!("{}.{stamp:x}", stem.unwrap_or("event"));
        if *stamp != 0 {
            let patch = value!({"count": *count, "lastTimestamp": time});
            if found(self.client.patch::<Event>(namespace, &name(*stamp), PatchType::Merge, patch).await)?.is_some() {
                return Ok(());
            }
        }
        self.last_stamp = u64::try_from(time.as_nanosecond()).unwrap_or_default().max(self.last_stamp + 1);
        *stamp = self.last_stamp;
        let event = Event::named(namespace, &name(*stamp))
            .with_involved_object(about.clone())
            .with_type(if severity == Severity::Normal { "Normal" } else { "Warning" })
            .with_reason(reason)
            .with_message(message)
            .with_source(EventSource::new().with_component(component.clone()).with_host(host.clone()))
            .with_reporting_component(component)
            .with_reporting_instance(host)
            .with_first_timestamp(time)
            .with_last_timestamp(time)
            .with_count(*count);
        self.client.create(&event).await.map(drop)
    }
}

/// A map that forgets the entries that have gone unused the longest. It keeps only a keyed hash of each key, so its
/// size does not depend on them; a collision would merely merge two events.
#[derive(Default)]
struct Recent<V> {
    hasher: RandomState,
    young: HashMap<u64, V>,
    old: HashMap<u64, V>,
}

impl<V: Default> Recent<V> {
    fn entry(&mut self, key: impl Hash) -> &mut V {
        if self.young.len() >= MOST_REMEMBERED {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.entry(self.hasher.hash_one(key)).or_insert_with_key(|hash| self.old.remove(hash).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_entries_hold_no_keys_and_only_the_used_ones_last() {
        let (mut recent, key) = (Recent::<usize>::default(), Arc::<str>::from("used"));
        for other in 0..3 * MOST_REMEMBERED {
            *recent.entry(key.clone()) += 1;
            *recent.entry(other) += 1;
        }
        assert_eq!(Arc::strong_count(&key), 1);
        assert_eq!([*recent.entry(key), *recent.entry(0_usize)], [3 * MOST_REMEMBERED, 0]);
    }
}
