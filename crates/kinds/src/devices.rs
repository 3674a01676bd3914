//! Dynamic resource allocation's kinds, which skeg stores and does not act on.

use skeg_api::{Value, names, value};

use crate::{
    At, Kind,
    defaults::{Defaulters, drop_disabled, fill},
    meta, pod, syntax, table,
};

const MAX_ITEMS: usize = 32;

pub(crate) const DEFAULTS: Defaulters = &[
    ("resource.v1.ExactDeviceRequest", request_defaults),
    ("resource.v1.DeviceSubRequest", request_defaults),
    ("resource.v1.DeviceConstraint", |constraint| drop_disabled(constraint, &["distinctAttribute"])),
    ("resource.v1.DeviceClassSpec", |spec| drop_disabled(spec, &["extendedResourceName"])),
    ("resource.v1.ResourceSliceSpec", |spec| drop_disabled(spec, &["perDeviceNodeSelection", "sharedCounters"])),
    ("resource.v1.Device", |device| {
        device.map_mut().retain(|key, _| matches!(key.as_str(), "name" | "attributes" | "capacity"))
    }),
];

fn request_defaults(request: &mut Value) {
    fill(request, "allocationMode", "ExactCount");
    if request["allocationMode"] == "ExactCount" {
        fill(request, "count", 1);
    }
    drop_disabled(request, &["tolerations", "capacity"]);
}

pub(crate) static DEVICE_CLASS: Kind = Kind {
    validate: |at| {
        at.field("spec.selectors").with(selectors);
        at.field("spec.config").max_items(MAX_ITEMS).each(configuration);
    },
    generation: &["spec"],
    returns_deleted: true,
    columns: "Name, Age",
    ..Kind::PLAIN
};

pub(crate) static CLAIM: Kind = Kind {
    validate: |at| claim_spec(at.field("spec").immutable()),
    validate_status: |at| {
        let allocation = at.field("status.allocation");
        if allocation.old.is_set() {
            allocation.with(|allocation| {
                allocation.immutable();
            });
        }
        let consumers = at
            .field("status.reservedFor")
            .forbidden_if(!allocation.is_set(), "may not be specified when `allocated` is not set");
        consumers.max_items(256).unique("uid").each(|consumer| consumer.requires(&["resource", "name", "uid"]));
    },
    returns_deleted: true,
    columns: "Name, State, Age",
    cells: |claim, _| {
        let states = [
            ("deleted", "metadata.deletionTimestamp"),
            ("allocated", "status.allocation"),
            ("reserved", "status.reservedFor"),
        ];
        value!([table::joined(
            states.into_iter().filter(|(_, path)| claim.at(path).is_set()).map(|(state, _)| state),
            "pending"
        )])
    },
    ..Kind::PLAIN
};

pub(crate) static CLAIM_TEMPLATE: Kind = Kind {
    validate: |at| {
        at.field("spec.metadata.labels").with(meta::labels);
        at.field("spec.metadata.annotations").with(meta::annotations);
        claim_spec(at.field("spec").immutable().field("spec"));
    },
    returns_deleted: true,
    columns: "Name, Age",
    ..Kind::PLAIN
};

pub(crate) static SLICE: Kind = Kind {
    validate: slice,
    generation: &["spec"],
    returns_deleted: true,
    selectable: &["spec.nodeName", "spec.driver"],
    columns: "Name, Node, Driver, Pool, Age",
    cells: |slice, _| value!([slice["spec"]["nodeName"].str(), slice["spec"]["driver"], slice["spec"]["pool"]["name"]]),
    ..Kind::PLAIN
};

fn selectors(at: At) {
    at.max_items(MAX_ITEMS).each(|selector| {
        selector.field("cel").required().with(|cel| {
            cel.field("expression").required().max_bytes(10 << 10);
        });
    });
}

fn configuration(at: At) {
    at.field("opaque").required().with(|opaque| {
        syntax::driver_name(opaque.field("driver"));
        let parameters = opaque.field("parameters").required();
        parameters.invalid_if(parameters.value.as_map().is_none(), "parameters must be a valid JSON object");
    });
}

fn claim_spec(at: At) {
    let requests = at.field("devices.requests").max_items(MAX_ITEMS).unique("name").each(|request| {
        request.field("name").required().is(names::dns_label);
        match (request.field("exactly").with(demand).is_set(), request.has("firstAvailable")) {
            (false, false) => request.missing("exactly one of `exactly` or `firstAvailable` is required"),
            (true, true) => {
                request.invalid("exactly one of `exactly` or `firstAvailable` is required, but multiple fields are set")
            }
            _ => {}
        }
        request.field("firstAvailable").max_items(8).unique("name").each(demand).each(|choice| {
            choice.field("name").required().is(names::dns_label);
        });
    });
    let named_requests = |at: At| {
        at.field("requests").unique("").each(|name| {
            let is_known =
                table::pluck(requests.value, "name").any(|known| Some(known) == name.str().split('/').next());
            name.invalid_if(
                !is_known,
                "must be the name of a request in the claim or the name of a request and a subrequest separated by '/'",
            );
        });
    };
    at.field("devices.constraints").max_items(MAX_ITEMS).each(named_requests).each(|constraint| {
        constraint.field("matchAttribute").required().is(syntax::domain_prefixed_path);
    });
    at.field("devices.config").max_items(MAX_ITEMS).each(named_requests).each(configuration);
}

fn demand(at: At) {
    at.field("deviceClassName").required().is(names::dns_subdomain);
    at.field("selectors").with(selectors);
    let takes_all = at.field("allocationMode").one_of(&["All", "ExactCount"]).value == "All";
    at.field("count").positive().invalid_if(takes_all, "must not be specified when allocationMode is 'All'");
}

fn slice(at: At) {
    let spec = at.field("spec");
    syntax::driver_name(spec.field("driver").immutable());
    spec.field("pool.name").required().immutable().is(|name| name.split('/').find_map(names::dns_subdomain));
    spec.field("pool.generation").non_negative();
    spec.field("pool.resourceSliceCount").positive();
    spec.field("nodeName").immutable().is(names::dns_subdomain);
    spec.field("nodeSelector").with(pod::node_selector);
    match ["nodeName", "nodeSelector", "allNodes"].into_iter().filter(|field| spec.has(field)).count() {
        0 => spec.missing("exactly one of `nodeName`, `nodeSelector` or `allNodes` is required"),
        1 => {}
        _ => spec.invalid(
            "exactly one of `nodeName`, `nodeSelector` or `allNodes` is required, but multiple fields are set",
        ),
    }
    spec.field("devices").max_items(128).unique("name").each(|device| {
        device.field("name").required().is(names::dns_label);
        device.field("attributes").max_items(MAX_ITEMS).each_entry(|_, attribute| {
            attribute.invalid_if(attribute.value.entries().len() != 1, "exactly one value must be specified");
        });
    });
}
