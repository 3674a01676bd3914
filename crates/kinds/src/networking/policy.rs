use skeg_api::value;

use crate::{At, Cidr, Kind, meta, syntax, table};

pub(crate) static NETWORK_POLICY: Kind = Kind {
    validate,
    generation: &["spec"],
    columns: "Name, Pod-Selector, Age",
    cells: |policy, _| value!([table::selector(&policy["spec"]["podSelector"])]),
    ..Kind::PLAIN
};

fn validate(at: At) {
    let spec = at.field("spec");
    spec.field("podSelector").with(meta::selector);
    for (direction, peers) in [("ingress", "from"), ("egress", "to")] {
        spec.field(direction).each(|rule| {
            rule.field("ports").each(port);
            rule.field(peers).each(peer);
        });
    }
    let types = spec.field("policyTypes").each_one_of(&["Ingress", "Egress"]);
    types.invalid_if(types.value.items().len() > 2, "may not specify more than two policyTypes");
}

fn port(at: At) {
    at.field("protocol").one_of(&["TCP", "UDP", "SCTP"]);
    let first = at.field("port").with(syntax::port_or_name).value.as_int();
    let last = at.field("endPort").port().invalid_if(first.is_none(), "may only be specified when `port` is a number");
    last.invalid_if(first.is_some_and(|first| last.value.int() < first), "must be greater than or equal to `port`");
}

fn peer(at: At) {
    at.field("podSelector").with(meta::selector);
    at.field("namespaceSelector").with(meta::selector);
    if at.value.is_zero() {
        at.missing("must specify a peer");
    }
    at.forbidden_if(at.has("ipBlock") && at.value.entries().len() > 1, "may not specify both ipBlock and another peer");
    at.field("ipBlock").with(|block| {
        let Ok(range) = block.field("cidr").required().is(syntax::cidr).str().parse::<Cidr>() else { return };
        block.field("except").each_is(|except| match except.parse::<Cidr>() {
            Ok(except) => syntax::unless(
                range.contains(except.address) && except.prefix > range.prefix,
                "must be a strict subset of `cidr`",
            ),
            Err(problem) => Some(problem),
        });
    });
}
