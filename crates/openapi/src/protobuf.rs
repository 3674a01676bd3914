//! The v2 document in gnostic's protobuf, the only form in which Go clients ask for it. It has the parts that they
//! read: the schemas, and each operation's kind and parameters.

use skeg_api::Value;
use skeg_schema::protobuf::Writer;

const METHODS: [(u32, &str); 5] = [(2, "get"), (3, "put"), (4, "post"), (5, "delete"), (8, "patch")];

pub fn v2_protobuf(document: &Value) -> Vec<u8> {
    let mut writer = Writer::default();
    strings(&mut writer, document, &[(1, "swagger")]);
    writer.message(2, |writer| strings(writer, &document["info"], &[(1, "title"), (2, "version")]));
    writer.message(8, |writer| named(writer, 2, &document["paths"], path_item));
    writer.message(9, |writer| named(writer, 1, &document["definitions"], schema));
    writer.0
}

/// Each of these fields that is a string or a list of them.
fn strings(writer: &mut Writer, of: &Value, fields: &[(u32, &str)]) {
    for (number, key) in fields {
        of[*key].as_str().into_iter().chain(of[*key].strs()).for_each(|text| writer.bytes(*number, text));
    }
}

fn named(writer: &mut Writer, number: u32, map: &Value, write: fn(&mut Writer, &Value)) {
    for (name, value) in map.entries() {
        writer.message(number, |writer| {
            writer.bytes(1, name.as_str());
            writer.message(2, |writer| write(writer, value));
        });
    }
}

/// Gnostic carries any value as YAML, which JSON is.
fn any(writer: &mut Writer, value: &Value) {
    writer.bytes(2, value.to_json());
}

fn extensions(writer: &mut Writer, number: u32, of: &Value) {
    let extensions = of.entries().into_iter().filter(|(key, _)| key.starts_with("x-")).cloned();
    named(writer, number, &Value::Map(extensions.collect()), any);
}

fn path_item(writer: &mut Writer, item: &Value) {
    for (number, operation) in METHODS.into_iter().filter_map(|(number, method)| Some((number, item.get(method)?))) {
        writer.message(number, |writer| {
            strings(writer, operation, &[(5, "operationId"), (7, "consumes")]);
            for parameter in operation["parameters"].items().iter().filter(|parameter| parameter["in"] == "query") {
                let query = |writer: &mut Writer| strings(writer, parameter, &[(2, "in"), (4, "name"), (6, "type")]);
                writer.message(8, |writer| {
                    writer.message(1, |writer| writer.message(2, |writer| writer.message(3, query)))
                });
            }
            extensions(writer, 13, operation);
        });
    }
}

fn schema(writer: &mut Writer, node: &Value) {
    strings(writer, node, &[(1, "$ref"), (2, "format"), (4, "description"), (13, "pattern"), (19, "required")]);
    node["enum"].items().iter().for_each(|allowed| writer.message(20, |writer| any(writer, allowed)));
    for (number, inner) in [(21, &node["additionalProperties"]), (23, &node["items"])]
        .into_iter()
        .filter(|(_, inner)| inner.as_map().is_some())
    {
        writer.message(number, |writer| writer.message(1, |writer| schema(writer, inner)));
    }
    if node["type"].is_set() {
        writer.message(22, |writer| strings(writer, node, &[(1, "type")]));
    }
    if node["properties"].is_set() {
        writer.message(25, |writer| named(writer, 1, &node["properties"], schema));
    }
    extensions(writer, 31, node);
}
