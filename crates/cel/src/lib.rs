//! The Common Expression Language, for CRD rules, admission policies and webhooks' match conditions.
//!
//! It is written here, not taken from a crate, because Kubernetes needs three things together: rules checked against a
//! schema's types, a cost charged at every step, and objects read in place.

#![forbid(unsafe_code)]

mod check;
mod eval;
pub mod formats;
mod lexer;
mod library;
mod parser;
pub mod pattern;
#[cfg(test)]
mod tests;
mod types;
mod val;

pub use eval::{Budget, Scope};
pub use types::{ObjectType, Type};
pub use val::Val;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("compilation failed: {0}")]
    Compile(String),
    #[error("{0}")]
    Eval(String),
    /// Unlike any other failure, this one is not forgiven by `||` and `&&`.
    #[error("operation cancelled: actual cost limit exceeded")]
    Cost,
}

pub type Result<T> = std::result::Result<T, Error>;

pub struct Program {
    expression: parser::Expr,
    pub output: Type,
    /// The declared variables that it reads.
    reads: Vec<skeg_api::Text>,
}

impl Program {
    pub fn compile(source: &str, variables: &[(&str, Type)]) -> Result<Self> {
        let expression = parser::parse(source).map_err(Error::Compile)?;
        let (output, reads) = check::check(&expression, variables).map_err(Error::Compile)?;
        Ok(Self { expression, output, reads })
    }

    /// As [`Program::compile`], for an expression that must give this type.
    pub fn compile_to(source: &str, variables: &[(&str, Type)], wanted: &Type) -> Result<Self> {
        let program = Self::compile(source, variables)?;
        if program.output.fits(wanted) {
            Ok(program)
        } else {
            Err(Error::Compile(format!("must evaluate to {wanted}, not {}", program.output)))
        }
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.reads.iter().any(|name| name == variable)
    }

    pub fn evaluate(&self, scope: &Scope, budget: &mut Budget) -> Result<Val> {
        eval::evaluate(&self.expression, scope, budget)
    }

    pub fn holds(&self, scope: &Scope, budget: &mut Budget) -> Result<bool> {
        match self.evaluate(scope, budget)? {
            Val::Bool(holds) => Ok(holds),
            other => Err(Error::Eval(format!("expected a bool, and got a {}", other.type_name()))),
        }
    }
}

fn fail<T>(message: impl std::fmt::Display) -> Result<T> {
    Err(Error::Eval(message.to_string()))
}
