//! A pod's hostname, and its `/etc/hosts`, `/etc/hostname` and `/etc/resolv.conf`.

use std::fmt::Write;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use skeg_api::Object;
use skeg_api::core::Pod;
use skeg_network::{CLUSTER_DOMAIN, host_resolv_conf};
use skeg_runtime::files;

pub const FILES: [&str; 3] = ["hosts", "hostname", "resolv.conf"];
const MOST_NAMESERVERS: usize = 3;
const MOST_SEARCHES: usize = 32;

fn short_name(pod: &Pod) -> &str {
    let name = if pod.spec().hostname().is_empty() { pod.name() } else { pod.spec().hostname() };
    name[..name.floor_char_boundary(63)].trim_end_matches(['-', '.'])
}

fn full_name(pod: &Pod) -> Option<String> {
    let subdomain = Some(pod.spec().subdomain()).filter(|subdomain| !subdomain.is_empty())?;
    Some(format!("{}.{subdomain}.{}.svc.{CLUSTER_DOMAIN}", short_name(pod), pod.namespace()))
}

pub fn hostname(pod: &Pod) -> Result<String> {
    if pod.spec().host_network() {
        return Ok(rustix::system::uname().nodename().to_string_lossy().into_owned());
    }
    let full = full_name(pod).filter(|_| pod.spec().set_hostname_as_fqdn() == Some(true));
    let name = pod.spec().hostname_override().map(str::to_owned).or(full).unwrap_or_else(|| short_name(pod).into());
    ensure!(
        name.len() <= 64,
        "the FQDN {name} is too long (64 characters is the max, {} characters requested)",
        name.len()
    );
    Ok(name)
}

pub fn write_all(dir: &Path, pod: &Pod, ip: IpAddr, cluster_dns: IpAddr) -> Result<()> {
    let of_host = |path: &Path| anyhow::Ok(files::if_present(fs::read_to_string(path))?.unwrap_or_default());
    let host_table = pod.spec().host_network().then(|| of_host(Path::new("/etc/hosts"))).transpose()?;
    let resolver = resolv_conf(pod, &of_host(host_resolv_conf())?, cluster_dns);
    files::make_private_dir(dir)?;
    for (name, content) in FILES.into_iter().zip([hosts(pod, ip, host_table)?, hostname(pod)? + "\n", resolver]) {
        files::write(dir.join(name), content)?;
        fs::set_permissions(dir.join(name), fs::Permissions::from_mode(0o644))?;
    }
    Ok(())
}

fn hosts(pod: &Pod, ip: IpAddr, host_table: Option<String>) -> Result<String> {
    let mut table = match host_table {
        Some(table) => format!("# Kubernetes-managed hosts file (host network).\n{table}"),
        None => format!(
            "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
             fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n{ip}\t{}{}\n",
            full_name(pod).map(|name| name + "\t").unwrap_or_default(),
            pod.spec().hostname_override().unwrap_or(short_name(pod)),
        ),
    };
    if !pod.spec().host_aliases().is_empty() {
        table += "\n# Entries added by HostAliases.\n";
    }
    for alias in pod.spec().host_aliases() {
        writeln!(table, "{}\t{}", alias.ip(), alias.hostnames().iter().collect::<Vec<_>>().join("\t"))?;
    }
    Ok(table)
}

fn resolv_conf(pod: &Pod, of_host: &str, cluster_dns: IpAddr) -> String {
    let from_host = |key: &str| -> Vec<String> {
        let lines =
            of_host.lines().map(str::split_whitespace).filter_map(|mut words| (words.next()? == key).then_some(words));
        lines.flat_map(|words| words.take_while(|word| !word.starts_with(['#', ';']))).map(str::to_owned).collect()
    };
    let host_searches = from_host("search").into_iter().map(|name| name.trim_end_matches('.').to_owned());
    let host_searches = host_searches.filter(|name| !name.is_empty());
    let (mut servers, mut searches, mut options) = match (pod.spec().dns_policy(), pod.spec().host_network()) {
        ("None", _) => Default::default(),
        ("Default", _) | ("ClusterFirst", true) => {
            (from_host("nameserver"), host_searches.collect(), from_host("options"))
        }
        _ => {
            let own = [
                format!("{}.svc.{CLUSTER_DOMAIN}", pod.namespace()),
                format!("svc.{CLUSTER_DOMAIN}"),
                CLUSTER_DOMAIN.into(),
            ];
            (
                vec![cluster_dns.to_string()],
                own.into_iter().chain(host_searches).collect::<Vec<_>>(),
                vec!["ndots:5".to_owned()],
            )
        }
    };
    if let Some(own) = pod.spec().dns_config() {
        servers.extend(own.nameservers().iter().map(str::to_owned));
        searches.extend(own.searches().iter().map(str::to_owned));
        for option in own.options() {
            options.retain(|old| old.split(':').next() != Some(option.name()));
            let text = option
                .value()
                .filter(|value| !value.is_empty())
                .map_or(option.name().into(), |value| format!("{}:{value}", option.name()));
            // The API does not check options, and a line break in one would start a directive.
            options.push(text.replace(char::is_whitespace, ""));
        }
    }
    let distinct = |list: Vec<String>, most: usize| -> Vec<String> {
        list.iter()
            .enumerate()
            .filter(|(at, item)| !list[..*at].contains(item))
            .map(|(_, item)| item.clone())
            .take(most)
            .collect()
    };
    let line = |key: &str, words: Vec<String>| (!words.is_empty()).then(|| format!("{key} {}\n", words.join(" ")));
    let servers = distinct(servers, MOST_NAMESERVERS).into_iter().map(|server| format!("nameserver {server}\n"));
    line("search", distinct(searches, MOST_SEARCHES))
        .into_iter()
        .chain(servers)
        .chain(line("options", options))
        .collect()
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::*;

    #[test]
    fn dns_policies_combine_with_the_host_and_the_pod() {
        let host = "nameserver 192.0.2.1 # ours\r\nsearch corp.example.\noptions edns0\n";
        let config = value!({"searches": ["corp.example", "more"], "options": [{"name": "ndots", "value": "2"}]});
        let resolver = |policy: &str, host_network: bool| {
            let spec = value!({"dnsPolicy": policy, "hostNetwork": host_network, "dnsConfig": config});
            resolv_conf(&value!({"metadata": {"namespace": "n"}, "spec": spec}).into(), host, [10, 96, 0, 10].into())
        };
        let in_cluster = "search n.svc.cluster.local svc.cluster.local cluster.local corp.example more\nnameserver 10.96.0.10\noptions ndots:2\n";
        assert_eq!(resolver("ClusterFirst", false), in_cluster);
        assert_eq!(resolver("ClusterFirstWithHostNet", true), in_cluster);
        assert_eq!(
            resolver("ClusterFirst", true),
            "search corp.example more\nnameserver 192.0.2.1\noptions edns0 ndots:2\n"
        );
        assert_eq!(resolver("None", false), "search corp.example more\noptions ndots:2\n");
    }
}
