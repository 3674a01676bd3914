use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::*;

/// What an observer heard, as `key@revision=value`.
#[derive(Default)]
struct Log(Mutex<Vec<String>>);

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
            format!(
                "{}@{}={}",
                change.key,
                change.revision,
                String::from_utf8(change.value.unwrap_or_default()).unwrap()
            )
        };
        self.0.lock().extend(changes.into_iter().map(show));
    }
}

fn write(key: &str, expected: Revision, value: Option<&str>) -> Write {
    Write { key: key.into(), expected, value: value.map(Into::into), attachment: None }
}

/// What every store must do.
async fn suite(store: &dyn Store, log: &Log) {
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
    assert_eq!(*log.0.lock(), ["loaded@1", "a@2=one", "a@3=two", "b@4=three", "b@5="]);
}

#[tokio::test]
async fn memory_passes_the_suite() {
    let log = Arc::new(Log::default());
    suite(&MemoryStore::new(log.clone()), &log).await;
}

#[tokio::test]
async fn sqlite_passes_the_suite_and_reopens_past_its_last_deletion() {
    let (directory, log) = (tempfile::tempdir().unwrap(), Arc::new(Log::default()));
    let path = directory.path().join("db");
    suite(&SqliteStore::open(&path, log.clone()).unwrap(), &log).await;

    let log = Arc::new(Log::default());
    let store = SqliteStore::open(&path, log.clone()).unwrap();
    assert_eq!(*log.0.lock(), ["a@3=two", "loaded@5"]);
    assert_eq!(store.commit(write("c", 0, Some(""))).await, Ok(6));
}

#[test]
fn sqlite_refuses_a_locked_newer_or_damaged_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db");
    let open = || SqliteStore::open(&path, Arc::new(Log::default()));

    let first = open().unwrap();
    assert_eq!(open().err(), Some(StoreError::Locked(path.clone())));
    drop(first);

    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
    assert!(matches!(open().err(), Some(StoreError::NewerFormat { found: 99, .. })));

    std::fs::write(&path, [7; 4096]).unwrap();
    assert!(matches!(open().err(), Some(StoreError::Damaged { .. })));
}
