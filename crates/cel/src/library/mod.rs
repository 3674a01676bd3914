//! Operators and functions. Each module has the signatures of its functions beside their code.
//!
//! A line of signatures is names, a colon, and overloads with `|` between. A method's name starts with a dot, and its
//! receiver is the first parameter. `T` is any one type.

mod access;
mod addresses;
mod amounts;
mod conversions;
mod lists;
mod operators;
mod strings;
mod time;

use std::sync::LazyLock;

pub use addresses::{is_url, parse_cidr};
pub use amounts::Semver;
use foldhash::HashMap;
pub use lists::sort;

use crate::{Error, Result, Val, eval::Machine};

/// `None` if no overload takes the arguments.
type Outcome = Result<Option<Val>>;
type Module = fn(&mut Machine, &str, &[Val]) -> Outcome;

#[derive(Default)]
struct Function {
    signatures: Vec<&'static str>,
    modules: Vec<Module>,
}

static FUNCTIONS: LazyLock<HashMap<&str, Function>> = LazyLock::new(|| {
    let modules: [(&str, Module); 8] = [
        (operators::SIGNATURES, operators::call),
        (conversions::SIGNATURES, conversions::call),
        (strings::SIGNATURES, strings::call),
        (lists::SIGNATURES, lists::call),
        (time::SIGNATURES, time::call),
        (amounts::SIGNATURES, amounts::call),
        (addresses::SIGNATURES, addresses::call),
        (access::SIGNATURES, access::call),
    ];
    let mut functions = HashMap::<_, Function>::default();
    for (lines, module) in modules {
        for (names, overloads) in lines.lines().filter_map(|line| line.split_once(": ")) {
            for name in names.split_whitespace() {
                let function = functions.entry(name).or_default();
                function.signatures.extend(overloads.split('|'));
                function.modules.push(module);
            }
        }
    }
    functions
});

pub fn signatures(name: &str) -> Option<&'static [&'static str]> {
    FUNCTIONS.get(name).map(|function| function.signatures.as_slice())
}

pub fn call(machine: &mut Machine, name: &str, arguments: &[Val]) -> Result<Val> {
    let reads_whole =
        !matches!(name, "[]" | "[?]" | "size" | ".size" | "type" | "dyn" | ".hasValue" | ".value" | "optional.of");
    let compares_with_null = arguments.iter().any(|argument| matches!(argument, Val::Null));
    arguments.iter().filter(|_| reads_whole && !compares_with_null).try_for_each(|argument| machine.weigh(argument))?;
    for module in FUNCTIONS.get(name).into_iter().flat_map(|function| &function.modules) {
        if let Some(result) = module(machine, name, arguments)? {
            return Ok(result);
        }
    }
    let types: Vec<_> = arguments.iter().map(Val::type_name).collect();
    Err(Error::Eval(format!("no such overload: {}({})", name.trim_start_matches('.'), types.join(", "))))
}

fn or_fail<T>(found: Option<T>, message: &str) -> Result<T> {
    found.ok_or_else(|| Error::Eval(message.into()))
}
