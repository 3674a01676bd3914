//! Generates a typed view of each type in the schema table. `src/view.rs` describes what comes out.

#[path = "src/table.rs"]
#[allow(dead_code)]
mod table;

use std::{env, error::Error, fmt::Write, fs, path::Path};

use table::{FieldRow, TypeRow};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=schema.table");
    let (types, mut code) = (table::types(), String::new());
    for package in table::packages() {
        let members = types.iter().filter(|row| row.package == package.name && !is_list(row));
        writeln!(code, "/// Views of `{}`.\npub mod {} {{", package.api_version, module(package.name))?;
        writeln!(code, "use crate::*;\npub mod tag {{")?;
        members.clone().try_for_each(|row| writeln!(code, "pub enum {} {{}}", row.name))?;
        writeln!(code, "}}")?;
        members.clone().try_for_each(|row| write_view(&mut code, row, package.api_version))?;
        writeln!(code, "}}")?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("views.rs"), code)?)
}

fn is_list(row: &TypeRow) -> bool {
    row.name.ends_with("List") && row.fields.iter().any(|field| field.name == "items")
}

/// `apps.v1` is `apps`. Of the two autoscaling versions, the older one carries its number.
fn module(package: &str) -> &str {
    if package == "autoscaling.v1" { "autoscaling_v1" } else { package.split('.').next().unwrap_or(package) }
}

fn write_view(code: &mut String, row: &TypeRow, api_version: &str) -> std::fmt::Result {
    let name = row.name;
    writeln!(code, "pub type {name} = View<tag::{name}>;\nimpl {name} {{")?;
    row.fields.iter().try_for_each(|field| write_accessors(code, field))?;
    writeln!(code, "}}")?;
    let serves = |resource: &table::ResourceRow| {
        resource.api_version == api_version && resource.kind == name && !resource.name.contains('/')
    };
    if let Some(resource) = table::resources().find(serves) {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let (plural, namespaced) = (resource.name, resource.attributes.has("namespaced"));
        writeln!(
            code,
            "impl Resource for {name} {{ const API_VERSION: &str = {api_version:?}; const KIND: &str = {name:?};
             const NAMESPACED: bool = {namespaced};
             const ID: ResourceId = ResourceId::new_static({group:?}, {version:?}, {plural:?}); }}"
        )?;
    }
    Ok(())
}

/// The Rust type that stands for a scalar or a struct, and whether it is a struct.
fn element(shape: &str) -> (String, bool) {
    let scalar = match shape {
        "string" | "duration" => "Text",
        "bool" => "bool",
        "int32" | "int64" => "i64",
        "float" => "f64",
        "bytes" => "Vec<u8>",
        "time" | "microtime" => "Time",
        "quantity" => "Quantity",
        "intorstring" => "IntOrString",
        "strings" => "ListOf<Text>",
        _ => match shape.rsplit_once('.') {
            Some((package, name)) => return (format!("crate::{}::{name}", module(package)), true),
            None => "Value",
        },
    };
    (scalar.to_owned(), false)
}

fn write_accessors(code: &mut String, field: &FieldRow) -> std::fmt::Result {
    let (key, name) = (field.name, snake_case(field.name));
    let (is_pointer, shape) = field.shape.strip_prefix('*').map_or((false, field.shape), |shape| (true, shape));
    let (item, is_struct) = element(shape.trim_start_matches(['[', ']', '{', '}']));
    let read = format!("&self.raw()[{key:?}]");
    let wrapped = |view: String| (format!("&{view}"), format!("View::of({read})"), Some(view));

    let (returns, body, mutable) = if shape.starts_with("[]") && is_struct {
        (format!("&[{item}]"), format!("View::slice(({read}).items())"), Some(format!("ListOf<{item}>")))
    } else if shape.starts_with("[]") {
        wrapped(format!("ListOf<{item}>"))
    } else if shape.starts_with("{}") {
        wrapped(format!("MapOf<{item}>"))
    } else if is_struct && is_pointer {
        (format!("Option<&{item}>"), format!("{item}::read({read})"), Some(item.clone()))
    } else if is_struct || shape == "strings" {
        wrapped(item.clone())
    } else if item == "Value" {
        ("&Value".to_owned(), read.clone(), None)
    } else {
        let borrowed = if item == "Text" { "&str" } else { &item };
        let get = format!("<{item} as Element>::read({read})");
        if is_pointer || matches!(item.as_str(), "Time" | "Quantity" | "IntOrString") {
            (format!("Option<{borrowed}>"), get, None)
        } else {
            (borrowed.to_owned(), get + ".unwrap_or_default()", None)
        }
    };
    let getter =
        if ["type", "continue", "ref", "enum"].contains(&name.as_str()) { format!("r#{name}") } else { name.clone() };
    writeln!(code, "#[inline] pub fn {getter}(&self) -> {returns} {{ {body} }}")?;
    if let Some(view) = mutable {
        let place = format!("View::of_mut(self.place({key:?}, {}))", shape.starts_with("[]") || shape == "strings");
        writeln!(code, "#[inline] pub fn {name}_mut(&mut self) -> &mut {view} {{ {place} }}")?;
    }

    let (takes, encoded) = match (shape.get(..2), shape, item.as_str()) {
        (Some("[]"), ..) => (format!("impl IntoIterator<Item = impl Into<{item}>>"), format!("list_of::<{item}>(new)")),
        (Some("{}"), ..) => (format!("MapOf<{item}>"), "new.into()".to_owned()),
        (_, "microtime", _) => ("Time".to_owned(), "time::micro(new)".to_owned()),
        (.., "Text" | "IntOrString" | "Value" | "Vec<u8>") => {
            (format!("impl Into<{item}>"), format!("Element::write(Into::<{item}>::into(new))"))
        }
        _ => (item.clone(), "Element::write(new)".to_owned()),
    };
    let keeps_zero = is_pointer
        || field.attributes.has("always")
        || is_struct && field.shape.contains('.') && !shape.starts_with(['[', '{']);
    let zero = if keeps_zero { "Zero::Keep" } else { "Zero::Omit" };
    writeln!(code, "#[inline] pub fn set_{name}(&mut self, new: {takes}) {{ self.put({key:?}, {encoded}, {zero}) }}")?;
    writeln!(
        code,
        "#[inline] #[must_use] pub fn with_{name}(mut self, new: {takes}) -> Self {{ self.set_{name}(new); self }}"
    )?;
    if is_pointer || matches!(item.as_str(), "Time" | "Quantity") {
        writeln!(code, "#[inline] pub fn clear_{name}(&mut self) {{ self.raw_mut().remove({key:?}); }}")?;
    }
    Ok(())
}

/// `podIPs` is `pod_ips`, `hostIPC` is `host_ipc`, and `openAPIV3Schema` is `open_apiv3_schema`.
fn snake_case(name: &str) -> String {
    let letters: Vec<char> = name.trim_start_matches('$').replace('-', "_").chars().collect();
    let mut snake = String::new();
    for (at, letter) in letters.iter().enumerate() {
        if letter.is_uppercase() && at > 0 {
            let rest = &letters[at + 1..];
            let is_plural = rest.first() == Some(&'s') && rest.get(1).is_none_or(|next| next.is_uppercase());
            let starts_word = rest.first().is_some_and(|next| next.is_lowercase()) && !is_plural;
            if starts_word || !letters[at - 1].is_uppercase() {
                snake.push('_');
            }
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}
