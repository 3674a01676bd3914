use skeg_api::Verb;

use skeg_api::value;

use super::*;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

async fn grant(admin: &Session, user: &str, rules: &str) {
    admin.create(&format!("{RBAC}/roles/{user}"), &format!("rules: [{rules}]")).await.unwrap();
    admin
        .create(
            &format!("{RBAC}/rolebindings/{user}"),
            &format!("roleRef: {{kind: Role, name: {user}}}, subjects: [{{kind: User, name: {user}}}]"),
        )
        .await
        .unwrap();
}

#[tokio::test]
async fn a_role_grants_what_it_names_until_it_is_unbound() {
    let admin = start().await;
    let reader = admin.as_user("reader", &[]);
    grant(&admin, "reader", "{apiGroups: [''], resources: [secrets], resourceNames: [a], verbs: [get, list]}").await;
    assert_eq!([code(reader.get("v1/secrets/a").await), code(reader.get("v1/secrets/b").await)], [404, 403]);
    assert_eq!(code(reader.send(Verb::List, "v1/secrets").await), 403);
    assert_eq!(
        code(
            reader
                .with(|options| options.field_selector = "metadata.name=a".into())
                .send(Verb::List, "v1/secrets")
                .await
        ),
        200
    );
    admin.delete(&format!("{RBAC}/rolebindings/reader"), "").await.unwrap();
    assert_refused(reader.get("v1/secrets/a").await, 403, "User \"reader\" cannot get resource \"secrets\"");
}

#[tokio::test]
async fn a_role_in_one_namespace_reaches_no_other() {
    let admin = start().await;
    grant(&admin, "owner", "{apiGroups: ['*'], resources: ['*'], verbs: ['*']}").await;
    let get = async |plural, name| {
        code(
            admin
                .as_user("owner", &[])
                .api
                .call(Request::new(Verb::Get, ResourceId::new("v1", plural), "default", name))
                .await,
        )
    };
    assert_eq!([get("namespaces", "default").await, get("namespaces", "kube-system").await], [200, 404]);
    admin.create("v1/nodes/one", "").await.unwrap();
    assert_eq!(get("nodes", "one").await, 404);
}

#[tokio::test]
async fn no_one_grants_more_than_they_hold() {
    let admin = start().await;
    let editor = admin.as_user("editor", &[]);
    let rules = "{apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [create, patch]}, {apiGroups: [''], resources: [pods], verbs: [get]}";
    grant(&admin, "editor", rules).await;
    let role = |rule: &str| format!("rules: [{{apiGroups: [''], {rule}}}]");
    assert_eq!(
        code(
            editor
                .create(&format!("{RBAC}/roles/a"), &role("resources: [pods], resourceNames: [x], verbs: [get]"))
                .await
        ),
        200
    );
    for wider in
        ["resources: [pods], verbs: ['*']", "resources: ['*'], verbs: [get]", "resources: [pods/exec], verbs: [get]"]
    {
        assert_refused(editor.patch(&format!("{RBAC}/roles/a"), &role(wider)).await, 403, "not currently held");
    }
    assert_eq!(
        code(editor.create(&format!("{RBAC}/rolebindings/a"), "roleRef: {kind: ClusterRole, name: admin}").await),
        403
    );
    assert_eq!(code(editor.apply("one", "v1/configmaps/a", "").await), 403);
}

#[tokio::test]
async fn a_node_reaches_only_what_its_pods_use() {
    let admin = start().await;
    let node = admin.as_user("system:node:one", &["system:nodes"]);
    for (name, host) in [("own", "one"), ("other", "two")] {
        let spec = format!(
            "spec: {{nodeName: {host}, containers: [{{name: a, image: i, envFrom: [{{secretRef: {{name: {name}}}}}]}}]}}"
        );
        admin.create(&format!("v1/pods/{name}"), &spec).await.unwrap();
    }
    assert_eq!([code(node.get("v1/secrets/own").await), code(node.get("v1/secrets/other").await)], [404, 403]);
    assert_eq!(code(node.patch("v1/pods/own/status", "status: {phase: Running}").await), 200);
    assert_eq!(code(node.patch("v1/pods/other/status", "status: {phase: Running}").await), 403);
    assert_eq!(code(node.send(Verb::List, "v1/pods").await), 403);
    assert_eq!([code(node.create("v1/nodes/one", "").await), code(node.create("v1/nodes/two", "").await)], [200, 403]);
    assert_eq!(
        code(node.patch("v1/nodes/one", "metadata: {labels: {node-role.kubernetes.io/control-plane: ''}}").await),
        403
    );
    assert_eq!(
        code(node.create("v1/pods/mine", "spec: {nodeName: one, containers: [{name: a, image: i}]}").await),
        403
    );
}

#[tokio::test]
async fn a_token_lasts_as_long_as_its_pod_and_only_for_its_audience() {
    let admin = start().await;
    admin.create("v1/pods/a", POD).await.unwrap();
    let request = "spec: {audiences: [vault], boundObjectRef: {apiVersion: v1, kind: Pod, name: a}}";
    let token = admin.create("v1/serviceaccounts/default/token", request).await.unwrap()["status"]["token"].text();
    let review = async |token: &str, audiences: &str| {
        let review = admin
            .create(
                "authentication.k8s.io/v1/tokenreviews",
                &format!("spec: {{token: {token}, audiences: [{audiences}]}}"),
            )
            .await;
        review.unwrap()["status"]["user"]["username"].text()
    };
    assert_eq!(review(&token, "vault").await, "system:serviceaccount:default:default");
    assert_eq!(review(&token, "").await, "");
    assert_eq!(review(&token.replacen(".ey", ".eY", 1), "vault").await, "");
    admin.delete("v1/pods/a", "").await.unwrap();
    assert_eq!(review(&token, "vault").await, "");
}

#[tokio::test]
async fn a_role_that_multiplies_out_too_far_is_refused() {
    let admin = start().await;
    grant(&admin, "editor", "{apiGroups: ['*'], resources: ['*'], verbs: [get, create]}").await;
    let many: Vec<_> = (0..1000).map(|number| format!("n{number}")).collect();
    let rules = format!("rules: [{{verbs: [get], apiGroups: {many:?}, resources: {many:?}, resourceNames: {many:?}}}]");
    assert_refused(admin.as_user("editor", &[]).create(&format!("{RBAC}/roles/a"), &rules).await, 403, "split it");
}

#[tokio::test]
async fn a_malformed_request_gets_no_token() {
    let admin = start().await;
    admin.create("v1/serviceaccounts/a", "").await.unwrap();
    for (body, wanted) in [(value!([]), 400), (value!(1), 400), (value!({"spec": 1}), 400), (value!({}), 200)] {
        assert_eq!(code(admin.send(Verb::Create(body), "v1/serviceaccounts/a/token").await), wanted);
    }
}
