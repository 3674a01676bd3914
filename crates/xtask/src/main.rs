//! `cargo xtask KUBE_APISERVER > crates/api/schema.table`
//!
//! Prints the schema table from the `kube-apiserver` executable named, and from what the same release serves at
//! kubectl's current context. The table's format is in `crates/api/src/table.rs`.

mod go_types;
mod types;

use std::{collections::BTreeMap, env, fs, process::Command};

use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    let executable = env::args().nth(1).ok_or("usage: cargo xtask KUBE_APISERVER > crates/api/schema.table")?;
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
