//! Between the version that is stored and the version that a request names.

use std::{sync::Arc, time::Duration};

use skeg_api::{ApiError, ApiResult, Value, value};

use crate::{
    cache::Stored,
    registry::{Custom, Resource},
    server::Core,
};

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(30);
const OBJECTS_PER_REVIEW: usize = 500;

impl Core {
    /// A stored object, as this version of its resource serves it. Usually that is the very same.
    pub(crate) async fn present(&self, resource: &Resource, stored: Arc<Stored>) -> ApiResult<Arc<Stored>> {
        let is_same = match &resource.custom {
            Some(custom) => {
                stored.is_settled_under(custom.definition.id)
                    && stored.value["apiVersion"] == resource.api_version.as_str()
            }
            None => resource.rules.conversion.is_none(),
        };
        if is_same {
            return Ok(stored);
        }
        Box::pin(self.present_all(resource, vec![stored]))
            .await?
            .pop()
            .ok_or_else(|| ApiError::internal("conversion lost an object"))
    }

    pub(crate) async fn present_all(
        &self,
        resource: &Resource,
        objects: Vec<Arc<Stored>>,
    ) -> ApiResult<Vec<Arc<Stored>>> {
        let Some(custom) = &resource.custom else {
            let served = |stored: &Arc<Stored>| {
                resource.to_served(stored.value.clone()).map(Stored::transient).map_err(ApiError::internal)
            };
            return if resource.rules.conversion.is_some() {
                objects.iter().map(served).collect()
            } else {
                Ok(objects)
            };
        };
        let mut objects = objects.into_iter().map(|stored| settle(custom, stored)).collect::<ApiResult<Vec<_>>>()?;
        let mut foreign: Vec<_> =
            objects.iter_mut().filter(|object| object.value["apiVersion"] != resource.api_version.as_str()).collect();
        for batch in foreign.chunks_mut(OBJECTS_PER_REVIEW) {
            let converted = self
                .convert(custom, batch.iter().map(|object| object.value.clone()).collect(), &resource.api_version)
                .await?;
            batch.iter_mut().zip(converted).for_each(|(place, object)| **place = Stored::transient(object));
        }
        Ok(objects)
    }

    /// An object in the working form, at the version that is stored.
    pub(crate) async fn stored_form(&self, resource: &Resource, working: Value) -> ApiResult<Value> {
        match resource.custom.as_ref().filter(|_| resource.stored_api_version() != resource.api_version) {
            Some(custom) => Ok(Box::pin(self.convert(custom, vec![working], resource.stored_api_version()))
                .await?
                .pop()
                .unwrap_or_default()),
            None => Ok(working),
        }
    }

    /// An object in the working form of one version of a resource, as another version serves it.
    pub(crate) async fn as_served_by(&self, from: &Resource, to: &Resource, working: &Value) -> ApiResult<Value> {
        match from.custom.as_ref().filter(|_| from.id != to.id && working.is_set()) {
            Some(custom) => {
                Ok(self.convert(custom, vec![working.clone()], &to.api_version).await?.pop().unwrap_or_default())
            }
            None => to.to_served(working.clone()).map_err(ApiError::internal),
        }
    }

    async fn convert(&self, custom: &Custom, objects: Vec<Value>, api_version: &str) -> ApiResult<Vec<Value>> {
        let converted = match &custom.definition.converter {
            Some((webhook, version)) => {
                let request = value!({"uid": self.new_uid(), "desiredAPIVersion": api_version, "objects": objects});
                let review = value!({"apiVersion": format!("apiextensions.k8s.io/{version}"), "kind": "ConversionReview", "request": request});
                let outcome = webhook
                    .review(self, &review, WEBHOOK_TIMEOUT)
                    .await
                    .and_then(|response| accept(&response, &objects, api_version));
                outcome.map_err(|why| {
                    ApiError::internal(format!(
                        "conversion webhook for {}, Kind={} failed: {why}",
                        objects[0]["apiVersion"].str(),
                        objects[0]["kind"].str()
                    ))
                })?
            }
            None => objects,
        };
        let in_version = |mut object: Value| {
            object.set("apiVersion", api_version);
            conform(custom, &object)
        };
        converted.into_iter().map(in_version).collect()
    }
}

/// An object under the schema of the version that it says it has.
fn conform(custom: &Custom, object: &Value) -> ApiResult<Value> {
    match custom.definition.schemas.iter().find(|(api_version, _)| object["apiVersion"] == api_version.as_str()) {
        Some((_, schema)) => Ok(schema.conform(object, &Value::Null).map_err(ApiError::internal)?.value),
        None => Ok(object.clone()),
    }
}

/// The schema may have gained defaults or lost fields since the object was written.
fn settle(custom: &Custom, stored: Arc<Stored>) -> ApiResult<Arc<Stored>> {
    if !stored.is_settled_under(custom.definition.id) {
        let settled = conform(custom, &stored.value)?;
        if settled != stored.value {
            return Ok(Stored::transient(settled));
        }
        stored.settle_under(custom.definition.id);
    }
    Ok(stored)
}

/// Of the metadata, a webhook may change only labels and annotations.
fn accept(response: &Value, sent: &[Value], api_version: &str) -> Result<Vec<Value>, String> {
    let converted = response["convertedObjects"].items();
    if response["result"]["status"] != "Success" {
        return Err(response["result"]["message"].as_str().unwrap_or("the result is not Success").into());
    }
    if converted.len() != sent.len() {
        return Err(format!("returned {} objects, expected {}", converted.len(), sent.len()));
    }
    let restore = |(converted, sent): (&Value, &Value)| {
        if converted["apiVersion"] != api_version
            || ["kind", "metadata.name", "metadata.namespace", "metadata.uid"]
                .into_iter()
                .any(|path| converted.at(path) != sent.at(path))
        {
            return Err(format!("it did not return {} as {api_version}", sent["metadata"]["name"]));
        }
        let mut object = converted.clone();
        object.set("metadata", &sent["metadata"]);
        ["labels", "annotations"].into_iter().for_each(|key| object["metadata"].set(key, &converted["metadata"][key]));
        Ok(object)
    };
    converted.iter().zip(sent).map(restore).collect()
}
