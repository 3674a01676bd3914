use skeg_api::Value;
use skeg_schema::{DecodeError, Path, builtin};

use super::{PRESERVE, is_resource, member_schema};

const MAX_UNKNOWN_FIELDS: usize = 100;

/// The value without what the schema does not declare, and with its defaults. `known` is settled already, or null.
pub fn settle(
    value: &Value,
    known: &Value,
    schema: &Value,
    is_root: bool,
    path: &Path,
    unknown: &mut Vec<String>,
) -> Result<Value, DecodeError> {
    if value.is_null() && !schema["nullable"].is_true() && schema["default"].is_set() {
        return settle(&schema["default"], known, schema, is_root, path, &mut Vec::new());
    }
    if value == known {
        return Ok(known.clone());
    }
    let settled = match value {
        Value::List(items) if schema["items"].is_set() => {
            let item = |(index, item)| {
                settle(item, &known[index], &schema["items"], false, &Path::Index(path, index), unknown)
            };
            items.iter().enumerate().map(item).collect::<Result<Value, _>>()?
        }
        Value::Map(_) if schema["type"] == "object" || schema["properties"].is_set() || is_root => {
            object(value, known, schema, is_root, path, unknown)?
        }
        _ => return Ok(value.clone()),
    };
    Ok(if settled == *value { value.clone() } else { settled })
}

fn object(
    value: &Value,
    known: &Value,
    schema: &Value,
    is_root: bool,
    path: &Path,
    unknown: &mut Vec<String>,
) -> Result<Value, DecodeError> {
    let (is_resource, keeps_unknown) =
        (is_resource(schema, is_root), schema[PRESERVE].is_true() || schema["additionalProperties"].is_true());
    let mut entries = Vec::with_capacity(value.entries().len());
    for (key, member) in value.entries() {
        let (path, known) = (Path::Field(path, key), &known[key.as_str()]);
        let settled = match (key.as_str(), member_schema(schema, key)) {
            ("metadata", _) if is_resource => {
                let inside =
                    |inner: String| if inner.is_empty() { path.to_string() } else { format!("{path}.{inner}") };
                let conformed = skeg_schema::conform(member, builtin::object_meta(), known)
                    .map_err(|error| DecodeError { path: inside(error.path), ..error })?;
                unknown.extend(conformed.unknown_fields.into_iter().map(inside));
                conformed.value
            }
            ("apiVersion" | "kind", _) if is_resource => member.clone(),
            (_, Some(inner)) if member.is_null() && !inner["nullable"].is_true() && inner["default"].is_null() => {
                continue;
            }
            (_, Some(inner)) => settle(member, known, inner, false, &path, unknown)?,
            (_, None) if keeps_unknown => member.clone(),
            (_, None) => {
                unknown.extend((unknown.len() < MAX_UNKNOWN_FIELDS).then(|| path.to_string()));
                continue;
            }
        };
        entries.push((key.clone(), settled));
    }
    for (key, inner) in schema["properties"]
        .entries()
        .iter()
        .filter(|(key, inner)| inner["default"].is_set() && !value.entries().contains(key))
    {
        entries.push((
            key.clone(),
            settle(&inner["default"], &Value::Null, inner, false, &Path::Field(path, key), &mut Vec::new())?,
        ));
    }
    Ok(Value::Map(entries.into_iter().collect()))
}
