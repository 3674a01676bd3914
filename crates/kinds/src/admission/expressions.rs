//! What the expressions of policies and of webhooks' match conditions may refer to.

use skeg_api::Value;
use skeg_cel::{Program, Result, Type};

/// Compiles the expressions of one policy or webhook, each seeing the variables declared before it.
pub struct Environment {
    has_params: bool,
    variables: Vec<(String, Type)>,
}

impl Environment {
    /// `spec` is a policy's, or null for a webhook.
    pub fn new(spec: &Value) -> Self {
        Self { has_params: spec["paramKind"].is_set(), variables: Vec::new() }
    }

    pub fn compile(&self, source: &str, wanted: &Type) -> Result<Program> {
        let variables = Type::object(self.variables.iter().map(|(name, declared)| (name.as_str(), declared.clone())));
        let objects = ["object", "oldObject", "request", "namespaceObject"]
            .into_iter()
            .chain(self.has_params.then_some("params"));
        let declared: Vec<_> = objects
            .map(|name| (name, Type::Dyn))
            .chain([("authorizer", Type::AUTHORIZER), ("variables", variables)])
            .collect();
        Program::compile_to(source, &declared, wanted)
    }

    /// Compiles an entry of `spec.variables`.
    pub fn declare(&mut self, variable: &Value) -> Result<Program> {
        let program = self.compile(variable["expression"].str(), &Type::Dyn);
        self.variables.push((
            variable["name"].str().into(),
            program.as_ref().map_or(Type::Dyn, |program| program.output.clone()),
        ));
        program
    }

    pub(crate) fn check(&self, at: crate::At, wanted: &Type) {
        if let Some(error) = at.value.as_str().and_then(|source| self.compile(source, wanted).err()) {
            at.invalid(error);
        }
    }
}
