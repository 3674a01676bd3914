//! The annotations of Ingress NGINX.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};
use skeg_api::Object;
use skeg_api::networking::Ingress;

use super::site::{BackendProtocol, Settings, pattern};

const PREFIX: &str = "nginx.ingress.kubernetes.io/";
/// Parts of the names of annotations that may limit who gets in, or which backend is trusted.
const GUARDS: [&str; 8] =
    ["auth", "snippet", "modsecurity", "owasp", "satisfy", "proxy-ssl-", "ssl-passthrough", "canary"];

#[derive(Default)]
pub struct Reading {
    pub settings: Settings,
    /// Why the Ingress is not served.
    pub refusal: Option<String>,
    pub ignored: Vec<String>,
}

fn flag(text: &str) -> Option<bool> {
    text.to_lowercase().parse().ok()
}

fn seconds(text: &str) -> Option<u32> {
    text.trim_end_matches('s').parse().ok().filter(|&seconds| seconds > 0)
}

fn size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let power = ["", "k", "m", "g"].iter().position(|unit| unit.eq_ignore_ascii_case(&text[digits.len()..]))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

/// IPv6 entries are valid, and match no client.
fn ranges(text: &str) -> Option<Vec<Ipv4Net>> {
    let parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
    let all: Vec<IpNet> = parts
        .map(|part| part.parse().ok().or_else(|| Some(part.parse::<IpAddr>().ok()?.into())))
        .collect::<Option<_>>()?;
    Some(all.into_iter().filter_map(|range| if let IpNet::V4(range) = range { Some(range) } else { None }).collect())
}

fn protocol(text: &str) -> Option<BackendProtocol> {
    let index = ["HTTP", "HTTPS", "GRPC", "GRPCS"].iter().position(|name| name.eq_ignore_ascii_case(text))?;
    Some(BackendProtocol { is_tls: index % 2 == 1, is_http2: index >= 2 })
}

/// `None` for a bad value, and `false` for an unknown name.
fn apply(settings: &mut Settings, name: &str, text: &str) -> Option<bool> {
    match name {
        "use-regex" => settings.uses_patterns |= flag(text)?,
        "rewrite-target" => (settings.rewrite, settings.uses_patterns) = (Some(text.into()), true),
        "force-ssl-redirect" => settings.redirects_to_tls = flag(text)?.then_some(true),
        "ssl-redirect" => settings.redirects_to_tls = settings.redirects_to_tls.or((!flag(text)?).then_some(false)),
        "proxy-body-size" => settings.largest_body = Some(size(text)?).filter(|&size| size > 0),
        "proxy-connect-timeout" => settings.connect_seconds = Some(seconds(text)?),
        "proxy-read-timeout" => settings.read_seconds = Some(seconds(text)?),
        "proxy-send-timeout" => settings.send_seconds = Some(seconds(text)?),
        "backend-protocol" => settings.protocol = protocol(text)?,
        "allowlist-source-range" | "whitelist-source-range" => drop(settings.allowed.get_or_insert(ranges(text)?)),
        "denylist-source-range" => settings.denied = ranges(text)?,
        _ => return Some(false),
    }
    Some(true)
}

pub fn read(ingress: &Ingress) -> Reading {
    let mut reading = Reading::default();
    for (key, text) in ingress.annotations().iter() {
        let name = key.strip_prefix(PREFIX);
        match name.map_or(Some(false), |name| apply(&mut reading.settings, name, text.trim())) {
            Some(true) => {}
            None => reading.refusal = Some(format!("{key} has the invalid value {text:?}")),
            Some(false) if is_guard(key) && flag(text) != Some(false) => {
                reading.refusal = Some(format!(
                    "skeg lacks {key}, which may control access; remove it, or use another ingress class"
                ));
            }
            Some(false) => reading.ignored.extend(name.map(|_| key.into())),
        }
    }
    let paths = ingress.spec().rules().iter().filter_map(|rule| rule.http()).flat_map(|http| http.paths());
    let mut patterns = paths.filter(|path| reading.settings.uses_patterns && path.path_type() != Some("Exact"));
    if let Some(path) = patterns.find(|path| pattern(path.path()).is_err()) {
        reading.refusal = Some(format!("the path {:?} is not a regular expression without look-around", path.path()));
    }
    reading.settings.is_refused = reading.refusal.is_some();
    reading
}

/// Other controllers' annotations count too: an Ingress written for one of them may land in the default class.
fn is_guard(key: &str) -> bool {
    let Some((domain, name)) = key.split_once('/') else { return false };
    let is_for_a_controller =
        domain.ends_with("ingress.kubernetes.io") || ["nginx.org", "nginx.com", "haproxy.org"].contains(&domain);
    is_for_a_controller
        && GUARDS
            .iter()
            .chain(&["middlewares", "whitelist", "allow-list", "allowlist"])
            .any(|guard| name.contains(guard))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(annotations: &[(&str, &str)]) -> Reading {
        let mut ingress = Ingress::new();
        let key = |name: &str| if name.contains('/') { name.into() } else { format!("{PREFIX}{name}") };
        ingress.meta_mut().set_annotations(annotations.iter().map(|&(name, text)| (key(name), text)).collect());
        read(&ingress)
    }

    #[test]
    fn reads_values_as_users_write_them() {
        let read = reading(&[
            ("proxy-body-size", "8M"),
            ("proxy-read-timeout", "30s"),
            ("backend-protocol", "grpc"),
            ("whitelist-source-range", "10.0.0.0/8, 192.168.0.1,::1/128,\n"),
            ("force-ssl-redirect", "True"),
            ("ssl-redirect", "false"),
            ("enable-cors", "true"),
            ("enable-modsecurity", "false"),
        ]);
        let Settings { largest_body, read_seconds, protocol, allowed, redirects_to_tls, .. } = read.settings;
        assert_eq!((largest_body, read_seconds, redirects_to_tls), (Some(8 << 20), Some(30), Some(true)));
        assert_eq!((protocol.is_http2, protocol.is_tls, allowed.unwrap().len()), (true, false, 2));
        assert_eq!((read.refusal, read.ignored.len()), (None, 2));
    }

    #[test]
    fn fails_closed() {
        for annotation in [
            ("auth-url", "http://sso"),
            ("server-snippet", "deny all;"),
            ("whitelist-source-range", "10.0.0.0/88"),
            ("traefik.ingress.kubernetes.io/router.middlewares", "login"),
        ] {
            assert!(reading(&[annotation]).settings.is_refused, "{annotation:?}");
        }
    }
}
