//! FlowSchemas and PriorityLevelConfigurations, which skeg stores and does not act on.

use skeg_api::{names, value};

use crate::{
    At, Kind,
    defaults::{Defaulters, fill},
    table::{self, NONE},
};

pub(crate) const DEFAULTS: Defaulters = &[
    ("flowcontrol.v1.FlowSchemaSpec", |spec| {
        if spec["matchingPrecedence"].is_zero() {
            spec.set("matchingPrecedence", 1000);
        }
    }),
    ("flowcontrol.v1.ExemptPriorityLevelConfiguration", |level| {
        fill(level, "nominalConcurrencyShares", 0);
        fill(level, "lendablePercent", 0);
    }),
    ("flowcontrol.v1.LimitedPriorityLevelConfiguration", |level| {
        fill(level, "nominalConcurrencyShares", 30);
        fill(level, "lendablePercent", 0);
    }),
    ("flowcontrol.v1.QueuingConfiguration", |queuing| {
        for (field, default) in [("queues", 64), ("handSize", 8), ("queueLengthLimit", 50)] {
            if queuing[field].is_zero() {
                queuing.set(field, default);
            }
        }
    }),
];

const SHARED: Kind = Kind {
    validate_status: |at| {
        at.field("status.conditions").unique("type").each(|condition| condition.requires(&["type"]));
    },
    status_keeps: Kind::SPEC_AND_METADATA,
    generation: &["spec"],
    ..Kind::PLAIN
};

pub(crate) static FLOW_SCHEMA: Kind = Kind {
    validate: flow_schema,
    columns: "Name, PriorityLevel, MatchingPrecedence, DistinguisherMethod, Age, MissingPL",
    cells: |schema, _| {
        let (spec, dangling) = (&schema["spec"], table::or(&table::condition(schema, "Dangling")["status"], "?"));
        value!([
            spec["priorityLevelConfiguration"]["name"],
            spec["matchingPrecedence"],
            table::or(&spec["distinguisherMethod"]["type"], NONE),
            dangling
        ])
    },
    ..SHARED
};

pub(crate) static PRIORITY_LEVEL: Kind = Kind {
    validate: priority_level,
    columns: "Name, Type, NominalConcurrencyShares, Queues, HandSize, QueueLengthLimit, Age",
    cells: |level, _| {
        let (limited, queuing) = (&level["spec"]["limited"], level.at("spec.limited.limitResponse.queuing"));
        let cells = [
            &level["spec"]["type"],
            &limited["nominalConcurrencyShares"],
            &queuing["queues"],
            &queuing["handSize"],
            &queuing["queueLengthLimit"],
        ];
        cells.into_iter().map(|cell| if cell.is_set() { cell.clone() } else { NONE.into() }).collect()
    },
    ..SHARED
};

fn flow_schema(at: At) {
    let spec = at.field("spec");
    spec.field("matchingPrecedence").between(if at.get("metadata.name") == "exempt" { 1 } else { 2 }, 10000);
    spec.field("distinguisherMethod.type").one_of(&["ByNamespace", "ByUser"]);
    spec.field("priorityLevelConfiguration.name").required().is(names::dns_subdomain);
    spec.field("rules").each(|rule| {
        rule.field("subjects").required_because("subjects must contain at least one value").each(|subject| {
            let kind = subject.field("kind").one_of(&["Group", "ServiceAccount", "User"]).str();
            for (name, field) in [("Group", "group"), ("ServiceAccount", "serviceAccount"), ("User", "user")] {
                let details =
                    subject.field(field).forbidden_if(kind != name, "must not be set for a subject of another kind");
                if kind == name {
                    details.required().with(|details| details.requires(&["name"]));
                }
            }
        });
        if !rule.has("resourceRules") && !rule.has("nonResourceRules") {
            rule.missing("at least one of resourceRules and nonResourceRules has to be non-empty");
        }
        rule.field("resourceRules").each(|resources| {
            resources.requires(&["verbs", "apiGroups", "resources"]);
            resources.requires(if resources.has("clusterScope") { &[] } else { &["namespaces"] });
        });
        rule.field("nonResourceRules").each(|urls| urls.requires(&["verbs", "nonResourceURLs"]));
    });
}

fn priority_level(at: At) {
    let spec = at.field("spec");
    let level_type = spec.field("type").one_of(&["Exempt", "Limited"]);
    let is_exempt = level_type.value == "Exempt";
    level_type.invalid_if(
        is_exempt != (at.get("metadata.name") == "exempt"),
        "must be 'Exempt' if and only if `name` is 'exempt'",
    );
    spec.field(if is_exempt { "limited" } else { "exempt" }).forbidden_if(true, "must be nil for this type");
    if level_type.value == "Limited" {
        spec.field("limited").required_because("must not be empty when type is Limited");
    }
    for field in ["limited", "exempt"] {
        spec.field(field).counts(&["nominalConcurrencyShares", "borrowingLimitPercent"]);
        spec.field(field).field("lendablePercent").between(0, 100);
    }
    spec.field("limited.limitResponse").with(|response| {
        let queues = response.field("type").one_of(&["Queue", "Reject"]).value == "Queue";
        let queuing =
            response.field("queuing").forbidden_if(!queues, "must be nil if limited.limitResponse.type is not Queue");
        if queues {
            queuing.required_because("must not be empty if limited.limitResponse.type is Queue");
        }
        queuing.field("queues").between(1, 10_000_000);
        queuing.field("queueLengthLimit").positive();
        queuing.field("handSize").between(1, queuing.get("queues").int());
    });
}
