//! Prints the facts that skeg takes from upstream, reading a new upstream cluster at kubectl's current context.
//!
//! ```sh
//! cargo xtask table KUBE_APISERVER > crates/api/schema.table    # the format is in crates/api/src/table.rs
//! cargo xtask objects > crates/apiserver/src/bootstrap/objects.jsonl
//! ```

mod go_types;
mod types;

use std::{collections::BTreeMap, env, fs, process::Command};

use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The resources whose default objects every cluster starts with.
const DEFAULT_OBJECTS: [&str; 7] = [
    "rbac.authorization.k8s.io/v1/clusterroles",
    "rbac.authorization.k8s.io/v1/clusterrolebindings",
    "rbac.authorization.k8s.io/v1/roles",
    "rbac.authorization.k8s.io/v1/rolebindings",
    "scheduling.k8s.io/v1/priorityclasses",
    "flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations",
    "flowcontrol.apiserver.k8s.io/v1/flowschemas",
];

fn main() -> Result<()> {
    match env::args().skip(1).collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["table", executable] => print_table(executable),
        ["objects"] => print_objects(),
        _ => Err("usage: cargo xtask table KUBE_APISERVER | cargo xtask objects".into()),
    }
}

fn print_objects() -> Result<()> {
    for resource in DEFAULT_OBJECTS {
        let list = fetch(&format!("/apis/{resource}"))?;
        for mut object in items(&list["items"]).cloned() {
            (object["apiVersion"], object["kind"]) =
                (list["apiVersion"].clone(), text(&list["kind"]).trim_end_matches("List").into());
            let metadata = object["metadata"].as_object_mut().ok_or("an object has no metadata")?;
            metadata.retain(|key, _| matches!(key.as_str(), "name" | "namespace" | "labels" | "annotations"));
            object
                .as_object_mut()
                .ok_or("an object is not a map")?
                .retain(|key, _| key != "status" && key != "description");
            println!("{object}");
        }
    }
    Ok(())
}

fn print_table(executable: &str) -> Result<()> {
    let image = go_types::Image::read(&fs::read(executable)?)?;
    let groups = fetch("/apis")?;
    let versions = items(&groups["groups"]).flat_map(|group| items(&group["versions"]));
    let served: Vec<&str> = ["v1"].into_iter().chain(versions.map(|version| text(&version["groupVersion"]))).collect();

    println!("# Wire facts of Kubernetes {}, written by `cargo xtask`.", text(&fetch("/version")?["gitVersion"]));
    let mut definitions = BTreeMap::new();
    for api_version in &served {
        let path = if *api_version == "v1" { "api/v1".to_owned() } else { format!("apis/{api_version}") };
        print_resources(api_version, &fetch(&format!("/{path}"))?);
        let document = fetch(&format!("/openapi/v3/{path}"))?;
        definitions.extend(document["components"]["schemas"].as_object().cloned().unwrap_or_default());
    }
    types::print(&image, &served, &definitions)
}

fn print_resources(api_version: &str, list: &Value) {
    for resource in items(&list["resources"]) {
        let mut line = format!("resource {api_version} {} {}", text(&resource["name"]), text(&resource["kind"]));
        if resource["namespaced"] == true {
            line += " namespaced";
        }
        for key in ["group", "version", "singularName", "verbs", "shortNames", "categories"] {
            line += &attribute(key, &resource[key]);
        }
        println!("{line}");
    }
}

/// ` key=a,b`, or nothing for an empty value.
fn attribute(key: &str, value: &Value) -> String {
    let joined = match value {
        Value::Array(values) => values.iter().map(text).collect::<Vec<_>>().join(","),
        other => text(other).to_owned(),
    };
    if joined.is_empty() { joined } else { format!(" {key}={joined}") }
}

fn fetch(path: &str) -> Result<Value> {
    let output = Command::new("kubectl").args(["get", "--raw", path]).output()?;
    if !output.status.success() {
        return Err(format!("kubectl get --raw {path}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
