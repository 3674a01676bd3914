//! A pull: layers download side by side, and each is checked and unpacked as it arrives.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use tokio::sync::mpsc;

use super::manifest::{Configuration, Descriptor};
use super::reference::DEFAULT_REGISTRY;
use super::registry::{Refused, Repository};
use super::transport::{self, PATIENCE, Transport};
use super::{Credentials, Digest, Image, Images, Progress, Reference};
use crate::blocking;

const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
const CHUNKS_IN_FLIGHT: usize = 8;
/// Flushing competes with the start of the pod that asked for the image, so it comes a little later.
const FLUSH_DELAY: Duration = Duration::from_secs(2);

impl Images {
    /// Fetches an image, trying each login in turn. Without `refresh`, one that is here by then is not fetched again.
    pub async fn pull(
        &self,
        name: &Reference,
        logins: &[Credentials],
        refresh: bool,
        progress: &Progress,
    ) -> Result<Arc<Image>> {
        let _turn = if refresh { None } else { Some(self.turn(&name.to_string()).await) };
        if let Some(image) = self.find(name)?.filter(|_| !refresh) {
            return Ok(image);
        }
        let ca_files = self.registries.ca_files.clone();
        let tls = self.tls.get_or_try_init(|| blocking(move || transport::trust(&ca_files))).await?;
        let transport = Transport::new(tls.clone());
        let store = self.store.clone();
        let _adding = blocking(move || store.lock_for_adding()).await?;

        let host = if name.registry == DEFAULT_REGISTRY { "registry-1.docker.io" } else { &name.registry };
        let scheme = if self.registries.plain_http.contains(&name.registry) { "http" } else { "https" };
        let own = format!("{scheme}://{host}");
        // A mirror is someone else, so it is not shown the registry's passwords.
        let mirrors = self.registries.mirrors.iter().filter(|(registry, _)| *registry == name.registry);
        let mut sources: Vec<_> = mirrors.map(|(_, url)| (url.trim_end_matches('/'), None)).collect();
        sources.extend(logins.iter().map(|login| (own.as_str(), Some(login))));
        sources.extend(logins.is_empty().then_some((own.as_str(), None)));

        let (mut failures, mut delays) = (Vec::new(), RETRY_DELAYS.iter());
        while !sources.is_empty() {
            let mut worth_retrying = Vec::new();
            for (base, login) in sources {
                match self.pull_from(&Repository::new(&transport, base, name, login), name, progress).await {
                    Ok(()) => return self.find(name)?.context("the image was removed as soon as it was pulled"),
                    Err(error) => {
                        worth_retrying.extend((!error.is::<Refused>()).then_some((base, login)));
                        failures.extend(Some(format!("{error:#}")).filter(|text| !failures.contains(text)));
                    }
                }
            }
            sources = worth_retrying;
            let Some(delay) = delays.next().filter(|_| !sources.is_empty()) else { break };
            tokio::time::sleep(*delay).await;
        }
        Err(anyhow!("failed to pull and unpack image \"{name}\": {}", failures.join("; ")))
    }

    async fn pull_from(&self, repository: &Repository<'_>, name: &Reference, progress: &Progress) -> Result<()> {
        let (digest, manifest) = repository.resolve().await?;
        let (id, blobs) = (manifest.config.context("no configuration")?.digest, manifest.layers.unwrap_or_default());
        let mut names = vec![name.to_string(), name.with_digest(&digest)];
        names.dedup();
        if self.list()?.iter().any(|image| image.id == id && names.iter().all(|name| image.names.contains(name))) {
            return Ok(());
        }
        let Configuration { config, rootfs } =
            Configuration::parse(&repository.document("blobs", &id).await?, blobs.len())?;
        let missing: Vec<_> = blobs.iter().zip(&rootfs.diff_ids).filter(|(_, id)| !self.store.has_layer(id)).collect();
        let size_of =
            |blobs: &mut dyn Iterator<Item = &Descriptor>| blobs.fold(0u64, |sum, b| sum.saturating_add(b.size));
        progress.total.store(size_of(&mut missing.iter().map(|(blob, _)| *blob)), Relaxed);
        progress.done.store(0, Relaxed);
        let fetches: Vec<_> =
            missing.into_iter().map(|(blob, id)| self.fetch_layer(repository, blob, id, progress)).collect();
        futures_util::future::try_join_all(fetches).await?;

        let size = size_of(&mut blobs.iter());
        let image = Image { id, names, layers: rootfs.diff_ids, size, defaults: config.unwrap_or_default() };
        let (store, layers) = (self.store.clone(), image.layers.clone());
        blocking(move || store.add_image(&image)).await?;
        let store = self.store.clone();
        tokio::spawn(async move {
            tokio::time::sleep(FLUSH_DELAY).await;
            if let Err(error) = blocking(move || store.make_durable(&layers)).await {
                tracing::warn!("an image will be pulled again after a reboot: {error:#}");
            }
        });
        Ok(())
    }

    async fn fetch_layer(
        &self,
        from: &Repository<'_>,
        blob: &Descriptor,
        diff_id: &Digest,
        progress: &Progress,
    ) -> Result<()> {
        let _turn = self.turn(diff_id.as_str()).await;
        if self.store.has_layer(diff_id) {
            progress.done.fetch_add(blob.size, Relaxed);
            return Ok(());
        }
        let _slot = self.downloads.acquire().await?;
        let mut body = from.get("blobs", blob.digest.as_str()).await?.into_body();
        let (chunks, arrivals) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (store, digest, diff_id) = (self.store.clone(), blob.digest.clone(), diff_id.clone());
        let unpack = blocking(move || store.add_layer(Arrivals(arrivals, Bytes::new()), Some(&digest), &diff_id));
        let download = async move {
            let mut left = blob.size;
            while let Some(frame) =
                tokio::time::timeout(PATIENCE, body.frame()).await.context("the registry stalled")?
            {
                let Ok(chunk) = frame?.into_data() else { continue };
                left = left.checked_sub(chunk.len() as u64).context("the layer is larger than its manifest says")?;
                progress.done.fetch_add(chunk.len() as u64, Relaxed);
                if chunks.send(chunk).await.is_err() {
                    return Ok(());
                }
            }
            ensure!(left == 0, "the layer is smaller than its manifest says");
            Ok(())
        };
        let (downloaded, unpacked) = tokio::join!(download, unpack);
        downloaded.and(unpacked).with_context(|| format!("in the layer {}", blob.digest))
    }
}

/// A download, as a blocking reader.
struct Arrivals(mpsc::Receiver<Bytes>, Bytes);

impl Read for Arrivals {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.is_empty() {
            let Some(chunk) = self.0.blocking_recv() else { return Ok(0) };
            self.1 = chunk;
        }
        (&mut self.1).reader().read(buffer)
    }
}
