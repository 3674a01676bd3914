use jiff::tz::{Offset, TimeZone};

use super::{Outcome, or_fail};
use crate::{Val, Val::*, eval::Machine};

pub const SIGNATURES: &str = "
    +: timestamp duration -> timestamp | duration timestamp -> timestamp | duration duration -> duration
    -: timestamp duration -> timestamp | timestamp timestamp -> duration | duration duration -> duration
    .getFullYear .getMonth .getDate .getDayOfMonth .getDayOfWeek .getDayOfYear: timestamp -> int | timestamp string -> int
    .getHours .getMinutes .getSeconds .getMilliseconds: timestamp -> int | timestamp string -> int | duration -> int";

pub fn call(_: &mut Machine, name: &str, arguments: &[Val]) -> Outcome {
    let result = match (name, arguments) {
        ("+", [Timestamp(time), Duration(more)] | [Duration(more), Timestamp(time)]) => {
            time.checked_add(*more).ok().map(Timestamp)
        }
        ("-", [Timestamp(time), Duration(less)]) => time.checked_sub(*less).ok().map(Timestamp),
        ("-", [Timestamp(later), Timestamp(earlier)]) => Some(Duration(later.duration_since(*earlier))),
        ("+", [Duration(left), Duration(right)]) => left.checked_add(*right).map(Duration),
        ("-", [Duration(left), Duration(right)]) => left.checked_sub(*right).map(Duration),
        (".getHours", [Duration(duration)]) => Some(Int(duration.as_hours())),
        (".getMinutes", [Duration(duration)]) => Some(Int(duration.as_mins())),
        (".getSeconds", [Duration(duration)]) => Some(Int(duration.as_secs())),
        (".getMilliseconds", [Duration(duration)]) => duration.as_millis().try_into().ok().map(Int),
        (_, [Timestamp(time), rest @ ..]) if name.starts_with('.') => {
            let local =
                or_fail(rest.first().and_then(Val::as_str).map_or(Some(TimeZone::UTC), zone), "unknown time zone")?
                    .to_datetime(*time);
            Some(Int(match name {
                ".getFullYear" => local.year().into(),
                ".getMonth" => i64::from(local.month()) - 1,
                ".getDate" => local.day().into(),
                ".getDayOfMonth" => i64::from(local.day()) - 1,
                ".getDayOfWeek" => local.weekday().to_sunday_zero_offset().into(),
                ".getDayOfYear" => i64::from(local.day_of_year()) - 1,
                ".getHours" => local.hour().into(),
                ".getMinutes" => local.minute().into(),
                ".getSeconds" => local.second().into(),
                _ => local.millisecond().into(),
            }))
        }
        _ => return Ok(None),
    };
    or_fail(result, "time overflow").map(Some)
}

/// A name, or an offset such as `-08:00`.
fn zone(name: &str) -> Option<TimeZone> {
    let Some((hours, minutes)) = name.split_once(':') else { return TimeZone::get(name).ok() };
    let minutes = i32::from(hours.parse::<i8>().ok()?).abs() * 60 + i32::from(minutes.parse::<u8>().ok()?);
    Some(Offset::from_seconds(if name.starts_with('-') { -60 } else { 60 } * minutes).ok()?.to_time_zone())
}
