//! The life of a CertificateSigningRequest: approving a kubelet's, signing for the three built-in signers, and
//! deleting old ones.

use std::sync::Arc;
use std::time::Duration;

use skeg_api::authorization::SubjectAccessReview;
use skeg_api::certificates::{CertificateSigningRequest, CertificateSigningRequestCondition};
use skeg_api::{Object, Request as ApiRequest};
use skeg_api::{Options, Resource, Time, Verb, condition, condition_is_true, value};
use skeg_client::{Context, Driver, Plan};
use skeg_pki::{Authority, Certificate, Profile, Request};

use crate::registrar::{NODE_PREFIX, NODES};

const CLIENT: &str = "kubernetes.io/kube-apiserver-client";
const KUBELET_CLIENT: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const KUBELET_SERVING: &str = "kubernetes.io/kubelet-serving";
const SIGNATURE: &str = "digital signature";
const ENCIPHERMENT: &str = "key encipherment";
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// Runs until it is dropped.
pub async fn run_signer(context: Context, authority: Arc<Authority>) {
    let mut driver = Driver::new(&context, "certificate-controller");
    let requests: skeg_client::Cache<CertificateSigningRequest> = driver.primary();
    driver.run(move |key, plan| requests.at(key).into_iter().for_each(|csr| reconcile(&csr, &authority, plan))).await;
}

fn reconcile(csr: &CertificateSigningRequest, authority: &Authority, plan: &mut Plan) {
    match end_of_life(csr) {
        Some(end) if end <= plan.now => {
            plan.delete(csr);
            return;
        }
        Some(end) => plan.wake_at(end),
        None => {}
    }
    let has = |kind| condition_is_true(csr.status().conditions(), kind);
    let is_ours = [CLIENT, KUBELET_CLIENT, KUBELET_SERVING].contains(&csr.spec().signer_name());
    if !is_ours || has("Denied") || has("Failed") || !csr.status().certificate().is_empty() {
        return;
    }
    if !has("Approved") {
        return approve_if_entitled(csr, plan);
    }
    let mut status = csr.status().clone();
    match check(csr).and_then(|(request, profile)| authority.sign(&request, profile).map_err(|error| error.to_string()))
    {
        Ok(certificate) => status.set_certificate(certificate.pem()),
        Err(problem) => status.conditions_mut().push(verdict("Failed", "SignerValidationFailure", &problem, plan.now)),
    }
    plan.set_status(csr, status);
}

fn verdict(kind: &str, reason: &str, message: &str, now: Time) -> CertificateSigningRequestCondition {
    let condition = CertificateSigningRequestCondition::new().with_type(kind).with_status("True");
    condition.with_reason(reason).with_message(message).with_last_update_time(now)
}

/// An hour after its outcome, a day after it was made if it has none, or when its certificate expires.
fn end_of_life(csr: &CertificateSigningRequest) -> Option<Time> {
    let decided = |kind| condition(csr.status().conditions(), kind)?.last_update_time()?.checked_add(HOUR).ok();
    let pem = csr.status().certificate();
    let expiry = str::from_utf8(&pem).ok().and_then(|pem| Certificate::from_pem(pem).ok()?.expires().try_into().ok());
    let settled = match pem.is_empty() {
        true => csr.meta().creation_timestamp().and_then(|created| created.checked_add(HOUR * 24).ok()),
        false => decided("Approved"),
    };
    [decided("Denied"), decided("Failed"), settled, expiry].into_iter().flatten().min()
}

/// What to sign, if the request keeps its signer's rules.
fn check(csr: &CertificateSigningRequest) -> Result<(Request, Profile), String> {
    let (spec, usages) = (csr.spec(), csr.spec().usages());
    let request = Request::parse(&spec.request()).map_err(|error| error.to_string())?;
    let (subject, server) = (request.subject(), spec.signer_name() == KUBELET_SERVING);
    let purpose = if server { "server auth" } else { "client auth" };
    if let Some(usage) = usages.iter().find(|usage| ![purpose, SIGNATURE, ENCIPHERMENT].contains(usage)) {
        return Err(format!("invalid usage for {} certificate: {usage}", if server { "serving" } else { "client" }));
    }
    let is_kubelet = spec.signer_name() != CLIENT;
    let rules = [
        (!usages.contains(purpose), format!("missing required usage: {purpose}")),
        (is_kubelet && !usages.contains(SIGNATURE), format!("missing required usage: {SIGNATURE}")),
        (is_kubelet && subject.groups != [NODES], format!("subject organization is not {NODES}")),
        (
            is_kubelet && !subject.name.starts_with(NODE_PREFIX),
            format!("subject common name does not begin with {NODE_PREFIX}"),
        ),
        (is_kubelet && request.names_a_non_host(), "email and URI subjectAltNames are not allowed".into()),
        (is_kubelet && !server && request.names_a_host(), "DNS and IP subjectAltNames are not allowed".into()),
        (server && !request.names_a_host(), "DNS or IP subjectAltName is required".into()),
    ];
    if let Some((_, problem)) = rules.into_iter().find(|(is_broken, _)| *is_broken) {
        return Err(problem);
    }
    let wish = spec.expiration_seconds().map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.unsigned_abs()));
    let (lifetime, backdate) = (wish.clamp(MINUTE * 10, Profile::CLIENT.lifetime), MINUTE * 5);
    let (signature, key_encipherment) = (usages.contains(SIGNATURE), usages.contains(ENCIPHERMENT));
    Ok((request, Profile { client: !server, server, signature, key_encipherment, backdate, lifetime }))
}

/// A kubelet's client certificate is approved if its requester may create the subresource that stands for that.
fn approve_if_entitled(csr: &CertificateSigningRequest, plan: &mut Plan) {
    let spec = csr.spec();
    let Some((request, _)) = check(csr).ok().filter(|_| spec.signer_name() == KUBELET_CLIENT) else { return };
    let own = (spec.username() == request.subject().name).then_some(("selfnodeclient", "self kubelet"));
    for (subresource, whose) in own.into_iter().chain([("nodeclient", "kubelet")]) {
        let mut review = SubjectAccessReview::named("", "");
        review.raw_mut()["spec"] = value!({
            "user": spec.username(),
            "uid": spec.uid(),
            "groups": spec.groups(),
            "extra": spec.extra(),
            "resourceAttributes": {
                "group": "certificates.k8s.io",
                "resource": "certificatesigningrequests",
                "subresource": subresource,
                "verb": "create",
            },
        });
        // A plan tells its reads apart by their paths and queries.
        let options = Options { field_manager: subresource.into(), ..Options::default() };
        match plan.read(ApiRequest::new(Verb::Create(review.into()), SubjectAccessReview::ID, "", "").options(options))
        {
            None => return,
            Some(Ok(review)) if review["status"]["allowed"].is_true() => {
                let message = format!("Auto approving {whose} client certificate after SubjectAccessReview.");
                let mut approved = csr.clone();
                approved.status_mut().conditions_mut().push(verdict("Approved", "AutoApproved", &message, plan.now));
                plan.act(CertificateSigningRequest::ID, csr, "approval", Verb::Update(approved.into()));
                return;
            }
            Some(_) => {}
        }
    }
    // The permission may yet be granted.
    plan.retry();
}

#[cfg(test)]
mod tests {
    use skeg_pki::{Key, Subject};

    use super::*;

    fn csr(signer: &str, subject: Subject, hosts: &[String], usages: &[&str]) -> CertificateSigningRequest {
        let key = Key::generate().unwrap();
        let mut csr = CertificateSigningRequest::named("", "test");
        csr.meta_mut().set_creation_timestamp(Time::UNIX_EPOCH);
        csr.spec_mut().set_signer_name(signer);
        csr.spec_mut().set_usages(usages.iter().copied());
        csr.spec_mut().set_request(Request::new(&key, &subject, hosts).unwrap().to_pem(&key).unwrap());
        csr
    }

    #[test]
    fn each_signer_keeps_its_rules() {
        let (user, node) = (|| Subject::new("ann", &["dev"]), || Subject::new("system:node:a", &[NODES]));
        let (host, client, server) = (["a".to_owned()], [SIGNATURE, "client auth"], [SIGNATURE, "server auth"]);
        for (csr, problem) in [
            (csr(CLIENT, user(), &host, &["client auth"]), ""),
            (csr(CLIENT, user(), &[], &server), "invalid usage for client certificate: server auth"),
            (csr(CLIENT, user(), &[], &[SIGNATURE]), "missing required usage: client auth"),
            (csr(KUBELET_CLIENT, node(), &[], &client), ""),
            (csr(KUBELET_CLIENT, user(), &[], &client), "subject organization is not system:nodes"),
            (csr(KUBELET_CLIENT, node(), &host, &client), "DNS and IP subjectAltNames are not allowed"),
            (csr(KUBELET_SERVING, node(), &host, &server), ""),
            (csr(KUBELET_SERVING, node(), &[], &server), "DNS or IP subjectAltName is required"),
        ] {
            assert_eq!(check(&csr).err().unwrap_or_default(), problem);
        }
    }

    #[test]
    fn a_pending_request_lasts_a_day_and_a_denied_one_an_hour() {
        let mut csr = csr(CLIENT, Subject::default(), &[], &[]);
        assert_eq!(end_of_life(&csr), Some(Time::UNIX_EPOCH + HOUR * 24));
        csr.status_mut().conditions_mut().push(verdict("Denied", "", "", Time::UNIX_EPOCH + MINUTE));
        let authority = Authority::generate("ca").unwrap();
        let deletions = |now| {
            let mut plan = Plan::new(Time::UNIX_EPOCH + now, fastrand::Rng::with_seed(0));
            reconcile(&csr, &authority, &mut plan);
            plan.actions().filter(|action| matches!(action.request.verb, Verb::Delete(_))).count()
        };
        assert_eq!([deletions(HOUR), deletions(HOUR + MINUTE)], [0, 1]);
    }
}
