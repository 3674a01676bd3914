//! The allocator. mimalloc gives freed memory back only in the course of later work, which an idle cluster never has.

use std::cell::Cell;
use std::time::{Duration, Instant};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Under load, what is released is soon needed again, so this keeps the cost of that small.
const RELEASE_PERIOD: Duration = Duration::from_secs(2);

thread_local! {
    static LAST_RELEASE: Cell<Instant> = Cell::new(Instant::now());
}

/// Gives freed memory back to the kernel. A worker calls it each time that it runs out of work.
pub fn release() {
    if LAST_RELEASE.get().elapsed() > RELEASE_PERIOD {
        mimalloc::collect(true);
        LAST_RELEASE.set(Instant::now());
    }
}
