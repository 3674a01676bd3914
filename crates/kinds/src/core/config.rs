//! ConfigMaps and Secrets.

use skeg_api::{Element, Value, names, value};

use crate::{At, Fault, Kind, defaults::fill};

const MAX_BYTES: usize = 1 << 20;

pub(crate) static CONFIG_MAP: Kind = Kind {
    validate: |at| {
        at.field("data").each_entry(|key, value| {
            value
                .holding(&key.into())
                .invalid_if(at.get("binaryData")[key].is_set(), "duplicate of key present in binaryData");
        });
        contents(at, &["data", "binaryData"]);
        let bytes = at.get("data").entries().values().map(|text| text.str().len()).sum::<usize>()
            + decoded_bytes(at.get("binaryData"));
        limit(at.key(""), bytes);
    },
    columns: "Name, Data, Age",
    cells: |map, _| value!([map["data"].entries().len() + map["binaryData"].entries().len()]),
    ..Kind::PLAIN
};

pub(crate) static SECRET: Kind = Kind {
    validate: secret,
    selectable: &["type"],
    columns: "Name, Type, Data, Age",
    cells: |secret, _| value!([secret["type"], secret["data"].entries().len()]),
    ..Kind::PLAIN
};

pub(super) fn secret_defaults(secret: &mut Value) {
    fill(secret, "type", "Opaque");
    if let Some(plain) = secret.remove("stringData") {
        let encoded = plain.entries().iter().map(|(key, text)| (key.clone(), Vec::from(text.str()).write()));
        secret["data"].map_mut().extend(encoded);
    }
}

fn decoded_bytes(encoded: &Value) -> usize {
    encoded.entries().values().map(|text| text.str().trim_end_matches('=').len() * 3 / 4).sum()
}

fn limit(at: At, bytes: usize) {
    if bytes > MAX_BYTES {
        at.fail(Fault::TooLong, format_args!("may not be more than {MAX_BYTES} bytes"));
    }
}

fn contents(at: At, maps: &[&str]) {
    for map in maps {
        at.field(map).each_entry(|key, value| {
            value.holding(&key.into()).is(names::config_key);
        });
    }
    if at.old["immutable"].is_true() {
        for field in ["immutable"].iter().chain(maps) {
            at.field(field).frozen("field is immutable when `immutable` is set");
        }
    }
}

fn secret(at: At) {
    at.field("type").immutable();
    contents(at, &["data"]);
    let data = at.field("data");
    limit(data, decoded_bytes(data.value));
    let require = |key: &str| {
        if !data.key(key).is_set() {
            data.key(key).missing("");
        }
    };
    match at.get("type").str().strip_prefix("kubernetes.io/").unwrap_or_default() {
        "service-account-token" => {
            at.field("metadata.annotations").key("kubernetes.io/service-account.name").required();
        }
        docker @ ("dockercfg" | "dockerconfigjson") => {
            let key = format!(".{docker}");
            require(&key);
            data.key(&key).with(|config| {
                let parsed = Vec::<u8>::read(config.value).and_then(|json| Value::from_json(&json).ok());
                config
                    .holding(&"<secret contents redacted>".into())
                    .invalid_if(parsed.is_none_or(|json| json.as_map().is_none()), "must be a JSON object");
            });
        }
        "basic-auth" if !data.key("username").is_set() && !data.key("password").is_set() => {
            ["username", "password"].into_iter().for_each(require)
        }
        "ssh-auth" => {
            data.key("ssh-privatekey").required();
        }
        "tls" => ["tls.crt", "tls.key"].into_iter().for_each(require),
        _ => {}
    }
}
