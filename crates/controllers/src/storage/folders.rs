//! The node's side of [`super::local`]: it makes and removes the folders that its Node's annotations ask for.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use skeg_api::{Object, PatchType, core::Node, names, value};
use skeg_client::{Cache, Context, Scope};

use super::local::{CREATE, FAILED, ORDER_PREFIX, REMOVE, REMOVED};

const RETRY: Duration = Duration::from_secs(1);

/// Keeps this node's local volumes under `root`, an absolute path, until the future is dropped.
pub async fn serve_local_storage(context: Context, node_name: String, root: PathBuf) {
    let nodes: Cache<Node> = context.caches.scoped(Scope::object("", &node_name));
    let mut answered_at = 0;
    loop {
        let order = nodes.wait_for(|nodes| {
            let node = nodes.get("", &node_name).filter(|node| node.revision() >= answered_at)?;
            let (annotation, order) = node
                .annotations()
                .iter()
                .find(|(key, order)| key.starts_with(ORDER_PREFIX) && [CREATE, REMOVE].contains(order))?;
            Some((annotation.to_owned(), order.to_owned()))
        });
        let (annotation, order) = order.await;
        let (root, volume, task) = (root.clone(), annotation[ORDER_PREFIX.len()..].to_owned(), order.clone());
        let outcome = tokio::task::spawn_blocking(move || obey(&task, &root, &volume)).await;
        let answer =
            outcome.unwrap_or_else(|error| Err(error.into())).unwrap_or_else(|error| format!("{FAILED}{error}"));
        let path = format!("/metadata/annotations/{}", annotation.replace('/', "~1"));
        let patch =
            value!([{"op": "test", "path": path, "value": order}, {"op": "replace", "path": path, "value": answer}]);
        match context.client.patch::<Node>("", &node_name, PatchType::Json, patch).await {
            Ok(node) => answered_at = node.revision(),
            Err(error) => {
                tracing::debug!("cannot report on {annotation}: {error}");
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

fn obey(order: &str, root: &Path, volume: &str) -> io::Result<String> {
    if let Some(problem) = names::dns_label(volume) {
        return Err(io::Error::other(format!("{volume:?} is no volume's name: {problem}")));
    }
    let folder = root.join(volume);
    let explain = |error: io::Error| io::Error::other(format!("cannot {order} {}: {error}", folder.display()));
    if order == CREATE {
        create(root, &folder).map_err(explain)?;
        return Ok(folder.display().to_string());
    }
    match fs::remove_dir_all(&folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(explain(error)),
        _ => Ok(REMOVED.into()),
    }
}

/// A container may run as any user, so the folder is open to all. Its parent keeps the host's users out.
fn create(root: &Path, folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o777))?;
    File::open(root)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn orders_reach_only_folders_under_the_root() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().join("storage");
        let folder = PathBuf::from(obey(CREATE, &root, "pvc-1").unwrap());
        assert_eq!([&root, &folder].map(|path| path.metadata().unwrap().permissions().mode() & 0o777), [0o700, 0o777]);
        assert!(["..", "", "a/b"].iter().all(|name| obey(REMOVE, &root, name).is_err()));
        assert_eq!(obey(REMOVE, &root, "pvc-1").unwrap(), REMOVED);
        assert!(root.exists() && !folder.exists());
    }
}
