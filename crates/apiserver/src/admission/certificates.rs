//! Approving or signing a certificate request takes a right to its signer.

use skeg_api::{ApiResult, Element, ResourceId, Value};

use super::{Admission, Operation};
use crate::{
    Attributes,
    access::{self, MASTERS},
    server::Core,
};

const SIGNERS: ResourceId = ResourceId::new_static("certificates.k8s.io", "*", "signers");

pub fn enforce(core: &Core, admission: &Admission, request: &Value) -> ApiResult<()> {
    let call = admission.call;
    if !call.resource.is("certificates.k8s.io", "certificatesigningrequests") {
        return Ok(());
    }
    let signer = request["spec"]["signerName"].str();
    let verb = match (admission.operation, call.subresource.as_str()) {
        (Operation::Create, _) => return check_subject(admission, request, signer),
        (Operation::Update, "approval") => "approve",
        (Operation::Update, "status") if request["status"] != admission.old["status"] => "sign",
        _ => return Ok(()),
    };
    let whole_domain = format!("{}/*", signer.split('/').next().unwrap_or_default());
    if [signer, &whole_domain]
        .into_iter()
        .any(|name| core.grant(&Attributes::of_object(&call.user, verb, &SIGNERS, "", name)).is_some())
    {
        return Ok(());
    }
    Err(admission.forbid(request, format!("user not permitted to {verb} requests with signerName {signer:?}")))
}

fn check_subject(admission: &Admission, request: &Value, signer: &str) -> ApiResult<()> {
    let parsed = skeg_pki::Request::parse(&Vec::<u8>::read(&request["spec"]["request"]).unwrap_or_default());
    let subject = parsed.map_err(|error| admission.forbid(request, error))?.subject();
    if signer == "kubernetes.io/kube-apiserver-client" && subject.groups.iter().any(|group| group == MASTERS) {
        return Err(admission.forbid(request, format!("use of {signer} signer with {MASTERS} group is not allowed")));
    }
    match access::node_name(&admission.call.user) {
        Some(node)
            if signer.starts_with("kubernetes.io/")
                && signer.contains("kubelet")
                && subject.name != admission.call.user.username() =>
        {
            Err(admission.forbid(request, format!("can only create a node CSR with CN=system:node:{node}")))
        }
        _ => Ok(()),
    }
}
