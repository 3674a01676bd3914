//! How many requests are served at once. Each user has a share, so a flood from one leaves seats for the others.
//! Skeg's own controllers call in-process and take no seat.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use skeg_api::{ApiError, ApiResult, Reason, Text};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Attributes;

const SEATS: usize = 600;
const SEATS_PER_USER: usize = 128;
/// A list costs far more than a request about one object.
const SEATS_PER_LIST: u32 = 16;
/// Served or waiting.
const REQUESTS_PER_USER: usize = 1200;
const MAX_WAIT: Duration = Duration::from_secs(15);

pub struct Seats {
    all: Arc<Semaphore>,
    users: Mutex<HashMap<Text, Weak<Share>>>,
    pub refused: AtomicUsize,
}

/// Lives as long as its user has a request here, and each of those holds one reference.
struct Share(Arc<Semaphore>);

pub struct Seated {
    _share: Arc<Share>,
    _permits: [OwnedSemaphorePermit; 2],
}

impl Default for Seats {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(SEATS)), users: Mutex::default(), refused: AtomicUsize::new(0) }
    }
}

impl Seats {
    pub async fn take(&self, request: &Attributes) -> ApiResult<Seated> {
        let seats = if matches!(request.verb.as_str(), "list" | "deletecollection") && request.name.is_empty() {
            SEATS_PER_LIST
        } else {
            1
        };
        let share = self.share(request.user.raw()["username"].text());
        let has_room = Arc::strong_count(&share) <= REQUESTS_PER_USER;
        // Only those who hold their user's seats queue for the server's, so that queue is fair between users.
        let wait = async {
            let own = has_room.then(|| share.0.clone())?.acquire_many_owned(seats).await.ok()?;
            Some([own, self.all.clone().acquire_many_owned(seats).await.ok()?])
        };
        match tokio::time::timeout(MAX_WAIT, wait).await {
            Ok(Some(permits)) => Ok(Seated { _share: share, _permits: permits }),
            _ => {
                self.refused.fetch_add(1, Ordering::Relaxed);
                Err(ApiError::new(Reason::TooManyRequests, "Too many requests, please try again later.").retry_after(1))
            }
        }
    }

    pub fn in_use(&self) -> usize {
        SEATS - self.all.available_permits()
    }

    fn share(&self, user: Text) -> Arc<Share> {
        let mut users = self.users.lock();
        users.get(&user).and_then(Weak::upgrade).unwrap_or_else(|| {
            if users.len() == users.capacity() {
                users.retain(|_, share| share.strong_count() > 0);
            }
            let share = Arc::new(Share(Arc::new(Semaphore::new(SEATS_PER_USER))));
            users.insert(user, Arc::downgrade(&share));
            share
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};

    use super::*;

    #[tokio::test]
    async fn a_flood_is_refused_and_leaves_room_for_others() {
        let seats = Seats::default();
        let [flood, other] = ["flood", "other"].map(|name| Attributes::of_path(&crate::user(name, &[]), "get", "/"));
        let mut requests: FuturesUnordered<_> =
            (0..REQUESTS_PER_USER + 5).map(|_| tokio::task::unconstrained(seats.take(&flood))).collect();
        let mut answered = Vec::new();
        while answered.len() < SEATS_PER_USER + 5 {
            answered.extend(requests.next().await);
        }
        assert_eq!(answered.iter().filter(|answer| answer.as_ref().is_err_and(|error| error.code == 429)).count(), 5);
        assert_eq!(seats.in_use(), SEATS_PER_USER);
        assert!(seats.take(&other).now_or_never().is_some_and(|seated| seated.is_ok()));
    }
}
