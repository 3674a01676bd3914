//! Volumes, the environment, and the files of `/etc`.

use crate::harness::{Cluster, eventually, eventually_is};

#[test]
fn configuration_reaches_a_container_and_follows_edits() {
    let cluster = Cluster::with_nodes(2);
    // The pod comes first, and must wait for what it needs.
    cluster.create_pods(&[(
        "app",
        "nodeName: node2, hostname: short, subdomain: sub, hostAliases: [{ip: 192.0.2.9, hostnames: [alias]}],
         securityContext: {runAsUser: 1000, fsGroup: 2000},
         volumes: [{name: config, configMap: {name: config}}, {name: secret, secret: {secretName: secret, defaultMode: 256}},
                   {name: self, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}},
                   {name: token, projected: {sources: [{serviceAccountToken: {path: token, audience: vault}}]}},
                   {name: scratch, emptyDir: {medium: Memory, sizeLimit: 1Mi}}],
         containers: [{BOX, args: [echo, '$(JOINED)', +, sleep], envFrom: [{configMapRef: {name: config}, prefix: C_}],
           env: [{name: KEY, valueFrom: {secretKeyRef: {name: secret, key: key}}}, {name: JOINED, value: '$(C_a)-$(KUBERNETES_SERVICE_PORT)'}],
           volumeMounts: [{name: config, mountPath: /config}, {name: config, mountPath: /pinned, subPath: a},
                          {name: secret, mountPath: /config/secret}, {name: self, mountPath: /self},
                          {name: token, mountPath: /token}, {name: scratch, mountPath: /scratch}]}]",
    )]);
    cluster.await_mention("app", "{BOX.state.waiting.message}", r#"configmap "config" not found"#);
    cluster.kubectl("create configmap config --from-literal=a=1 --from-literal=b=1");
    cluster.kubectl("create secret generic secret --from-literal=key=never-on-disk");
    eventually_is("1-443", || cluster.try_kubectl("logs app"));
    assert_eq!(cluster.inside("app", "env KEY + cat /config/secret/key"), "never-on-disk\nnever-on-disk");
    assert_eq!(cluster.inside("app", "stat /config/secret/key + stat /scratch"), "440 0:2000\n3777 0:2000");
    cluster.hosts[1].run("! grep -rq never-on-disk /var/lib/skeg /var/log");
    cluster.assert_refused("app", "write /config/a 2", "Read-only file system");
    cluster.assert_refused("app", "fill /scratch/x 2", "No space left");
    let hosts = cluster.inside("app", "cat /etc/hosts");
    assert!(
        hosts.contains("\tshort.sub.default.svc.cluster.local\tshort\n") && hosts.ends_with("192.0.2.9\talias"),
        "{hosts}"
    );

    cluster.hosts[1].run("grep -q alias /var/lib/skeg/node/pods/*/hosts && ! find /run/skeg/node -name hosts | grep .");

    let token = cluster.inside("app", "cat /token/token");
    let review = format!(
        "---\n{{apiVersion: authentication.k8s.io/v1, kind: TokenReview, spec: {{token: {token}, audiences: [vault]}}}}"
    );
    let user = cluster.kubectl_with_input("create -f - --validate=false -o jsonpath={.status.user.username}", &review);
    assert_eq!(user.unwrap(), "system:serviceaccount:default:default");

    let version = cluster.inside("app", "readlink /config/..data");
    cluster.kubectl(r#"patch configmap config -p '{"data": {"a": "2", "b": null, "c": "2"}}'"#);
    eventually_is("221", || cluster.in_pod("app", "cat /config/a + cat /config/c + cat /pinned"));
    assert_ne!(cluster.inside("app", "readlink /config/..data"), version);
    cluster.assert_refused("app", "cat /config/b", "No such file");
    assert_eq!(cluster.inside("app", "cat /config/secret/key"), "never-on-disk");
    cluster.kubectl("label pod app tier=front");
    eventually_is("app=\"app\"\ntier=\"front\"", || cluster.in_pod("app", "cat /self/labels"));
}

#[test]
fn host_volumes_propagate_mounts_only_as_asked_and_sub_paths_stay_inside() {
    let cluster = Cluster::with_nodes(1);
    let host = &cluster.hosts[0];
    host.run("mkdir -p /run/share/mounted /var/lib/local/deep; echo old >/var/lib/local/deep/file");
    cluster.apply(
        "---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: local}, spec: {storageClassName: own, capacity: {storage: 1Gi},
  accessModes: [ReadWriteOnce], local: {path: /var/lib/local},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: claim},
  spec: {storageClassName: own, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}",
    );
    cluster.start_pods(&[
        (
            "mounts",
            "volumes: [{name: share, hostPath: {path: /run/share, type: Directory}}],
             containers: [{BOX, volumeMounts: [{name: share, mountPath: /private},
               {name: share, mountPath: /follows, mountPropagation: HostToContainer}, {name: share, mountPath: /sub, subPath: new/dir}]}]",
        ),
        (
            "claimed",
            "securityContext: {runAsUser: 7, fsGroup: 8}, volumes: [{name: data, persistentVolumeClaim: {claimName: claim}}],
             containers: [{BOX, volumeMounts: [{name: data, mountPath: /data}]}]",
        ),
    ]);
    host.run("mount -t tmpfs later /run/share/mounted; echo seen >/run/share/mounted/file");
    assert_eq!(cluster.inside("mounts", "write /sub/file x + cat /follows/mounted/file"), "seen");
    cluster.assert_refused("mounts", "cat /private/mounted/file", "No such file");
    assert_eq!(host.run("cat /run/share/new/dir/file"), "x");
    assert_eq!(cluster.inside("claimed", "write /data/deep/file new + stat /data/deep/file"), "664 0:8");

    cluster.create_pods(&[
        (
            "escape",
            "restartPolicy: Never, volumes: [{name: v, emptyDir: {}}],
             initContainers: [{name: link, image: IMAGE, args: [symlink, /run/share, /v/door], volumeMounts: [{name: v, mountPath: /v}]}],
             containers: [{BOX, volumeMounts: [{name: v, mountPath: /v, subPath: door}]}]",
        ),
        (
            "hoarder",
            "volumes: [{name: v, emptyDir: {sizeLimit: 1Mi}}],
             containers: [{BOX, args: [fill, /v/x, '3', +, sleep], volumeMounts: [{name: v, mountPath: /v}]}]",
        ),
        (
            "scribbler",
            "containers: [{BOX, args: [fill, /etc/hosts, '3', +, sleep], resources: {limits: {ephemeral-storage: 1Mi}}}]",
        ),
        ("remote", "volumes: [{name: v, nfs: {server: nfs.test, path: /}}], containers: [{BOX, volumeMounts: [{name: v, mountPath: /v}]}]"),
    ]);
    cluster.await_mention("escape", "{BOX.state.terminated.message}", "leads out of its volume");
    cluster.await_mention("remote", "{BOX.state.waiting.message}", "nfs volumes are not supported");
    cluster.await_mention("hoarder", "{.status.phase} {.status.message}", "Failed Usage of EmptyDir volume");
    cluster.await_mention("scribbler", "{.status.phase} {.status.message}", "Failed Pod ephemeral local storage");
    cluster.kubectl("delete pods --all");
    eventually(|| host.try_run("test -z \"$(ls /var/lib/skeg/node/pods)\""));
    assert_eq!(host.run("cat /run/share/mounted/file /var/lib/local/deep/file"), "seen\nnew");
}
