//! A container's environment.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use skeg_api::Object;
use skeg_api::core::{Container, EnvVarSource, Pod, Service};

use super::downward;
use crate::pods::is_static;
use crate::sources::Kind;
use crate::worker::Place;

const SERVICES_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The whole environment: these variables, and those of the image that they do not replace.
    pub fn over_image<'a>(&self, image: impl Iterator<Item = &'a String>, hostname: &str) -> Vec<(String, String)> {
        let inherited = image.filter_map(|entry| entry.split_once('=')).chain([("HOSTNAME", hostname)]);
        let mut all: BTreeMap<String, String> = inherited.map(|(name, value)| (name.into(), value.into())).collect();
        all.extend(self.0.clone());
        all.into_iter().collect()
    }
}

/// Replaces each `$(NAME)` that is defined. `$$` is a `$`.
pub fn expand<'a>(text: &str, lookup: impl Fn(&str) -> Option<&'a str>) -> String {
    // Past the kernel's limit for all arguments the exec fails anyway, and variables can double at each step.
    const LONGEST: usize = 4 << 20;
    let (mut output, mut rest, mut can_close) = (String::new(), text, true);
    while let Some((before, after)) = rest.split_once('$').filter(|_| output.len() < LONGEST) {
        output += before;
        let opened = after.strip_prefix('(').filter(|_| can_close);
        let reference = opened.and_then(|inside| inside.split_once(')'));
        can_close &= opened.is_some() == reference.is_some();
        rest = match reference {
            Some((name, tail)) => {
                output += &lookup(name).map_or_else(|| format!("$({name})"), str::to_owned);
                tail
            }
            None => {
                output.push('$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    output + rest
}

pub async fn variables(place: &Place, pod: &Pod, container: &Container, ip: IpAddr) -> Result<Variables> {
    const MOST_BYTES: usize = 8 << 20;
    let mut variables = Variables::default();
    let services = &place.agent.services;
    if !is_static(pod) {
        let synced = tokio::time::timeout(SERVICES_PATIENCE, services.synced()).await.ok();
        synced.context("services have not yet been read at least once, cannot construct envvars")?;
    }
    let linked = (pod.spec().enable_service_links() != Some(false)).then(|| services.in_namespace(pod.namespace()));
    for service in services.get("default", "kubernetes").iter().chain(linked.iter().flatten()) {
        variables.0.extend(service_variables(service));
    }
    for source in container.env_from() {
        let (kind, name, optional) = match (source.config_map_ref(), source.secret_ref()) {
            (Some(map), _) => (Kind::ConfigMap, map.name(), map.optional()),
            (_, Some(secret)) => (Kind::Secret, secret.name(), secret.optional()),
            _ => continue,
        };
        for (key, bytes) in place.sources.data(kind, name, optional == Some(true), false).await?.into_iter().flatten() {
            variables.0.insert(format!("{}{key}", source.prefix()), String::from_utf8_lossy(&bytes).into_owned());
        }
    }
    let mut bytes = 0;
    for variable in container.env() {
        let value = match variable.value_from().filter(|_| variable.value().is_empty()) {
            Some(source) => from_source(place, pod, container, ip, source).await?,
            None => Some(expand(variable.value(), |name| variables.get(name))),
        };
        bytes += value.as_ref().map_or(0, String::len);
        anyhow::ensure!(bytes <= MOST_BYTES, "the environment is larger than {MOST_BYTES} bytes");
        variables.0.extend(value.map(|value| (variable.name().to_owned(), value)));
    }
    Ok(variables)
}

async fn from_source(
    place: &Place,
    pod: &Pod,
    container: &Container,
    ip: IpAddr,
    source: &EnvVarSource,
) -> Result<Option<String>> {
    if let Some(field) = source.field_ref() {
        return Ok(Some(match field.field_path() {
            "status.podIP" | "status.podIPs" => ip.to_string(),
            "status.hostIP" | "status.hostIPs" => place.agent.network.node_address().to_string(),
            path => downward::field(pod, path)?,
        }));
    }
    if let Some(selector) = source.resource_field_ref() {
        return downward::resource(&place.agent, pod, container.name(), selector).map(Some);
    }
    let (kind, name, key, optional) = match (source.config_map_key_ref(), source.secret_key_ref()) {
        (Some(map), _) => (Kind::ConfigMap, map.name(), map.key(), map.optional() == Some(true)),
        (_, Some(secret)) => (Kind::Secret, secret.name(), secret.key(), secret.optional() == Some(true)),
        _ => bail!("an environment variable has a source that this node does not support"),
    };
    match place.sources.data(kind, name, optional, false).await?.and_then(|mut data| data.remove(key)) {
        None if !optional => {
            let kind = if kind == Kind::Secret { "Secret" } else { "ConfigMap" };
            bail!("couldn't find key {key} in {kind} {}/{name}", pod.namespace())
        }
        found => Ok(found.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())),
    }
}

fn service_variables(service: &Service) -> Vec<(String, String)> {
    let (ip, ports) = (service.spec().cluster_ip(), service.spec().ports());
    let Some(first) = ports.first().filter(|_| !matches!(ip, "" | "None")) else { return Vec::new() };
    let shout = |name: &str| name.to_ascii_uppercase().replace('-', "_");
    let mut all = vec![("SERVICE_HOST".to_owned(), ip.to_owned()), ("SERVICE_PORT".into(), first.port().to_string())];
    for (index, port) in ports.iter().enumerate() {
        let (number, protocol) = (port.port().to_string(), port.protocol().to_ascii_lowercase());
        let (url, link) = (format!("{protocol}://{ip}:{number}"), format!("PORT_{number}_{}", shout(&protocol)));
        all.extend((!port.name().is_empty()).then(|| (format!("SERVICE_PORT_{}", shout(port.name())), number.clone())));
        all.extend((index == 0).then(|| ("PORT".into(), url.clone())));
        let parts = [("", url), ("_PROTO", protocol), ("_PORT", number), ("_ADDR", ip.into())];
        all.extend(parts.map(|(suffix, value)| (format!("{link}{suffix}"), value)));
    }
    all.into_iter().map(|(name, value)| (format!("{}_{name}", shout(service.name())), value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_expand_once_and_only_when_defined() {
        let cases = [
            ("$(A)-$(A)", "$(B)-$(B)"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$$(B)"),
            ("$(C) $A $", "$(C) $A $"),
            ("$(A $$", "$(A $"),
        ];
        for (text, expected) in cases {
            assert_eq!(expand(text, |name| (name == "A").then_some("$(B)")), expected, "{text}");
        }
    }
}
