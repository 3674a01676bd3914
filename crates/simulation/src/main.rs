//! Runs the real API server, controllers and scheduler on one thread and a virtual clock, with simulated nodes and
//! users, under faults that a seed chooses. Every write is checked as it happens, and a seed replays exactly.

#![forbid(unsafe_code)]

mod faults;
mod ledger;
mod nodes;
mod outcome;
mod users;
mod workloads;
mod world;

use std::{
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(about)]
struct Flags {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// How many to run at once
    #[arg(long, default_value_t = 1)]
    jobs: usize,
    /// Print every write
    #[arg(long)]
    trace: bool,
}

/// What went wrong with each seed that failed.
fn run(flags: &Flags) -> Vec<String> {
    let next = AtomicU64::new(0);
    let failures = parking_lot::Mutex::new(Vec::new());
    let work = || {
        let seeds =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|done| *done < flags.seeds);
        for seed in seeds.map(|done| flags.from.wrapping_add(done)) {
            if let Err(problem) = world::simulate(seed, flags.trace) {
                let failure = format!("{problem:#}; replay it with --from {seed} --trace");
                eprintln!("{failure}");
                failures.lock().push(failure);
            }
        }
    };
    thread::scope(|scope| (0..flags.jobs.max(1)).for_each(|_| drop(scope.spawn(work))));
    failures.into_inner()
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    let failures = run(&flags);
    println!("{} of {} seeds failed", failures.len(), flags.seeds);
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workloads_keep_their_promises_and_converge() {
        assert_eq!(run(&Flags { from: 0, seeds: 200, jobs: 2, trace: false }), [""; 0]);
    }

    #[test]
    fn a_seed_replays_exactly() {
        let digests = || [1, 2, 3, 4].map(|seed| world::simulate(seed, false).unwrap());
        let first = digests();
        assert_eq!(first, digests());
        assert_ne!(first[0], first[1]);
    }
}
