use skeg_api::value;

use crate::testing::Fixture;

#[test]
fn services() {
    const SERVICE: Fixture =
        Fixture("v1", "services", "spec: {type: NodePort, clusterIP: 10.96.0.9, ports: [{port: 80, nodePort: 30080}]}");
    SERVICE.check_creates(
        "metadata: {name: 1st} => metadata.name Invalid
         spec: {type: ClusterIP} => spec.ports[0].nodePort Forbidden
         spec: {ports: [{name: b, port: 81}]} => spec.ports[1].name Required
         spec: {clusterIP: None} => spec.clusterIPs[0] Invalid
         spec: {ipFamilies: [IPv6]} => spec.ipFamilies[0] Invalid",
    );
    SERVICE.check_updates(
        "",
        "spec: {type: ClusterIP} => ok
         spec: {clusterIP: null, clusterIPs: null} => ok
         spec: {type: ExternalName, externalName: example.com} => ok
         spec: {clusterIP: 10.96.0.8} => spec.clusterIPs[0] Invalid",
    );
    assert_eq!(SERVICE.row(""), r#"["x","NodePort","10.96.0.9","<none>","80:30080/TCP","<unknown>","<none>"]"#);
}

#[test]
fn config_maps_and_secrets() {
    let frozen = Fixture("v1", "configmaps", "data: {a: b}, immutable: true");
    frozen.check_creates("data: {a/b: c} => data[a/b] Invalid\n binaryData: {a: Yg==} => data[a] Invalid");
    frozen.check_creates(&format!("data: {{a: {}}} => [] TooLong", "x".repeat((1 << 20) + 1)));
    frozen.check_updates("", "data: {a: c} => data Forbidden\n metadata: {labels: {a: b}} => ok");

    let secret = Fixture("v1", "secrets", "stringData: {a: b}");
    assert_eq!(secret.create("")["data"], value!({"a": "Yg=="}));
    secret.check_creates("type: kubernetes.io/tls => data[tls.crt] Required; data[tls.key] Required");
    secret.check_updates("", "type: other => type Invalid");
}

#[test]
fn metadata() {
    Fixture("v1", "namespaces", "spec: {}").check_creates(
        "metadata: {labels: {'a b': c}} => metadata.labels Invalid
         metadata: {ownerReferences: [{apiVersion: v1, kind: A, name: '', uid: u}]} => metadata.ownerReferences.name Invalid
         metadata: {finalizers: [orphan, foregroundDeletion]} => metadata.finalizers Invalid
         spec: {finalizers: [hold]} => spec.finalizers[0] Invalid",
    );
}

#[test]
fn the_rest() {
    Fixture("v1", "nodes", "spec: {podCIDR: 10.244.0.0/24}").check_updates(
        "",
        "spec: {podCIDR: 10.244.1.0/24} => spec.podCIDRs Forbidden
         spec: {taints: [{key: a, effect: Soon}]} => metadata.taints[0].effect NotSupported",
    );
    Fixture("v1", "endpoints", "").check_creates(
        "subsets: [{addresses: [{ip: 127.0.0.1}], ports: [{port: 80}]}] => subsets[0].addresses[0].ip Invalid",
    );
    Fixture("v1", "events", "").check_creates("involvedObject: {namespace: other} => involvedObject.namespace Invalid");
    Fixture("v1", "limitranges", "").check_creates(
        "spec: {limits: [{type: Pod, min: {cpu: 2}, max: {cpu: 1}}]} => spec.limits[0].min[cpu] Invalid",
    );
    Fixture("v1", "resourcequotas", "").check_creates(
        "spec: {hard: {pods: 1.5}} => spec.hard[pods] Invalid
         spec: {hard: {cpu: 1}, scopes: [BestEffort]} => spec.scopes Invalid
         spec: {hard: {cpu: 1}, scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [a]}]}} => ok",
    );
    Fixture("coordination.k8s.io/v1", "leases", "")
        .check_creates("spec: {leaseDurationSeconds: 0} => spec.leaseDurationSeconds Invalid");
}
