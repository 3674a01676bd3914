//! One thread owns the database. It commits all the writes that queued while it was syncing the last ones.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use futures_util::future::BoxFuture;
use rusqlite::{Connection, ErrorCode, params};
use tokio::sync::{mpsc, oneshot};

use crate::{Change, FIRST_REVISION, Observer, Revision, Store, StoreError, Write};

const FORMAT: u32 = 1;
const QUEUE_LENGTH: usize = 1024;
const MAX_BATCH: usize = 256;

/// The exclusive lock keeps a second server out, and the kernel drops it however this one ends.
const SETTINGS: &str = "
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA wal_autocheckpoint = 4000;
    PRAGMA journal_size_limit = 33554432;
    BEGIN IMMEDIATE; COMMIT;";

/// The latest revision is the greatest in either table, so a plain update dirties a single page.
const TABLES: &str = "
    CREATE TABLE entries (key TEXT NOT NULL UNIQUE, revision INTEGER NOT NULL, value BLOB NOT NULL) STRICT;
    CREATE TABLE last_deletion (revision INTEGER NOT NULL) STRICT;";

type Queued = (Write, oneshot::Sender<Result<Revision, StoreError>>);

pub struct SqliteStore {
    path: PathBuf,
    queue: mpsc::Sender<Queued>,
    _writer: Joined,
}

/// Waits for the writer, whose queue closes first, so that a dropped store has let go of its lock.
struct Joined(Option<JoinHandle<()>>);

struct Writer {
    path: PathBuf,
    connection: Connection,
    revision: Revision,
    observer: Arc<dyn Observer>,
}

impl SqliteStore {
    pub fn open(path: &Path, observer: Arc<dyn Observer>) -> Result<Self, StoreError> {
        let connection = connect(path)?;
        let mut writer = Writer { path: path.into(), connection, revision: 0, observer };
        writer.load()?;
        let (queue, queued) = mpsc::channel(QUEUE_LENGTH);
        let thread = thread::Builder::new().name("store".into()).spawn(|| writer.run(queued));
        let thread = thread.map_err(|error| StoreError::Io { path: path.into(), cause: error.to_string() })?;
        Ok(Self { path: path.into(), queue, _writer: Joined(Some(thread)) })
    }
}

impl Store for SqliteStore {
    fn commit(&self, write: Write) -> BoxFuture<'_, Result<Revision, StoreError>> {
        Box::pin(async move {
            let stopped = || StoreError::Io { path: self.path.clone(), cause: "the writer has stopped".into() };
            let (reply, replied) = oneshot::channel();
            self.queue.send((write, reply)).await.map_err(|_| stopped())?;
            replied.await.map_err(|_| stopped())?
        })
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if let Some(Err(panic)) = self.0.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
    }
}

fn connect(path: &Path) -> Result<Connection, StoreError> {
    let open = || {
        let connection = Connection::open(path)?;
        connection.busy_timeout(Duration::ZERO)?;
        connection.execute_batch(SETTINGS)?;
        let found: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if found == 0 {
            let first = format!("INSERT INTO last_deletion VALUES ({FIRST_REVISION}); PRAGMA user_version = {FORMAT};");
            connection.execute_batch(&format!("BEGIN; {TABLES} {first} COMMIT;"))?;
        }
        Ok((connection, found))
    };
    match open().map_err(|error| explain(path, &error))? {
        (_, found) if found > FORMAT => Err(StoreError::NewerFormat { path: path.into(), found, known: FORMAT }),
        (connection, _) => Ok(connection),
    }
}

fn explain(path: &Path, error: &rusqlite::Error) -> StoreError {
    let (path, cause) = (path.to_owned(), error.to_string());
    match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => StoreError::Full(path),
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => StoreError::Locked(path),
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => StoreError::Damaged { path, cause },
        _ => StoreError::Io { path, cause },
    }
}

impl Writer {
    fn load(&mut self) -> Result<(), StoreError> {
        let mut read = || {
            let deleted: i64 = self.connection.query_one("SELECT revision FROM last_deletion", [], |row| row.get(0))?;
            self.revision = deleted as Revision;
            let mut statement = self.connection.prepare("SELECT key, revision, value FROM entries")?;
            let mut rows = statement.query([])?;
            while let Some(row) = rows.next()? {
                let (key, revision) = (row.get::<_, String>(0)?, row.get::<_, i64>(1)? as Revision);
                self.revision = self.revision.max(revision);
                let entry = Change { key: key.as_str().into(), revision, value: Some(row.get(2)?), attachment: None };
                if let Err(cause) = self.observer.load(entry) {
                    return Ok(Some(format!("{key}: {cause}")));
                }
            }
            Ok(None)
        };
        if let Some(cause) = read().map_err(|error| explain(&self.path, &error))? {
            return Err(StoreError::Damaged { path: self.path.clone(), cause });
        }
        self.observer.loaded(self.revision);
        Ok(())
    }

    fn run(mut self, mut queue: mpsc::Receiver<Queued>) {
        let mut batch = Vec::new();
        while queue.blocking_recv_many(&mut batch, MAX_BATCH) > 0 {
            let outcomes =
                self.transact(&batch).unwrap_or_else(|error| vec![Err(explain(&self.path, &error)); batch.len()]);
            let (mut changes, mut replies) = (Vec::new(), Vec::new());
            for ((write, reply), outcome) in batch.drain(..).zip(outcomes) {
                changes.extend(outcome.as_ref().ok().map(|revision| write.committed(*revision)));
                replies.push((reply, outcome));
            }
            self.observer.apply(changes);
            // A caller that has gone needs no reply.
            replies.into_iter().for_each(|(reply, outcome)| drop(reply.send(outcome)));
        }
    }

    fn transact(&mut self, batch: &[Queued]) -> rusqlite::Result<Vec<Result<Revision, StoreError>>> {
        let run = |transaction: &Connection, sql, values: &[&dyn rusqlite::ToSql]| {
            transaction.prepare_cached(sql)?.execute(values)
        };
        let transaction = self.connection.transaction()?;
        let (mut outcomes, mut last_deletion) = (Vec::with_capacity(batch.len()), None);
        for (write, _) in batch {
            let (key, expected, next) = (write.key.as_str(), write.expected as i64, self.revision as i64 + 1);
            let changed = match &write.value {
                Some(value) if expected == 0 => run(
                    &transaction,
                    "INSERT INTO entries VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
                    params![key, next, value],
                )?,
                Some(value) => {
                    let sql = "UPDATE entries SET revision = ?, value = ? WHERE key = ? AND revision = ?";
                    run(&transaction, sql, params![next, value, key, expected])?
                }
                None => {
                    run(&transaction, "DELETE FROM entries WHERE key = ? AND revision = ?", params![key, expected])?
                }
            };
            if changed == 0 {
                outcomes.push(Err(StoreError::Conflict));
                continue;
            }
            // Taken even if the commit then fails: a revision may be skipped, but never used twice.
            self.revision += 1;
            last_deletion = write.value.is_none().then_some(next).or(last_deletion);
            outcomes.push(Ok(self.revision));
        }
        if let Some(revision) = last_deletion {
            run(&transaction, "UPDATE last_deletion SET revision = ?", params![revision])?;
        }
        transaction.commit()?;
        Ok(outcomes)
    }
}
