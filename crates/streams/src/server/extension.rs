//! The routes that the hub takes over from the API server.

use futures_util::future::BoxFuture;
use http::Method;
use skeg_api::{ApiError, ApiResult, Options, Reason, Value, Verb};
use skeg_apiserver::{Access, Attributes, Extension, node_name};

use super::{Hub, metrics};
use crate::web::{self, Query, Request, Response};
use crate::{channel, drain};

#[derive(Clone, Copy)]
enum Route {
    Channel,
    Applied,
    Stream,
    Proxy,
    Metrics,
}

impl Hub {
    fn route(&self, Attributes { resource, subresource, path, .. }: &Attributes) -> Option<Route> {
        match (resource.group.as_str(), resource.version.as_str(), resource.plural.as_str(), subresource.as_str()) {
            ("", "v1", "pods", "log" | "exec" | "attach" | "portforward") => Some(Route::Stream),
            ("", "v1", "pods" | "services" | "nodes", "proxy") => Some(Route::Proxy),
            (metrics::GROUP, metrics::VERSION, "pods" | "nodes", "") if self.serves_metrics => Some(Route::Metrics),
            _ if path == channel::PATH => Some(Route::Channel),
            _ if path == drain::PATH => Some(Route::Applied),
            _ => None,
        }
    }

    async fn serve(&self, attributes: Attributes, request: Request) -> ApiResult<Response> {
        let Attributes { user, verb, resource, subresource, namespace, name, .. } = &attributes;
        let node = || node_name(user).ok_or_else(|| ApiError::new(Reason::Forbidden, "only a node may use this path"));
        let not_allowed = || {
            ApiError::new(Reason::MethodNotAllowed, "the server does not allow this method on the requested resource")
        };
        let query = Query::of(request.uri());
        match self.route(&attributes).ok_or_else(not_allowed)? {
            Route::Channel => self.accept_channel(node()?.into(), request),
            Route::Applied => {
                node()?;
                self.applied_everywhere(query.parsed("revision")?.unwrap_or(0)).await;
                Ok(web::json(&Value::object()))
            }
            Route::Stream
                if request.method() == Method::GET || request.method() == Method::POST && subresource != "log" =>
            {
                self.serve_pod(&self.client.get(namespace, name).await?, subresource, request).await
            }
            Route::Proxy => self.proxy(&resource.plural, namespace, name, request).await,
            Route::Metrics if verb == "get" || verb == "list" => {
                let (label_selector, field_selector) =
                    (query.text("labelSelector").into(), query.text("fieldSelector").into());
                let (verb, name) = if verb == "get" { (Verb::Get, name.as_str()) } else { (Verb::List, "") };
                let request = skeg_api::Request::new(verb, resource.clone(), namespace, name);
                Ok(web::json(
                    &self
                        .metrics(request.options(Options { label_selector, field_selector, ..Options::default() }))
                        .await?,
                ))
            }
            Route::Stream | Route::Metrics => Err(not_allowed()),
        }
    }
}

impl Extension for Hub {
    fn claims(&self, attributes: &Attributes) -> Option<Access> {
        self.route(attributes).map(|route| match route {
            Route::Channel | Route::Applied => Access::Authenticated,
            Route::Stream | Route::Proxy | Route::Metrics => Access::Authorized,
        })
    }

    fn handle(&self, attributes: Attributes, request: Request) -> BoxFuture<'_, ApiResult<Response>> {
        Box::pin(self.serve(attributes, request))
    }

    fn resource_lists(&self) -> Vec<Value> {
        self.serves_metrics.then(metrics::discovery).into_iter().collect()
    }
}
