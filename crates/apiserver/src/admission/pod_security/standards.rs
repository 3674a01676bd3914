//! The Pod Security Standards, as of 1.34.

use skeg_api::{Value, core::Pod};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Level {
    Privileged,
    Baseline,
    Restricted,
}

const BASELINE_CAPABILITIES: &str =
    "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";
const SAFE_SYSCTLS: &str = "kernel.shm_rmid_forced net.ipv4.ip_local_port_range net.ipv4.ip_unprivileged_port_start \
    net.ipv4.tcp_syncookies net.ipv4.ping_group_range net.ipv4.ip_local_reserved_ports net.ipv4.tcp_keepalive_time \
    net.ipv4.tcp_fin_timeout net.ipv4.tcp_keepalive_intvl net.ipv4.tcp_keepalive_probes net.ipv4.tcp_rmem net.ipv4.tcp_wmem";
const SELINUX_TYPES: &str = "container_t container_init_t container_kvm_t container_engine_t";
const RESTRICTED_VOLUMES: &str =
    "name configMap csi downwardAPI emptyDir ephemeral image persistentVolumeClaim projected secret";
const HANDLERS: [&str; 5] =
    ["livenessProbe", "readinessProbe", "startupProbe", "lifecycle.postStart", "lifecycle.preStop"];

impl Level {
    pub fn name(self) -> &'static str {
        ["privileged", "baseline", "restricted"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Privileged, Self::Baseline, Self::Restricted].into_iter().find(|level| level.name() == name)
    }
}

fn is_in(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

struct Inspection<'a> {
    spec: &'a Value,
    containers: Vec<&'a Value>,
    found: Vec<String>,
}

/// What a pod or a template does that the level forbids, each as `rule (who does what)`.
pub fn violations(level: Level, pod: &Value) -> Vec<String> {
    let containers = Pod::of(pod).spec().all_containers().map(|container| container.raw()).collect();
    let mut inspection = Inspection { spec: &pod["spec"], containers, found: Vec::new() };
    if level >= Level::Baseline {
        inspection.baseline(&pod["metadata"]["annotations"]);
    }
    if level == Level::Restricted {
        inspection.restricted();
    }
    inspection.found
}

impl Inspection<'_> {
    fn note(&mut self, rule: &str, offenders: impl IntoIterator<Item = String>, detail: &str) {
        let offenders: Vec<_> = offenders.into_iter().collect();
        if !offenders.is_empty() {
            self.found.push(format!(
                "{rule} ({}{}{detail})",
                offenders.join(", "),
                if detail.is_empty() { "" } else { " " }
            ));
        }
    }

    fn containers(&mut self, rule: &str, detail: &str, offends: impl Fn(&Value) -> bool) {
        let offenders: Vec<_> = self
            .containers
            .iter()
            .filter(|container| offends(container))
            .map(|container| format!("container {}", container["name"]))
            .collect();
        self.note(rule, offenders, detail);
    }

    /// A rule on a security context, whether the pod's or a container's.
    fn contexts(&mut self, rule: &str, detail: &str, offends: impl Fn(&Value) -> bool) {
        self.note(rule, offends(&self.spec["securityContext"]).then(|| "pod".into()), detail);
        self.containers(rule, detail, |container| offends(&container["securityContext"]));
    }

    fn volumes(&mut self, rule: &str, offends: impl Fn(&str) -> bool) {
        let volumes =
            self.spec["volumes"].items().iter().filter(|volume| volume.entries().keys().any(|source| offends(source)));
        self.note(rule, volumes.map(|volume| format!("volume {}", volume["name"])), "");
    }

    fn baseline(&mut self, annotations: &Value) {
        let spec = self.spec;
        let is_unconfined =
            |profile: &Value| profile.is_set() && !is_in("RuntimeDefault Localhost", profile["type"].str());
        let annotated = annotations.entries().iter().filter(|(key, profile)| {
            key.starts_with("container.apparmor.security.beta.kubernetes.io/")
                && !matches!(profile.str(), "" | "runtime/default")
                && !profile.str().starts_with("localhost/")
        });
        self.note("forbidden AppArmor profile", annotated.map(|(key, profile)| format!("{key}={profile}")), "");
        self.contexts("forbidden AppArmor profile", "must not be Unconfined", |context| {
            is_unconfined(&context["appArmorProfile"])
        });
        self.containers(
            "non-default capabilities",
            "must add only default capabilities in securityContext.capabilities.add",
            |container| {
                container.at("securityContext.capabilities.add").strs().any(|name| !is_in(BASELINE_CAPABILITIES, name))
            },
        );
        self.note(
            "host namespaces",
            ["hostNetwork", "hostPID", "hostIPC"]
                .into_iter()
                .filter(|key| spec[*key].is_true())
                .map(|key| format!("{key}=true")),
            "",
        );
        self.volumes("hostPath volumes", |source| source == "hostPath");
        self.containers("hostPort", "uses a hostPort", |container| {
            container["ports"].items().iter().any(|port| port["hostPort"].is_set())
        });
        self.containers("probe or lifecycle host", "must not set a probe's or a hook's host", |container| {
            HANDLERS.into_iter().any(|handler| {
                ["httpGet", "tcpSocket"].into_iter().any(|action| container.at(handler)[action]["host"].is_set())
            })
        });
        self.contexts("privileged", "must not set securityContext.privileged=true", |context| {
            context["privileged"].is_true()
        });
        self.contexts("procMount", "must not set securityContext.procMount", |context| {
            context.get("procMount").is_some_and(|mount| mount != "Default")
        });
        self.contexts("seLinuxOptions", "set forbidden securityContext.seLinuxOptions", |context| {
            let options = &context["seLinuxOptions"];
            options["user"].is_set()
                || options["role"].is_set()
                || options["type"].as_str().is_some_and(|name| !is_in(SELINUX_TYPES, name))
        });
        self.contexts(
            "seccompProfile",
            "must not set securityContext.seccompProfile.type to \"Unconfined\"",
            |context| is_unconfined(&context["seccompProfile"]),
        );
        let sysctls = spec["securityContext"]["sysctls"].items().iter().map(|sysctl| sysctl["name"].str());
        self.note("forbidden sysctls", sysctls.filter(|name| !is_in(SAFE_SYSCTLS, name)).map(String::from), "");
        self.contexts("hostProcess", "must not set securityContext.windowsOptions.hostProcess=true", |context| {
            context["windowsOptions"]["hostProcess"].is_true()
        });
    }

    /// `spec.os` excuses nothing here, since every skeg node is Linux.
    fn restricted(&mut self) {
        let own = &self.spec["securityContext"];
        let effective =
            |container: &Value, key: &str| container["securityContext"].get(key).unwrap_or(&own[key]).clone();
        self.containers(
            "allowPrivilegeEscalation != false",
            "must set securityContext.allowPrivilegeEscalation=false",
            |container| container["securityContext"]["allowPrivilegeEscalation"].as_bool() != Some(false),
        );
        self.containers(
            "unrestricted capabilities",
            "must set securityContext.capabilities.drop=[\"ALL\"], and add only NET_BIND_SERVICE",
            |container| {
                let capabilities = &container["securityContext"]["capabilities"];
                !capabilities["drop"].strs().any(|name| name == "ALL")
                    || capabilities["add"].strs().any(|name| name != "NET_BIND_SERVICE")
            },
        );
        self.volumes("restricted volume types", |source| source != "hostPath" && !is_in(RESTRICTED_VOLUMES, source));
        self.containers("runAsNonRoot != true", "or the pod must set securityContext.runAsNonRoot=true", |container| {
            !effective(container, "runAsNonRoot").is_true() || own["runAsNonRoot"].as_bool() == Some(false)
        });
        self.contexts("runAsUser=0", "must not set runAsUser=0", |context| context["runAsUser"].as_int() == Some(0));
        self.containers(
            "seccompProfile",
            "or the pod must set securityContext.seccompProfile.type to \"RuntimeDefault\" or \"Localhost\"",
            |container| effective(container, "seccompProfile").is_null(),
        );
    }
}
