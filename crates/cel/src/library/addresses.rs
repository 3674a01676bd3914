//! IP addresses, ranges and URLs.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

use super::{Outcome, or_fail};
use crate::{Val, Val::*, eval::Machine};

pub const SIGNATURES: &str = "
    ip: string -> ip
    cidr: string -> cidr
    url: string -> url
    isIP isCIDR isURL ip.isCanonical: string -> bool
    .family: ip -> int
    .isUnspecified .isLoopback .isLinkLocalMulticast .isLinkLocalUnicast .isGlobalUnicast: ip -> bool
    .containsIP: cidr ip -> bool | cidr string -> bool
    .containsCIDR: cidr cidr -> bool | cidr string -> bool
    .ip: cidr -> ip
    .masked: cidr -> cidr
    .prefixLength: cidr -> int
    .getScheme .getHost .getHostname .getPort .getEscapedPath: url -> string
    .getQuery: url -> map<list<string>>";

fn parse_ip(text: &str) -> Option<IpAddr> {
    text.parse().ok().filter(|address: &IpAddr| address.to_canonical() == *address)
}

pub fn parse_cidr(text: &str) -> Option<IpNet> {
    text.parse().ok().filter(|_| text.split('/').next().and_then(parse_ip).is_some())
}

/// An absolute URL or an absolute path.
pub fn is_url(text: &str) -> bool {
    let scheme = text.split_once(':').map_or("", |(scheme, _)| scheme);
    let has_scheme = scheme.starts_with(|first: char| first.is_ascii_alphabetic())
        && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
    (has_scheme || text.starts_with('/')) && !text.contains(char::is_control) && !url_parts(text)[1].contains(' ')
}

/// The scheme, the host with its port, the path and the query.
fn url_parts(url: &str) -> [&str; 4] {
    let url = url.split('#').next().unwrap_or_default();
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (scheme, rest) = url.split_once(':').filter(|_| !url.starts_with('/')).unwrap_or(("", url));
    let (authority, path) =
        rest.strip_prefix("//").map_or(("", rest), |rest| rest.split_at(rest.find('/').unwrap_or(rest.len())));
    [scheme, authority.rsplit('@').next().unwrap_or_default(), path, query]
}

pub fn call(_: &mut Machine, name: &str, arguments: &[Val]) -> Outcome {
    let range = |value: &Val| match value {
        Cidr(range) => Ok(*range),
        Ip(address) => Ok(IpNet::from(*address)),
        text => or_fail(
            text.as_str().and_then(|text| parse_cidr(text).or(parse_ip(text).map(IpNet::from))),
            "the string is not an address or a range",
        ),
    };
    Ok(Some(match (name, arguments) {
        ("isIP", [Str(text)]) => Bool(parse_ip(text).is_some()),
        ("isCIDR", [Str(text)]) => Bool(parse_cidr(text).is_some()),
        ("isURL", [Str(text)]) => Bool(is_url(text)),
        ("ip", [Str(text)]) => Ip(or_fail(parse_ip(text), "the string is not an IP address")?),
        ("cidr", [Str(text)]) => Cidr(or_fail(parse_cidr(text), "the string is not a CIDR")?),
        ("url", [Str(text)]) => or_fail(is_url(text).then(|| Url(text.clone())), "the string is not a URL")?,
        ("ip.isCanonical", [Str(text)]) => {
            Bool(or_fail(parse_ip(text), "the string is not an IP address")?.to_string() == *text)
        }
        (".family", [Ip(address)]) => Int(if address.is_ipv4() { 4 } else { 6 }),
        (_, [Ip(address)]) => Bool(classify(name, *address)),
        (".containsIP" | ".containsCIDR", [Cidr(outer), inner]) => Bool(outer.contains(&range(inner)?)),
        (".ip", [Cidr(range)]) => Ip(range.addr()),
        (".masked", [Cidr(range)]) => Cidr(range.trunc()),
        (".prefixLength", [Cidr(range)]) => Int(range.prefix_len().into()),
        (_, [Url(url)]) => url_part(name, url),
        _ => return Ok(None),
    }))
}

fn classify(question: &str, address: IpAddr) -> bool {
    let is_in = |ranges: &str| ranges.split(' ').filter_map(parse_cidr).any(|range| range.contains(&address));
    let is_link_local = is_in("169.254.0.0/16 fe80::/10");
    match question {
        ".isUnspecified" => address.is_unspecified(),
        ".isLoopback" => address.is_loopback(),
        ".isLinkLocalMulticast" => is_in("224.0.0.0/24 ff02::/16"),
        ".isLinkLocalUnicast" => is_link_local,
        _ => {
            !(address.is_unspecified()
                || address.is_loopback()
                || address.is_multicast()
                || is_link_local
                || is_in("255.255.255.255/32"))
        }
    }
}

fn url_part(getter: &str, url: &str) -> Val {
    let [scheme, host, path, query] = url_parts(url);
    let (hostname, port) = host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((host, ""));
    match getter {
        ".getScheme" => scheme.to_lowercase().into(),
        ".getHost" => host.into(),
        ".getHostname" => hostname.trim_matches(['[', ']']).into(),
        ".getPort" => port.into(),
        ".getEscapedPath" => path.replace(' ', "%20").into(),
        _ => {
            let mut values = BTreeMap::<_, Vec<_>>::new();
            form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .for_each(|(key, value)| values.entry(key).or_default().push(value));
            Map(values.into_iter().map(|(key, values)| (key.into(), values.into_iter().collect())).collect())
        }
    }
}
