//! Events expire an hour after they last happened.

use skeg_api::{Object, core::Event};
use skeg_client::{Cache, Context, Driver};

use crate::shared::{after, created, has_come};

const LIFETIME_SECONDS: i64 = 3600;

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "event-expiry-controller");
    let events: Cache<Event> = driver.primary();
    driver.run(move |key, plan| {
        let Some(event) = events.at(key).filter(|event| !event.is_terminating()) else { return };
        let repeats = [event.last_timestamp(), event.series().and_then(|series| series.last_observed_time())];
        // A writer's clock may be wrong, and a time in the future would keep the event for ever.
        let last = repeats.into_iter().flatten().filter(|time| *time <= plan.now).fold(created(&event), Ord::max);
        if has_come(plan, after(last, LIFETIME_SECONDS)) {
            plan.delete_unchanged(&event, None);
        }
    })
}
