//! A server's lease, and the election that rests on it.

use std::time::{Duration, Instant};

use skeg_store::Revision;

use crate::EtcdStore;
use crate::grpc::{Result, unavailable};
use crate::messages::{self, Condition, Lease, Number, Operation, Transaction, TransactionReply};

pub(crate) const LEADER: &str = "/skeg/leader";
pub(crate) const SERVERS: &str = "/skeg/servers/";
const LEASE: Duration = Duration::from_secs(3);
const RENEWAL_PERIOD: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);
/// etcd keeps between one and two of these of history.
const COMPACTION_PERIOD: Duration = Duration::from_secs(300);

tokio::task_local! {
    pub(crate) static TERM: Revision;
}

/// One server's time as the leader.
#[derive(Clone, Copy, Debug)]
pub struct Term(Revision);

impl Term {
    /// etcd refuses each write that `work` makes once the term is over, however late this server learns of that.
    pub fn fence<Work: Future>(self, work: Work) -> impl Future<Output = Work::Output> {
        TERM.scope(self.0, work)
    }
}

/// This server's place among the live ones.
pub struct Session {
    store: EtcdStore,
    lease: u64,
}

impl Session {
    /// `address` is where the others' clients can reach this server.
    pub async fn begin(store: &EtcdStore, address: &str) -> Result<Self> {
        let shared = &store.shared;
        let lease = shared.etcd.call::<Lease>(messages::GRANT, &Number { value: LEASE.as_secs() }).await?.id;
        let operations = vec![Operation::put(&format!("{SERVERS}{}", shared.id), address.into(), lease)];
        let reply: TransactionReply =
            shared.etcd.call(messages::TRANSACT, &Transaction { operations, ..Default::default() }).await?;
        shared.reach(reply.header.revision).await?;
        Ok(Self { store: store.clone(), lease })
    }

    /// Renews the lease, and returns why it could not once the lease is over.
    pub async fn keep_alive(&self) -> skeg_store::StoreError {
        let mut renewed = Instant::now();
        loop {
            let (asked, renewal) = (Instant::now(), Number { value: self.lease });
            match self
                .store
                .shared
                .etcd
                .call_within::<Lease>(RENEWAL_PERIOD * 3 / 2, messages::KEEP_ALIVE, &renewal)
                .await
            {
                Ok(lease) if lease.seconds_left <= 0 => return unavailable("this server's lease has run out"),
                Ok(_) => renewed = asked,
                // A new leader of etcd extends every lease, so it is worth asking for a while longer.
                Err(error) if renewed.elapsed() > LEASE * 2 => return error,
                Err(_) => {}
            }
            tokio::time::sleep(if renewed == asked { RENEWAL_PERIOD } else { RETRY }).await;
        }
    }

    /// Waits until this server leads.
    pub async fn campaign(&self) -> Term {
        let (shared, ballot) = (&self.store.shared, self.lease.to_string().into_bytes());
        let mut roster = shared.roster.subscribe();
        loop {
            let leader = roster.borrow_and_update().get(LEADER).cloned();
            match leader {
                Some(leader) if leader.value == ballot => return Term(leader.revision),
                Some(_) => roster.changed().await.unwrap_or_default(),
                None => {
                    let operations = vec![Operation::put(LEADER, ballot.clone(), self.lease)];
                    let claim = Transaction { conditions: vec![Condition::at(LEADER, 0)], operations };
                    // Whatever the reply, the roster will show who won.
                    if let Err(error) = shared.etcd.call::<TransactionReply>(messages::TRANSACT, &claim).await {
                        tracing::debug!("cannot stand for election: {error}");
                    }
                    drop(tokio::time::timeout(RETRY, roster.changed()).await);
                }
            }
        }
    }

    /// Does the leader's housekeeping in etcd, and returns when the term is over.
    pub async fn serve_term(&self, term: Term) {
        let shared = &self.store.shared;
        let mut roster = shared.roster.subscribe();
        let is_over = async {
            roster.wait_for(|roster| roster.get(LEADER).is_none_or(|leader| leader.revision != term.0)).await.is_ok()
        };
        let compact = async {
            let mut compacted = 0;
            loop {
                let value = *shared.applied.borrow();
                tokio::time::sleep(COMPACTION_PERIOD).await;
                if std::mem::replace(&mut compacted, value) < value
                    && let Err(error) = shared.etcd.call::<()>(messages::COMPACT, &Number { value }).await
                {
                    tracing::debug!("cannot compact: {error}");
                }
            }
        };
        tokio::select! { _ = is_over => {}, () = compact => {} }
    }

    /// The addresses of the live servers, once they differ from `known`.
    pub async fn servers_other_than(&self, known: &[String]) -> Vec<String> {
        let mut roster = self.store.shared.roster.subscribe();
        loop {
            let servers = roster.borrow_and_update().clone().into_iter().filter(|(key, _)| key.starts_with(SERVERS));
            let addresses: Vec<String> =
                servers.map(|(_, entry)| String::from_utf8_lossy(&entry.value).into()).collect();
            if addresses != known {
                return addresses;
            }
            roster.changed().await.unwrap_or_default();
        }
    }
}
