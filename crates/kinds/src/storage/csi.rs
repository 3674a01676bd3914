//! What CSI drivers keep in the API.

use skeg_api::{names, value};

use crate::{Kind, meta, syntax, table};

pub(crate) static CSI_DRIVER: Kind = Kind {
    prepare: |driver, write| {
        if !write.is_create() && driver["spec"] != write.old["spec"] {
            driver["metadata"].set("generation", write.old["metadata"]["generation"].int() + 1);
        }
    },
    validate: |at| {
        let spec = at.field("spec");
        spec.field("fsGroupPolicy").one_of(&["File", "None", "ReadWriteOnceWithFSType"]);
        let modes = spec.field("volumeLifecycleModes").immutable();
        modes.value.items().iter().for_each(|mode| {
            modes.holding(mode).one_of(&["Persistent", "Ephemeral"]);
        });
        spec.field("tokenRequests").unique("audience").each(|request| {
            request.field("expirationSeconds").between(600, 1 << 32);
        });
        let attaches = spec.field("attachRequired");
        spec.member("attachedRequired")
            .holding(attaches.value)
            .invalid_if(at.is_update && attaches.is_changed(), "field is immutable");
    },
    needs_version: true,
    returns_deleted: true,
    columns: "Name, AttachRequired:boolean, PodInfoOnMount:boolean, StorageCapacity:boolean, TokenRequests, RequiresRepublish:boolean, Modes, Age",
    cells: |driver, _| {
        let spec = &driver["spec"];
        let audiences = table::joined(table::pluck(&spec["tokenRequests"], "audience"), "<unset>");
        let modes = table::joined(spec["volumeLifecycleModes"].strs(), table::NONE);
        value!([
            spec["attachRequired"],
            spec["podInfoOnMount"],
            spec["storageCapacity"],
            audiences,
            spec["requiresRepublish"],
            modes
        ])
    },
    ..Kind::PLAIN
};

pub(crate) static CSI_NODE: Kind = Kind {
    validate: |at| {
        let drivers = at.field("spec.drivers");
        drivers.unique("name").each(|driver| {
            syntax::driver_name(driver.field("name"));
            driver.field("nodeID").required().max_bytes(256);
            driver.field("allocatable.count").non_negative();
            driver.field("topologyKeys").unique("").each_is(names::qualified_name);
            let before = drivers.old.items().iter().find(|before| before["name"] == *driver.get("name"));
            driver.invalid_if(before.is_some_and(|before| before != driver.value), "field is immutable");
        });
    },
    needs_version: true,
    returns_deleted: true,
    columns: "Name, Drivers:integer, Age",
    cells: |node, _| value!([node["spec"]["drivers"].items().len()]),
    ..Kind::PLAIN
};

pub(crate) static CSI_CAPACITY: Kind = Kind {
    validate: |at| {
        at.field("nodeTopology").with(meta::selector).immutable();
        at.field("storageClassName").is(names::dns_subdomain).immutable();
        at.field("capacity").non_negative();
    },
    needs_version: true,
    ..Kind::PLAIN
};

pub(crate) static ATTACHMENT: Kind = Kind {
    validate: |at| {
        let spec = at.field("spec").immutable();
        syntax::driver_name(spec.field("attacher"));
        spec.field("nodeName").is(names::dns_subdomain);
        spec.field("source").union(&["persistentVolumeName", "inlineVolumeSpec"], "source");
    },
    needs_version: true,
    returns_deleted: true,
    columns: "Name, Attacher, PV, Node, Attached:boolean, Age",
    cells: |attachment, _| {
        let spec = &attachment["spec"];
        value!([
            spec["attacher"],
            spec["source"]["persistentVolumeName"].str(),
            spec["nodeName"],
            attachment["status"]["attached"].is_true()
        ])
    },
    ..Kind::PLAIN
};
