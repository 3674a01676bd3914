use skeg_api::{Value, names, value};

use crate::{
    At, Kind, Write,
    defaults::{Defaulters, fill},
    table,
};

pub(crate) const DEFAULTS: Defaulters =
    &[("apiregistration.v1.ServiceReference", |service| fill(service, "port", 443))];

pub(crate) static API_SERVICE: Kind = Kind {
    name: names::path_segment,
    prepare,
    validate,
    validate_status: |at| {
        at.field("status.conditions").each(|condition| {
            condition.field("status").one_of(&["True", "False", "Unknown"]);
        });
    },
    status_keeps: Kind::SPEC_AND_METADATA,
    needs_version: true,
    columns: "Name, Service, Available, Age",
    cells: |api, _| {
        let service = api["spec"]
            .get("service")
            .map(|service| format!("{}/{}", service["namespace"].str(), service["name"].str()));
        let condition = table::condition(api, "Available");
        let why_not = condition
            .get("reason")
            .filter(|_| condition["status"] != "True")
            .map(|reason| format!(" ({})", reason.str()));
        value!([
            service.unwrap_or("Local".into()),
            table::or(&condition["status"], "Unknown") + &why_not.unwrap_or_default()
        ])
    },
    ..Kind::PLAIN
};

fn prepare(api: &mut Value, write: &Write) {
    if write.is_create() && api["spec"]["service"].is_null() {
        api["status"]["conditions"] = value!([{
            "type": "Available", "status": "True", "lastTransitionTime": write.now,
            "reason": "Local", "message": "Local APIServices are always available",
        }]);
    }
}

fn validate(at: At) {
    let spec = at.field("spec");
    let wanted = format!("{}.{}", spec.get("version").str(), spec.get("group").str());
    at.field("metadata.name").invalid_if(
        at.get("metadata.name") != wanted.as_str(),
        format_args!("must be `spec.version+\".\"+spec.group`: {wanted:?}"),
    );
    if spec.get("version") != "v1" {
        spec.field("group").required_because("only v1 may have an empty group and it better be legacy kube");
    }
    spec.field("group").is(names::dns_subdomain);
    spec.field("version").or_empty().is(names::dns_1035_label);
    spec.field("groupPriorityMinimum").between(1, 20000);
    spec.field("versionPriority").between(1, 1000);
    let is_local = !spec.field("service").with(|service| service.requires(&["namespace", "name"])).is_set();
    spec.field("service.port").port();
    spec.field("caBundle").invalid_if(is_local, "local APIs may not have a caBundle");
    spec.field("insecureSkipTLSVerify")
        .invalid_if(is_local || spec.has("caBundle"), "may not be true for a local API, or if caBundle is present");
}
