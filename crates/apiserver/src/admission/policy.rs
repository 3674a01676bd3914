//! ValidatingAdmissionPolicies: CEL expressions that run in the server, once for each binding and parameter.

use std::sync::Arc;

use skeg_api::{
    ApiError, ApiResult, Object, Reason, Text, Value, View,
    admissionregistration::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
    meta::LabelSelector,
};
use skeg_cel::{Budget, Program, Type, Val};
use skeg_kinds::Environment;

use super::{
    Admission, matching,
    review::{self, Condition, Review},
};
use crate::{cache::Derived, server::Core};

type Compiled = skeg_cel::Result<Program>;

/// Each binding whose policy exists.
pub type State = Derived<Vec<(Value, Arc<Policy>)>>;

pub struct Policy {
    name: Text,
    spec: Value,
    conditions: Vec<Condition>,
    variables: Vec<Compiled>,
    /// Each with its message expression.
    validations: Vec<(Compiled, Option<Compiled>)>,
}

/// Why a policy refuses a request: a reason as a validation names it, and a message.
type Refusal = (Text, String);

fn bound_policies(core: &Core) -> Arc<Vec<(Value, Arc<Policy>)>> {
    let (policies, bindings) =
        (core.cache.of::<ValidatingAdmissionPolicy>(), core.cache.of::<ValidatingAdmissionPolicyBinding>());
    core.admission.policies.get(policies.version().max(bindings.version()), |last| {
        let bind = |binding: Value| {
            let declared =
                ValidatingAdmissionPolicy::from(policies.get("", binding["spec"]["policyName"].str())?.value.clone());
            let known = last
                .into_iter()
                .flatten()
                .find(|(_, known)| known.name == declared.name() && known.spec == *declared.spec().raw());
            Some((binding, known.map_or_else(|| Arc::new(Policy::compile(&declared)), |(_, known)| known.clone())))
        };
        bindings.in_namespace("").into_iter().filter_map(bind).collect()
    })
}

pub async fn enforce(core: &Core, admission: &Admission<'_>, object: &Value) -> ApiResult<()> {
    let is_review =
        matches!(admission.call.resource.id.group.as_str(), "authentication.k8s.io" | "authorization.k8s.io");
    let is_own = matching::is_exempt(admission) && admission.call.resource.id.plural.contains("admissionpolic");
    let is_exempt = is_review || is_own || admission.call.is_bootstrap;
    for (binding, policy) in bound_policies(core).iter().filter(|_| !is_exempt) {
        let wanted = |criteria: &Value| {
            matching::version_wanted(
                core,
                admission,
                object,
                criteria,
                &criteria["resourceRules"],
                &criteria["excludeResourceRules"],
            )
        };
        let Some(resource) =
            wanted(&binding["spec"]["matchResources"]).and_then(|_| wanted(&policy.spec["matchConstraints"]))
        else {
            continue;
        };
        let review = Box::pin(Review::new(core, admission, object, resource)).await?;
        let refusals = match Box::pin(policy.parameters(core, admission, &binding["spec"]["paramRef"])).await {
            Ok(parameters) => parameters.iter().flat_map(|parameter| policy.evaluate(&review, parameter)).collect(),
            Err(why) => Vec::from_iter(policy.failure(format!("failed to configure binding: {why}"))),
        };
        let source =
            format!("ValidatingAdmissionPolicy '{}' with binding '{}'", policy.name, binding["metadata"]["name"].str());
        for (reason, message) in refusals {
            for action in binding["spec"]["validationActions"].strs() {
                match action {
                    "Deny" => {
                        return Err(denial(admission, object, &reason, &format!("{source} denied request: {message}")));
                    }
                    "Warn" => admission.call.warn(format!("Validation failed for {source}: {message}")),
                    _ => tracing::info!(
                        "{source} failed for {} {}: {message:?}",
                        admission.call.resource.id,
                        review.request["name"]
                    ),
                }
            }
        }
    }
    Ok(())
}

fn denial(admission: &Admission, object: &Value, reason: &str, message: &str) -> ApiError {
    let reason = match reason {
        "Forbidden" => Reason::Forbidden,
        "Unauthorized" => Reason::Unauthorized,
        "RequestEntityTooLarge" => Reason::RequestEntityTooLarge,
        _ => Reason::Invalid,
    };
    let ApiError { message: whole, details, .. } = admission.forbid(object, message);
    ApiError { details, ..ApiError::new(reason, whole) }.with_cause("", "", message)
}

fn run(program: &Compiled, scope: &skeg_cel::Scope, budget: &mut Budget) -> skeg_cel::Result<Val> {
    program.as_ref().map_err(Clone::clone)?.evaluate(scope, budget)
}

impl Policy {
    fn compile(declared: &ValidatingAdmissionPolicy) -> Self {
        let spec = declared.spec().raw();
        let mut environment = Environment::new(spec);
        let conditions = review::conditions(spec, &environment);
        let variables = spec["variables"].items().iter().map(|variable| environment.declare(variable)).collect();
        let validations = spec["validations"].items().iter().map(|validation| {
            let message =
                validation["messageExpression"].as_str().map(|source| environment.compile(source, &Type::STRING));
            (environment.compile(validation["expression"].str(), &Type::BOOL), message)
        });
        Self {
            name: declared.name().into(),
            spec: spec.clone(),
            conditions,
            variables,
            validations: validations.collect(),
        }
    }

    /// A policy that cannot run refuses the request, unless it says to be ignored then.
    fn failure(&self, why: String) -> Option<Refusal> {
        (self.spec["failurePolicy"] != "Ignore").then(|| (Text::default(), why))
    }

    async fn parameters(&self, core: &Core, admission: &Admission<'_>, wanted: &Value) -> Result<Vec<Value>, String> {
        let Some(kind) = self.spec.get("paramKind").filter(|_| wanted.is_set()) else { return Ok(vec![Value::Null]) };
        let resource = core
            .resource_of_kind(kind["apiVersion"].str(), kind["kind"].str())
            .ok_or_else(|| format!("failed to find resource referenced by paramKind: {kind}"))?;
        let namespace =
            wanted["namespace"].as_str().unwrap_or(if resource.namespaced { &admission.call.namespace } else { "" });
        let found: Vec<Value> = match wanted["name"].as_str() {
            Some(name) => {
                resource.collection.get(namespace, name).map(|stored| stored.value.clone()).into_iter().collect()
            }
            None => resource
                .collection
                .in_namespace::<Value>(namespace)
                .into_iter()
                .filter(|object| {
                    LabelSelector::of(&wanted["selector"]).matches(View::of(&object["metadata"]["labels"]))
                })
                .collect(),
        };
        if found.is_empty() && wanted["parameterNotFoundAction"] == "Deny" {
            return Err("no params found for policy binding with `Deny` parameterNotFoundAction".into());
        }
        let served = core
            .present_all(&resource, found.into_iter().map(crate::cache::Stored::transient).collect())
            .await
            .map_err(|error| error.message)?;
        Ok(served.iter().map(|object| object.value.clone()).collect())
    }

    fn evaluate(&self, review: &Review, parameter: &Value) -> Vec<Refusal> {
        let (parameter, mut budget, mut variables) =
            (("params", Val::of(parameter, &Type::Dyn)), Budget::default(), Vec::new());
        match review.meets(&self.conditions, std::slice::from_ref(&parameter)) {
            Ok(true) => {}
            Ok(false) => return Vec::new(),
            Err(why) => return Vec::from_iter(self.failure(why)),
        }
        let with = |variables: &[(Val, Val)]| [parameter.clone(), ("variables", Val::Map(variables.into()))];
        for (declared, program) in self.spec["variables"].items().iter().zip(&self.variables) {
            let value = review.in_scope(&with(&variables), |scope| run(program, scope, &mut budget));
            variables.push((declared["name"].str().into(), value.unwrap_or_else(Val::Failed)));
        }
        review.in_scope(&with(&variables), |scope| {
            let check = |(declared, (program, message)): (&Value, &(Compiled, Option<Compiled>))| {
                let source = declared["expression"].str().trim();
                match run(program, scope, &mut budget) {
                    Ok(Val::Bool(true)) => None,
                    Ok(_) => {
                        let computed = message.as_ref().and_then(|message| {
                            Some(run(message, scope, &mut budget).ok()?.as_str()?.trim().to_owned())
                        });
                        let message = computed
                            .filter(|message| !message.is_empty())
                            .or(declared["message"].as_str().map(|message| message.trim().into()));
                        Some((declared["reason"].text(), message.unwrap_or(format!("failed expression: {source}"))))
                    }
                    Err(error) => self.failure(format!("expression '{source}' resulted in error: {error}")),
                }
            };
            self.spec["validations"].items().iter().zip(&self.validations).filter_map(check).collect()
        })
    }
}
