use std::{hash::BuildHasher, time::Duration};

use skeg_api::Time;
use tokio::{task::JoinHandle, time::Instant};

use crate::{Caches, Client, Recorder};

/// What the control loops of one process share.
#[derive(Clone)]
pub struct Context {
    pub client: Client,
    pub caches: Caches,
    pub clock: Clock,
    pub recorder: Recorder,
    seed: u64,
}

impl Context {
    /// On the system's clock and entropy. Needs a tokio runtime.
    pub fn new(client: Client) -> Self {
        Self::seeded(client, Clock::System, fastrand::u64(..))
    }

    pub fn seeded(client: Client, clock: Clock, seed: u64) -> Self {
        Self {
            caches: Caches::new(client.clone()),
            recorder: Recorder::start(client.clone(), clock),
            client,
            clock,
            seed,
        }
    }

    /// A stream of randomness that depends only on the seed and on who asks.
    pub fn random(&self, purpose: &str) -> fastrand::Rng {
        fastrand::Rng::with_seed(foldhash::quality::FixedState::with_seed(self.seed).hash_one(purpose))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Clock {
    System,
    /// This time at that instant, moving on with tokio's clock, which may be paused.
    Virtual(Time, Instant),
}

impl Clock {
    pub fn starting_at(time: Time) -> Self {
        Self::Virtual(time, Instant::now())
    }

    pub fn now(self) -> Time {
        match self {
            Self::System => Time::now(),
            Self::Virtual(time, instant) => time.checked_add(instant.elapsed()).unwrap_or(Time::MAX),
        }
    }

    /// How long it is until `time`, or zero if that has passed.
    pub fn until(self, time: Time) -> Duration {
        time.duration_since(self.now()).try_into().unwrap_or_default()
    }
}

/// A background task that stops when this is dropped.
pub struct Task(JoinHandle<()>);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// No wait after no failure, `first` after one, and twice as long after each further one.
pub fn backoff(failures: u32, first: Duration, longest: Duration) -> Duration {
    match failures.checked_sub(1) {
        None => Duration::ZERO,
        Some(doublings) => first.saturating_mul(2_u32.saturating_pow(doublings)).min(longest),
    }
}
