//! Quantities and semantic versions.

use std::sync::Arc;

use super::{Outcome, or_fail};
use crate::{
    Val,
    Val::{Bool, Double, Int, Quantity, Str},
    eval::Machine,
};

pub const SIGNATURES: &str = "
    quantity: string -> quantity
    isQuantity: string -> bool
    .isInteger: quantity -> bool
    .asInteger .sign: quantity -> int
    .asApproximateFloat: quantity -> double
    .add .sub: quantity quantity -> quantity | quantity int -> quantity
    .isLessThan .isGreaterThan: quantity quantity -> bool | semver semver -> bool
    .compareTo: quantity quantity -> int | semver semver -> int
    semver: string -> semver | string bool -> semver
    isSemver: string -> bool | string bool -> bool
    .major .minor .patch: semver -> int";

/// Ordered by precedence.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Semver {
    numbers: [u32; 3],
    is_release: bool,
    /// Numbers come before words.
    prerelease: Arc<[Result<u64, String>]>,
}

impl Semver {
    /// A lenient reading allows `v1.02`.
    fn parse(text: &str, is_lenient: bool) -> Option<Self> {
        let text = text.strip_prefix('v').filter(|_| is_lenient).unwrap_or(text).split('+').next()?;
        let (core, prerelease) = text.split_once('-').map_or((text, None), |(core, rest)| (core, Some(rest)));
        let number = |part: &str| part.parse::<u32>().ok().filter(|number| is_lenient || number.to_string() == part);
        let mut numbers = core.split('.').map(number).collect::<Option<Vec<_>>>()?;
        numbers.resize(if is_lenient { numbers.len().max(3) } else { numbers.len() }, 0);
        let identifier = |part: &str| {
            (!part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'))
                .then(|| part.parse().map_err(|_| part.into()))
        };
        let identifiers =
            prerelease.into_iter().flat_map(|rest| rest.split('.')).map(identifier).collect::<Option<_>>()?;
        Some(Self { numbers: numbers.try_into().ok()?, is_release: prerelease.is_none(), prerelease: identifiers })
    }
}

pub fn call(_: &mut Machine, name: &str, arguments: &[Val]) -> Outcome {
    let whole =
        |amount: &skeg_api::Quantity| i64::try_from(amount.nanos() / 1_000_000_000).ok().filter(|_| amount.is_whole());
    let version = |text: &str, rest: &[Val]| Semver::parse(text, matches!(rest, [Bool(true)]));
    Ok(Some(match (name, arguments) {
        ("quantity", [Str(text)]) => Quantity(or_fail(text.parse().ok(), "the string is not a quantity")?),
        ("isQuantity", [Str(text)]) => Bool(text.parse::<skeg_api::Quantity>().is_ok()),
        (".isInteger", [Quantity(amount)]) => Bool(whole(amount).is_some()),
        (".asInteger", [Quantity(amount)]) => Int(or_fail(whole(amount), "cannot convert value to integer")?),
        (".sign", [Quantity(amount)]) => Int(amount.nanos().signum() as i64),
        (".asApproximateFloat", [Quantity(amount)]) => Double(amount.as_float()),
        (".add" | ".sub", [Quantity(amount), other]) => {
            let other = match other {
                Quantity(other) => *other,
                Int(units) => skeg_api::Quantity::from_units(*units),
                _ => return Ok(None),
            };
            Quantity(if name == ".add" { *amount + other } else { *amount - other })
        }
        (".isLessThan" | ".isGreaterThan" | ".compareTo", [left, right]) => match (name, left.compare(right)) {
            (".compareTo", Some(order)) => Int(order as i64),
            (_, Some(order)) => Bool(if name == ".isLessThan" { order.is_lt() } else { order.is_gt() }),
            (_, None) => return Ok(None),
        },
        ("semver", [Str(text), rest @ ..]) => {
            Val::Semver(or_fail(version(text, rest), "the string is not a semantic version")?)
        }
        ("isSemver", [Str(text), rest @ ..]) => Bool(version(text, rest).is_some()),
        (".major", [Val::Semver(version)]) => Int(version.numbers[0].into()),
        (".minor", [Val::Semver(version)]) => Int(version.numbers[1].into()),
        (".patch", [Val::Semver(version)]) => Int(version.numbers[2].into()),
        _ => return Ok(None),
    }))
}
