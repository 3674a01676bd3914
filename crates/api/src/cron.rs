//! A CronJob's schedule. As upstream, a local time that daylight saving skips does not fire, and one that it repeats
//! fires twice.

use std::str::FromStr;

use jiff::{
    SignedDuration,
    civil::Date,
    tz::{AmbiguousOffset, TimeZone},
};

use crate::Time;

/// Long enough to meet a 29 February.
const DAYS_SEARCHED: usize = 9 * 366;
const MONTHS: &[&str] = &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: &[&str] = &["sun", "mon", "tue", "wed", "thu", "fri", "sat"];
/// Set in a field that was written as `*`.
const ANY: u64 = 1 << 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// Minutes, hours, days of the month, months and days of the week, as sets of bits.
    Calendar([u64; 5]),
    Every(SignedDuration),
}

/// The zone of this IANA name, or the machine's own.
pub fn time_zone(name: Option<&str>) -> Result<TimeZone, String> {
    name.map_or_else(
        || Ok(TimeZone::system()),
        |name| TimeZone::get(name).map_err(|_| format!("unknown time zone {name}")),
    )
}

impl FromStr for Schedule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(period) = text.strip_prefix("@every ") {
            let period: SignedDuration =
                period.trim().parse().map_err(|error| format!("failed to parse duration {text}: {error}"))?;
            return Ok(Self::Every(SignedDuration::from_secs(period.as_secs().max(1))));
        }
        let fields: Vec<&str> = match text {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            _ if text.starts_with('@') => return Err(format!("unrecognized descriptor: {text}")),
            _ => text,
        }
        .split_whitespace()
        .collect();
        let [minute, hour, day, month, weekday] = fields[..] else {
            return Err(format!("expected exactly 5 fields, found {}: [{}]", fields.len(), fields.join(" ")));
        };
        Ok(Self::Calendar([
            field(minute, 0, 59, &[])?,
            field(hour, 0, 23, &[])?,
            field(day, 1, 31, &[])?,
            field(month, 1, 12, MONTHS)?,
            field(weekday, 0, 6, WEEKDAYS)?,
        ]))
    }
}

fn field(text: &str, least: usize, most: usize, names: &[&str]) -> Result<u64, String> {
    let number = |word: &str| word.parse::<usize>().map_err(|_| format!("failed to parse int from {word}"));
    let named = |word: &str| match names.iter().position(|name| name.eq_ignore_ascii_case(word)) {
        Some(at) => Ok(least + at),
        None => number(word),
    };
    text.split(',').filter(|part| !part.is_empty()).try_fold(0, |bits, part| {
        let (range, step) = part.split_once('/').map_or((part, None), |(range, step)| (range, Some(step)));
        let is_any = matches!(range, "*" | "?");
        let (first, last) = match range.split_once('-') {
            _ if is_any => (least, most),
            Some((first, last)) => (named(first)?, named(last)?),
            None => (named(range)?, if step.is_some() { most } else { named(range)? }),
        };
        match step.map_or(Ok(1), number)? {
            _ if first < least => Err(format!("beginning of range ({first}) below minimum ({least}): {part}")),
            _ if last > most => Err(format!("end of range ({last}) above maximum ({most}): {part}")),
            _ if first > last => Err(format!("beginning of range ({first}) beyond end of range ({last}): {part}")),
            0 => Err(format!("step of range should be a positive number: {part}")),
            step => {
                let any = if is_any && step == 1 { ANY } else { 0 };
                Ok((first..=last).step_by(step).fold(bits | any, |bits, at| bits | 1 << at))
            }
        }
    })
}

impl Schedule {
    /// The first time that it fires after `time`.
    pub fn next_after(&self, time: Time, zone: &TimeZone) -> Option<Time> {
        match self {
            Self::Every(period) => time.checked_add(*period).ok(),
            Self::Calendar(fields) => {
                let days = std::iter::successors(Some(zone.to_datetime(time).date()), |day| day.tomorrow().ok());
                days.take(DAYS_SEARCHED).find_map(|day| firings(fields, day, zone).filter(|at| *at > time).min())
            }
        }
    }

    /// The last time that it fires after `since` and no later than `now`. The gap's length does not add to the cost.
    pub fn latest_between(&self, since: Time, now: Time, zone: &TimeZone) -> Option<Time> {
        let latest = match self {
            Self::Every(period) => {
                let gap = now.as_second() - since.as_second();
                Time::from_second(now.as_second() - gap.rem_euclid(period.as_secs())).ok()
            }
            Self::Calendar(fields) => {
                let days = std::iter::successors(Some(zone.to_datetime(now).date()), |day| day.yesterday().ok());
                days.take(DAYS_SEARCHED).find_map(|day| firings(fields, day, zone).filter(|at| *at <= now).max())
            }
        };
        latest.filter(|latest| *latest > since)
    }
}

fn firings(fields: &[u64; 5], day: Date, zone: &TimeZone) -> impl Iterator<Item = Time> {
    let [minutes, hours, days, months, weekdays] = *fields;
    let has = |bits: u64, at: i8| bits >> at & 1 == 1;
    let (is_day, is_weekday) = (has(days, day.day()), has(weekdays, day.weekday().to_sunday_zero_offset()));
    let is_due = has(months, day.month())
        && if (days | weekdays) & ANY == 0 { is_day || is_weekday } else { is_day && is_weekday };
    let hours = (0..24).filter(move |hour| is_due && has(hours, *hour));
    let times =
        hours.flat_map(move |hour| (0..60).filter(move |at| has(minutes, *at)).map(move |at| day.at(hour, at, 0, 0)));
    times.flat_map(|local| {
        let offsets = match zone.to_ambiguous_timestamp(local).offset() {
            AmbiguousOffset::Unambiguous { offset } => [Some(offset), None],
            AmbiguousOffset::Fold { before, after } => [Some(before), Some(after)],
            AmbiguousOffset::Gap { .. } => [None, None],
        };
        offsets.into_iter().filter_map(move |offset| offset?.to_timestamp(local).ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(schedule: &str, zone: &str, after: &str) -> String {
        let schedule: Schedule = schedule.parse().unwrap();
        let next = schedule.next_after(after.parse().unwrap(), &time_zone(Some(zone)).unwrap());
        next.map(|time| time.to_string()).unwrap_or_default()
    }

    #[test]
    fn fields_combine_as_in_cron() {
        assert_eq!(next("*/15 9-17 * * MON-fri", "UTC", "2025-01-03T17:45:00Z"), "2025-01-06T09:00:00Z");
        assert_eq!(next("0 0 13 * 5", "UTC", "2025-01-10T00:00:00Z"), "2025-01-13T00:00:00Z");
        assert_eq!(next("0 0 29 2 ?", "UTC", "2025-01-01T00:00:00Z"), "2028-02-29T00:00:00Z");
        assert_eq!(next("0 0 30 2 *", "UTC", "2025-01-01T00:00:00Z"), "");
        assert_eq!(next("@every 1h30m", "UTC", "2025-01-01T00:00:00Z"), "2025-01-01T01:30:00Z");
    }

    #[test]
    fn daylight_saving_skips_and_repeats() {
        assert_eq!(next("30 2 * * *", "Europe/Berlin", "2025-03-29T02:00:00Z"), "2025-03-31T00:30:00Z");
        assert_eq!(next("30 2 * * *", "Europe/Berlin", "2025-10-26T00:30:00Z"), "2025-10-26T01:30:00Z");
    }

    #[test]
    fn a_long_outage_leaves_one_missed_time() {
        let (since, now) = ("1999-01-01T00:00:00Z".parse().unwrap(), "2025-06-01T10:07:30Z".parse().unwrap());
        let latest = "*/5 * * * *".parse::<Schedule>().unwrap().latest_between(since, now, &TimeZone::UTC);
        assert_eq!(latest.unwrap().to_string(), "2025-06-01T10:05:00Z");
    }

    #[test]
    fn bad_schedules_are_refused() {
        for text in ["", "* * * *", "60 * * * *", "* * 0 * *", "*/0 * * * *", "5-1 * * * *", "@often", "a * * * *"] {
            assert!(text.parse::<Schedule>().is_err(), "{text}");
        }
    }
}
