//! Times a cluster through its API alone, so the same program measures skeg and upstream. It uses the current
//! kubeconfig, works in namespaces of its own, and prints one tab-separated line for each figure.

mod api;
mod pods;
mod run;
mod scheduling;
mod tally;

use clap::{Parser, ValueEnum};

use crate::run::Run;

#[derive(Parser)]
#[command(about = "Times the cluster of the current kubeconfig. Use a cluster that you can throw away.")]
struct Flags {
    /// The works to time [default: all]
    works: Vec<Work>,
    /// An image that starts at once and then idles
    #[arg(long, default_value = "registry.k8s.io/pause:3.10")]
    image: String,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Work {
    /// Pod create to Ready, one at a time
    PodStart,
    /// A Deployment from 0 to 100 pods, and its rolling update
    Rollout,
    /// Creates, gets, lists, patches and applies of 5,000 pods
    Requests,
    /// Creates of a custom resource with CEL rules
    Custom,
    /// Changes heard by 1,000 watchers
    Watchers,
    /// Deleting a namespace of 10,000 objects
    NamespaceDeletion,
    /// A Deployment of 5,000 replicas bound to 500 Node objects
    Binding,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Flags { works, image } = Flags::parse();
    for work in if works.is_empty() { Work::value_variants() } else { &works } {
        let run = Run::start(&format!("bench-{work:?}").to_lowercase(), &image).await?;
        match work {
            Work::PodStart => pods::start(&run).await,
            Work::Rollout => pods::roll_out(&run).await,
            Work::Requests => api::requests(&run).await,
            Work::Custom => api::custom_resources(&run).await,
            Work::Watchers => api::watchers(&run).await,
            Work::NamespaceDeletion => api::namespace_deletion(&run).await,
            Work::Binding => scheduling::bind(&run).await,
        }?;
        run.delete_namespace().await?;
    }
    Ok(())
}
