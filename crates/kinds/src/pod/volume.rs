use foldhash::HashSet;
use skeg_api::{Value, names};

use super::container::{VOLUME_FIELDS, field_selector, resource_selector};
use crate::{At, meta, storage, syntax};

/// Each source, in the order in which upstream looks for one, with the fields that it requires.
const SOURCES: &[(&str, &[&str])] = &[
    ("emptyDir", &[]),
    ("hostPath", &["path"]),
    ("gitRepo", &["repository"]),
    ("gcePersistentDisk", &["pdName"]),
    ("awsElasticBlockStore", &["volumeID"]),
    ("secret", &["secretName"]),
    ("nfs", &["server", "path"]),
    ("iscsi", &["targetPortal", "iqn"]),
    ("glusterfs", &["endpoints", "path"]),
    ("flocker", &[]),
    ("persistentVolumeClaim", &["claimName"]),
    ("rbd", &["monitors", "image"]),
    ("cinder", &["volumeID"]),
    ("cephfs", &["monitors"]),
    ("quobyte", &["registry", "volume"]),
    ("downwardAPI", &[]),
    ("fc", &[]),
    ("flexVolume", &["driver"]),
    ("configMap", &["name"]),
    ("azureFile", &["secretName", "shareName"]),
    ("vsphereVolume", &["volumePath"]),
    ("photonPersistentDisk", &["pdID"]),
    ("portworxVolume", &["volumeID"]),
    ("azureDisk", &["diskName", "diskURI"]),
    ("storageos", &["volumeName"]),
    ("projected", &[]),
    ("scaleIO", &["gateway", "system", "volumeName"]),
    ("local", &["path"]),
    ("csi", &[]),
    ("ephemeral", &["volumeClaimTemplate"]),
];

pub(super) fn validate(at: At) {
    at.field("name").required().is(names::dns_label);
    source(at);
}

/// The one source of a pod's volume or of a PersistentVolume.
pub(crate) fn source(at: At) {
    let present: Vec<_> = SOURCES.iter().filter(|(name, _)| at.value[*name].is_set()).collect();
    at.union(&present.iter().map(|(name, _)| *name).collect::<Vec<_>>(), "volume");
    let Some((name, required)) = present.first() else { return };
    let source = at.field(name);
    source.requires(required);
    source.field("defaultMode").with(mode);
    match *name {
        "emptyDir" => {
            let limit = source.field("sizeLimit");
            limit.forbidden_if(
                limit.quantity().is_some_and(|size| size.is_negative()),
                "SizeLimit field must be a valid resource quantity",
            );
        }
        "hostPath" | "local" => {
            source.field("path").is(syntax::no_backsteps);
            source.field("type").one_of(&[
                "",
                "BlockDevice",
                "CharDevice",
                "Directory",
                "DirectoryOrCreate",
                "File",
                "FileOrCreate",
                "Socket",
            ]);
        }
        "nfs" => {
            source
                .field("path")
                .optional()
                .is(|path| syntax::unless(path.starts_with('/'), "must be an absolute path"));
        }
        "gitRepo" => {
            source.field("directory").is(syntax::descending_path);
        }
        "gcePersistentDisk" | "awsElasticBlockStore" => {
            source.field("partition").between(0, 255);
        }
        "iscsi" => {
            source.field("lun").between(0, 255);
        }
        "fc" if !source.has("wwids") => source.requires(&["targetWWNs", "lun"]),
        "csi" => syntax::driver_name(source.field("driver")),
        "secret" | "configMap" | "downwardAPI" => files(source, *name == "downwardAPI"),
        "projected" => projected(source),
        "ephemeral" => {
            source.field("volumeClaimTemplate").with(|template| {
                template.field("metadata.labels").with(meta::labels);
                template.field("metadata.annotations").with(meta::annotations);
                storage::claim_spec(template.field("spec"));
            });
        }
        _ => {}
    }
}

fn mode(at: At) {
    at.invalid_if(
        !(0..=0o777).contains(&at.value.int()),
        "must be a number between 0 and 0777 (octal), both inclusive",
    );
}

fn files(at: At, is_downward: bool) {
    at.field("items").each(|item| {
        // Upstream names a downward file's fields as if they were the source's.
        let item = if is_downward { at.holding(item.value) } else { item };
        item.field("path").required().is(syntax::volume_file);
        item.field("mode").with(mode);
        if !is_downward {
            return item.requires(&["key"]);
        }
        item.field("fieldRef").with(|selector| field_selector(selector, VOLUME_FIELDS));
        item.field("resourceFieldRef").with(resource_selector).with(|selector| selector.requires(&["containerName"]));
        match (item.has("fieldRef"), item.has("resourceFieldRef")) {
            (true, true) => item.invalid("fieldRef and resourceFieldRef can not be specified simultaneously"),
            (false, false) => item.missing("one of fieldRef and resourceFieldRef is required"),
            _ => {}
        }
    });
}

fn projected(at: At) {
    let mut paths = HashSet::default();
    at.field("sources").each(|source| {
        source.forbidden_if(source.value.entries().len() > 1, "may not specify more than 1 volume type per source");
        for name in ["secret", "configMap"] {
            source.field(name).with(|object| object.requires(&["name"])).with(|object| files(object, false));
        }
        source.field("downwardAPI").with(|fields| files(fields, true));
        source.field("serviceAccountToken").with(|token| {
            let seconds = token.field("expirationSeconds");
            seconds.invalid_if(seconds.value.int() < 600, "may not specify a duration less than 10 minutes");
            seconds.invalid_if(seconds.value.int() > 1 << 32, "may not specify a duration larger than 2^32 seconds");
            at.field("path").holding(token.get("path")).required().is(syntax::volume_file);
        });
        let items = source.value.entries().values().flat_map(|inner| inner["items"].items());
        for path in items.map(|item| &item["path"]).filter(|path| Value::is_set(path)) {
            at.holding(path).invalid_if(!paths.insert(path.text()), "conflicting duplicate paths");
        }
    });
}
