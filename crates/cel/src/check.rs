//! Refuses an expression that could never evaluate: an unknown name or field, or arguments that no overload takes.

use std::sync::Arc;

use skeg_api::Text;

use crate::{
    Type, library,
    parser::{Expr, Loop},
    val::TYPE_NAMES,
};

type Checked<T = Type> = Result<T, String>;

struct Checker<'a> {
    declared: &'a [(&'a str, Type)],
    locals: Vec<(Text, Type)>,
    reads: Vec<Text>,
}

/// The expression's type, and the declared variables that it reads.
pub fn check(expression: &Expr, declared: &[(&str, Type)]) -> Checked<(Type, Vec<Text>)> {
    let mut checker = Checker { declared, locals: Vec::new(), reads: Vec::new() };
    Ok((checker.check(expression)?, checker.reads))
}

fn optional(inner: Type) -> Type {
    Type::Optional(Arc::new(inner))
}

fn common(types: Vec<Type>) -> Arc<Type> {
    Arc::new(types.first().filter(|first| types.iter().all(|other| other == *first)).cloned().unwrap_or(Type::Dyn))
}

impl Checker<'_> {
    fn check(&mut self, expression: &Expr) -> Checked {
        match expression {
            Expr::Literal(value) => Ok(Type::Named(value.type_name())),
            Expr::Variable(name) => self.variable(name),
            Expr::Select { of, field, is_optional } => select(&self.check(of)?, field, *is_optional),
            Expr::Has(of, field) => select(&self.check(of)?, field, false).map(|_| Type::BOOL),
            Expr::Call(name, arguments) => {
                call(name, &arguments.iter().map(|argument| self.check(argument)).collect::<Checked<Vec<_>>>()?)
            }
            Expr::Junction(_, operands) => {
                operands.iter().try_for_each(|operand| self.condition(operand)).map(|()| Type::BOOL)
            }
            Expr::Choice(parts) => {
                self.condition(&parts[0])?;
                match (self.check(&parts[1])?, self.check(&parts[2])?) {
                    (then, otherwise) if then == otherwise => Ok(then),
                    (then, otherwise) if then.fits(&otherwise) => Ok(Type::Dyn),
                    (then, otherwise) => Err(format!("the branches of '?:' are a {then} and a {otherwise}")),
                }
            }
            Expr::List(items) => Ok(Type::List(common(
                items.iter().map(|(is_optional, item)| self.item(*is_optional, item)).collect::<Checked<_>>()?,
            ))),
            Expr::Map(entries) => {
                let values = entries
                    .iter()
                    .map(|(is_optional, key, value)| self.check(key).and_then(|_| self.item(*is_optional, value)));
                Ok(Type::Map(common(values.collect::<Checked<_>>()?)))
            }
            Expr::Loop(inner) => self.comprehension(inner),
        }
    }

    fn item(&mut self, is_optional: bool, item: &Expr) -> Checked {
        self.check(item).map(|found| if is_optional { found.inner().clone() } else { found })
    }

    fn condition(&mut self, expression: &Expr) -> Checked<()> {
        let found = self.check(expression)?;
        if found.fits(&Type::BOOL) { Ok(()) } else { Err(format!("expected type 'bool' but found '{found}'")) }
    }

    fn variable(&mut self, name: &Text) -> Checked {
        if let Some((_, found)) = self.locals.iter().rfind(|(local, _)| local == name) {
            return Ok(found.clone());
        }
        match self.declared.iter().find(|(declared, _)| declared == name) {
            Some((_, found)) => {
                self.reads.push(name.clone());
                Ok(found.clone())
            }
            None if TYPE_NAMES.contains(&name.as_str()) => Ok(Type::Named("type")),
            None => Err(format!("undeclared reference to '{name}'")),
        }
    }

    fn comprehension(&mut self, Loop { name, range, variables, condition, body }: &Loop) -> Checked {
        let (range, outer) = (self.check(range)?, self.locals.len());
        let item = range.inner().clone();
        let bound = match (&range, variables.len()) {
            (Type::Named(_) | Type::Object(_), _) => return Err(format!("a {range} cannot be the range of {name}()")),
            (Type::Map(_), 1) => vec![Type::Dyn],
            (_, 1) => vec![item],
            _ => vec![if range.is_list() { Type::INT } else { Type::Dyn }, item],
        };
        self.locals.extend(variables.iter().cloned().zip(bound.iter().cloned()));
        condition.iter().try_for_each(|condition| self.condition(condition))?;
        let result = match name.as_str() {
            "map" | "transformList" => Type::List(Arc::new(self.check(body)?)),
            "transformMap" => Type::Map(Arc::new(self.check(body)?)),
            "transformMapEntry" | "optFlatMap" => self.check(body)?,
            "optMap" => optional(self.check(body)?),
            "sortBy" => self.check(body).map(|_| range)?,
            "filter" => self.condition(body).map(|()| Type::List(common(bound)))?,
            _ => self.condition(body).map(|()| Type::BOOL)?,
        };
        self.locals.truncate(outer);
        Ok(result)
    }
}

fn select(of: &Type, field: &str, is_optional: bool) -> Checked {
    let found = match of {
        Type::Optional(inner) => return select(inner, field, true),
        Type::Object(object) => object.0.get(field).ok_or_else(|| format!("undefined field '{field}'"))?.1.clone(),
        Type::Dyn | Type::Map(_) => of.inner().clone(),
        Type::Named("authorizer") if field == "requestResource" => Type::AUTHORIZER,
        _ => return Err(format!("type '{of}' does not support field selection")),
    };
    Ok(if is_optional { optional(found) } else { found })
}

fn call(name: &str, arguments: &[Type]) -> Checked {
    let signatures = library::signatures(name)
        .ok_or_else(|| format!("undeclared reference to '{}'", name.trim_start_matches('.')))?;
    let results: Vec<_> = signatures.iter().filter_map(|signature| apply(signature, arguments)).collect();
    if results.is_empty() {
        let shown: Vec<_> = arguments.iter().map(Type::to_string).collect();
        return Err(format!(
            "found no matching overload for '{}' applied to '({})'",
            name.trim_start_matches('.'),
            shown.join(", ")
        ));
    }
    Ok((*common(results)).clone())
}

/// The result of a signature, such as `list<T> int -> T`, if it takes these arguments.
fn apply(signature: &'static str, arguments: &[Type]) -> Option<Type> {
    let (parameters, result) = signature.split_once("->")?;
    let mut generic = None;
    let takes = parameters.split_whitespace().count() == arguments.len()
        && parameters
            .split_whitespace()
            .zip(arguments)
            .all(|(parameter, argument)| matches(parameter, argument, &mut generic));
    takes.then(|| read(result.trim(), &generic.unwrap_or(Type::Dyn)))
}

fn matches(parameter: &'static str, argument: &Type, generic: &mut Option<Type>) -> bool {
    match (parameter.strip_suffix('>').and_then(|open| open.split_once('<')), parameter) {
        (Some((_, inner)), _) => {
            read(parameter, &Type::Dyn).fits(argument) && matches(inner, argument.inner(), generic)
        }
        (_, "T") => generic.get_or_insert_with(|| argument.clone()).fits(argument),
        (_, "number") => matches!(argument, Type::Dyn | Type::Named("int" | "uint" | "double")),
        _ => read(parameter, &Type::Dyn).fits(argument),
    }
}

fn read(name: &'static str, generic: &Type) -> Type {
    match (name.strip_suffix('>').and_then(|open| open.split_once('<')), name) {
        (Some(("list", inner)), _) => Type::List(Arc::new(read(inner, generic))),
        (Some(("map", inner)), _) => Type::Map(Arc::new(read(inner, generic))),
        (Some((_, inner)), _) => optional(read(inner, generic)),
        (_, "T") => generic.clone(),
        (_, "dyn") => Type::Dyn,
        _ => Type::Named(name),
    }
}
