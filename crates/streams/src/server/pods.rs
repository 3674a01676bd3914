//! `pods/log`, `exec`, `attach` and `portforward`: checked here, and served by the pod's node.

use skeg_api::core::{Container, Pod};
use skeg_api::{ApiError, ApiResult, Object, Reason, Time};

use super::Hub;
use super::relay::relay;
use crate::web::{self, Query, Request, Response};

impl Hub {
    pub(super) async fn serve_pod(&self, pod: &Pod, subresource: &str, request: Request) -> ApiResult<Response> {
        let (query, node, is_log) = (Query::of(request.uri()), pod.spec().node_name(), subresource == "log");
        let path = match subresource {
            "portforward" => format!("/portForward/{}/{}", pod.namespace(), pod.name()),
            _ => {
                let route =
                    if is_log { check_log_options(pod, &query).map(|()| "containerLogs")? } else { subresource };
                format!("/{route}/{}/{}/{}", pod.namespace(), pod.name(), container(pod, query.text("container"))?)
            }
        };
        if node.is_empty() && is_log {
            let mut empty = Response::new(web::full(""));
            *empty.status_mut() = http::StatusCode::NO_CONTENT;
            return Ok(empty);
        }
        relay(self.dial(host_of(pod)?).await?, &path, request).await
    }
}

pub(super) fn host_of(pod: &Pod) -> ApiResult<&str> {
    let node = Some(pod.spec().node_name()).filter(|node| !node.is_empty());
    node.ok_or_else(|| ApiError::bad_request(format_args!("pod {} does not have a host assigned", pod.name())))
}

fn container<'a>(pod: &'a Pod, named: &'a str) -> ApiResult<&'a str> {
    let names = || pod.spec().all_containers().map(Container::name);
    match (named, pod.spec().containers()) {
        ("", [only]) => Ok(only.name()),
        ("", _) => Err(ApiError::bad_request(format_args!(
            "a container name must be specified for pod {}, choose one of: [{}]",
            pod.name(),
            names().collect::<Vec<_>>().join(" ")
        ))),
        _ if names().any(|name| name == named) => Ok(named),
        _ => Err(ApiError::bad_request(format_args!("container {named} is not valid for pod {}", pod.name()))),
    }
}

fn check_log_options(pod: &Pod, query: &Query) -> ApiResult<()> {
    let invalid = |kind: &str, field: &str, problem: &str| {
        let message = format!("PodLogOptions {:?} is invalid: {field}: {problem}", pod.name());
        Err(ApiError::new(Reason::Invalid, message)
            .about("", "PodLogOptions", pod.name())
            .with_cause(kind, field, problem))
    };
    if query.parsed::<Time>("sinceTime")?.is_some() && query.parsed::<i64>("sinceSeconds")?.is_some() {
        return invalid(
            "FieldValueForbidden",
            "sinceSeconds",
            "Forbidden: at most one of `sinceTime` or `sinceSeconds` may be specified",
        );
    }
    for (field, least, rule) in [
        ("tailLines", 0, "greater than or equal to 0"),
        ("limitBytes", 1, "greater than 0"),
        ("sinceSeconds", 1, "greater than 0"),
    ] {
        if let Some(value) = query.parsed::<i64>(field)?.filter(|value| *value < least) {
            return invalid("FieldValueInvalid", field, &format!("Invalid value: {value}: must be {rule}"));
        }
    }
    Ok(())
}
