//! Admission webhooks: the mutating ones in turn, and the validating ones all at once.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use skeg_api::{
    ApiError, ApiResult, Element, Resource, Value,
    admissionregistration::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    value,
};
use skeg_kinds::Environment;

use super::{
    Admission, matching,
    review::{self, Condition, Review},
};
use crate::{
    cache::Derived,
    remote::{self, Remote},
    server::Core,
};

#[derive(Default)]
pub struct State {
    mutating: Derived<Vec<Arc<Webhook>>>,
    validating: Derived<Vec<Arc<Webhook>>>,
}

struct Webhook {
    declared: Value,
    remote: Remote,
    conditions: Vec<Condition>,
}

/// In the order of their configurations' names.
fn configured<Configuration: Resource>(core: &Core, derived: &Derived<Vec<Arc<Webhook>>>) -> Arc<Vec<Arc<Webhook>>> {
    let configurations = core.cache.of::<Configuration>();
    derived.get(configurations.version(), |last| {
        let compile = |declared: &Value| {
            let known = last.into_iter().flatten().find(|known| known.declared == *declared).cloned();
            known.unwrap_or_else(|| {
                let conditions = review::conditions(declared, &Environment::new(&Value::Null));
                Arc::new(Webhook {
                    declared: declared.clone(),
                    remote: Remote::webhook(&declared["clientConfig"]),
                    conditions,
                })
            })
        };
        configurations
            .in_namespace::<Value>("")
            .iter()
            .flat_map(|configuration| configuration["webhooks"].items())
            .map(compile)
            .collect()
    })
}

pub async fn mutate(core: &Core, admission: &Admission<'_>, object: &mut Value) -> ApiResult<()> {
    let webhooks = configured::<MutatingWebhookConfiguration>(core, &core.admission.webhooks.mutating);
    if webhooks.is_empty() || matching::is_exempt(admission) {
        return Ok(());
    }
    Box::pin(async {
        let (before, mut called) = (object.clone(), Vec::new());
        for webhook in webhooks.iter() {
            if webhook.mutate(core, admission, object).await? {
                called.push((webhook, object.clone()));
            }
        }
        // What one added may need what another gives, such as a sidecar its token.
        if *object != before {
            core.mutate_builtin(admission, object)?;
        }
        for (webhook, left) in called {
            if webhook.declared["reinvocationPolicy"] == "IfNeeded" && *object != left {
                webhook.mutate(core, admission, object).await?;
            }
        }
        Ok(())
    })
    .await
}

pub async fn validate(core: &Core, admission: &Admission<'_>, object: &Value) -> ApiResult<()> {
    let webhooks = configured::<ValidatingWebhookConfiguration>(core, &core.admission.webhooks.validating);
    if !webhooks.is_empty() && !matching::is_exempt(admission) {
        try_join_all(webhooks.iter().map(|webhook| webhook.consult(core, admission, object))).await?;
    }
    Ok(())
}

impl Webhook {
    /// Gives whether it was called.
    async fn mutate(&self, core: &Core, admission: &Admission<'_>, object: &mut Value) -> ApiResult<bool> {
        let Some((review, response)) = self.consult(core, admission, object).await? else { return Ok(false) };
        let unusable = |why: &dyn std::fmt::Display| {
            ApiError::internal(format!(
                "admission webhook {} sent a patch that does not apply: {why}",
                self.declared["name"]
            ))
        };
        let patch =
            Vec::<u8>::read(&response["patch"]).filter(|patch| !patch.is_empty()).map(|patch| Value::from_json(&patch));
        if let Some(patch) = patch.transpose().map_err(|error| unusable(&error))?.filter(|patch| !patch.is_zero()) {
            let mut patched = review.request["object"].clone();
            skeg_schema::patch::json(&mut patched, &patch).map_err(|error| unusable(&error))?;
            *object = review.take_back(&patched).await?;
        }
        Ok(true)
    }

    /// Calls it if it matches, and gives its response if that allows the request.
    async fn consult<'a>(
        &self,
        core: &'a Core,
        admission: &'a Admission<'a>,
        object: &Value,
    ) -> ApiResult<Option<(Review<'a>, Value)>> {
        let (declared, name) = (&self.declared, &self.declared["name"]);
        let rules = declared.get("rules");
        let Some(resource) =
            rules.and_then(|rules| matching::version_wanted(core, admission, object, declared, rules, &Value::Null))
        else {
            return Ok(None);
        };
        let review = Review::new(core, admission, object, resource).await?;
        let may_fail = declared["failurePolicy"] == "Ignore";
        match review.meets(&self.conditions, &[]) {
            Ok(true) => {}
            Err(why) if !may_fail => return Err(admission.forbid(object, why)),
            _ => return Ok(None),
        }

        let mut request = review.request.clone();
        request.set("uid", core.new_uid());
        let api_version = format!("admission.k8s.io/{}", remote::review_version(&declared["admissionReviewVersions"]));
        let (body, limit) = (
            value!({"apiVersion": api_version, "kind": "AdmissionReview", "request": request}),
            declared["timeoutSeconds"].int(),
        );
        let response = match self.remote.review(core, &body, Duration::from_secs(limit.unsigned_abs())).await {
            Ok(response) => response,
            Err(why) if may_fail => {
                tracing::warn!("failed calling webhook {name}, which may fail: {why}");
                return Ok(None);
            }
            Err(why) => return Err(ApiError::internal(format!("failed calling webhook {name}: {why}"))),
        };
        response["warnings"].strs().for_each(|warning| admission.call.warn(warning));
        if response["allowed"].is_true() {
            Ok(Some((review, response)))
        } else {
            Err(denial(name, &response["status"]))
        }
    }
}

fn denial(name: &Value, status: &Value) -> ApiError {
    let explanation = status.get("message").or(status.get("reason")).filter(|why| !why.is_zero());
    let explanation = explanation.map_or(" without explanation".into(), |why| format!(": {}", why.str()));
    let code = u16::try_from(status["code"].int()).ok().filter(|code| (400..600).contains(code)).unwrap_or(400);
    ApiError {
        code,
        message: format!("admission webhook {name} denied the request{explanation}"),
        ..ApiError::from_status(status)
    }
}
