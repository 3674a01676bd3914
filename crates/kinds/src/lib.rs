//! What is particular to each kind: defaults, validation, update rules and table columns.
//!
//! A kind is a [`Kind`], a row of data and pure functions. Nothing here reads another object or does I/O: rules that
//! need either are admission's.

#![forbid(unsafe_code)]

mod admission;
mod apps;
mod at;
mod autoscaling;
mod batch;
mod certificates;
mod core;
pub mod custom;
mod defaults;
mod devices;
mod error;
mod flowcontrol;
mod kind;
pub mod meta;
mod networking;
mod pod;
mod policy;
mod rbac;
mod registration;
mod reviews;
mod scheduling;
mod storage;
mod syntax;
pub mod table;
#[cfg(test)]
mod testing;

pub use admission::Environment;
pub use at::{At, Report};
pub use defaults::defaults;
pub use error::{Fault, FieldError, invalid};
pub use kind::{Conversion, Kind, Write};
pub use syntax::Cidr;

/// The rules of a built-in resource.
pub fn builtin(api_version: &str, plural: &str) -> &'static Kind {
    let group = api_version.split(['.', '/']).next().unwrap_or_default();
    match (group, plural) {
        ("v1", "bindings") => &core::BINDING,
        ("v1", "componentstatuses") => &core::COMPONENT_STATUS,
        ("v1", "configmaps") => &core::CONFIG_MAP,
        ("v1", "endpoints") => &core::ENDPOINTS,
        ("v1", "events") => &core::EVENT,
        ("v1", "limitranges") => &core::LIMIT_RANGE,
        ("v1", "namespaces") => &core::NAMESPACE,
        ("v1", "nodes") => &core::NODE,
        ("v1", "persistentvolumeclaims") => &storage::CLAIM,
        ("v1", "persistentvolumes") => &storage::VOLUME,
        ("v1", "pods") => &pod::POD,
        ("v1", "podtemplates") => &pod::TEMPLATE,
        ("v1", "replicationcontrollers") => &apps::REPLICATION_CONTROLLER,
        ("v1", "resourcequotas") => &core::RESOURCE_QUOTA,
        ("v1", "secrets") => &core::SECRET,
        ("v1", "serviceaccounts") => &core::SERVICE_ACCOUNT,
        ("v1", "services") => &core::SERVICE,
        (_, "mutatingwebhookconfigurations") => &admission::MUTATING_WEBHOOKS,
        (_, "validatingwebhookconfigurations") => &admission::VALIDATING_WEBHOOKS,
        (_, "validatingadmissionpolicies") => &admission::POLICY,
        (_, "validatingadmissionpolicybindings") => &admission::POLICY_BINDING,
        (_, "customresourcedefinitions") => &custom::DEFINITION,
        (_, "apiservices") => &registration::API_SERVICE,
        (_, "controllerrevisions") => &apps::CONTROLLER_REVISION,
        (_, "daemonsets") => &apps::DAEMON_SET,
        (_, "deployments") => &apps::DEPLOYMENT,
        (_, "replicasets") => &apps::REPLICA_SET,
        (_, "statefulsets") => &apps::STATEFUL_SET,
        (_, "subjectaccessreviews" | "localsubjectaccessreviews") => &reviews::ACCESS_REVIEW,
        (_, "selfsubjectaccessreviews") => &reviews::SELF_ACCESS_REVIEW,
        (_, "horizontalpodautoscalers") if api_version.ends_with("v1") => &autoscaling::AUTOSCALER_V1,
        (_, "horizontalpodautoscalers") => &autoscaling::AUTOSCALER,
        (_, "cronjobs") => &batch::CRON_JOB,
        (_, "jobs") => &batch::JOB,
        (_, "certificatesigningrequests") => &certificates::SIGNING_REQUEST,
        (_, "leases") => &core::LEASE,
        (_, "endpointslices") => &networking::ENDPOINT_SLICE,
        (_, "events") => &core::NEW_EVENT,
        (_, "flowschemas") => &flowcontrol::FLOW_SCHEMA,
        (_, "prioritylevelconfigurations") => &flowcontrol::PRIORITY_LEVEL,
        (_, "ingressclasses") => &networking::INGRESS_CLASS,
        (_, "ingresses") => &networking::INGRESS,
        (_, "ipaddresses") => &networking::IP_ADDRESS,
        (_, "networkpolicies") => &networking::NETWORK_POLICY,
        (_, "servicecidrs") => &networking::SERVICE_CIDR,
        (_, "runtimeclasses") => &scheduling::RUNTIME_CLASS,
        (_, "poddisruptionbudgets") => &policy::DISRUPTION_BUDGET,
        (_, "roles" | "clusterroles") => &rbac::ROLE,
        (_, "rolebindings" | "clusterrolebindings") => &rbac::BINDING,
        (_, "deviceclasses") => &devices::DEVICE_CLASS,
        (_, "resourceclaims") => &devices::CLAIM,
        (_, "resourceclaimtemplates") => &devices::CLAIM_TEMPLATE,
        (_, "resourceslices") => &devices::SLICE,
        (_, "priorityclasses") => &scheduling::PRIORITY_CLASS,
        (_, "csidrivers") => &storage::CSI_DRIVER,
        (_, "csinodes") => &storage::CSI_NODE,
        (_, "csistoragecapacities") => &storage::CSI_CAPACITY,
        (_, "storageclasses") => &storage::STORAGE_CLASS,
        (_, "volumeattachments") => &storage::ATTACHMENT,
        (_, "volumeattributesclasses") => &storage::ATTRIBUTES_CLASS,
        _ => &Kind::PLAIN,
    }
}
