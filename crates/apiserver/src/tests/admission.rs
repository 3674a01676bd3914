use futures_util::future::join_all;
use skeg_api::value;

use super::*;

#[tokio::test]
async fn a_pod_gets_its_account_token_priority_and_tolerations() {
    let admin = start().await;
    let spec = admin.create("v1/pods/a", POD).await.unwrap()["spec"].clone();
    assert_eq!(
        (spec["serviceAccountName"].str(), spec["priority"].as_int(), spec["tolerations"].items().len()),
        ("default", Some(0), 2)
    );
    assert_eq!(spec["containers"][0]["volumeMounts"][0]["name"], spec["volumes"][0]["name"]);
    assert_refused(
        admin.create("v1/pods/b", "spec: {serviceAccountName: absent}").await,
        403,
        "serviceaccount \"absent\" not found",
    );
    assert_refused(admin.create("v1/pods/b", "spec: {priorityClassName: absent}").await, 403, "no PriorityClass");
    assert_refused(admin.delete("v1/namespaces/default", "").await, 403, "may not be deleted");
}

#[tokio::test]
async fn a_limit_range_fills_in_and_bounds() {
    let admin = start().await;
    admin
        .create("v1/limitranges/a", "spec: {limits: [{type: Container, max: {cpu: 1}, defaultRequest: {cpu: 100m}}]}")
        .await
        .unwrap();
    let resources = admin.create("v1/pods/a", POD).await.unwrap()["spec"]["containers"][0]["resources"].clone();
    assert_eq!(resources, value!({"limits": {"cpu": "1"}, "requests": {"cpu": "100m"}}));
    let greedy = "spec: {containers: [{name: a, image: i, resources: {limits: {cpu: 2}}}]}";
    assert_refused(
        admin.create("v1/pods/b", greedy).await,
        403,
        "maximum cpu usage per Container is 1, but limit is 2",
    );
}

#[tokio::test]
async fn racing_writes_cannot_overspend_a_quota() {
    let admin = start().await;
    admin.create("v1/resourcequotas/a", "spec: {hard: {pods: 3}}").await.unwrap();
    admin.patch("v1/resourcequotas/a/status", "status: {hard: {pods: 3}, used: {pods: 0}}").await.unwrap();
    let outcomes = join_all((0..10).map(async |n| code(admin.create(&format!("v1/pods/p{n}"), POD).await))).await;
    assert_eq!(outcomes.iter().filter(|code| **code == 200).count(), 3);
    assert_refused(
        admin.create("v1/pods/a", POD).await,
        403,
        "exceeded quota: a, requested: pods=1, used: pods=3, limited: pods=3",
    );
}

#[tokio::test]
async fn pod_security_holds_pods_to_the_namespaces_level() {
    let admin = start().await;
    let level = async |level: &str| {
        admin
            .patch(
                "v1/namespaces/default",
                &format!("metadata: {{labels: {{pod-security.kubernetes.io/enforce: {level}}}}}"),
            )
            .await
    };
    assert_eq!([code(level("strict").await), code(level("baseline").await)], [422, 200]);
    assert_refused(
        admin.create("v1/pods/a", "spec: {hostPID: true, containers: [{name: a, image: i}]}").await,
        403,
        "host namespaces (hostPID=true)",
    );
    assert_eq!(code(admin.create("v1/pods/a", POD).await), 200);

    level("restricted").await.unwrap();
    assert_refused(admin.create("v1/pods/b", POD).await, 403, "runAsNonRoot != true");
    let confined = "spec: {securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}},
        containers: [{name: a, image: i, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}]}";
    assert_eq!(code(admin.create("v1/pods/b", confined).await), 200);
    assert_eq!(code(admin.patch("v1/pods/a", "metadata: {labels: {a: b}}").await), 200);
}

#[tokio::test]
async fn eviction_spends_the_disruption_budget() {
    let admin = start().await;
    for name in ["a", "b"] {
        admin.create(&format!("v1/pods/{name}"), POD).await.unwrap();
        admin
            .patch(
                &format!("v1/pods/{name}/status"),
                "status: {phase: Running, conditions: [{type: Ready, status: 'True'}]}",
            )
            .await
            .unwrap();
    }
    admin.create("policy/v1/poddisruptionbudgets/a", "spec: {minAvailable: 1, selector: {}}").await.unwrap();
    admin
        .patch("policy/v1/poddisruptionbudgets/a/status", "status: {observedGeneration: 1, disruptionsAllowed: 1}")
        .await
        .unwrap();
    assert_eq!(
        [code(admin.create("v1/pods/a/eviction", "").await), code(admin.create("v1/pods/b/eviction", "").await)],
        [200, 429]
    );
    assert_eq!([code(admin.get("v1/pods/a").await), code(admin.get("v1/pods/b").await)], [404, 200]);
}
