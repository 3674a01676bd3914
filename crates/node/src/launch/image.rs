//! Gets a container's image, by its pull policy and with the pod's pull secrets.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use skeg_api::Value;
use skeg_api::core::{Container, Pod};
use skeg_client::Severity::{Normal, Warning};
use skeg_runtime::image::{Credentials, Image, Progress, Reference};

use crate::lifecycle::Trouble;
use crate::lifecycle::start::PULL_FAILED;
use crate::sources::Kind;
use crate::worker::Place;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// The image, and the name that the pod's status gives as its ID.
pub async fn obtain(place: &Place, pod: &Pod, container: &Container) -> Result<(Arc<Image>, String), Trouble> {
    let (images, given, policy) = (place.agent.runtime.images(), container.image(), container.image_pull_policy());
    let event = |reason, message: String| place.event(pod, Some(container.name()), Normal, reason, &message);
    let name = Reference::parse(given).map_err(|error| Trouble::new("InvalidImageName", error))?;
    let image = match (images.find(&name).map_err(|error| Trouble::new("ImageInspectError", error))?, policy) {
        (Some(image), "IfNotPresent" | "Never") => {
            event("Pulled", format!("Container image {given:?} already present on machine"));
            image
        }
        (None, "Never") => {
            let message = format!("Container image {given:?} is not present with pull policy of Never");
            return Err(Trouble::new("ErrImageNeverPull", message));
        }
        _ => {
            event("Pulling", format!("Pulling image {given:?}"));
            let (logins, progress, began) = (logins(place, pod, &name).await, Progress::default(), Instant::now());
            let mut pull = Box::pin(images.pull(&name, &logins, policy == "Always", &progress));
            let mut interval = PROGRESS_INTERVAL;
            let image = loop {
                if let Ok(pulled) = tokio::time::timeout(interval, &mut pull).await {
                    break pulled.map_err(|error| Trouble::new(PULL_FAILED, error))?;
                }
                if let (done, total @ 1..) = (progress.done.load(Relaxed), progress.total.load(Relaxed)) {
                    event("Pulling", format!("Pulling image {given:?}: {} of {} MiB", done >> 20, total >> 20));
                    interval += interval / 4;
                }
            };
            event(
                "Pulled",
                format!(
                    "Successfully pulled image {given:?} in {:.0?}. Image size: {} bytes.",
                    began.elapsed(),
                    image.size
                ),
            );
            place.agent.status_changed.notify_one();
            image
        }
    };
    let by_digest = format!("{}/{}@", name.registry, name.repository);
    let image_ref = image.names.iter().rfind(|name| name.starts_with(&by_digest)).cloned();
    Ok((image.clone(), image_ref.unwrap_or_else(|| image.id.to_string())))
}

async fn logins(place: &Place, pod: &Pod, image: &Reference) -> Vec<Credentials> {
    let mut logins = Vec::new();
    for secret in pod.spec().image_pull_secrets() {
        let read = place.sources.data(Kind::Secret, secret.name(), false, true).await.and_then(|data| {
            let data = data.unwrap_or_default();
            let document = data.get(".dockerconfigjson").or(data.get(".dockercfg"));
            let document = document.ok_or_else(|| anyhow::anyhow!("it has no .dockerconfigjson"))?;
            Ok(Value::from_json(document.strip_prefix("\u{feff}".as_bytes()).unwrap_or(document))?)
        });
        match read {
            Ok(config) => logins.extend(matching_logins(config.get("auths").unwrap_or(&config), image)),
            Err(error) => {
                let message = format!("Unable to use the image pull secret {}: {error:#}", secret.name());
                place.event(pod, None, Warning, "FailedToRetrieveImagePullSecret", &message);
            }
        }
    }
    logins
}

/// The entries of a Docker configuration that apply to an image, most specific first.
fn matching_logins(auths: &Value, image: &Reference) -> Vec<Credentials> {
    let applies = |key: &str| {
        let key = key.trim_start_matches("https://").trim_start_matches("http://");
        let (host, path) = key.split_once('/').unwrap_or((key, ""));
        let host = if matches!(host, "index.docker.io" | "registry-1.docker.io") { "docker.io" } else { host };
        let path = if matches!(path.trim_end_matches('/'), "v1" | "v2") { "" } else { path };
        let (patterns, labels) = (host.split('.'), image.registry.split('.'));
        let fits = |(pattern, label): (&str, &str)| match pattern.split_once('*') {
            Some((start, end)) => label.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => pattern == label,
        };
        patterns.clone().count() == labels.clone().count()
            && patterns.zip(labels).all(fits)
            && image.repository.starts_with(path)
    };
    let login = |entry: &Value| {
        let joined = BASE64_STANDARD.decode(entry["auth"].str()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let parts = joined.as_deref().and_then(|joined| joined.split_once(':'));
        let (username, password) = parts.unwrap_or((entry["username"].str(), entry["password"].str()));
        Credentials { username: username.into(), password: password.into() }
    };
    auths.entries().iter().rev().filter(|(key, _)| applies(key)).map(|(_, entry)| login(entry)).collect()
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let auths = value!({
            "https://index.docker.io/v1/": {"auth": "aHViOnB3"},
            "*.corp.example": {"username": "any"},
            "eu.corp.example/team": {"username": "team"},
            "localhost:5000": {"username": "local"},
        });
        let users = |image: &str| -> Vec<String> {
            matching_logins(&auths, &Reference::parse(image).unwrap()).into_iter().map(|login| login.username).collect()
        };
        assert_eq!(users("nginx"), ["hub"]);
        assert_eq!(users("eu.corp.example/team/app"), ["team", "any"]);
        for stranger in ["corp.example/a", "a.corp.example.evil/a", "localhost:5001/a", "docker.io.evil/a"] {
            assert!(users(stranger).is_empty(), "{stranger}");
        }
    }
}
