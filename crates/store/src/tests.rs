use std::sync::Arc;

use super::suite::{Log, suite, write};
use super::*;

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
    assert_eq!(log.lines(), ["a@3=two", "loaded@5"]);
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
