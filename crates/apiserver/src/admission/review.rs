//! A request as a webhook or an expression sees it.

use std::sync::Arc;

use skeg_api::{ApiError, ApiResult, ResourceId, Value, Verb, core::Namespace, value};
use skeg_cel::{Budget, Program, Scope, Type, Val};

use super::{Admission, Operation};
use crate::{
    Attributes, User,
    access::{self, tokens},
    registry::Resource,
    server::Core,
};

/// A match condition's name and its program.
pub type Condition = (Value, skeg_cel::Result<Program>);

pub struct Review<'a> {
    core: &'a Core,
    admission: &'a Admission<'a>,
    /// The version that the reviewer asked for.
    resource: Arc<Resource>,
    /// An `AdmissionRequest`.
    pub request: Value,
}

impl Operation {
    pub fn name(self) -> &'static str {
        ["CREATE", "UPDATE", "DELETE", "CONNECT"][self as usize]
    }
}

impl Admission<'_> {
    /// Whether the object is a `Scale`, a `Binding` or the like, which is the same in every version.
    fn has_foreign_kind(&self) -> bool {
        self.call
            .resource
            .subresource(&self.call.subresource)
            .is_some_and(|subresource| subresource.kind != self.call.resource.kind)
    }

    fn options(&self) -> Value {
        let (call, mut options) = (self.call, value!({"apiVersion": "meta.k8s.io/v1"}));
        match (&call.verb, self.operation) {
            (_, Operation::Connect) => return Value::Null,
            (Verb::Delete(given), _) => options.map_mut().extend(given.raw().entries().clone()),
            _ => options.set("fieldManager", Some(&call.options.field_manager).filter(|manager| !manager.is_empty())),
        }
        options.set("kind", ["CreateOptions", "UpdateOptions", "DeleteOptions"][self.operation as usize]);
        options.set("dryRun", call.is_dry_run().then(|| value!(["All"])));
        options
    }
}

impl<'a> Review<'a> {
    pub async fn new(
        core: &'a Core,
        admission: &'a Admission<'a>,
        object: &Value,
        resource: Arc<Resource>,
    ) -> ApiResult<Self> {
        let call = admission.call;
        let in_version = async |side: &Value| {
            if admission.has_foreign_kind() {
                Ok(side.clone())
            } else {
                core.as_served_by(&call.resource, &resource, side).await
            }
        };
        let route = |resource: &Resource| value!({"group": resource.id.group, "version": resource.id.version, "resource": resource.id.plural});
        let kind = |resource: &Resource| {
            let (api_version, kind) = resource
                .subresource(&call.subresource)
                .map_or((&resource.api_version, &resource.kind), |own| (&own.api_version, &own.kind));
            let id = ResourceId::new(api_version, "");
            value!({"group": id.group, "version": id.version, "kind": kind})
        };
        let mut request = value!({
            "kind": kind(&resource), "resource": route(&resource), "requestKind": kind(&call.resource), "requestResource": route(&call.resource),
            "operation": admission.operation.name(), "userInfo": call.user, "dryRun": call.is_dry_run(), "options": admission.options(),
        });
        request
            .map_mut()
            .extend([("object", in_version(object).await?), ("oldObject", in_version(admission.old).await?)]);
        let name = if call.name.is_empty() { object["metadata"]["name"].text() } else { call.name.clone() };
        let namespace = if call.resource.is("", "namespaces") { &name } else { &call.namespace };
        for (key, text) in [
            ("name", &name),
            ("namespace", namespace),
            ("subResource", &call.subresource),
            ("requestSubResource", &call.subresource),
        ] {
            request.set(key, Some(text).filter(|text| !text.is_empty()));
        }
        Ok(Self { core, admission, resource, request })
    }

    /// The object as a webhook patched it, back in the working form.
    pub async fn take_back(&self, patched: &Value) -> ApiResult<Value> {
        let (own, sent) = (&self.admission.call.resource, &self.request["object"]);
        if ["apiVersion", "kind", "metadata.namespace"].into_iter().any(|path| patched.at(path) != sent.at(path))
            || skeg_schema::exceeds_nesting(patched)
        {
            return Err(ApiError::internal(
                "a mutating webhook changed the object's kind or namespace, or nested it too deeply",
            ));
        }
        if self.admission.has_foreign_kind() {
            let shape = skeg_schema::builtin::kind(sent["apiVersion"].str(), sent["kind"].str())
                .unwrap_or(skeg_schema::Shape::Any);
            return Ok(skeg_schema::conform(patched, &shape, sent).map_err(ApiError::internal)?.value);
        }
        let working = self
            .resource
            .conform(patched, sent)
            .and_then(|conformed| self.resource.to_working(conformed.value))
            .map_err(ApiError::internal)?;
        if own.is_builtin() { Ok(working) } else { self.core.as_served_by(&self.resource, own, &working).await }
    }

    /// Runs `evaluate` with what an expression may refer to. `more` is a policy's `params` and `variables`.
    pub fn in_scope<T>(&self, more: &[(&'static str, Val)], evaluate: impl FnOnce(&Scope) -> T) -> T {
        let call = self.admission.call;
        let namespace = self.core.cache.get::<Namespace>("", &call.namespace).map(Value::from).unwrap_or_default();
        let own = value!({"group": call.resource.id.group, "resource": call.resource.id.plural, "subresource": call.subresource, "namespace": call.namespace, "name": self.request["name"]});
        let objects = [
            ("object", &self.request["object"]),
            ("oldObject", &self.request["oldObject"]),
            ("request", &self.request),
            ("namespaceObject", &namespace),
        ];
        let objects = objects.into_iter().map(|(name, object)| (name, Val::of(object, &Type::Dyn)));
        let variables: Vec<_> = objects
            .chain([("authorizer", Val::Authorizer(value!({"request": own})))])
            .chain(more.iter().cloned())
            .collect();
        evaluate(&Scope { variables: &variables, authorize: Some(&|question| self.answer(&call.user, question)) })
    }

    fn answer(&self, user: &User, question: &Value) -> Value {
        let account = question.get("serviceAccount").map(|account| {
            let (namespace, name) = (account["namespace"].str(), account["name"].str());
            access::user(
                &format!("system:serviceaccount:{namespace}:{name}"),
                &tokens::service_account_groups(namespace).each_ref().map(String::as_str),
            )
        });
        let resource =
            ResourceId { group: question["group"].text(), version: "*".into(), plural: question["resource"].text() };
        let about = Attributes::of_object(
            account.as_ref().unwrap_or(user),
            question["verb"].str(),
            &resource,
            question["namespace"].str(),
            question["name"].str(),
        );
        let (subresource, field_selector) = (question["subresource"].text(), question["fieldSelector"].text());
        let grant =
            self.core.grant(&Attributes { subresource, field_selector, path: question["path"].str().into(), ..about });
        value!({"allowed": grant.is_some(), "reason": grant.map(|grant| grant.to_string())})
    }

    /// Whether every condition holds. One that is false outweighs one that fails.
    pub fn meets(&self, conditions: &[Condition], more: &[(&'static str, Val)]) -> Result<bool, String> {
        if conditions.is_empty() {
            return Ok(true);
        }
        let outcomes: Vec<_> = self.in_scope(more, |scope| {
            let mut budget = Budget::default();
            let holds = |(name, program): &Condition| {
                program
                    .as_ref()
                    .map_err(Clone::clone)
                    .and_then(|program| program.holds(scope, &mut budget))
                    .map_err(|error| format!("match condition {name} resulted in error: {error}"))
            };
            conditions.iter().map(holds).collect()
        });
        if outcomes.contains(&Ok(false)) {
            Ok(false)
        } else {
            outcomes.into_iter().find(Result::is_err).unwrap_or(Ok(true))
        }
    }
}

pub fn conditions(declared: &Value, environment: &skeg_kinds::Environment) -> Vec<Condition> {
    declared["matchConditions"]
        .items()
        .iter()
        .map(|condition| (condition["name"].clone(), environment.compile(condition["expression"].str(), &Type::BOOL)))
        .collect()
}
