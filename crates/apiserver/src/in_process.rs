use std::sync::Arc;

use futures_util::{StreamExt, future::BoxFuture};
use hyper::body::Incoming;
use skeg_api::{Api, ApiResult, Request, Value, Verb, WatchEvent, WatchStream};
use skeg_client::wire;

use crate::{Attributes, User, discovery, http, pipeline::Call, server::Core};

pub struct InProcess {
    pub core: Arc<Core>,
    pub user: User,
}

impl InProcess {
    fn authorized(&self, request: Request, is_watch: bool) -> ApiResult<Call> {
        self.core.authorize(&Attributes::of_request(&self.user, &request, is_watch))?;
        self.core.call(self.user.clone(), request, "skeg")
    }

    async fn over_http(&self, verb: &Verb, path: &str) -> ApiResult<Incoming> {
        let response =
            http::loopback(&self.core, &self.user, wire::encode(verb, path)?).await.map_err(wire::cut_short)?;
        if response.status().is_success() { Ok(response.into_body()) } else { Err(wire::refusal(response).await) }
    }

    /// Whether only HTTP reaches the resource.
    fn is_elsewhere(&self, request: &Request) -> bool {
        let is_listed = |list: &Value| list["groupVersion"] == request.resource.api_version().as_str();
        self.core.resource(&request.resource).is_none()
            && (self.core.aggregated_resource_lists().iter().any(is_listed)
                || self.core.extensions.read().iter().any(|extension| extension.resource_lists().iter().any(is_listed)))
    }
}

impl Api for InProcess {
    fn call(&self, request: Request) -> BoxFuture<'_, ApiResult<Value>> {
        Box::pin(async move {
            if self.is_elsewhere(&request) {
                return wire::decode(
                    &wire::read_body(Box::pin(self.over_http(&request.verb, &wire::path_of(&request))).await?).await?,
                );
            }
            self.core.catch_up().await?;
            let call = self.authorized(request, false)?;
            let reply = self.core.execute(&call).await?;
            // From skeg's own code, an unknown field is a bug.
            call.take_warnings()
                .iter()
                .filter(|warning| warning.starts_with("unknown field"))
                .for_each(|warning| tracing::warn!("{}: {warning}", call.resource.id));
            Ok(reply.into_value(&call.resource))
        })
    }

    fn watch(&self, request: Request) -> BoxFuture<'_, ApiResult<WatchStream>> {
        Box::pin(async move {
            if self.is_elsewhere(&request) {
                return Ok(wire::events(Box::pin(self.over_http(&Verb::List, &wire::watch_path_of(&request))).await?));
            }
            self.core.catch_up().await?;
            let notices = self.core.watch(&self.authorized(request, true)?).await?;
            let events = notices.map(|notice| {
                notice.map(|(event_type, stored)| match (event_type, stored.value.clone()) {
                    ("ADDED", object) => WatchEvent::Added(object),
                    ("MODIFIED", object) => WatchEvent::Modified(object),
                    ("DELETED", object) => WatchEvent::Deleted(object),
                    (_, object) => WatchEvent::Bookmark(object),
                })
            });
            Ok(events.boxed())
        })
    }

    fn get_path<'a>(&'a self, path: &'a str) -> BoxFuture<'a, ApiResult<Value>> {
        Box::pin(async move {
            self.core.authorize(&Attributes::of_path(&self.user, "get", path))?;
            match discovery::document(&self.core, path)
                .filter(|document| document["kind"] != "APIResourceList" || document["resources"].is_set())
            {
                Some(document) => Ok(document),
                None => wire::decode(&wire::read_body(self.over_http(&Verb::Get, path).await?).await?),
            }
        })
    }
}
