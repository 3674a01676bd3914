//! Workloads on real nodes.

use crate::harness::{Cluster, IMAGE, NEXT_IMAGE, eventually, eventually_is, web};

#[test]
fn a_stateful_set_keeps_its_name_and_data_through_deletion_and_reboot() {
    let mut cluster = Cluster::with_nodes(2);
    cluster.apply(&format!(
        "apiVersion: apps/v1
kind: StatefulSet
metadata: {{name: db}}
spec:
  serviceName: db
  persistentVolumeClaimRetentionPolicy: {{whenDeleted: Delete}}
  selector: {{matchLabels: {{app: db}}}}
  template:
    metadata: {{labels: {{app: db}}}}
    spec:
      nodeSelector: {{kubernetes.io/hostname: node2}}
      securityContext: {{runAsUser: 999}}
      containers: [{{name: box, image: {IMAGE}, volumeMounts: [{{name: data, mountPath: /data}}]}}]
  volumeClaimTemplates: [{{metadata: {{name: data}}, spec: {{accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Gi}}}}}}}}]
---
{{apiVersion: v1, kind: Service, metadata: {{name: db}}, spec: {{clusterIP: None, selector: {{app: db}}}}}}"
    ));
    let is_intact = |cluster: &Cluster| {
        eventually_is("kept", || cluster.in_pod("db-0", "cat /data/row"));
        eventually_is("db-0", || cluster.in_pod("db-0", "get db-0.db:8080/"));
    };
    eventually(|| cluster.in_pod("db-0", "write /data/row kept"));
    cluster.kubectl("delete pod db-0");
    is_intact(&cluster);
    cluster.hosts[1].power_off();
    cluster.hosts[1].power_on();
    cluster.hosts[1].start_skeg();
    is_intact(&cluster);

    let folder = cluster.field("persistentvolumes", "{.items[0].spec.hostPath.path}").unwrap();
    cluster.hosts[1].run(&format!("test -f {folder}/row"));
    cluster.kubectl("delete statefulset db");
    eventually_is("", || cluster.try_kubectl("get pvc,pv -o name"));
    cluster.hosts[1].run(&format!("test ! -e {folder}"));
    eventually(|| {
        cluster
            .field("node node2", "{.metadata.annotations}")
            .and_then(|all| if all.contains("pvc-") { Err(all) } else { Ok(()) })
    });
}

#[test]
fn jobs_count_their_pods_and_follow_their_policies() {
    let cluster = Cluster::with_nodes(1);
    let job = |name: &str, arguments: &str, more: &str| {
        let pod = format!("{{restartPolicy: Never, containers: [{{name: box, image: {IMAGE}, args: [{arguments}]}}]}}");
        cluster.apply(&format!("{{apiVersion: batch/v1, kind: Job, metadata: {{name: {name}}}, spec: {{template: {{spec: {pod}}}, {more}}}}}"));
    };
    let by_index = "exit, '$(JOB_COMPLETION_INDEX)'";
    job("plain", "exit, '0'", "completions: 5, parallelism: 2, suspend: true");
    job("indexes", by_index, "completionMode: Indexed, completions: 3, parallelism: 3, backoffLimitPerIndex: 0");
    job(
        "leader",
        "sleep, '$(JOB_COMPLETION_INDEX)00'",
        "completionMode: Indexed, completions: 2, parallelism: 2, successPolicy: {rules: [{succeededIndexes: '0'}]}",
    );
    job(
        "fatal",
        "exit, '7'",
        "podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [7]}}]}",
    );
    job("late", "sleep", "activeDeadlineSeconds: 2");
    job("brief", "exit, '0'", "ttlSecondsAfterFinished: 0");

    let outcome =
        "{.status.conditions[-1].type} {.status.conditions[-1].reason} +{.status.succeeded} -{.status.failed}";
    eventually_is("Suspended JobSuspended + -", || cluster.field("job plain", outcome));
    cluster.kubectl(r#"patch job plain -p '{"spec":{"suspend":false}}'"#);
    for (name, wanted) in [
        ("plain", "Complete CompletionsReached +5 -"),
        ("indexes", "Failed FailedIndexes +1 -2"),
        ("leader", "Complete SuccessPolicy +1 -"),
        ("fatal", "Failed PodFailurePolicy + -1"),
        ("late", "Failed DeadlineExceeded + -1"),
    ] {
        eventually_is(wanted, || cluster.field(&format!("job {name}"), outcome));
    }
    assert_eq!(cluster.field("job indexes", "{.status.completedIndexes} {.status.failedIndexes}").unwrap(), "0 1,2");
    eventually_is("", || cluster.try_kubectl("get job brief --ignore-not-found"));
    eventually_is("", || cluster.field("pods", "{.items[*].metadata.finalizers}"));
}

#[test]
fn a_drain_keeps_the_budget_and_a_lost_node_is_emptied() {
    let cluster = Cluster::with_nodes_and_flags(2, "--node-grace-period 20s");
    let impatient = "      tolerations: [{key: node.kubernetes.io/unreachable, operator: Exists, tolerationSeconds: 1, effect: NoExecute}]\n      containers:";
    cluster.apply(&web("web", 2).replace("      containers:", impatient));
    cluster.apply(&format!(
        "{{apiVersion: apps/v1, kind: DaemonSet, metadata: {{name: agent}}, spec: {{selector: {{matchLabels: {{app: agent}}}},
          template: {{metadata: {{labels: {{app: agent}}}}, spec: {{containers: [{{name: box, image: {IMAGE}}}]}}}}}}}}"
    ));
    cluster.await_rollout("daemonset/agent");
    cluster.kubectl(&format!("set image daemonset/agent box={NEXT_IMAGE}"));
    cluster.await_rollout("daemonset/agent");
    cluster.kubectl("rollout undo daemonset/agent");
    cluster.await_rollout("daemonset/agent");
    assert_eq!(
        cluster.field("daemonset agent", "{.spec.template.spec.containers[0].image} {.status.numberReady}").unwrap(),
        format!("{IMAGE} 2")
    );

    cluster.await_rollout("deployment/web");
    cluster.kubectl("create poddisruptionbudget web --selector=app=web --min-available=2");
    let refusal = cluster.try_kubectl("drain node1 --ignore-daemonsets --timeout=3s").unwrap_err();
    assert!(refusal.contains("disruption budget"), "{refusal}");
    cluster.kubectl(r#"patch pdb web -p '{"spec":{"minAvailable":1}}'"#);
    eventually_is("1", || cluster.field("pdb web", "{.status.disruptionsAllowed}"));
    cluster.kubectl("drain node1 --ignore-daemonsets");
    eventually_is("node2 node2", || cluster.field("pods -l app=web", "{.items[*].spec.nodeName}"));

    cluster.kubectl("uncordon node1");
    cluster.hosts[1].unplug();
    eventually_is("2", || {
        cluster
            .field("pods -l app=web --field-selector spec.nodeName=node1", "{.items[*].kind}")
            .map(|kinds| kinds.split_whitespace().count().to_string())
    });
    cluster.hosts[1].plug_in();
    eventually_is("node1 node1", || cluster.field("pods -l app=web", "{.items[*].spec.nodeName}"));
    eventually_is("2", || cluster.field("daemonset agent", "{.status.numberReady}"));
}
