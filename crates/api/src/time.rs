//! The two forms of time on the wire: RFC 3339 in UTC, to the second or to the microsecond.

use jiff::fmt::temporal::DateTimePrinter;

use crate::Value;

pub type Time = jiff::Timestamp;

pub fn seconds(time: Time) -> Value {
    print(time, 0)
}

pub fn micro(time: Time) -> Value {
    print(time, 6)
}

fn print(time: Time, digits: u8) -> Value {
    DateTimePrinter::new().precision(Some(digits)).timestamp_to_string(&time).into()
}
