//! `authorizer.group('apps').resource('deployments').check('create').allowed()`

use skeg_api::value;

use super::{Outcome, or_fail};
use crate::{Val, Val::*, eval::Machine};

/// So that an expression asks at most twice, as upstream allows.
const CHECK_COST: usize = 350_000;

pub const SIGNATURES: &str = "
    .path .group .resource .subresource .namespace .name .fieldSelector .labelSelector .check: authorizer string -> authorizer
    .serviceAccount: authorizer string string -> authorizer
    .allowed .errored: authorizer -> bool
    .reason .error: authorizer -> string";

pub fn call(machine: &mut Machine, name: &str, arguments: &[Val]) -> Outcome {
    let [Authorizer(question), rest @ ..] = arguments else { return Ok(None) };
    let (mut question, key) = (question.clone(), &name[1..]);
    match (key, rest) {
        ("allowed" | "errored", []) => return Ok(Some(Bool(question[key].is_true()))),
        (_, []) => return Ok(Some(Str(question[key].text()))),
        ("check", [Str(verb)]) => {
            machine.charge(CHECK_COST)?;
            question.set("verb", verb);
            question = or_fail(machine.scope.authorize, "there is no authorizer here")?(&question);
        }
        (_, [Str(namespace), Str(account)]) => question.set(key, value!({"namespace": namespace, "name": account})),
        (_, [Str(text)]) => question.set(key, text),
        _ => return Ok(None),
    }
    Ok(Some(Authorizer(question)))
}
