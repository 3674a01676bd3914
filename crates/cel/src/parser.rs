use skeg_api::Text;

use crate::{
    Val,
    lexer::{self, Token},
};

const MAX_SOURCE_BYTES: usize = 100_000;
/// Of the tree, which the checker and the evaluator walk by recursion.
const MAX_DEPTH: usize = 128;
/// Loosest first, after `?:`, `||` and `&&`.
const LEVELS: [&[&str]; 3] = [&["==", "!=", "<", "<=", ">", ">=", "in"], &["+", "-"], &["*", "/", "%"]];
/// Prefixes of function names, which look like a method call on a variable.
const NAMESPACES: [&str; 6] = ["optional", "sets", "strings", "lists", "format", "ip"];

pub enum Expr {
    Literal(Val),
    Variable(Text),
    Select {
        of: Box<Expr>,
        field: Text,
        is_optional: bool,
    },
    Has(Box<Expr>, Text),
    /// An operator, a function or a method. A method's name starts with a dot, and its receiver is the first argument.
    Call(Text, Vec<Expr>),
    /// `||` if the flag is true and `&&` if it is false: one operand with that value decides.
    Junction(bool, Vec<Expr>),
    Choice(Box<[Expr; 3]>),
    /// An item whose flag is set is an optional, and is left out if it is empty.
    List(Vec<(bool, Expr)>),
    Map(Vec<(bool, Expr, Expr)>),
    Loop(Box<Loop>),
}

impl Expr {
    fn height(&self) -> usize {
        let tallest = match self {
            Self::Literal(_) | Self::Variable(_) => None,
            Self::Select { of, .. } | Self::Has(of, _) => Some(of.height()),
            Self::Call(_, operands) | Self::Junction(_, operands) => operands.iter().map(Self::height).max(),
            Self::Choice(parts) => parts.iter().map(Self::height).max(),
            Self::List(items) => items.iter().map(|(_, item)| item.height()).max(),
            Self::Map(entries) => entries.iter().map(|(_, key, value)| key.height().max(value.height())).max(),
            Self::Loop(each) => [&each.range, &each.body].into_iter().chain(&each.condition).map(Self::height).max(),
        };
        1 + tallest.unwrap_or(0)
    }
}

/// A macro such as `range.all(x, body)`.
pub struct Loop {
    pub name: Text,
    pub range: Expr,
    /// The item, or the index or key and then the item.
    pub variables: Vec<Text>,
    pub condition: Option<Expr>,
    pub body: Expr,
}

struct Parser {
    /// In reverse.
    tokens: Vec<(usize, Token)>,
    depth: usize,
}

type Parsed<T = Expr> = Result<T, String>;

pub fn parse(source: &str) -> Parsed {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!("an expression may have {MAX_SOURCE_BYTES} bytes"));
    }
    let mut parser = Parser { tokens: lexer::tokens(source)?.into_iter().rev().collect(), depth: 0 };
    let expression = parser.expression()?;
    if parser.tokens.is_empty() { Ok(expression) } else { parser.unexpected("an operator") }
}

fn within_depth(depth: usize) -> Parsed<()> {
    if depth > MAX_DEPTH { Err(format!("an expression may nest {MAX_DEPTH} levels deep")) } else { Ok(()) }
}

impl Parser {
    fn unexpected<T>(&self, wanted: &str) -> Parsed<T> {
        let place = self.tokens.last().map_or("the end".into(), |(offset, _)| format!("character {}", offset + 1));
        Err(format!("Syntax error at {place}: expected {wanted}"))
    }

    fn eat(&mut self, wanted: &str) -> bool {
        self.tokens.pop_if(|(_, token)| matches!(token, Token::Sign(sign) if *sign == wanted)).is_some()
    }

    fn expect(&mut self, wanted: &str) -> Parsed<()> {
        if self.eat(wanted) { Ok(()) } else { self.unexpected(&format!("'{wanted}'")) }
    }

    fn descend(&mut self) -> Parsed<()> {
        self.depth += 1;
        within_depth(self.depth)
    }

    fn expression(&mut self) -> Parsed {
        let depth = self.depth;
        self.descend()?;
        let mut expression = self.junction(true)?;
        if self.eat("?") {
            let then = self.junction(true)?;
            self.expect(":")?;
            expression = Expr::Choice(Box::new([expression, then, self.expression()?]));
        }
        self.depth = depth;
        // Operators that follow a bracket deepen what was in it, which counting on the way down misses.
        within_depth(expression.height())?;
        Ok(expression)
    }

    fn junction(&mut self, is_or: bool) -> Parsed {
        let operand = |parser: &mut Self| if is_or { parser.junction(false) } else { parser.binary(0) };
        let mut operands = vec![operand(self)?];
        while self.eat(if is_or { "||" } else { "&&" }) {
            operands.push(operand(self)?);
        }
        Ok(if operands.len() == 1 { operands.remove(0) } else { Expr::Junction(is_or, operands) })
    }

    fn binary(&mut self, level: usize) -> Parsed {
        let Some(signs) = LEVELS.get(level) else { return self.unary() };
        let (depth, mut left) = (self.depth, self.binary(level + 1)?);
        while let Some(sign) = signs.iter().find(|sign| self.eat(sign)) {
            self.descend()?;
            left = Expr::Call(Text::new_static(sign), vec![left, self.binary(level + 1)?]);
        }
        self.depth = depth;
        Ok(left)
    }

    fn unary(&mut self) -> Parsed {
        let depth = self.depth;
        let expression = match ["!", "-"].into_iter().find(|sign| self.eat(sign)) {
            Some(sign) => self.descend().and_then(|()| Ok(Expr::Call(Text::new_static(sign), vec![self.unary()?]))),
            None => self.member(),
        };
        self.depth = depth;
        expression
    }

    fn member(&mut self) -> Parsed {
        let mut of = self.primary()?;
        while let Some(sign) = [".", ".?", "[", "[?"].into_iter().find(|sign| self.eat(sign)) {
            self.descend()?;
            if sign.starts_with('[') {
                of = Expr::Call(format!("{sign}]").into(), vec![of, self.expression()?]);
                self.expect("]")?;
                continue;
            }
            let Some((_, Token::Name(name))) = self.tokens.pop_if(|(_, token)| matches!(token, Token::Name(_))) else {
                return self.unexpected("a field's name");
            };
            of = if sign == "." && self.eat("(") {
                method(of, &name, self.sequence(")", Self::expression)?)?
            } else {
                Expr::Select { of: Box::new(of), field: name, is_optional: sign == ".?" }
            };
        }
        Ok(of)
    }

    fn sequence<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }

    fn primary(&mut self) -> Parsed {
        let is_start = |(_, token): &mut (usize, Token)| !matches!(token, Token::Sign(sign) if !matches!(*sign, "(" | "[" | "[?" | "{"));
        match self.tokens.pop_if(is_start).map(|(_, token)| token) {
            Some(Token::Literal(value)) => Ok(Expr::Literal(value)),
            Some(Token::Name(name)) if self.eat("(") => match (name.as_str(), self.sequence(")", Self::expression)?) {
                ("has", arguments) => match <[Expr; 1]>::try_from(arguments) {
                    Ok([Expr::Select { of, field, .. }]) => Ok(Expr::Has(of, field)),
                    _ => Err("invalid argument to has() macro".into()),
                },
                (_, arguments) => Ok(Expr::Call(name, arguments)),
            },
            Some(Token::Name(name)) => Ok(Expr::Variable(name)),
            Some(Token::Sign("(")) => self.expression().and_then(|inner| self.expect(")").map(|()| inner)),
            Some(Token::Sign("{")) => {
                let entry = |parser: &mut Self| {
                    Ok((parser.eat("?"), parser.expression()?, parser.expect(":").and_then(|()| parser.expression())?))
                };
                self.sequence("}", entry).map(Expr::Map)
            }
            Some(Token::Sign(open)) => {
                let mut is_optional = open == "[?";
                self.sequence("]", |parser| {
                    Ok((std::mem::take(&mut is_optional) || parser.eat("?"), parser.expression()?))
                })
                .map(Expr::List)
            }
            None => self.unexpected("a value"),
        }
    }
}

fn method(receiver: Expr, name: &str, mut arguments: Vec<Expr>) -> Parsed {
    if let Expr::Variable(namespace) = &receiver
        && NAMESPACES.contains(&namespace.as_str())
        && crate::library::signatures(&format!("{namespace}.{name}")).is_some()
    {
        return Ok(Expr::Call(format!("{namespace}.{name}").into(), arguments));
    }
    let variable_count = match (name, arguments.len()) {
        ("all" | "exists" | "exists_one" | "existsOne" | "map" | "filter" | "sortBy" | "optMap" | "optFlatMap", 2)
        | ("map", 3) => 1,
        ("all" | "exists" | "exists_one" | "existsOne", 3)
        | ("transformList" | "transformMap" | "transformMapEntry", 3 | 4) => 2,
        _ => return Ok(Expr::Call(format!(".{name}").into(), [receiver].into_iter().chain(arguments).collect())),
    };
    let as_name = |variable| {
        if let Expr::Variable(name) = variable {
            Ok(name)
        } else {
            Err(format!("the first argument of {name}() must be a simple name"))
        }
    };
    let variables = arguments.drain(..variable_count).map(as_name).collect::<Parsed<_>>()?;
    let body = arguments.pop().ok_or("a macro needs a body")?;
    Ok(Expr::Loop(Box::new(Loop { name: name.into(), range: receiver, variables, condition: arguments.pop(), body })))
}
