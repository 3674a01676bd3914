use skeg_api::{Value, names::Problem};

use crate::{
    At,
    syntax::{self, unless},
};

/// A pod's security context, and the fields of its spec that bear on it.
pub(super) fn pod(spec: At) {
    let at = spec.field("securityContext");
    shared(at);
    at.field("fsGroup").with(id);
    at.field("supplementalGroups").each(id);
    at.field("fsGroupChangePolicy").one_of(&["Always", "OnRootMismatch"]);
    at.field("supplementalGroupsPolicy").one_of(&["Merge", "Strict"]);
    at.field("seLinuxChangePolicy").one_of(&["MountOption", "Recursive"]);
    let is_host = |namespace| spec.get(namespace).is_true();
    at.field("sysctls").unique("name").each(|sysctl| {
        let name = sysctl.field("name").required().is(sysctl_name);
        let dotted = name.str().replace('/', ".");
        let is_ipc =
            ["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."].iter().any(|prefix| dotted.starts_with(prefix));
        name.invalid_if(
            is_host("hostNetwork") && dotted.starts_with("net."),
            "may not be specified when 'hostNetwork' is true",
        );
        name.invalid_if(is_host("hostIPC") && is_ipc, "may not be specified when 'hostIPC' is true");
    });
    let shares = at.field("shareProcessNamespace");
    shares
        .holding(spec.get("shareProcessNamespace"))
        .optional()
        .invalid_if(is_host("hostPID"), "ShareProcessNamespace and HostPID cannot both be enabled");
    for namespace in ["hostNetwork", "hostPID", "hostIPC"] {
        spec.field(namespace).forbidden_if(spec.get("hostUsers").as_bool() == Some(false), "when `hostUsers` is false");
    }
    at.field("windowsOptions")
        .forbidden_if(spec.get("os.name") == "linux", "windows options cannot be set for a linux pod");
}

pub(super) fn container(at: At, spec: &Value) {
    shared(at);
    let proc_mount = at.field("procMount").one_of(&["Default", "Unmasked"]);
    proc_mount.invalid_if(
        proc_mount.value == "Unmasked" && spec["hostUsers"].as_bool() != Some(false),
        "`hostUsers` must be false to use `Unmasked`",
    );
    if at.get("allowPrivilegeEscalation").as_bool() == Some(false) {
        at.invalid_if(
            at.get("privileged").is_true(),
            "cannot set `allowPrivilegeEscalation` to false and `privileged` to true",
        );
        let adds_admin = at.get("capabilities.add").strs().any(|name| name == "CAP_SYS_ADMIN");
        at.invalid_if(
            adds_admin,
            "cannot set `allowPrivilegeEscalation` to false and `capabilities.Add` CAP_SYS_ADMIN",
        );
    }
}

fn shared(at: At) {
    at.field("runAsUser").with(id);
    at.field("runAsGroup").with(id);
    for (name, syntax) in
        [("seccompProfile", syntax::descending_path as fn(&str) -> Problem), ("appArmorProfile", unpadded)]
    {
        at.field(name).with(|profile| {
            profile.field("type").required().one_of(&["Localhost", "RuntimeDefault", "Unconfined"]);
            let file = profile.field("localhostProfile");
            if profile.get("type") == "Localhost" {
                file.required_because("must be set when the type is Localhost").is(syntax);
            } else {
                file.invalid_if(true, "can only be set when the type is Localhost");
            }
        });
    }
}

fn id(at: At) {
    at.between(0, i32::MAX.into());
}

fn unpadded(text: &str) -> Problem {
    unless(text == text.trim(), "must not be padded with whitespace")
}

fn sysctl_name(name: &str) -> Problem {
    let is_segment = |segment: &str| skeg_api::names::dns_subdomain(&segment.replace('_', "-")).is_none();
    unless(
        name.len() <= 253 && name.split(['.', '/']).all(is_segment),
        "must be lower case words with '.' or '/' between, of at most 253 characters",
    )
}
