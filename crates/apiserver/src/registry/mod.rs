//! Which resources are served.

mod builtin;
mod custom;
mod resource;

use std::sync::Arc;

pub use custom::{Custom, custom_resource, identify};
use foldhash::HashMap;
pub use resource::{Resource, ScalePaths};
use skeg_api::{ResourceId, apiextensions::CustomResourceDefinition, condition_is_true};

use crate::{
    cache::{Cache, Derived},
    server::Core,
};

pub struct Registry {
    builtin: Resources,
    custom: Derived<Resources>,
}

/// Resources in the order of discovery.
struct Resources {
    ordered: Vec<Arc<Resource>>,
    by_id: HashMap<ResourceId, Arc<Resource>>,
}

impl Registry {
    pub fn new(cache: &Cache) -> Self {
        Self { builtin: builtin::resources(cache).into_iter().map(Arc::new).collect(), custom: Derived::default() }
    }
}

impl FromIterator<Arc<Resource>> for Resources {
    fn from_iter<I: IntoIterator<Item = Arc<Resource>>>(resources: I) -> Self {
        let ordered: Vec<_> = resources.into_iter().collect();
        Self { by_id: ordered.iter().map(|resource| (resource.id.clone(), resource.clone())).collect(), ordered }
    }
}

impl Core {
    /// Follows from the CRDs in the cache, so whoever sees one established finds its resource served.
    fn custom_resources(&self) -> Arc<Resources> {
        let definitions = self.cache.of::<CustomResourceDefinition>();
        self.registry.custom.get(definitions.version(), |last| {
            let mut built = HashMap::<_, Vec<_>>::default();
            last.iter()
                .flat_map(|last| &last.ordered)
                .for_each(|resource| built.entry(resource.definition_id()).or_default().push(resource.clone()));
            let all = definitions.in_namespace::<CustomResourceDefinition>("").into_iter();
            let established =
                all.filter(|definition| condition_is_true(definition.status().conditions(), "Established"));
            let resources = established.flat_map(|definition| {
                built
                    .remove(&custom::identify(&definition))
                    .unwrap_or_else(|| custom::resources(&definition, &self.cache).map(Arc::new).collect())
            });
            resources.filter(|resource| !self.is_builtin(&resource.id.group, &resource.id.plural)).collect()
        })
    }

    /// A CRD of such a name would share a built-in resource's objects, so it is never served.
    pub(crate) fn is_builtin(&self, group: &str, plural: &str) -> bool {
        self.registry.builtin.ordered.iter().any(|resource| resource.is(group, plural))
    }

    pub(crate) fn resource(&self, id: &ResourceId) -> Option<Arc<Resource>> {
        self.registry.builtin.by_id.get(id).cloned().or_else(|| self.custom_resources().by_id.get(id).cloned())
    }

    pub(crate) fn resources(&self) -> Vec<Arc<Resource>> {
        [&self.registry.builtin.ordered[..], &self.custom_resources().ordered].concat()
    }

    pub(crate) fn resource_of_kind(&self, api_version: &str, kind: &str) -> Option<Arc<Resource>> {
        self.resources().into_iter().find(|resource| resource.api_version == api_version && resource.kind == kind)
    }
}
