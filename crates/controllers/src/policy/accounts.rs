//! What pods need to reach the API: each namespace's default ServiceAccount and root certificate, and token Secrets.

use std::sync::Arc;

use skeg_api::{
    ApiResult, Object, Resource, Value, View,
    core::{ConfigMap, Namespace, Secret, ServiceAccount, tag},
};
use skeg_client::{Cache, Change, Context, Driver, Index, Key};

use crate::shared::read_live;

/// Signs a token with no expiry for an account, valid while this Secret exists.
pub type TokenSigner = Arc<dyn Fn(&ServiceAccount, &Secret) -> ApiResult<String> + Send + Sync>;

const ROOT_CA: &str = "kube-root-ca.crt";
const ROOT_CA_DESCRIPTION: &str = "Contains the certificate authority that pods can use to verify the API server.";
const TOKEN_TYPE: &str = "kubernetes.io/service-account-token";
const ACCOUNT_NAME: &str = "kubernetes.io/service-account.name";
const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";

/// Token Secrets, by namespace and account.
const TOKENS: Index = Index {
    name: "tokens",
    terms: |secret, emit| {
        let secret = Secret::of(secret);
        if let Some(account) = account_of(secret) {
            emit(&[secret.namespace(), account]);
        }
    },
};

pub fn run_default_accounts(context: &Context) -> impl Future<Output = ()> + use<> {
    keep_in_each_namespace(context, "service-account-controller", "default", |_: &mut ServiceAccount| {})
}

pub fn run_root_ca(context: &Context, ca_pem: String) -> impl Future<Output = ()> + use<> {
    // Made once, so that every namespace's copy shares it.
    let data = skeg_api::value!({"ca.crt": ca_pem});
    keep_in_each_namespace(context, "root-ca-cert-publisher", ROOT_CA, move |map: &mut ConfigMap| {
        map.set_data(Value::clone(&data).into());
        if !map.annotations().contains("kubernetes.io/description") {
            map.meta_mut().annotations_mut().insert("kubernetes.io/description", ROOT_CA_DESCRIPTION);
        }
    })
}

fn keep_in_each_namespace<Tag: 'static, Fill: Fn(&mut View<Tag>) + Send + Sync + 'static>(
    context: &Context,
    controller: &'static str,
    name: &'static str,
    fill: Fill,
) -> impl Future<Output = ()> + use<Tag, Fill>
where
    View<Tag>: Resource,
{
    let mut driver = Driver::new(context, controller);
    let namespaces: Cache<Namespace> = driver.primary::<tag::Namespace>();
    let objects = driver.watch(move |change: Change<View<Tag>>, queue| {
        queue.extend(change.latest().filter(|object| object.name() == name).map(|ours| Key::new("", ours.namespace())));
    });
    driver.run(move |key, plan| {
        if namespaces.at(key).is_none_or(|namespace| namespace.is_terminating()) {
            return;
        }
        let existing = objects.get(&key.name, name);
        let mut wanted = existing.clone().unwrap_or_else(|| View::named(&key.name, name));
        fill(&mut wanted);
        match existing {
            Some(existing) if existing == wanted => return,
            Some(_) => plan.update(wanted),
            None => plan.create(wanted),
        };
    })
}

fn account_of(secret: &Secret) -> Option<&str> {
    secret.annotations().get(ACCOUNT_NAME).filter(|_| secret.r#type() == TOKEN_TYPE)
}

/// Fills in the token Secrets that users make, and deletes them with their account.
pub fn run_tokens(context: &Context, ca_pem: String, sign: TokenSigner) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "serviceaccount-token-controller");
    let secrets = driver.watch(|change: Change<Secret>, queue| {
        queue.extend(change.new.filter(|secret| account_of(secret).is_some()).map(Key::of));
    });
    let tokens = secrets.clone();
    let accounts = driver.watch(move |change: Change<ServiceAccount>, queue| {
        if let Some(account) = change.latest() {
            queue.extend(tokens.lookup(TOKENS, &[account.namespace(), account.name()]).iter().map(Key::of));
        }
    });
    driver.run(move |key, plan| {
        let Some(secret) = secrets.at(key).filter(|secret| !secret.is_terminating()) else { return };
        let Some(name) = account_of(&secret) else { return };
        let is_meant = |account: &ServiceAccount| {
            secret.annotations().get(ACCOUNT_UID).is_none_or(|uid| uid.is_empty() || uid == account.uid())
        };
        let cached = accounts.get(&key.namespace, name).filter(is_meant);
        let Some(account) = cached.map(Some).or_else(|| read_live(plan, &key.namespace, name)) else { return };
        let Some(account) = account.filter(is_meant) else {
            plan.delete(&secret);
            return;
        };
        let mut filled = secret.clone();
        filled.meta_mut().annotations_mut().insert(ACCOUNT_UID, account.uid());
        filled.data_mut().insert("ca.crt", ca_pem.as_bytes());
        filled.data_mut().insert("namespace", key.namespace.as_bytes());
        if secret.data().get("token").is_none_or(|token| token.is_empty()) {
            match sign(&account, &secret) {
                Ok(token) => filled.data_mut().insert("token", token),
                Err(error) => {
                    plan.warn(&secret, "FailedToSignToken", error.message);
                    return plan.retry();
                }
            }
        }
        if filled != secret {
            plan.update(filled);
        }
    })
}
