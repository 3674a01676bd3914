use skeg_api::{Time, value};

use crate::testing::Fixture;

const POD: Fixture = Fixture("v1", "pods", "spec: {containers: [{name: a, image: 'nginx:1.27'}]}");

#[test]
fn defaults() {
    let pod = POD.create("spec: {containers: [{name: a, resources: {limits: {cpu: '0.0001'}}}], initContainers: [{name: i, image: busybox}]}");
    assert_eq!(pod["spec"]["containers"][0]["resources"], value!({"limits": {"cpu": "1m"}, "requests": {"cpu": "1m"}}));
    assert_eq!(pod["spec"]["containers"][0]["imagePullPolicy"], "IfNotPresent");
    assert_eq!(pod["spec"]["initContainers"][0]["imagePullPolicy"], "Always");
    assert_eq!(pod["status"], value!({"phase": "Pending", "qosClass": "Burstable"}));
}

#[test]
fn mistakes_name_their_field() {
    POD.check_creates(
        "metadata: {name: My_Pod} => metadata.name Invalid
         spec: {containers: null} => spec.containers Required
         spec: {initContainers: [{name: a, image: b}]} => spec.initContainers[0].name Duplicate
         spec: {containers: [{name: a, volumeMounts: [{name: v, mountPath: /v}]}]} => spec.containers[0].volumeMounts[0].name NotFound
         spec: {containers: [{name: a, resources: {requests: {cpu: 2}, limits: {cpu: 1}}}]} => spec.containers[0].resources.requests Invalid
         spec: {containers: [{name: a, livenessProbe: {}}]} => spec.containers[0].livenessProbe Required
         spec: {containers: [{name: a, env: [{name: A, valueFrom: {fieldRef: {fieldPath: \"metadata.labels['a']\"}}}]}]} => ok
         spec: {volumes: [{name: v, emptyDir: {}, configMap: {name: m}}]} => spec.volumes[0].configMap Forbidden
         spec: {volumes: [{name: v, secret: {secretName: s, items: [{key: k, path: ../x}]}}]} => spec.volumes[0].secret.items[0].path Invalid
         spec: {volumes: [{name: v, secret: {secretName: s, defaultMode: 644}}]} => spec.volumes[0].secret.defaultMode Invalid
         spec: {volumes: [{name: v, secret: {secretName: s, defaultMode: 0644}}]} => ok
         spec: {dnsPolicy: None} => spec.dnsConfig Required
         spec: {tolerations: [{value: a}]} => spec.tolerations[0].operator Invalid
         spec: {hostNetwork: true, securityContext: {sysctls: [{name: net.core.somaxconn, value: '1'}]}} => spec.securityContext.sysctls[0].name Invalid",
    );
}

#[test]
fn little_may_change() {
    POD.check_updates(
        "",
        "spec: {containers: [{name: a, image: b}], activeDeadlineSeconds: 5, tolerations: [{operator: Exists}]} => ok
         spec: {containers: [{name: a, args: [b]}]} => spec Forbidden
         spec: {containers: [{name: b, image: b}]} => spec.containers Forbidden
         spec: {nodeName: elsewhere} => spec Forbidden",
    );
    POD.check_updates("resize", "spec: {containers: [{name: a, resources: {requests: {cpu: 1}}}]} => spec Invalid");
}

#[test]
fn the_row_says_what_holds_a_pod_up() {
    let row = |status| {
        let pod =
            value!({"spec": {"initContainers": [{"name": "i"}], "containers": [{"name": "a"}]}, "status": status});
        super::row::cells(&pod, Time::UNIX_EPOCH).items()[..3]
            .iter()
            .map(|cell| cell.str())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        row(value!({"phase": "Pending", "initContainerStatuses": [{"name": "i", "state": {"running": {}}}]})),
        "0/1 Init:0/1 0"
    );
    let crashing = value!({"name": "a", "restartCount": 3, "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
    assert_eq!(row(value!({"phase": "Running", "containerStatuses": [crashing]})), "0/1 CrashLoopBackOff 3");
    assert_eq!(
        row(value!({"phase": "Running", "containerStatuses": [{"ready": true, "state": {"running": {}}}]})),
        "1/1 Running 0"
    );
}
