//! The control loops. Each is a function from caches and the time to a [`skeg_client::Plan`]; none does I/O.

#![forbid(unsafe_code)]

mod lifecycle;
mod policy;
mod services;
mod shared;
mod workloads;

pub use lifecycle::nodes::NodeTimings;
pub use policy::accounts::TokenSigner;
use shared::catalog::Librarian;
use skeg_api::{apps, core};
use skeg_client::{Context, Task};

#[derive(Clone, Default)]
pub struct Config {
    /// The authority that pods should trust for the API server.
    pub ca_pem: String,
    /// Without one, token Secrets are left as they are made.
    pub token_signer: Option<TokenSigner>,
    pub node_timings: NodeTimings,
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
    librarian.run(context).await;
}
