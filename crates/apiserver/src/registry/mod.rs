//! Which resources are served.

mod builtin;
mod resource;

use std::sync::Arc;

use foldhash::HashMap;
pub use resource::{Resource, ScalePaths};
use skeg_api::ResourceId;

use crate::{cache::Cache, server::Core};

pub struct Registry {
    builtin: Resources,
}

/// Resources in the order of discovery.
#[derive(Default)]
pub struct Resources {
    pub ordered: Vec<Arc<Resource>>,
    by_id: HashMap<ResourceId, Arc<Resource>>,
}

impl Registry {
    pub fn new(cache: &Cache) -> Self {
        Self { builtin: builtin::resources(cache).into_iter().map(Arc::new).collect() }
    }
}

impl FromIterator<Arc<Resource>> for Resources {
    fn from_iter<I: IntoIterator<Item = Arc<Resource>>>(resources: I) -> Self {
        let ordered: Vec<_> = resources.into_iter().collect();
        Self { by_id: ordered.iter().map(|resource| (resource.id.clone(), resource.clone())).collect(), ordered }
    }
}

impl Core {
    pub(crate) fn resource(&self, id: &ResourceId) -> Option<Arc<Resource>> {
        self.registry.builtin.by_id.get(id).cloned()
    }

    pub(crate) fn resources(&self) -> Vec<Arc<Resource>> {
        self.registry.builtin.ordered.clone()
    }

    pub(crate) fn resource_of_kind(&self, api_version: &str, kind: &str) -> Option<Arc<Resource>> {
        self.resources().into_iter().find(|resource| resource.api_version == api_version && resource.kind == kind)
    }
}
