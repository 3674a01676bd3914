//! Questions about access, which are answered and not stored.

use crate::{At, Kind};

pub(crate) static ACCESS_REVIEW: Kind = Kind {
    validate: |at| {
        attributes(at);
        if !at.has("spec.user") && !at.has("spec.groups") {
            at.field("spec.user").or_empty().invalid("at least one of user or group must be specified");
        }
        if at.get("kind") == "LocalSubjectAccessReview" {
            at.field("spec.nonResourceAttributes").invalid_if(true, "disallowed on this kind of request");
            at.field("spec.resourceAttributes").with(|wanted| {
                wanted.field("namespace").or_empty().invalid_if(
                    wanted.get("namespace") != at.get("metadata.namespace"),
                    "must match metadata.namespace",
                );
            });
        }
    },
    ..Kind::PLAIN
};

pub(crate) static SELF_ACCESS_REVIEW: Kind = Kind { validate: attributes, ..Kind::PLAIN };

fn attributes(at: At) {
    match (at.has("spec.resourceAttributes"), at.has("spec.nonResourceAttributes")) {
        (true, true) => {
            at.field("spec.nonResourceAttributes").invalid("cannot be specified in combination with resourceAttributes")
        }
        (false, false) => at
            .field("spec.resourceAttributes")
            .invalid("exactly one of nonResourceAttributes or resourceAttributes must be specified"),
        _ => {}
    }
}
