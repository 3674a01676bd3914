use std::sync::Arc;

use skeg_api::{Text, Value};

use crate::{
    Error, Result, Val, fail, library,
    parser::{Expr, Loop},
    val::TYPE_NAMES,
};

/// Upstream's limits. A unit is about one step, one item of a list, or ten bytes of a string.
const COST_PER_EXPRESSION: usize = 1_000_000;
const COST_PER_OBJECT: usize = 10_000_000;

#[derive(Default)]
pub struct Scope<'a> {
    pub variables: &'a [(&'a str, Val)],
    /// Answers the question that `authorizer…check(verb)` has built, with `allowed` and `reason`.
    pub authorize: Option<&'a dyn Fn(&Value) -> Value>,
}

/// What all the expressions about one object may still cost.
pub struct Budget(usize);

pub(crate) struct Machine<'a> {
    pub scope: &'a Scope<'a>,
    locals: Vec<(Text, Val)>,
    remaining: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self(COST_PER_OBJECT)
    }
}

pub fn evaluate(expression: &Expr, scope: &Scope, budget: &mut Budget) -> Result<Val> {
    let allowance = budget.0.min(COST_PER_EXPRESSION);
    let mut machine = Machine { scope, locals: Vec::new(), remaining: allowance };
    let outcome = machine.run(expression);
    budget.0 -= allowance - machine.remaining;
    outcome
}

/// Keeps the first failure of operands that a later one may yet make irrelevant.
#[derive(Default)]
struct Verdict(Option<Error>);

impl Verdict {
    fn is(&mut self, decisive: bool, outcome: Result<bool>) -> Result<bool> {
        match outcome {
            Ok(found) => return Ok(found == decisive),
            Err(Error::Cost) => return Err(Error::Cost),
            Err(error) => self.0.get_or_insert(error),
        };
        Ok(false)
    }

    fn undecided(self, decisive: bool) -> Result<Val> {
        self.0.map_or(Ok(Val::Bool(!decisive)), Err)
    }
}

impl Machine<'_> {
    pub fn charge(&mut self, cost: usize) -> Result<()> {
        let left = self.remaining.checked_sub(cost);
        self.remaining = left.unwrap_or(0);
        left.map(drop).ok_or(Error::Cost)
    }

    /// Charges for reading all of a value. Values share parts, so this is what stops one from standing for a huge tree.
    pub fn weigh(&mut self, value: &Val) -> Result<()> {
        fn nodes(json: &Value) -> usize {
            1 + json.str().len() / 10 + json.items().iter().chain(json.entries().values()).map(nodes).sum::<usize>()
        }
        match value {
            Val::List(items) => items.iter().try_for_each(|item| self.charge(1).and_then(|()| self.weigh(item))),
            Val::Map(entries) => entries
                .iter()
                .try_for_each(|(_, item)| self.charge(1 + entries.len() / 10).and_then(|()| self.weigh(item))),
            Val::Optional(Some(inner)) => self.weigh(inner),
            Val::Json(json, _) => self.charge(nodes(json) / 10),
            other => self.charge(other.length() / 10),
        }
    }

    fn truth(&mut self, expression: &Expr) -> Result<bool> {
        if let Val::Bool(flag) = self.run(expression)? { Ok(flag) } else { fail("no such overload: expected a bool") }
    }

    fn run(&mut self, expression: &Expr) -> Result<Val> {
        self.charge(usize::from(!matches!(expression, Expr::Literal(_))))?;
        match expression {
            Expr::Literal(value) => Ok(value.clone()),
            Expr::Variable(name) => self.variable(name),
            Expr::Select { of, field, is_optional } => {
                let of = self.run(of)?;
                self.index(&of, &Val::Str(field.clone()), *is_optional)
            }
            Expr::Has(of, field) => {
                let of = self.run(of)?;
                Ok(matches!(self.index(&of, &Val::Str(field.clone()), true)?, Val::Optional(Some(_))).into())
            }
            Expr::Call(name, arguments) => self.call(name, arguments),
            Expr::Junction(decisive, operands) => {
                let mut verdict = Verdict::default();
                for operand in operands {
                    if verdict.is(*decisive, self.truth(operand))? {
                        return Ok(Val::Bool(*decisive));
                    }
                }
                verdict.undecided(*decisive)
            }
            Expr::Choice(parts) => self.truth(&parts[0]).and_then(|holds| self.run(&parts[if holds { 1 } else { 2 }])),
            Expr::List(items) => {
                items.iter().filter_map(|(is_optional, item)| self.present(*is_optional, item).transpose()).collect()
            }
            Expr::Map(entries) => {
                let entry = |(is_optional, key, value): &(bool, Expr, Expr)| {
                    Ok(Some(self.run(key)?).zip(self.present(*is_optional, value)?))
                };
                entries.iter().map(entry).filter_map(Result::transpose).collect::<Result<_>>().map(Val::Map)
            }
            Expr::Loop(inner) => self.comprehension(inner),
        }
    }

    fn present(&mut self, is_optional: bool, item: &Expr) -> Result<Option<Val>> {
        self.charge(1)?;
        Ok(match self.run(item)? {
            Val::Optional(inner) if is_optional => inner.map(Arc::unwrap_or_clone),
            value => Some(value),
        })
    }

    fn variable(&self, name: &Text) -> Result<Val> {
        let local = self.locals.iter().rfind(|(local, _)| local == name).map(|(_, value)| value);
        let known = local
            .or_else(|| self.scope.variables.iter().find(|(declared, _)| declared == name).map(|(_, value)| value))
            .cloned();
        known
            .or(TYPE_NAMES.into_iter().find(|known| known == name).map(Val::Type))
            .map_or_else(|| fail(format_args!("no such attribute: {name}")), Ok)
    }

    pub fn index(&mut self, of: &Val, key: &Val, is_optional: bool) -> Result<Val> {
        let found = match (of, key) {
            (Val::Optional(None), _) => return Ok(of.clone()),
            (Val::Optional(Some(inner)), _) => return self.index(inner, key, true),
            (_, Val::Int(at)) if of.type_name() == "list" => usize::try_from(*at).ok().and_then(|at| of.item(at)),
            (Val::Null, _) if is_optional => None,
            (Val::Map(entries), _) => self.charge(entries.len() / 10).and_then(|()| of.lookup(key))?,
            _ => of.lookup(key)?,
        };
        match (found, key) {
            (found, _) if is_optional => Ok(Val::optional(found)),
            (Some(found), _) => Ok(found),
            (None, Val::Int(at)) => fail(format_args!("index out of bounds: {at}")),
            (None, _) => fail(format_args!("no such key: {}", key.as_str().unwrap_or(key.type_name()))),
        }
    }

    fn call(&mut self, name: &str, arguments: &[Expr]) -> Result<Val> {
        if let (".orValue" | ".or", [first, fallback]) = (name, arguments) {
            return match self.run(first)? {
                Val::Optional(None) => self.run(fallback),
                Val::Optional(Some(inner)) if name == ".orValue" => Ok(Arc::unwrap_or_clone(inner)),
                other => Ok(other),
            };
        }
        let arguments = arguments.iter().map(|argument| self.run(argument)).collect::<Result<Vec<_>>>()?;
        library::call(self, name, &arguments)
    }

    fn comprehension(&mut self, inner: &Loop) -> Result<Val> {
        let (range, outer) = (self.run(&inner.range)?, self.locals.len());
        self.charge(range.length())?;
        let rounds: Vec<(Val, Val)> = match (&range, range.items(), range.entries()) {
            (Val::Optional(content), ..) => content.iter().map(|content| (Val::Null, (**content).clone())).collect(),
            (_, Some(items), _) => (0..).map(Val::Int).zip(items.iter().cloned()).collect(),
            (_, _, Some(entries)) if inner.variables.len() == 1 => {
                entries.iter().map(|(key, _)| (Val::Null, key.clone())).collect()
            }
            (_, _, Some(entries)) => entries.to_vec(),
            _ => return fail(format_args!("no such overload: {}() of a {}", inner.name, range.type_name())),
        };
        let outcome = self.iterate(inner, rounds);
        self.locals.truncate(outer);
        outcome
    }

    fn iterate(
        &mut self,
        Loop { name, variables, condition, body, .. }: &Loop,
        rounds: Vec<(Val, Val)>,
    ) -> Result<Val> {
        let (outer, mut verdict, mut kept) = (self.locals.len(), Verdict::default(), Vec::new());
        for (key, item) in rounds {
            self.locals.truncate(outer);
            self.locals.extend(variables.iter().rev().cloned().zip([item.clone(), key.clone()]));
            match name.as_str() {
                "all" | "exists" => {
                    if verdict.is(name == "exists", self.truth(body))? {
                        return Ok(Val::Bool(name == "exists"));
                    }
                }
                "filter" | "exists_one" | "existsOne" => kept.extend(self.truth(body)?.then_some((key, item))),
                "sortBy" => kept.push((self.run(body)?, item)),
                _ if condition.as_ref().map(|condition| self.truth(condition)).transpose()? == Some(false) => {}
                _ => kept.push((key, self.run(body)?)),
            }
        }
        if name == "sortBy" {
            library::sort(&mut kept, |(key, _)| key)?;
        }
        Ok(match name.as_str() {
            "all" | "exists" => verdict.undecided(name == "exists")?,
            "exists_one" | "existsOne" => Val::Bool(kept.len() == 1),
            "transformMap" => Val::Map(kept.into()),
            "transformMapEntry" => Val::Map(
                kept.iter().filter_map(|(_, entries)| entries.entries()).flat_map(|entries| entries.to_vec()).collect(),
            ),
            "optMap" => Val::optional(kept.pop().map(|(_, value)| value)),
            "optFlatMap" => kept.pop().map_or(Val::Optional(None), |(_, value)| value),
            _ => kept.into_iter().map(|(_, value)| value).collect(),
        })
    }
}
