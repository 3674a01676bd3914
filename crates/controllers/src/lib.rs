//! The control loops. Each is a function from caches and the time to a [`skeg_client::Plan`]; only
//! [`serve_local_storage`] does I/O of its own.

#![forbid(unsafe_code)]

mod lifecycle;
mod policy;
mod services;
mod shared;
mod storage;
mod workloads;

pub use lifecycle::nodes::NodeTimings;
pub use policy::accounts::TokenSigner;
use shared::catalog::Librarian;
use skeg_api::{apps, core};
use skeg_client::{Context, Task};
pub use storage::folders::serve_local_storage;

#[derive(Clone, Default)]
pub struct Config {
    /// The authority that pods should trust for the API server.
    pub ca_pem: String,
    /// Without one, token Secrets are left as they are made.
    pub token_signer: Option<TokenSigner>,
    pub node_timings: NodeTimings,
    /// Whether to offer the default StorageClass. Each node must then run [`serve_local_storage`].
    pub local_storage: bool,
}

/// Runs every controller, each on a task of its own, until this future is dropped.
pub async fn run(context: Context, config: Config) {
    let (context, mut librarian) = (&context, Librarian::default());
    let mut tasks = vec![
        Task::spawn(policy::accounts::run_default_accounts(context)),
        Task::spawn(policy::accounts::run_root_ca(context, config.ca_pem.clone())),
        Task::spawn(workloads::deployment::run(context)),
        Task::spawn(workloads::replica_set::run::<apps::tag::ReplicaSet>(context, "replicaset-controller")),
        Task::spawn(workloads::replica_set::run::<core::tag::ReplicationController>(context, "replication-controller")),
        Task::spawn(workloads::daemon_set::run(context)),
        Task::spawn(workloads::stateful_set::run(context)),
        Task::spawn(workloads::job::run(context)),
        Task::spawn(workloads::job::run_finalizer_sweep(context)),
        Task::spawn(workloads::cron_job::run(context)),
        Task::spawn(workloads::autoscaler::run(context, &mut librarian)),
        Task::spawn(storage::binder::run_claims(context)),
        Task::spawn(storage::binder::run_volumes(context)),
        Task::spawn(storage::protection::run_claims(context)),
        Task::spawn(storage::protection::run_volumes(context)),
        Task::spawn(storage::ephemeral::run(context)),
        Task::spawn(services::endpoint_slices::run(context)),
        Task::spawn(services::endpoints::run(context)),
        Task::spawn(services::mirroring::run(context)),
        Task::spawn(policy::aggregation::run(context)),
        Task::spawn(policy::disruption::run(context, &librarian)),
        Task::spawn(policy::quota::run(context, &mut librarian)),
        Task::spawn(lifecycle::nodes::run(context, config.node_timings)),
        Task::spawn(lifecycle::taint_eviction::run(context)),
        Task::spawn(lifecycle::pod_gc::run(context)),
        Task::spawn(lifecycle::events::run(context)),
        Task::spawn(lifecycle::garbage::run(context, &mut librarian)),
        Task::spawn(lifecycle::namespaces::run(context, &mut librarian)),
    ];
    tasks.extend(
        config.token_signer.map(|sign| Task::spawn(policy::accounts::run_tokens(context, config.ca_pem, sign))),
    );
    tasks.extend(config.local_storage.then(|| Task::spawn(storage::local::run(context))));
    librarian.run(context).await;
}
