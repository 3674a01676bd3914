//! Sets of completion indexes, written as `1,3-5`.

use std::{collections::BTreeMap, fmt};

/// Ranges that neither touch nor overlap: the last index of each, by its first.
#[derive(Clone, Default)]
pub struct Indexes(BTreeMap<i64, i64>);

impl Indexes {
    /// Leaves out what is malformed, and indexes from `limit` up.
    pub fn parse(text: &str, limit: i64) -> Self {
        let mut indexes = Self::default();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            if let (Ok(first), Ok(last)) = (first.parse(), last.parse::<i64>()) {
                indexes.add(first, last.min(limit - 1));
            }
        }
        indexes
    }

    pub fn insert(&mut self, index: i64) {
        self.add(index, index);
    }

    fn add(&mut self, mut first: i64, mut last: i64) {
        if first > last {
            return;
        }
        while let Some((&start, &end)) = self.0.range(..=last + 1).next_back().filter(|(_, end)| **end >= first - 1) {
            self.0.remove(&start);
            (first, last) = (first.min(start), last.max(end));
        }
        self.0.insert(first, last);
    }

    /// The last index of the run that holds this one.
    pub fn run_end(&self, index: i64) -> Option<i64> {
        self.0.range(..=index).next_back().map(|(_, last)| *last).filter(|last| *last >= index)
    }

    pub fn contains(&self, index: i64) -> bool {
        self.run_end(index).is_some()
    }

    pub fn count(&self) -> i64 {
        self.0.iter().map(|(first, last)| last - first + 1).sum()
    }

    pub fn count_shared(&self, other: &Self) -> i64 {
        let mut union = self.clone();
        other.0.iter().for_each(|(first, last)| union.add(*first, *last));
        self.count() + other.count() - union.count()
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(at, (first, last))| {
            write!(output, "{}{first}", if at > 0 { "," } else { "" })?;
            if last > first { write!(output, "{}{last}", if last - first == 1 { ',' } else { '-' }) } else { Ok(()) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_join_and_print_as_upstream_prints_them() {
        let mut indexes = Indexes::parse("0,1,4-6,8-20,x", 10);
        assert_eq!((indexes.to_string(), indexes.count()), ("0,1,4-6,8,9".into(), 7));
        indexes.insert(7);
        assert_eq!(indexes.to_string(), "0,1,4-9");
        assert_eq!(indexes.count_shared(&Indexes::parse("1-4", 10)), 2);
    }
}
