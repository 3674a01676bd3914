use skeg_api::{ApiResult, Object, Resource, Value, core::Namespace};

use super::{Admission, Operation};
use crate::{errors, server::Core};

const IMMORTAL: [&str; 3] = ["default", "kube-system", "kube-public"];

/// Nothing is created in a namespace that is missing or on its way out.
pub fn enforce_lifecycle(core: &Core, admission: &Admission, object: &Value) -> ApiResult<()> {
    let call = admission.call;
    if admission.operation == Operation::Delete && admission.is("namespaces") && IMMORTAL.contains(&call.name.as_str())
    {
        return Err(admission.forbid(object, "this namespace may not be deleted"));
    }
    let adds_content = admission.operation == Operation::Create
        && !call.resource.is("authorization.k8s.io", "localsubjectaccessreviews");
    if !call.resource.namespaced || !adds_content {
        return Ok(());
    }
    let namespace = core
        .cache
        .get::<Namespace>("", &call.namespace)
        .ok_or_else(|| errors::not_found(&Namespace::ID, &call.namespace))?;
    // Its pods must still be evicted, and get tokens while they stop.
    if namespace.is_terminating() && call.subresource.is_empty() {
        let error = admission.forbid(
            object,
            format!("unable to create new content in namespace {} because it is being terminated", call.namespace),
        );
        return Err(error.with_cause(
            "NamespaceTerminating",
            "metadata.namespace",
            &format!("namespace {} is being terminated", call.namespace),
        ));
    }
    Ok(())
}
