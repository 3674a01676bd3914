//! LimitRanges and ResourceQuotas.

use skeg_api::{Value, names, value};

use crate::{
    At, Fault, Kind,
    defaults::{inherit, round_resources},
    pod,
};

pub(crate) static LIMIT_RANGE: Kind = Kind {
    validate: |at| {
        at.field("spec.limits").unique("type").each(range);
    },
    creates_on_update: true,
    ..Kind::PLAIN
};

pub(crate) static RESOURCE_QUOTA: Kind = Kind {
    validate: quota,
    validate_status: |at| {
        amounts(at.field("status.hard"));
        amounts(at.field("status.used"));
    },
    returns_deleted: true,
    columns: "Name, Request, Limit, Age",
    cells: |quota, _| {
        let side = |is_limit: bool| {
            let shown =
                quota["status"]["hard"].entries().iter().filter(|(name, _)| name.starts_with("limits.") == is_limit);
            let used = |name: &str| crate::table::or(&quota["status"]["used"][name], "0");
            shown.map(|(name, hard)| format!("{name}: {}/{}", used(name), hard.str())).collect::<Vec<_>>().join(", ")
        };
        value!([side(false), side(true)])
    },
    ..Kind::PLAIN
};

pub(super) fn range_defaults(item: &mut Value) {
    round_resources(item, &["max", "min", "default", "defaultRequest", "maxLimitRequestRatio"]);
    if item["type"] == "Container" {
        inherit(item, "default", "max");
        inherit(item, "defaultRequest", "default");
        inherit(item, "defaultRequest", "min");
    }
}

fn range(at: At) {
    at.field("type").is(|name| {
        let is_known = name.contains('/') || matches!(name, "Pod" | "Container" | "PersistentVolumeClaim");
        names::qualified_name(name)
            .or(crate::syntax::unless(is_known, "must be a standard limit type or fully qualified"))
    });
    for bound in ["max", "min", "default", "defaultRequest", "maxLimitRequestRatio"] {
        at.field(bound).each_entry(|name, amount| {
            amount.holding(&name.into()).is(pod::resource_name);
        });
    }
    for default in ["default", "defaultRequest"] {
        at.field(default).forbidden_if(at.get("type") == "Pod", "may not be specified when `type` is 'Pod'");
    }
    if at.get("type") == "PersistentVolumeClaim"
        && at.get("min")["storage"].is_null()
        && at.get("max")["storage"].is_null()
    {
        at.field("limits").missing("either minimum or maximum storage value is required, but neither was provided");
    }
    // Each pair is in order, and the third says which of the two takes the blame.
    let orders = [
        ("min", "max", "min"),
        ("min", "defaultRequest", "defaultRequest"),
        ("defaultRequest", "max", "defaultRequest"),
        ("defaultRequest", "default", "defaultRequest"),
        ("min", "default", "default"),
        ("default", "max", "default"),
    ];
    for (lower, upper, blamed) in orders {
        at.field(lower).each_entry(|name, low| {
            if let Some((low, high)) =
                low.quantity().zip(at.field(upper).key(name).quantity()).filter(|(low, high)| low > high)
            {
                at.field(blamed)
                    .key(name)
                    .invalid(format_args!("{lower} value {low} is greater than {upper} value {high}"));
            }
        });
    }
    at.field("maxLimitRequestRatio").each_entry(|_, ratio| {
        ratio.invalid_if(ratio.quantity().is_some_and(|ratio| ratio.millis() < 1000), "ratio is less than 1");
    });
}

fn amounts(at: At) {
    at.each_entry(|name, amount| {
        amount.holding(&name.into()).is(pod::resource_name);
        pod::quantity_of(name, amount);
    });
}

fn quota(at: At) {
    amounts(at.field("spec.hard"));
    let scopes = at.field("spec.scopes").immutable();
    check_scopes(scopes, &scopes.value.strs().collect::<Vec<_>>(), at.get("spec.hard"));
    let expressions = at.field("spec.scopeSelector.matchExpressions");
    check_scopes(
        expressions,
        &crate::table::pluck(expressions.value, "scopeName").collect::<Vec<_>>(),
        at.get("spec.hard"),
    );
    for expression in expressions.value.items() {
        let expression = expressions.holding(expression);
        let (operator, values) = (expression.field("operator"), expression.field("values"));
        let takes_values = matches!(expression.get("scopeName").str(), "PriorityClass" | "VolumeAttributesClass");
        operator.invalid_if(!takes_values && operator.value != "Exists", "must be 'Exists' for this scope");
        match operator.str() {
            "In" | "NotIn" => values
                .required_because("must be at least one value when `operator` is 'In' or 'NotIn' for scope selector"),
            "Exists" | "DoesNotExist" => values
                .invalid_if(true, "must be no value when `operator` is 'Exist' or 'DoesNotExist' for scope selector"),
            _ => operator.invalid_if(true, "not a valid selector operator"),
        };
    }
}

fn check_scopes(at: At, scopes: &[&str], hard: &Value) {
    for scope in scopes {
        let applies: fn(&str) -> bool = match *scope {
            "BestEffort" => |name| name == "pods",
            "VolumeAttributesClass" => |name| matches!(name, "persistentvolumeclaims" | "requests.storage"),
            "NotBestEffort" | "Terminating" | "NotTerminating" | "PriorityClass" | "CrossNamespacePodAffinity" => {
                |name| name == "pods" || name.ends_with("cpu") || name.ends_with("memory")
            }
            _ => return at.fail(Fault::Invalid, "unsupported scope"),
        };
        at.invalid_if(
            hard.entries().keys().any(|name| !name.contains('/') && !applies(name)),
            "unsupported scope applied to resource",
        );
    }
    let conflicts =
        scopes.iter().filter_map(|scope| scope.strip_prefix("Not")).any(|opposite| scopes.contains(&opposite));
    at.invalid_if(conflicts, "conflicting scopes");
}
