use skeg_api::Time;

use super::{Outcome, or_fail};
use crate::{Val, Val::*, eval::Machine, formats};

pub const SIGNATURES: &str = "
    int: number -> int | string -> int | timestamp -> int | duration -> int
    uint: number -> uint | string -> uint
    double: number -> double | string -> double
    string: number -> string | string -> string | bool -> string | bytes -> string | timestamp -> string | duration -> string | ip -> string | cidr -> string
    bool: bool -> bool | string -> bool
    bytes: bytes -> bytes | string -> bytes
    timestamp: timestamp -> timestamp | string -> timestamp | int -> timestamp
    duration: duration -> duration | string -> duration
    dyn: dyn -> dyn
    type: dyn -> type";

pub fn call(_: &mut Machine, name: &str, arguments: &[Val]) -> Outcome {
    let [value] = arguments else { return Ok(None) };
    let whole = || match value {
        Int(number) => Some(i128::from(*number)),
        Uint(number) => Some(i128::from(*number)),
        Double(number) => number.is_finite().then_some(*number as i128),
        Str(text) => text.parse().ok(),
        Timestamp(time) => Some(time.as_second().into()),
        Duration(duration) => Some(duration.as_nanos()),
        _ => None,
    };
    let converted = match (name, value) {
        ("type", _) => Some(Type(value.type_name())),
        _ if name == "dyn" || name == value.type_name() => Some(value.clone()),
        ("int", _) => whole().and_then(|number| number.try_into().ok()).map(Int),
        ("uint", _) => whole().and_then(|number| number.try_into().ok()).map(Uint),
        ("double", Str(text)) => text.parse().ok().map(Double),
        ("double", _) => whole().map(|number| Double(number as f64)),
        ("string", _) => text(value).map(Val::from),
        ("bool", Str(text)) => [("1 t true True TRUE", true), ("0 f false False FALSE", false)]
            .into_iter()
            .find(|(words, _)| words.split(' ').any(|word| word == text))
            .map(|(_, flag)| Bool(flag)),
        ("bytes", Str(text)) => Some(Bytes(text.as_bytes().into())),
        ("timestamp", Str(text)) => text.parse().ok().map(Timestamp),
        ("timestamp", Int(seconds)) => Time::from_second(*seconds).ok().map(Timestamp),
        ("duration", Str(text)) => formats::duration(text).map(Duration),
        _ => return Ok(None),
    };
    or_fail(converted, &format!("type conversion error from '{}' to '{name}'", value.type_name())).map(Some)
}

pub fn text(value: &Val) -> Option<String> {
    Some(match value {
        Str(text) => text.to_string(),
        Bool(flag) => flag.to_string(),
        Int(number) => number.to_string(),
        Uint(number) => number.to_string(),
        Double(number) => number.to_string(),
        Bytes(bytes) => str::from_utf8(bytes).ok()?.into(),
        Timestamp(time) => time.to_string(),
        Duration(duration) => format!("{}s", duration.as_secs_f64()),
        Ip(address) => address.to_string(),
        Cidr(range) => range.to_string(),
        _ => return None,
    })
}
