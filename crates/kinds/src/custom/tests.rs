use skeg_api::{Value, value};
use skeg_schema::yaml;

use super::Schema;
use crate::{Report, testing::Fixture};

fn flow(fields: &str) -> Value {
    yaml::parse(format!("{{{fields}}}").as_bytes()).unwrap()
}

fn schema(spec: &str) -> Schema {
    Schema::new(flow(&format!("type: object, properties: {{spec: {{type: object, {spec}}}}}")))
}

/// The errors of a write from one spec to another. An empty `old` is a create.
fn errors(schema: &Schema, old: &str, new: &str) -> String {
    let [old, new] =
        [old, new].map(|spec| if spec.is_empty() { Value::Null } else { flow(&format!("spec: {{{spec}}}")) });
    let report = Report::default();
    schema.validate(report.root(&new, &old, ""));
    report
        .finish()
        .err()
        .unwrap_or_default()
        .iter()
        .map(|error| format!("{} {:?}", error.field, error.fault))
        .collect::<Vec<_>>()
        .join("; ")
}

#[test]
fn unknown_fields_go_and_defaults_come() {
    let schema = schema(
        "properties: {a: {type: integer, default: 1}, b: {type: string}, c: {type: string, nullable: true}, open: {x-kubernetes-preserve-unknown-fields: true}}",
    );
    let conformed = schema
        .conform(
            &flow("kind: A, metadata: {name: x, z: 1}, spec: {b: null, c: null, d: 1, open: {e: 1}}"),
            &Value::Null,
        )
        .unwrap();
    assert_eq!(
        conformed.value,
        value!({"kind": "A", "metadata": {"name": "x"}, "spec": {"a": 1, "c": null, "open": {"e": 1}}})
    );
    assert_eq!(conformed.unknown_fields, ["metadata.z", "spec.d"]);
}

#[test]
fn keywords_bound_values_and_spare_what_did_not_change() {
    let schema = schema(
        "required: [a], properties: {a: {type: integer, maximum: 5}, s: {type: string, pattern: '^a', format: ipv4},
         l: {type: array, x-kubernetes-list-type: set, items: {type: string}}}",
    );
    assert_eq!(errors(&schema, "", "a: 5, l: [p, q]"), "");
    assert_eq!(errors(&schema, "", "l: [p, p, 1]"), "spec.a Required; spec.l[1] Duplicate; spec.l[2] TypeInvalid");
    assert_eq!(errors(&schema, "", "a: 6, s: b"), "spec.a Invalid; spec.s Invalid; spec.s TypeInvalid");
    assert_eq!([errors(&schema, "a: 9", "a: 9, l: [p]"), errors(&schema, "a: 9", "a: 8")], ["", "spec.a Invalid"]);
}

#[test]
fn rules_see_values_and_changes() {
    let schema = schema(
        "x-kubernetes-validations: [{rule: 'has(self.a)', reason: FieldValueRequired, fieldPath: .a}],
         properties: {a: {type: integer}, l: {type: array, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [k],
           items: {type: object, properties: {k: {type: string}, v: {type: integer, x-kubernetes-validations: [{rule: self >= oldSelf}]}}}}}",
    );
    assert_eq!(errors(&schema, "", "l: []"), "spec.a Required");
    assert_eq!(
        errors(&schema, "a: 1, l: [{k: p, v: 5}]", "a: 1, l: [{k: q, v: 1}, {k: p, v: 4}]"),
        "spec.l[1].v Invalid"
    );
    assert_eq!(errors(&schema, "", "a: one"), "spec.a TypeInvalid; <nil> Invalid");
}

#[test]
fn a_definition_needs_a_sound_schema() {
    let definition = Fixture(
        "apiextensions.k8s.io/v1",
        "customresourcedefinitions",
        "spec: {group: a.io, scope: Cluster, names: {kind: W, plural: ws}}",
    );
    let cases = [
        ("type: integer, default: 1", "ok"),
        (
            "type: array, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [k], items: {type: object, properties: {k: {type: string, default: ''}}}",
            "ok",
        ),
        ("description: untyped", ".type Required"),
        ("type: array", ".items Required"),
        ("type: integer, minimum: 1, default: 0", ".default Invalid"),
        ("type: string, pattern: '(?!a)'", ".pattern Invalid"),
        ("type: integer, anyOf: [{type: integer}]", ".anyOf[0].type Forbidden"),
        ("type: integer, x-kubernetes-validations: [{rule: self.b > 0}]", ".x-kubernetes-validations[0].rule Invalid"),
    ];
    for (property, outcome) in cases {
        let version = format!(
            "name: v1, served: true, storage: true, schema: {{openAPIV3Schema: {{type: object, properties: {{a: {{{property}}}}}}}}}"
        );
        let outcome = if outcome == "ok" {
            outcome.into()
        } else {
            format!("spec.validation.openAPIV3Schema.properties[a]{outcome}")
        };
        definition
            .check_creates(&format!("metadata: {{name: ws.a.io}}, spec: {{versions: [{{{version}}}]}} => {outcome}"));
    }
}

#[test]
fn nested_alternatives_are_each_checked_once() {
    let nested = (0..40).fold("minLength: 5".to_owned(), |inner, _| format!("anyOf: [{{{inner}}}]"));
    let found = errors(&schema(&format!("properties: {{s: {{type: string, {nested}}}}}")), "", "s: x");
    assert!(found.ends_with("spec.s Invalid"), "{found}");
}

#[test]
fn large_numbers_can_be_multiples() {
    let schema = schema("properties: {price: {type: number, multipleOf: 0.01}}");
    let verdicts = ["price: 123456789.07", "price: 123456789.075"].map(|spec| errors(&schema, "", spec));
    assert_eq!(verdicts, ["", "spec.price Invalid"]);
}
