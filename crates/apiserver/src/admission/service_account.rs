//! Gives each pod a service account, and a volume with its token.

use std::{sync::LazyLock, time::Duration};

use skeg_api::{
    ApiResult, Operator, Requirement, Value,
    core::{Pod, ServiceAccount},
    value,
};
use skeg_schema::builtin;

use super::Admission;
use crate::{
    cache::{Filter, Watcher},
    server::Core,
};

const MOUNT_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const VOLUME_PREFIX: &str = "kube-api-access-";
/// How long a pod waits for a new namespace's default account, which a controller is about to make.
const PATIENCE: Duration = Duration::from_secs(2);

/// Conformed once, so that every pod shares it.
static PROJECTION: LazyLock<Value> = LazyLock::new(|| {
    let projection = value!({"sources": [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]});
    let conformed =
        skeg_kinds::defaults().conform(&projection, &builtin::named("core.v1.ProjectedVolumeSource"), &Value::Null);
    conformed.map_or(projection, |conformed| conformed.value)
});

fn is_mirror(pod: &Value) -> bool {
    pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_set()
}

pub async fn await_default(core: &Core, admission: &Admission<'_>, pod: &Value) -> ApiResult<()> {
    let namespace = &admission.call.namespace;
    let wants_default = admission.creates("pods")
        && !is_mirror(pod)
        && matches!(pod["spec"]["serviceAccountName"].str(), "" | "default");
    if wants_default && core.cache.get::<ServiceAccount>(namespace, "default").is_none() {
        let name = Requirement { key: "metadata.name".into(), operator: Operator::In, values: vec!["default".into()] };
        let filter = Filter { namespace: Some(namespace.clone()), fields: vec![name], ..Filter::default() };
        let mut watcher = Watcher::new(&core.cache.of::<ServiceAccount>(), filter, None, true)?;
        if tokio::time::timeout(PATIENCE, watcher.next()).await.is_err() {
            tracing::debug!("namespace {namespace} has no default ServiceAccount");
        }
    }
    Ok(())
}

pub fn attach(core: &Core, admission: &Admission, pod: &mut Value) -> ApiResult<()> {
    if !admission.creates("pods") || is_mirror(pod) {
        return Ok(());
    }
    let (namespace, name) =
        (&admission.call.namespace, pod["spec"].get("serviceAccountName").map_or("default".into(), Value::text));
    let Some(account) = core.cache.get::<ServiceAccount>(namespace, &name) else {
        return Err(admission.forbid(
            pod,
            format!("error looking up service account {namespace}/{name}: serviceaccount {name:?} not found"),
        ));
    };
    let mounts_token = Pod::of(pod)
        .spec()
        .automount_service_account_token()
        .or(account.automount_service_account_token())
        .unwrap_or(true);
    let spec = &mut pod["spec"];
    spec.set("serviceAccountName", name);
    if spec["imagePullSecrets"].is_null() {
        spec.set("imagePullSecrets", &account.raw()["imagePullSecrets"]);
    }
    if mounts_token {
        mount_token(core, spec);
    }
    Ok(())
}

fn mount_token(core: &Core, spec: &mut Value) {
    let existing =
        spec["volumes"].items().iter().map(|volume| volume["name"].text()).find(|name| name.starts_with(VOLUME_PREFIX));
    let name = existing.clone().unwrap_or_else(|| format!("{VOLUME_PREFIX}{}", core.name_suffix()).into());
    let mount = value!({"name": name, "readOnly": true, "mountPath": skeg_api::Text::new_static(MOUNT_PATH)});
    let mut is_mounted = false;
    for list in ["initContainers", "containers"] {
        for container in spec.get_mut(list).map(Value::items_mut).unwrap_or_default() {
            if !container["volumeMounts"].items().iter().any(|own| own["mountPath"] == MOUNT_PATH) {
                container["volumeMounts"].list_mut().push(mount.clone());
                is_mounted = true;
            }
        }
    }
    if is_mounted && existing.is_none() {
        spec["volumes"].list_mut().push(value!({"name": name, "projected": *PROJECTION}));
    }
}
