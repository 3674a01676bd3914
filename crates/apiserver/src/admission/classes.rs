//! Default storage and ingress classes, and the protection of storage that is in use.

use std::cmp::Reverse;

use skeg_api::{
    ApiResult, Resource, Value, core::PersistentVolumeClaim, networking::IngressClass, storage::StorageClass,
};

use super::{Admission, Operation};
use crate::server::Core;

/// Of several that claim to be the default, the newest.
fn default_class<Class: Resource>(core: &Core, annotation: &str) -> Option<String> {
    let defaults =
        core.cache.all::<Class>("").into_iter().filter(|class| class.annotations().get(annotation) == Some("true"));
    defaults.min_by_key(|class| Reverse(class.meta().creation_timestamp())).map(|class| class.name().into())
}

pub fn add_default_class(core: &Core, admission: &Admission, object: &mut Value) -> ApiResult<()> {
    let is_unset = |field: &str, annotation: &str| {
        object["spec"][field].is_null() && object["metadata"]["annotations"][annotation].is_null()
    };
    let creates_ingress =
        admission.operation == Operation::Create && admission.call.resource.is("networking.k8s.io", "ingresses");
    if admission.creates("persistentvolumeclaims")
        && is_unset("storageClassName", "volume.beta.kubernetes.io/storage-class")
    {
        object["spec"].set(
            "storageClassName",
            default_class::<StorageClass>(core, "storageclass.kubernetes.io/is-default-class"),
        );
    } else if creates_ingress && is_unset("ingressClassName", "kubernetes.io/ingress.class") {
        object["spec"].set(
            "ingressClassName",
            default_class::<IngressClass>(core, "ingressclass.kubernetes.io/is-default-class"),
        );
    }
    Ok(())
}

pub fn protect_storage(_: &Core, admission: &Admission, object: &mut Value) -> ApiResult<()> {
    let finalizer = match (admission.operation, admission.call.resource.kind.as_str()) {
        _ if !admission.call.resource.is_builtin() => return Ok(()),
        (Operation::Create, "PersistentVolumeClaim") => "kubernetes.io/pvc-protection",
        (Operation::Create, "PersistentVolume") => "kubernetes.io/pv-protection",
        (Operation::Create, "VolumeAttributesClass") => "kubernetes.io/vac-protection",
        _ => return Ok(()),
    };
    if !object["metadata"]["finalizers"].strs().any(|own| own == finalizer) {
        object["metadata"]["finalizers"].list_mut().push(finalizer.into());
    }
    Ok(())
}

pub fn allow_resize(core: &Core, admission: &Admission, object: &Value) -> ApiResult<()> {
    let (claim, size) = (PersistentVolumeClaim::of(object), |claim: &Value| {
        PersistentVolumeClaim::of(claim).spec().resources().requests().get("storage")
    });
    if !admission.updates("persistentvolumeclaims") || size(object) <= size(admission.old) {
        return Ok(());
    }
    match core.cache.get::<StorageClass>("", claim.class_name()).and_then(|class| class.allow_volume_expansion()) {
        Some(true) => Ok(()),
        _ => Err(admission.forbid(object, "only dynamically provisioned pvc can be resized and the storageclass that provisions the pvc must support resize")),
    }
}
