//! The `scale` subresource: a view of an object's replicas, the same for every kind that has them.

use skeg_api::{ApiError, ApiResult, Selector, Value, Verb, View, meta::LabelSelector, value};
use skeg_kinds::Report;

use super::{Call, Reply, write::check_identity};
use crate::{
    admission::{Admission, Operation},
    cache::Stored,
    errors,
    registry::{Resource, ScalePaths},
    server::Core,
};

impl Core {
    pub(super) async fn scale(&self, call: &Call) -> ApiResult<Reply> {
        let resource = &call.resource;
        let paths = resource.scale.as_ref().ok_or_else(errors::no_such_route)?;
        let reply = |object: &Value| Ok(Reply::object(Stored::transient(view(resource, paths, object))));
        loop {
            let current = self.current(call, Some(call.stored()?)).await?;
            if matches!(call.verb, Verb::Get) {
                return reply(&current.working);
            }
            let old_scale = view(resource, paths, &current.working);
            let mut scale = call.decode(&old_scale, &call.subresource_kind())?;
            if scale["metadata"]["resourceVersion"].is_null() {
                scale["metadata"].set("resourceVersion", &old_scale["metadata"]["resourceVersion"]);
            }
            check_identity(call, &old_scale, &mut scale)?;
            let admission = Admission::new(call, Operation::Update, &old_scale);
            self.admit_mutating(&admission, &mut scale).await?;
            let report = Report::default();
            report.root(&scale, &old_scale, "scale").field("spec.replicas").non_negative();
            report.finish().map_err(|errors| skeg_kinds::invalid("autoscaling", "Scale", &call.name, &errors))?;
            self.admit_validating(&admission, &scale).await?;

            let mut new = self.with_replicas(call, paths, &current.working, scale["spec"]["replicas"].int())?;
            let held = self.settle(call, &current.working, &mut new)?;
            if let Some(written) = self.persist(call, &current, new, held).await? {
                return reply(&written.value);
            }
        }
    }

    fn with_replicas(&self, call: &Call, paths: &ScalePaths, old: &Value, replicas: i64) -> ApiResult<Value> {
        let is_apply = call.is_apply();
        let mut new = if is_apply {
            value!({"apiVersion": old["apiVersion"], "kind": old["kind"], "metadata": {"name": call.name}})
        } else {
            old.clone()
        };
        *new.at_mut(&paths.desired) = replicas.into();
        if is_apply {
            return self.apply(call, old, &new);
        }
        self.with_writer(call, |writer| writer.update(old, &mut new));
        call.resource.conform_working(&new, old).map_err(ApiError::bad_request)
    }
}

fn view(resource: &Resource, paths: &ScalePaths, object: &Value) -> Value {
    let mut metadata = object["metadata"].clone();
    metadata.map_mut().retain(|key, _| {
        matches!(key.as_str(), "name" | "namespace" | "uid" | "resourceVersion" | "creationTimestamp")
    });
    let mut scale = value!({"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": metadata, "spec": {}, "status": {"replicas": object.at(&paths.current).int()}});
    let selector = match object.at(&paths.selector) {
        _ if paths.selector.is_empty() => String::new(),
        labels if resource.is("", "replicationcontrollers") => Selector::from_labels(View::of(labels)).to_string(),
        selector if resource.is_builtin() => Selector::from(LabelSelector::of(selector)).to_string(),
        text => text.str().into(),
    };
    scale["spec"].set("replicas", object.at(&paths.desired).as_int().filter(|replicas| *replicas != 0));
    scale["status"].set("selector", Some(selector).filter(|selector| !selector.is_empty()));
    scale
}
