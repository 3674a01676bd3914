//! Decides whether a history of one register is linearizable, by searching for an order (Wing and Gong).

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Read(u64),
    Write(u64),
    /// Writes the second value if the register holds the first.
    Swap(u64, u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub action: Action,
    pub began: Duration,
    /// `None` if the outcome is unknown: it may take effect at any later time, or never.
    pub ended: Option<Duration>,
}

impl Action {
    fn needs(self) -> Option<u64> {
        if let Self::Read(value) | Self::Swap(value, _) = self { Some(value) } else { None }
    }

    fn leaves(self) -> u64 {
        let (Self::Read(value) | Self::Write(value) | Self::Swap(_, value)) = self;
        value
    }
}

/// The register starts at 0, and no two writes have the same value.
pub fn is_linearizable(history: &[Operation]) -> bool {
    // A write of unknown outcome whose value no one saw might as well never have happened.
    let seen: HashSet<u64> = history.iter().filter_map(|operation| operation.action.needs()).collect();
    let mut history: Vec<_> = history
        .iter()
        .filter(|operation| operation.ended.is_some() || seen.contains(&operation.action.leaves()))
        .collect();
    history.sort_by_key(|operation| operation.began);
    // A state is the register's value, how many operations have been considered, and which of those are yet to be placed.
    let (mut states, mut tried) = (vec![(0, 0, BTreeSet::<usize>::new())], HashSet::new());
    while let Some((value, mut next, mut open)) = states.pop() {
        let first_end = |open: &BTreeSet<usize>| open.iter().filter_map(|&index| history[index].ended).min();
        while history.get(next).is_some_and(|operation| first_end(&open).is_none_or(|end| operation.began <= end)) {
            open.insert(next);
            next += 1;
        }
        if first_end(&open).is_none() {
            return true;
        }
        for &index in open.iter().filter(|&&index| history[index].action.needs().is_none_or(|needed| needed == value)) {
            let state = (history[index].action.leaves(), next, &open - &BTreeSet::from([index]));
            states.extend(tried.insert(state.clone()).then_some(state));
        }
    }
    false
}

#[test]
fn the_checker_accepts_overlap_and_rejects_stale_reads_and_lost_updates() {
    use Action::{Read, Swap, Write};
    let check = |history: &[(Action, u64, Option<u64>)]| {
        let time = Duration::from_secs;
        is_linearizable(&Vec::from_iter(history.iter().map(|&(action, began, ended)| Operation {
            action,
            began: time(began),
            ended: ended.map(time),
        })))
    };
    assert!(check(&[(Write(1), 0, Some(9)), (Read(0), 1, Some(2)), (Read(1), 3, Some(4))]));
    assert!(check(&[(Write(1), 0, None), (Write(2), 1, Some(2)), (Read(1), 7, Some(8))]));
    assert!(!check(&[(Write(1), 0, Some(1)), (Read(0), 2, Some(3))]));
    assert!(!check(&[(Write(1), 0, Some(9)), (Read(1), 1, Some(2)), (Read(0), 3, Some(4))]));
    assert!(!check(&[(Swap(0, 1), 0, Some(5)), (Swap(0, 2), 0, Some(5))]));
    assert!(!check(&[(Read(1), 0, Some(1)), (Write(1), 2, None)]));
}
