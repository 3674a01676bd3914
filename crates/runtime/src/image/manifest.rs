//! The JSON documents of an image. The OCI and Docker formats agree on every field read here.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Digest;

pub const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
pub const MAX_DOCUMENT_BYTES: usize = 8 << 20;
pub const MAX_INDEX_DEPTH: usize = 4;
const MAX_LAYERS: usize = 500;
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// An index, which has `manifests`, or one platform's manifest, which has `config`.
#[derive(Deserialize)]
pub struct Manifest {
    #[serde(default)]
    pub manifests: Vec<Descriptor>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    #[serde(default)]
    pub annotations: HashMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).context("reading the image's manifest")
    }

    /// The index's entry for this machine. The baseline variant comes first, as every processor runs it.
    pub fn for_this_machine(&self) -> Result<&Descriptor> {
        ensure!(!self.manifests.is_empty(), "the manifest is in an unknown or obsolete format; push the image again");
        let rank = |entry: &Descriptor| match &entry.platform {
            Some(Platform { os, architecture, variant }) => (os == "linux" && architecture == ARCHITECTURE)
                .then(|| u8::from(!matches!(variant.as_str(), "" | "v1" | "v8"))),
            None => Some(2),
        };
        let ranked = self.manifests.iter().filter_map(|entry| Some((rank(entry)?, entry)));
        let best = ranked.min_by_key(|(rank, _)| *rank).map(|(_, entry)| entry);
        best.with_context(|| format!("no match for platform linux/{ARCHITECTURE} in manifest"))
    }
}

#[derive(Deserialize)]
pub struct Configuration {
    pub config: Option<Defaults>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub struct RootFs {
    /// The digest of each layer once decompressed.
    #[serde(default)]
    pub diff_ids: Vec<Digest>,
}

impl Configuration {
    pub fn parse(bytes: &[u8], layers: usize) -> Result<Self> {
        let parsed: Self = serde_json::from_slice(bytes).context("reading the image's configuration")?;
        ensure!(parsed.rootfs.diff_ids.len() == layers, "the manifest and the configuration list different layers");
        ensure!(layers <= MAX_LAYERS, "the image has {layers} layers, and the limit is {MAX_LAYERS}");
        Ok(parsed)
    }
}

/// How the image asks to be run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Defaults {
    pub user: Option<String>,
    pub env: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub stop_signal: Option<String>,
    pub volumes: Option<std::collections::BTreeMap<String, serde_json::Value>>,
}
