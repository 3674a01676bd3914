//! A container's environment.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use skeg_api::Object;
use skeg_api::core::{Container, EnvVarSource, Pod, Service};

use super::downward;
use crate::pods::is_static;
use crate::sources::Kind;
use crate::worker::Place;

const SERVICES_PATIENCE: Duration = Duration::from_secs(2);
/// More than the kernel lets an exec have.
const MOST_BYTES: usize = 8 << 20;
/// What a variable costs in memory beyond its text.
const VARIABLE_OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn set(&mut self, name: String, value: String, budget: &mut Budget) -> Result<()> {
        budget.spend(name.len() + value.len() + VARIABLE_OVERHEAD)?;
        self.0.insert(name, value);
        Ok(())
    }

    /// The whole environment: these variables, and those of the image that they do not replace.
    pub fn over_image<'a>(&self, image: impl Iterator<Item = &'a String>, hostname: &str) -> Vec<(String, String)> {
        let inherited = image.filter_map(|entry| entry.split_once('=')).chain([("HOSTNAME", hostname)]);
        let mut all: BTreeMap<String, String> = inherited.map(|(name, value)| (name.into(), value.into())).collect();
        all.extend(self.0.clone());
        all.into_iter().collect()
    }
}

/// The bytes that one process's command, arguments and environment have taken. References multiply, so a small spec
/// could otherwise fill the agent's memory.
#[derive(Default)]
pub struct Budget(usize);

impl Budget {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.0 += bytes;
        ensure!(
            self.0 <= MOST_BYTES,
            "the command, arguments and environment take more than {} MiB; pass large values in a volume",
            MOST_BYTES >> 20
        );
        Ok(())
    }

    /// Replaces each `$(NAME)` that is defined. `$$` is a `$`.
    pub fn expand<'a>(&mut self, text: &str, lookup: impl Fn(&str) -> Option<&'a str>) -> Result<String> {
        let (mut output, mut rest, mut can_close) = (String::new(), text, true);
        let mut push = |part: &str| self.spend(part.len()).map(|()| output.push_str(part));
        while let Some((before, after)) = rest.split_once('$') {
            push(before)?;
            let opened = after.strip_prefix('(').filter(|_| can_close);
            let reference = opened.and_then(|inside| inside.split_once(')'));
            can_close &= opened.is_some() == reference.is_some();
            rest = match reference {
                Some((name, tail)) => {
                    push(lookup(name).unwrap_or(&format!("$({name})")))?;
                    tail
                }
                None => {
                    push("$")?;
                    after.strip_prefix('$').unwrap_or(after)
                }
            };
        }
        push(rest)?;
        Ok(output)
    }

    pub fn expand_all<'a, 'b>(
        &mut self,
        texts: impl Iterator<Item = &'b str>,
        lookup: impl Fn(&str) -> Option<&'a str>,
    ) -> Result<Vec<String>> {
        texts.map(|text| self.expand(text, &lookup)).collect()
    }
}

pub async fn variables(
    place: &Place,
    pod: &Pod,
    container: &Container,
    ip: IpAddr,
    budget: &mut Budget,
) -> Result<Variables> {
    let mut variables = Variables::default();
    let services = &place.agent.services;
    if !is_static(pod) {
        let synced = tokio::time::timeout(SERVICES_PATIENCE, services.synced()).await.ok();
        synced.context("services have not yet been read at least once, cannot construct envvars")?;
    }
    let linked = (pod.spec().enable_service_links() != Some(false)).then(|| services.in_namespace(pod.namespace()));
    for service in services.get("default", "kubernetes").iter().chain(linked.iter().flatten()) {
        for (name, value) in service_variables(service) {
            variables.set(name, value, budget).context("too many Services to link; set enableServiceLinks: false")?;
        }
    }
    for source in container.env_from() {
        let (kind, name, optional) = match (source.config_map_ref(), source.secret_ref()) {
            (Some(map), _) => (Kind::ConfigMap, map.name(), map.optional()),
            (_, Some(secret)) => (Kind::Secret, secret.name(), secret.optional()),
            _ => continue,
        };
        for (key, bytes) in place.sources.data(kind, name, optional == Some(true), false).await?.into_iter().flatten() {
            variables.set(format!("{}{key}", source.prefix()), String::from_utf8_lossy(&bytes).into_owned(), budget)?;
        }
    }
    for variable in container.env() {
        let value = match variable.value_from().filter(|_| variable.value().is_empty()) {
            Some(source) => from_source(place, pod, container, ip, source).await?,
            // A copy bounds the expansion, because `set` charges for the result.
            None => Some(Budget(budget.0).expand(variable.value(), |name| variables.get(name))?),
        };
        if let Some(value) = value {
            variables.set(variable.name().into(), value, budget)?;
        }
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
            assert_eq!(
                Budget::default().expand(text, |name| (name == "A").then_some("$(B)")).unwrap(),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn variables_and_arguments_share_one_budget() {
        let (mut variables, mut budget, large) = (Variables::default(), Budget::default(), "x".repeat(1 << 20));
        variables.set("A".into(), large.clone(), &mut budget).unwrap();
        let mut expand = |count| budget.expand_all(std::iter::repeat_n("$(A)", count), |name| variables.get(name));
        assert_eq!(expand(6).unwrap().len(), 6);
        assert!(expand(1).unwrap_err().to_string().contains("more than 8 MiB"));
        assert!(variables.set("B".into(), large, &mut budget).is_err());
    }
}
