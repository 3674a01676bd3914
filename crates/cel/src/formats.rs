//! The named formats of strings, which schemas and rules share.

use std::net::{Ipv4Addr, Ipv6Addr};

use base64::prelude::*;
use jiff::{SignedDuration, civil::Date, tz::TimeZone};
use skeg_api::{Time, names};

use crate::{library, pattern};

/// Formats that are known and that any string passes.
const UNCHECKED: &str = "password bsonobjectid isbn isbn10 isbn13 creditcard ssn hexcolor rgbcolor";

/// Whether the text has the format, or `None` if there is no such format.
pub fn has_format(format: &str, text: &str) -> Option<bool> {
    let matches = |wanted: &str| pattern::compile(wanted).is_ok_and(|wanted| wanted.is_match(text));
    let uuid = |version: &str| {
        matches(&format!("^(?i)[0-9a-f]{{8}}-?[0-9a-f]{{4}}-?{version}[0-9a-f]{{3}}-?[0-9a-f]{{4}}-?[0-9a-f]{{12}}$"))
    };
    Some(match format.replace('-', "").as_str() {
        "byte" => BASE64_STANDARD.decode(text).is_ok(),
        "date" => text.len() == 10 && text.parse::<Date>().is_ok(),
        "datetime" => text.parse::<Time>().is_ok(),
        "duration" => duration(text).is_some() || matches(r"^(?i)(\d+\s*[a-zµ]+\s*)+$"),
        "uri" => library::is_url(text),
        "email" => matches(r"^[^@\s]+@[^@\s]+$"),
        "hostname" => names::dns_subdomain(&text.to_lowercase()).is_none(),
        "ipv4" => text.parse::<Ipv4Addr>().is_ok(),
        "ipv6" => text.parse::<Ipv6Addr>().is_ok(),
        "cidr" => library::parse_cidr(text).is_some(),
        "mac" => matches("^(?i)([0-9a-f]{2}([:-][0-9a-f]{2}){5,19}|[0-9a-f]{4}(\\.[0-9a-f]{4}){2,9})$"),
        "uuid" => uuid("[0-9a-f]"),
        versioned @ ("uuid3" | "uuid4" | "uuid5") => uuid(&versioned[4..]),
        "k8sshortname" => names::dns_label(text).is_none(),
        "k8slongname" => names::dns_subdomain(text).is_none(),
        other => UNCHECKED.split(' ').any(|known| known == other).then_some(true)?,
    })
}

/// A time, or the start of a date.
pub fn date_time(text: &str) -> Option<Time> {
    text.parse().ok().or_else(|| TimeZone::UTC.to_timestamp(text.parse::<Date>().ok()?.into()).ok())
}

/// Go's form, such as `1h30m` or `-1.5s`.
pub fn duration(text: &str) -> Option<SignedDuration> {
    const UNITS: [(&str, f64); 7] =
        [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9), ("m", 6e10), ("h", 3.6e12)];
    let (mut rest, mut nanos) = (text.strip_prefix(['-', '+']).unwrap_or(text), 0i64);
    if rest == "0" {
        return Some(SignedDuration::ZERO);
    }
    loop {
        let (number, after) = rest.split_at(rest.find(|letter: char| !letter.is_ascii_digit() && letter != '.')?);
        let (scale, after) = UNITS.into_iter().find_map(|(unit, scale)| Some((scale, after.strip_prefix(unit)?)))?;
        let part = Some(number.parse::<f64>().ok()? * scale).filter(|part| *part < i64::MAX as f64)?;
        (nanos, rest) = (nanos.checked_add(part.round() as i64)?, after);
        if rest.is_empty() {
            return Some(SignedDuration::from_nanos(if text.starts_with('-') { -nanos } else { nanos }));
        }
    }
}
