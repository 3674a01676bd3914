//! Gathers the descriptions of types and fields, which `kubectl explain` shows, from the `k8s-openapi` crate. The schema
//! table holds only facts, and none of that crate is linked into skeg.

use std::{env, error::Error, fs, path::Path};

use k8s_openapi::{
    schemars::SchemaGenerator,
    serde_json::{Map, Value, json},
};

/// Has the generator take in these kinds, and with them every type that they hold.
macro_rules! gather {
    ($generator:ident; $($($module:ident)::+ => $($kind:ident)+;)+) => {$({
        use k8s_openapi::$($module)::+ as module;
        $($generator.subschema_for::<module::$kind>();)+
    })+};
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let mut generator = SchemaGenerator::default();
    gather! {
        generator;
        api::core::v1 => Binding ComponentStatus ConfigMap Endpoints Event LimitRange Namespace Node
            PersistentVolumeClaim PersistentVolume Pod PodTemplate ReplicationController ResourceQuota Secret
            ServiceAccount Service;
        api::policy::v1 => Eviction PodDisruptionBudget;
        api::autoscaling::v1 => Scale HorizontalPodAutoscaler;
        api::authentication::v1 => TokenRequest SelfSubjectReview TokenReview;
        kube_aggregator::pkg::apis::apiregistration::v1 => APIService;
        api::apps::v1 => ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet;
        api::events::v1 => Event;
        api::authorization::v1 => LocalSubjectAccessReview SelfSubjectAccessReview SelfSubjectRulesReview
            SubjectAccessReview;
        api::autoscaling::v2 => HorizontalPodAutoscaler;
        api::batch::v1 => CronJob Job;
        api::certificates::v1 => CertificateSigningRequest;
        api::networking::v1 => IngressClass Ingress IPAddress NetworkPolicy ServiceCIDR;
        api::rbac::v1 => ClusterRoleBinding ClusterRole RoleBinding Role;
        api::storage::v1 => CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment VolumeAttributesClass;
        api::admissionregistration::v1 => MutatingWebhookConfiguration ValidatingAdmissionPolicy
            ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration;
        apiextensions_apiserver::pkg::apis::apiextensions::v1 => CustomResourceDefinition;
        api::scheduling::v1 => PriorityClass;
        api::coordination::v1 => Lease;
        api::node::v1 => RuntimeClass;
        api::discovery::v1 => EndpointSlice;
        api::resource::v1 => DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice;
        api::flowcontrol::v1 => FlowSchema PriorityLevelConfiguration;
        apimachinery::pkg::apis::meta::v1 => DeleteOptions Status;
    }
    let describe = |(name, schema): (String, Value)| {
        let fields = schema["properties"].as_object().into_iter().flatten();
        let fields: Map<_, _> =
            fields.map(|(field, property)| (field.clone(), property["description"].clone())).collect();
        (name, json!({"type": schema["description"], "fields": fields}))
    };
    let descriptions: Map<_, _> = generator.take_definitions(false).into_iter().map(describe).collect();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("descriptions.json"), Value::Object(descriptions).to_string())?)
}
