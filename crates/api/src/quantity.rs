//! Amounts such as `500m` and `1.5Gi`, exact to a billionth.

use std::{cmp::Ordering, fmt, iter::Sum, ops, str::FromStr};

const NANOS: i128 = 1_000_000_000;
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

/// Comparisons ignore the notation, and sums keep that of their first term that is not zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("quantities must match the regular expression '^([+-]?[0-9.]+)([eEinumkKMGTP]*[-+]?[0-9]*)$'")]
    Syntax,
    #[error("unable to parse quantity's suffix")]
    Suffix,
    #[error("quantities must be under 10^29")]
    TooLarge,
}

/// A quantity as it was typed.
struct Parts<'a> {
    is_negative: bool,
    whole: &'a str,
    fraction: &'a str,
    notation: Notation,
    /// Of ten, or of 1024 in binary notation.
    power: i32,
}

impl<'a> Parts<'a> {
    fn split(text: &'a str) -> Result<Self, QuantityError> {
        let digits = |text: &'a str| text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        let (whole, rest) = digits(text.strip_prefix(['-', '+']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), digits);
        let after_letters = suffix.trim_start_matches(|letter| "eEinumkKMGTP".contains(letter));
        if text.is_empty() || !digits(after_letters.strip_prefix(['-', '+']).unwrap_or(after_letters)).1.is_empty() {
            return Err(QuantityError::Syntax);
        }
        let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|at| at as i32);
        let (notation, power) = if let Some(at) = position(&DECIMAL_SUFFIXES) {
            (Notation::Decimal, at * 3 - 9)
        } else if let Some(at) = position(&BINARY_SUFFIXES) {
            (Notation::Binary, at)
        } else {
            let exponent = suffix.strip_prefix(['e', 'E']).and_then(|exponent| exponent.parse::<i16>().ok());
            (Notation::Exponent, exponent.ok_or(QuantityError::Suffix)?.into())
        };
        let whole = whole.trim_start_matches('0');
        Ok(Self { is_negative: text.starts_with('-'), whole, fraction, notation, power })
    }

    /// Rounded away from zero, so that a request for something is never a request for nothing.
    fn nanos(&self) -> Option<i128> {
        let is_binary = self.notation == Notation::Binary;
        let (kept, dropped) = self.fraction.split_at(self.fraction.len().min(18));
        let mut digits = self.whole.bytes().chain(kept.bytes());
        let digits = digits.try_fold(0i128, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()))?;
        let digits = digits.checked_add(dropped.bytes().any(|digit| digit != b'0').into())?;
        let scaled = if is_binary { digits.saturating_mul(1 << (10 * self.power)) } else { digits };
        let shift = 9 - kept.len() as i32 + if is_binary { 0 } else { self.power };
        let nanos = match 10i128.checked_pow(shift.unsigned_abs()) {
            _ if scaled == 0 => 0,
            Some(factor) if shift >= 0 && is_binary => scaled.saturating_mul(factor),
            factor if shift >= 0 => scaled.checked_mul(factor?)?,
            Some(divisor) => (scaled - 1) / divisor + 1,
            None => 1,
        };
        let nanos = if is_binary { nanos.min(i128::from(i64::MAX) * NANOS) } else { nanos };
        Some(if self.is_negative { -nanos } else { nanos })
    }

    /// Whether upstream keeps this spelling, as it does for those that need no arithmetic.
    fn is_kept(&self) -> bool {
        if self.notation == Notation::Binary {
            let fits = self.whole.len() as i32 + self.power * 3 < 15;
            return fits && self.fraction.is_empty() && self.whole.parse::<i64>().is_ok_and(|whole| whole % 8 != 0);
        }
        let (scale, digits) = (self.power - self.fraction.len() as i32, [self.whole, self.fraction].concat());
        !self.whole.is_empty() && digits.len() <= 18 && scale >= -9 && scale % 3 == 0 && !digits.ends_with("000")
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let parts = Parts::split(text)?;
        Ok(Self { nanos: parts.nanos().ok_or(QuantityError::TooLarge)?, notation: parts.notation })
    }
}

impl Quantity {
    pub const ZERO: Self = Self { nanos: 0, notation: Notation::Decimal };

    pub fn from_units(units: i64) -> Self {
        Self::from_nanos(i128::from(units) * NANOS)
    }

    pub fn from_millis(millis: i64) -> Self {
        Self::from_nanos(i128::from(millis) * 1_000_000)
    }

    pub fn from_nanos(nanos: i128) -> Self {
        Self { nanos, notation: Notation::Decimal }
    }

    /// Prints with `Ki`, `Mi` and so on where that is exact.
    pub fn from_bytes(bytes: i64) -> Self {
        Self { notation: Notation::Binary, ..Self::from_units(bytes) }
    }

    /// The spelling that the API stores for `text`, where that is another one.
    pub fn respell(text: &str) -> Result<Option<String>, QuantityError> {
        if Parts::split(text).is_ok_and(|parts| parts.is_kept() && parts.nanos().is_some()) {
            return Ok(None);
        }
        Ok(Some(text.trim().parse::<Self>()?.to_string()).filter(|canonical| canonical != text))
    }

    /// Whole units, rounded away from zero.
    pub fn units(self) -> i64 {
        self.count(NANOS)
    }

    /// Thousandths, rounded away from zero.
    pub fn millis(self) -> i64 {
        self.count(1_000_000)
    }

    pub fn nanos(self) -> i128 {
        self.nanos
    }

    pub fn as_float(self) -> f64 {
        self.nanos as f64 / NANOS as f64
    }

    pub fn is_zero(self) -> bool {
        self.nanos == 0
    }

    pub fn is_negative(self) -> bool {
        self.nanos < 0
    }

    pub fn is_whole(self) -> bool {
        self.nanos % NANOS == 0
    }

    #[must_use]
    pub fn round_up_to_milli(self) -> Self {
        Self { nanos: self.steps(1_000_000).saturating_mul(1_000_000), ..self }
    }

    fn steps(self, step: i128) -> i128 {
        self.nanos / step + (self.nanos % step).signum()
    }

    fn count(self, step: i128) -> i64 {
        self.steps(step).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let reduce = |mut number: i128, base: i128, most: usize| {
            let mut steps = 0;
            while number % base == 0 && steps < most {
                (number, steps) = (number / base, steps + 1);
            }
            (number, steps)
        };
        if self.nanos == 0 {
            return output.write_str("0");
        }
        if self.notation == Notation::Binary && self.is_whole() && self.nanos.unsigned_abs() >= 1024 * NANOS as u128 {
            let (number, steps) = reduce(self.nanos / NANOS, 1024, BINARY_SUFFIXES.len() - 1);
            return write!(output, "{number}{}", BINARY_SUFFIXES[steps]);
        }
        match (self.notation, reduce(self.nanos, 1000, DECIMAL_SUFFIXES.len() - 1)) {
            (Notation::Exponent, (number, steps)) if steps != 3 => write!(output, "{number}e{}", steps as i32 * 3 - 9),
            (_, (number, steps)) => write!(output, "{number}{}", DECIMAL_SUFFIXES[steps]),
        }
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl ops::Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { nanos: self.nanos.saturating_add(other.nanos), ..if self.is_zero() { other } else { self } }
    }
}

impl ops::AddAssign for Quantity {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl ops::Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { nanos: self.nanos.saturating_sub(other.nanos), ..if self.is_zero() { other } else { self } }
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::ZERO, ops::Add::add)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn spellings_are_upstreams() {
        let cases = "0.5=500m 1000m=1 1500m=1500m 100000=100k 1.5M=1500k 1e3=1e3 1.5e3=1500 1e-3=1e-3 1e2=100 0Gi=0 \
                     -0=0 1.5Gi=1536Mi 1024Mi=1Gi 0.1Ki=102400m 9Ei=9223372036854775807 0.0000000001=1n";
        for (typed, stored) in cases.split_whitespace().filter_map(|case| case.split_once('=')) {
            assert_eq!(Quantity::respell(typed).unwrap().as_deref().unwrap_or(typed), stored);
        }
        for refused in ["", "1K", "1gi", "1GB", "1e", "1,5", "1Mi0", "1e100"] {
            assert!(refused.parse::<Quantity>().is_err(), "{refused}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn printing_keeps_the_amount(text in "[+-]?[0-9]{0,30}(\\.[0-9]{0,30})?([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,3})?") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert_eq!(quantity.to_string().parse(), Ok(quantity));
            }
        }
    }
}
