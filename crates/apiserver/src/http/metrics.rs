//! `/metrics`, in Prometheus's text format and under upstream's names.

use std::{collections::BTreeMap, fmt::Write, sync::atomic::Ordering, time::Duration};

use http::StatusCode;
use parking_lot::Mutex;
use skeg_api::{ResourceId, Text};

use crate::{Attributes, server::Core};

/// Upper bounds, in seconds.
const BUCKETS: [f64; 9] = [0.0005, 0.002, 0.005, 0.025, 0.1, 0.4, 1.0, 5.0, 60.0];

#[derive(Default)]
pub struct Metrics(Mutex<BTreeMap<Label, Series>>);

/// Only names that the server knows, so that clients cannot make the series grow.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    resource: ResourceId,
    subresource: Text,
    verb: Text,
}

#[derive(Default)]
struct Series {
    by_code: BTreeMap<u16, u64>,
    buckets: [u64; BUCKETS.len()],
    seconds: f64,
}

impl Metrics {
    pub fn label(&self, core: &Core, request: &Attributes) -> Label {
        let Some(resource) = core.resource(&request.resource) else { return Label::default() };
        let subresource =
            resource.subresource(&request.subresource).map(|known| known.name.clone()).unwrap_or_default();
        Label { resource: resource.id.clone(), subresource, verb: request.verb.clone() }
    }

    pub fn record(&self, label: Label, code: StatusCode, elapsed: Duration) {
        let (mut all, seconds) = (self.0.lock(), elapsed.as_secs_f64());
        let series = all.entry(label).or_default();
        *series.by_code.entry(code.as_u16()).or_default() += 1;
        series
            .buckets
            .iter_mut()
            .zip(BUCKETS)
            .filter(|(_, bound)| seconds <= *bound)
            .for_each(|(count, _)| *count += 1);
        series.seconds += seconds;
    }
}

pub fn render(core: &Core) -> Result<String, std::fmt::Error> {
    const DURATION: &str = "apiserver_request_duration_seconds";
    let (mut totals, mut durations) =
        ("# TYPE apiserver_request_total counter\n".to_owned(), format!("# TYPE {DURATION} histogram\n"));
    for (Label { resource, subresource, verb }, series) in core.http.metrics.0.lock().iter() {
        let verb = match verb.as_str() {
            "create" => "POST".into(),
            "update" => "PUT".into(),
            other => other.to_uppercase(),
        };
        let labels = format!(
            "group={:?},resource={:?},subresource={subresource:?},verb={verb:?},version={:?}",
            resource.group, resource.plural, resource.version
        );
        series.by_code.iter().try_for_each(|(code, count)| {
            writeln!(totals, "apiserver_request_total{{code=\"{code}\",{labels}}} {count}")
        })?;
        BUCKETS.iter().zip(series.buckets).try_for_each(|(bound, count)| {
            writeln!(durations, "{DURATION}_bucket{{{labels},le=\"{bound}\"}} {count}")
        })?;
        let count: u64 = series.by_code.values().sum();
        writeln!(
            durations,
            "{DURATION}_bucket{{{labels},le=\"+Inf\"}} {count}\n{DURATION}_sum{{{labels}}} {}\n{DURATION}_count{{{labels}}} {count}",
            series.seconds
        )?;
    }
    let mut text = totals + &durations + "# TYPE apiserver_storage_objects gauge\n";
    for collection in core.cache.collections() {
        let id =
            ResourceId { group: collection.group.clone(), plural: collection.plural.clone(), ..Default::default() };
        writeln!(text, "apiserver_storage_objects{{resource=\"{id}\"}} {}", collection.len())?;
    }
    let seats = &core.http.seats;
    writeln!(
        text,
        "# TYPE apiserver_flowcontrol_current_executing_seats gauge\napiserver_flowcontrol_current_executing_seats {}",
        seats.in_use()
    )?;
    let refused = seats.refused.load(Ordering::Relaxed);
    writeln!(
        text,
        "# TYPE apiserver_flowcontrol_rejected_requests_total counter\napiserver_flowcontrol_rejected_requests_total {refused}"
    )?;
    Ok(text)
}
