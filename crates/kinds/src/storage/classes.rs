use skeg_api::{names, value};

use crate::{At, Kind, syntax};

pub(crate) static STORAGE_CLASS: Kind = Kind {
    validate: |at| {
        at.field("provisioner").required().is(syntax::lowercase_qualified_name);
        at.field("parameters").with(parameters);
        at.field("reclaimPolicy").one_of(&["Delete", "Retain"]);
        at.field("volumeBindingMode").one_of(&["Immediate", "WaitForFirstConsumer"]).immutable();
        at.field("allowedTopologies").unique("").each(|term| {
            term.field("matchLabelExpressions").unique("key").each(|requirement| {
                requirement.field("key").is(names::qualified_name);
                requirement.field("values").required().unique("");
            });
        });
        for field in ["parameters", "provisioner", "reclaimPolicy"] {
            at.field(field).frozen(&format!("updates to {field} are forbidden."));
        }
    },
    returns_deleted: true,
    columns: "Name!, Provisioner, ReclaimPolicy, VolumeBindingMode, AllowVolumeExpansion, Age",
    cells: |class, _| {
        let is_default = class["metadata"]["annotations"]["storageclass.kubernetes.io/is-default-class"] == "true";
        let name = format!("{}{}", class["metadata"]["name"].str(), if is_default { " (default)" } else { "" });
        value!([
            name,
            class["provisioner"],
            class["reclaimPolicy"],
            class["volumeBindingMode"],
            class["allowVolumeExpansion"].is_true()
        ])
    },
    ..Kind::PLAIN
};

pub(crate) static ATTRIBUTES_CLASS: Kind = Kind {
    validate: |at| {
        at.field("driverName")
            .required()
            .is(syntax::lowercase_qualified_name)
            .frozen("updates to driverName are forbidden.");
        at.field("parameters")
            .required_because("must contain at least one key/value pair")
            .with(parameters)
            .frozen("updates to parameters are forbidden.");
    },
    returns_deleted: true,
    columns: "Name, DriverName, Age",
    cells: |class, _| value!([class["driverName"]]),
    ..Kind::PLAIN
};

fn parameters(at: At) {
    at.max_items(512).invalid_if(at.value.entries().contains(""), "field can not be empty.");
}
