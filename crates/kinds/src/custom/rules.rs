//! `x-kubernetes-validations`: CEL rules over a value, and over its change.

use std::sync::Arc;

use foldhash::HashMap;
use skeg_api::Value;
use skeg_cel::{Budget, Error, Program, Scope, Type, Val};

use super::{RULES, each_item, is_resource, member_schema};
use crate::{At, Fault};

/// For each schema node with rules at or below it, by its address in the schema, which never changes.
pub struct Compiled(HashMap<usize, Node>);

struct Node {
    self_type: Type,
    rules: Vec<Rule>,
}

pub struct Rule {
    declared: Value,
    program: skeg_cel::Result<Program>,
    message: Option<skeg_cel::Result<Program>>,
}

fn address(schema: &Value) -> usize {
    schema.entries().as_slice().as_ptr().addr()
}

/// The type of `self` at a schema node.
pub fn type_of(schema: &Value, is_root: bool) -> Type {
    let inner = |key: &str| Arc::new(type_of(&schema[key], false));
    match (schema["type"].str(), schema["format"].str()) {
        ("boolean", _) => Type::BOOL,
        ("integer", _) => Type::INT,
        ("number", _) => Type::DOUBLE,
        ("string", "byte") => Type::BYTES,
        ("string", "date" | "date-time") => Type::TIMESTAMP,
        ("string", "duration") => Type::DURATION,
        ("string", _) => Type::STRING,
        ("array", _) if matches!(schema[super::LIST_TYPE].str(), "set" | "map") => Type::Set(inner("items")),
        ("array", _) => Type::List(inner("items")),
        ("object", _) if schema["additionalProperties"].as_map().is_some() => Type::Map(inner("additionalProperties")),
        ("object", _) => {
            let metadata = Type::object([("name", Type::STRING), ("generateName", Type::STRING)]);
            let standard = [("apiVersion", Type::STRING), ("kind", Type::STRING), ("metadata", metadata)];
            let declared =
                schema["properties"].entries().iter().map(|(name, property)| (name.as_str(), type_of(property, false)));
            Type::object(declared.chain(standard.into_iter().filter(|_| is_resource(schema, is_root))))
        }
        _ => Type::Dyn,
    }
}

impl Rule {
    pub fn compile(declared: &Value, self_type: &Type) -> Self {
        let old_type = if declared["optionalOldSelf"].is_true() {
            Type::Optional(Arc::new(self_type.clone()))
        } else {
            self_type.clone()
        };
        let variables = [("self", self_type.clone()), ("oldSelf", old_type)];
        let message =
            declared["messageExpression"].as_str().map(|source| Program::compile_to(source, &variables, &Type::STRING));
        Self {
            program: Program::compile_to(declared["rule"].str(), &variables, &Type::BOOL),
            message,
            declared: declared.clone(),
        }
    }

    /// What does not compile, by its field.
    pub fn errors(&self) -> impl Iterator<Item = (&'static str, &Error)> {
        let programs = [("rule", Some(&self.program)), ("messageExpression", self.message.as_ref())];
        programs.into_iter().filter_map(|(field, program)| Some((field, program?.as_ref().err()?)))
    }

    pub fn is_transition(&self) -> bool {
        self.program.as_ref().is_ok_and(|program| program.reads("oldSelf"))
    }

    fn check(&self, at: At, self_type: &Type, budget: &mut Budget) -> Result<(), Error> {
        let (is_optional, has_old) = (self.declared["optionalOldSelf"].is_true(), at.old.is_set());
        if if self.is_transition() { !has_old && !is_optional } else { has_old && !at.is_changed() } {
            return Ok(());
        }
        let old = Val::of(at.old, self_type);
        let variables = [
            ("self", Val::of(at.value, self_type)),
            ("oldSelf", if is_optional { Val::optional(has_old.then_some(old)) } else { old }),
        ];
        let scope = Scope { variables: &variables, authorize: None };
        let (source, shown) = (self.declared["rule"].str().trim(), at.value.type_name().into());
        match self.program.as_ref().map_err(Error::clone).and_then(|program| program.holds(&scope, budget)) {
            Ok(true) => {}
            Ok(false) => {
                let computed = self
                    .message
                    .iter()
                    .flatten()
                    .find_map(|message| Some(message.evaluate(&scope, budget).ok()?.as_str()?.trim().to_owned()));
                let message = computed
                    .filter(|message| !message.is_empty())
                    .or(self.declared["message"].as_str().map(String::from));
                self.fail(at.holding(&shown), &message.unwrap_or(format!("failed rule: {source}")));
            }
            Err(error) => {
                at.holding(&shown).invalid(format_args!(
                    "{error} evaluating rule: {}",
                    self.declared["message"].as_str().unwrap_or(source)
                ));
                return if error == Error::Cost { Err(error) } else { Ok(()) };
            }
        }
        Ok(())
    }

    fn fail(&self, at: At, message: &str) {
        let fault = match self.declared["reason"].str() {
            "FieldValueForbidden" => Fault::Forbidden,
            "FieldValueRequired" => Fault::Required,
            "FieldValueDuplicate" => Fault::Duplicate,
            _ => Fault::Invalid,
        };
        let place = format!("{}{}", at.path, self.declared["fieldPath"].str().replace("['", "[").replace("']", "]"));
        at.renamed(place.trim_start_matches('.')).fail(fault, message);
    }
}

impl Compiled {
    pub fn new(root: &Value) -> Self {
        let mut compiled = Self(HashMap::default());
        compiled.gather(root, true);
        compiled
    }

    fn gather(&mut self, schema: &Value, is_root: bool) -> bool {
        let children = schema["properties"]
            .entries()
            .values()
            .chain(["items", "additionalProperties"].into_iter().filter_map(|key| schema.get(key)));
        let has_rules = children.filter(|child| self.gather(child, false)).count() > 0 || schema[RULES].is_set();
        if has_rules {
            let self_type = if schema[RULES].is_set() { type_of(schema, is_root) } else { Type::Dyn };
            let rules = schema[RULES].items().iter().map(|declared| Rule::compile(declared, &self_type)).collect();
            self.0.insert(address(schema), Node { self_type, rules });
        }
        has_rules
    }

    pub fn check(&self, root: At, schema: &Value) {
        if self.0.is_empty() {
            return;
        }
        // Rules rely on the types and the bounds.
        if root.has_fault(&[Fault::NotSupported, Fault::Required, Fault::TooLong, Fault::TooMany, Fault::TypeInvalid]) {
            let note = "some validation rules were not checked because the object was invalid; correct the existing errors to complete validation";
            return root.holding(&Value::Null).invalid(note);
        }
        self.walk(root, schema, &mut Some(Budget::default()));
    }

    /// The budget is gone once a rule has run out of it.
    fn walk(&self, at: At, schema: &Value, budget: &mut Option<Budget>) {
        let Some(node) = self.0.get(&address(schema)).filter(|_| at.is_set()) else { return };
        for rule in &node.rules {
            budget.take_if(|budget| rule.check(at, &node.self_type, budget).is_err());
        }
        each_item(at, schema, |item| self.walk(item, &schema["items"], budget));
        for (key, inner) in at.value.entries().keys().filter_map(|key| Some((key, member_schema(schema, key)?))) {
            self.walk(if schema["properties"].is_set() { at.member(key) } else { at.key(key) }, inner, budget);
        }
    }
}
