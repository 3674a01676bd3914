//! The one test suite that every store passes, in this crate or another.

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::{Change, Observer, Revision, Store, StoreError, Write};

/// What an observer heard, as `key@revision=value`.
#[derive(Default)]
pub struct Log(Mutex<Vec<String>>);

impl Log {
    pub fn lines(&self) -> Vec<String> {
        self.0.lock().clone()
    }
}

impl Observer for Log {
    fn load(&self, entry: Change) -> Result<(), String> {
        self.apply(vec![entry]);
        Ok(())
    }

    fn loaded(&self, revision: Revision) {
        self.0.lock().push(format!("loaded@{revision}"));
    }

    fn apply(&self, changes: Vec<Change>) {
        let show = |change: Change| {
            format!("{}@{}={}", change.key, change.revision, String::from_utf8_lossy(&change.value.unwrap_or_default()))
        };
        self.0.lock().extend(changes.into_iter().map(show));
    }
}

pub fn write(key: &str, expected: Revision, value: Option<&str>) -> Write {
    Write { key: key.into(), expected, value: value.map(Into::into), attachment: None }
}

/// What every store must do.
pub async fn suite(store: &dyn Store, log: &Log) {
    assert_eq!(store.commit(write("a", 0, Some("one"))).await, Ok(2));
    for refused in [
        write("a", 0, Some("x")),
        write("a", 9, Some("x")),
        write("a", 9, None),
        write("b", 2, Some("x")),
        write("b", 0, None),
    ] {
        assert_eq!(store.commit(refused).await, Err(StoreError::Conflict));
    }
    let racers = join_all((0..50).map(|_| store.commit(write("a", 2, Some("two"))))).await;
    assert_eq!(racers.iter().flatten().collect::<Vec<_>>(), [&3]);
    assert_eq!(store.commit(write("b", 0, Some("three"))).await, Ok(4));
    assert_eq!(store.commit(write("b", 4, None)).await, Ok(5));
    assert_eq!(log.lines(), ["loaded@1", "a@2=one", "a@3=two", "b@4=three", "b@5="]);
}
