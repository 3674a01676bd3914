use skeg_api::{Text, Value, View, core::*, value};

use crate::defaults::{Defaulters, change_items, drop_disabled, fill, inherit, round_resources};

const FILE_MODE: i64 = 0o644;

pub(crate) const DEFAULTS: Defaulters = &[
    ("core.v1.Pod", pod),
    ("core.v1.PodSpec", spec),
    ("core.v1.PodStatus", status),
    ("core.v1.Container", container),
    ("core.v1.EphemeralContainer", container),
    ("core.v1.Probe", |probe| {
        for (field, default) in
            [("timeoutSeconds", 1), ("periodSeconds", 10), ("successThreshold", 1), ("failureThreshold", 3)]
        {
            fill(probe, field, default);
        }
    }),
    ("core.v1.HTTPGetAction", |action| {
        fill(action, "path", "/");
        fill(action, "scheme", "HTTP");
    }),
    ("core.v1.GRPCAction", |action| fill(action, "service", "")),
    ("core.v1.Lifecycle", |lifecycle| drop_disabled(lifecycle, &["stopSignal"])),
    ("core.v1.EnvVarSource", |source| drop_disabled(source, &["fileKeyRef"])),
    ("core.v1.ObjectFieldSelector", |selector| fill(selector, "apiVersion", "v1")),
    ("core.v1.ResourceRequirements", |resources| round_resources(resources, &["limits", "requests"])),
    ("core.v1.Volume", |volume| {
        if volume.entries().len() == 1 {
            fill(volume, "emptyDir", value!({}));
        }
        drop_disabled(volume, &["image"]);
    }),
    ("core.v1.SecretVolumeSource", file_mode),
    ("core.v1.ConfigMapVolumeSource", file_mode),
    ("core.v1.DownwardAPIVolumeSource", file_mode),
    ("core.v1.ProjectedVolumeSource", file_mode),
    ("core.v1.VolumeProjection", |source| drop_disabled(source, &["clusterTrustBundle", "podCertificate"])),
    ("core.v1.ServiceAccountTokenProjection", |token| fill(token, "expirationSeconds", 3600)),
    ("core.v1.HostPathVolumeSource", |source| fill(source, "type", "")),
    ("core.v1.AzureDiskVolumeSource", |source| fill(source, "readOnly", false)),
];

fn file_mode(source: &mut Value) {
    fill(source, "defaultMode", FILE_MODE);
}

/// What a pod gets and a template does not.
fn pod(pod: &mut Value) {
    let is_host_network = pod["spec"]["hostNetwork"].is_true();
    for list in ["spec.containers", "spec.initContainers"] {
        change_items(pod, list, |container| {
            inherit(container, "resources.requests", "resources.limits");
            if is_host_network {
                change_items(container, "ports", |port| fill(port, "hostPort", port["containerPort"].clone()));
            }
        });
    }
    fill(pod, "spec.enableServiceLinks", true);
    if pod["spec"]["resources"]["limits"].is_set() {
        let requested = View::<tag::PodSpec>::of(&pod["spec"]).container_total(ResourceRequirements::requests);
        for (name, amount) in requested.into_iter().filter(|(name, _)| matches!(name.as_str(), "cpu" | "memory")) {
            let requests = pod.at_mut("spec.resources.requests");
            requests.set(&name, requests.get(&name).cloned().unwrap_or(amount.into()));
        }
        inherit(pod, "spec.resources.requests", "spec.resources.limits");
    }
}

fn spec(spec: &mut Value) {
    fill(spec, "dnsPolicy", "ClusterFirst");
    fill(spec, "restartPolicy", "Always");
    fill(spec, "schedulerName", "default-scheduler");
    fill(spec, "securityContext", value!({}));
    fill(spec, "terminationGracePeriodSeconds", 30);
    if spec["terminationGracePeriodSeconds"].int() < 0 {
        spec.set("terminationGracePeriodSeconds", 1);
    }
    fill(spec, "serviceAccountName", spec["serviceAccount"].clone());
    spec.set("serviceAccount", spec["serviceAccountName"].clone());
    round_resources(spec, &["overhead"]);
    drop_disabled(spec, &["hostnameOverride"]);
}

/// The first of `podIPs` is `podIP`, which wins where they differ.
fn status(status: &mut Value) {
    fill(status, "podIP", status["podIPs"][0]["ip"].clone());
    if status["podIP"] != status["podIPs"][0]["ip"] {
        status.set("podIPs", value!([{"ip": status["podIP"]}]));
    }
}

fn container(container: &mut Value) {
    if container["imagePullPolicy"].is_null() {
        let image = container["image"].str();
        let (name, digest) = image.split_once('@').map_or((image, None), |(name, digest)| (name, Some(digest)));
        let tag = name.rsplit('/').next().and_then(|last| last.split_once(':')).map(|(_, tag)| tag);
        let is_latest = tag == Some("latest")
            || tag.is_none() && digest.is_none() && !name.is_empty() && name == name.to_lowercase();
        fill(container, "imagePullPolicy", if is_latest { "Always" } else { "IfNotPresent" });
    }
    fill(container, "terminationMessagePath", Text::new_static("/dev/termination-log"));
    fill(container, "terminationMessagePolicy", "File");
    drop_disabled(container, &["restartPolicyRules"]);
}
