//! A node learns of every server from the `kubernetes` Service, and remembers them for its next start.

use std::path::Path;

use http::Uri;
use skeg_api::discovery::EndpointSlice;
use skeg_client::{Cache, Caches, Endpoint, Https};

fn published(slices: &Cache<EndpointSlice>) -> Option<Vec<Uri>> {
    let slice = slices.get("default", "kubernetes")?;
    let port = slice.ports().first()?.port()?;
    slice
        .endpoints()
        .iter()
        .map(|endpoint| format!("https://{}:{port}", endpoint.addresses().first()?).parse().ok())
        .collect()
}

/// The servers that were given, and then those that `file` remembers.
pub fn known_servers(given: &[Uri], file: &Path) -> Vec<Uri> {
    let remembered = std::fs::read_to_string(file).unwrap_or_default();
    let others = remembered.lines().filter_map(|line| line.parse().ok()).filter(|url| !given.contains(url));
    given.iter().cloned().chain(others).collect()
}

/// Runs until it is dropped.
pub async fn follow_servers(connection: &Https, caches: &Caches, given: &[Uri], file: &Path) {
    let (slices, mut last) = (caches.all(), Vec::new());
    loop {
        // A lone server is the one that was given, perhaps under another name.
        last =
            slices.wait_for(|slices| published(slices).filter(|servers| servers.len() > 1 && *servers != last)).await;
        let lines: String = last.iter().map(|url| format!("{url}\n")).collect();
        if let Err(error) = skeg_pki::write_private(file, &lines) {
            tracing::warn!("cannot write {}: {error}", file.display());
        }
        let servers = known_servers(given, file);
        if servers != connection.endpoint().servers {
            connection.set_endpoint(Endpoint { servers, ..Endpoint::clone(&connection.endpoint()) });
        }
    }
}
