//! An Ingress as the ingress process gets it: whole, with its endpoints and certificates.

use std::net::SocketAddrV4;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Entry {
    /// Which of ports 80 and 443 to listen on.
    Ports(Vec<u16>),
    Site(Site),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Site {
    /// Where two Ingresses claim one path or host, the older wins.
    pub created: i64,
    pub settings: Settings,
    pub paths: Vec<Path>,
    pub certificates: Vec<HostCertificate>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Path {
    /// Empty for any host. It may start with `*.`.
    pub host: String,
    pub path: String,
    pub kind: PathKind,
    pub endpoints: Vec<SocketAddrV4>,
}

/// In order of precedence among paths of one length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PathKind {
    Exact,
    /// Whole segments.
    Prefix,
    /// Any text, as `ImplementationSpecific` means to Ingress NGINX.
    Start,
    Pattern,
    /// A default backend.
    Fallback,
}

#[derive(Serialize, Deserialize)]
pub struct HostCertificate {
    pub hosts: Vec<String>,
    /// The chain and the key. Empty while the Secret is missing.
    pub pem: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BackendProtocol {
    pub is_tls: bool,
    pub is_http2: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Its paths answer 403, so that no wider path of another Ingress serves what this one meant to guard.
    pub is_refused: bool,
    pub uses_patterns: bool,
    pub rewrite: Option<String>,
    /// `None` redirects to HTTPS if the host has a certificate.
    pub redirects_to_tls: Option<bool>,
    pub largest_body: Option<u64>,
    pub connect_seconds: Option<u32>,
    pub read_seconds: Option<u32>,
    pub send_seconds: Option<u32>,
    pub protocol: BackendProtocol,
    pub allowed: Option<Vec<Ipv4Net>>,
    pub denied: Vec<Ipv4Net>,
}

/// As in Ingress NGINX, a pattern matches at the start of the path and ignores case.
pub fn pattern(path: &str) -> Result<regex::Regex, regex::Error> {
    regex::RegexBuilder::new(&format!("^(?:{path})")).case_insensitive(true).size_limit(1 << 20).build()
}
