use skeg_api::{Element, Time, Value, value};

use crate::{At, Kind, Write, defaults::change_items, syntax, table};

const USAGES: &[&str] = &[
    "any",
    "cert sign",
    "client auth",
    "code signing",
    "content commitment",
    "crl sign",
    "data encipherment",
    "decipher only",
    "digital signature",
    "email protection",
    "encipher only",
    "ipsec end system",
    "ipsec tunnel",
    "ipsec user",
    "key agreement",
    "key encipherment",
    "microsoft sgc",
    "netscape sgc",
    "ocsp signing",
    "s/mime",
    "server auth",
    "signing",
    "timestamping",
];

pub(crate) static SIGNING_REQUEST: Kind = Kind {
    name: skeg_api::names::path_segment,
    prepare,
    validate,
    validate_status: status,
    main_keeps: &["spec", "status"],
    selectable: &["spec.signerName"],
    columns: "Name, Age, SignerName, Requestor, RequestedDuration, Condition",
    cells,
    ..Kind::PLAIN
};

fn is_verdict(condition: &Value) -> bool {
    matches!(condition["type"].str(), "Approved" | "Denied")
}

fn prepare(request: &mut Value, write: &Write) {
    if write.is_create() {
        return ["username", "uid", "groups", "extra"]
            .into_iter()
            .for_each(|key| request["spec"].set(key, &write.user[key]));
    }
    request.set("spec", &write.old["spec"]);
    let old = &write.old["status"];
    match write.subresource {
        "approval" => request["status"].set("certificate", &old["certificate"]),
        // Only an approver gives a verdict.
        "status"
            if !request["status"]["conditions"]
                .items()
                .iter()
                .filter(|c| is_verdict(c))
                .eq(old["conditions"].items().iter().filter(|c| is_verdict(c))) =>
        {
            let conditions = request["status"]["conditions"].list_mut();
            conditions.retain(|condition| !is_verdict(condition));
            conditions.extend(old["conditions"].items().iter().filter(|condition| is_verdict(condition)).cloned());
        }
        _ => {}
    }
    change_items(request, "status.conditions", |condition| {
        let before = old["conditions"]
            .items()
            .iter()
            .find(|before| before["type"] == condition["type"] && before["status"] == condition["status"]);
        crate::defaults::fill(condition, "lastUpdateTime", write.now);
        crate::defaults::fill(
            condition,
            "lastTransitionTime",
            before.map_or(write.now.into(), |before| before["lastTransitionTime"].clone()),
        );
    });
}

fn validate(at: At) {
    at.field("spec").changed().with(|spec| {
        let request = spec.field("request");
        if let Err(error) = skeg_pki::Request::parse(&Vec::<u8>::read(request.value).unwrap_or_default()) {
            request.invalid(error);
        }
        spec.field("usages").required().each_one_of(USAGES).unique("");
        let signer = spec.field("signerName").required().max_bytes(571).is(syntax::domain_prefixed_path);
        signer.invalid_if(
            signer.value == "kubernetes.io/legacy-unknown",
            "the legacy signerName is not allowed via this API version",
        );
        let lifetime = spec.field("expirationSeconds");
        lifetime
            .invalid_if(lifetime.value.int() < 600, "may not specify a duration less than 600 seconds (10 minutes)");
    });
    status(at);
}

fn status(at: At) {
    let conditions = at.field("status.conditions").unique("type").each(|condition| {
        let is_final = is_verdict(condition.value) || condition.field("type").required().value == "Failed";
        condition.field("status").required().one_of(if is_final { &["True"] } else { &["False", "True", "Unknown"] });
    });
    let has = |object: &Value, name| table::condition(object, name).is_set();
    conditions.invalid_if(
        has(at.value, "Approved") && has(at.value, "Denied"),
        "Approved and Denied conditions are mutually exclusive",
    );
    for name in ["Approved", "Denied", "Failed"].into_iter().filter(|name| has(at.old, name) && !has(at.value, name)) {
        conditions.forbidden(format_args!("updates may not remove a condition of type {name:?}"));
    }
    let certificate = at.field("status.certificate");
    if certificate.old.is_set() {
        certificate.frozen("updates may not modify existing certificate content");
    }
    certificate.changed().with(|certificate| {
        let pem = Vec::<u8>::read(certificate.value).unwrap_or_default();
        if let Err(error) = skeg_pki::Certificate::from_pem(&String::from_utf8_lossy(&pem)) {
            certificate.holding(&"<certificate data>".into()).invalid(error);
        }
    });
}

fn cells(request: &Value, _: Time) -> Value {
    let (spec, has) = (&request["spec"], |name: &&str| table::condition(request, name).is_set());
    let verdict = ["Denied", "Approved"].into_iter().find(has).unwrap_or("Pending");
    let states = [Some(verdict), Some("Failed").filter(has), request["status"].get("certificate").map(|_| "Issued")];
    let lifetime = spec["expirationSeconds"].as_int().map_or(table::NONE.into(), table::duration);
    value!([spec["signerName"], spec["username"].str(), lifetime, table::joined(states.into_iter().flatten(), "")])
}
