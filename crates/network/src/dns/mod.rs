//! Cluster DNS. The agent turns Services into records; a process on each node answers from them and forwards the rest.

mod forward;
mod records;
mod server;
mod zone;

pub use server::serve;
use skeg_client::Key;

use crate::config::Config;
use crate::dirty::Dirty;
use crate::helper::Feed;
use crate::services::Services;

pub const PROGRAM: &str = "skeg-dns";

pub async fn run(config: Config, services: Services) {
    let dirty = Dirty::new();
    let marker = dirty.clone();
    let _subscriptions = services.follow(move |key| marker.extend([key]));
    let all_keys = || async {
        services.synced().await;
        services.services.keys()
    };
    let records = |key: &Key| Some(records::of_service(&services.services.at(key)?, &services.slices_of(key)));
    Feed::new(PROGRAM, &config, dirty).run(all_keys, records).await;
}
