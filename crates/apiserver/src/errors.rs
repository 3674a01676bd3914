//! Errors about one object, in the words that clients match on.

use std::fmt::Display;

use skeg_api::{ApiError, Reason, ResourceId, Value};
use skeg_kinds::{Fault, FieldError};

fn about(reason: Reason, resource: &ResourceId, name: &str, message: String) -> ApiError {
    ApiError::new(reason, message).about(&resource.group, &resource.plural, name)
}

pub fn not_found(resource: &ResourceId, name: &str) -> ApiError {
    about(Reason::NotFound, resource, name, format!("{resource} {name:?} not found"))
}

pub fn already_exists(resource: &ResourceId, name: &str, is_terminating: bool) -> ApiError {
    let prefix = if is_terminating { "object is being deleted: " } else { "" };
    about(Reason::AlreadyExists, resource, name, format!("{prefix}{resource} {name:?} already exists"))
}

pub fn conflict(resource: &ResourceId, name: &str, why: impl Display) -> ApiError {
    about(Reason::Conflict, resource, name, format!("Operation cannot be fulfilled on {resource} {name:?}: {why}"))
}

pub fn stale(resource: &ResourceId, name: &str) -> ApiError {
    conflict(
        resource,
        name,
        "the object has been modified; please apply your changes to the latest version and try again",
    )
}

pub fn forbidden(resource: &ResourceId, name: &str, why: impl Display) -> ApiError {
    let subject = if name.is_empty() { resource.to_string() } else { format!("{resource} {name:?}") };
    about(Reason::Forbidden, resource, name, format!("{subject} is forbidden: {why}"))
}

pub fn no_such_route() -> ApiError {
    ApiError::new(Reason::NotFound, "the server could not find the requested resource")
}

pub fn wrong_method() -> ApiError {
    ApiError::new(Reason::MethodNotAllowed, "the server does not allow this method on the requested resource")
}

/// A query parameter or a `DeleteOptions` field that is wrong. `kind` is such as `ListOptions`.
pub fn bad_option(kind: &str, fault: Fault, field: &str, value: impl Into<Value>, detail: &str) -> ApiError {
    skeg_kinds::invalid("meta.k8s.io", kind, "", &[FieldError::new(fault, field, &value.into(), detail)])
}

/// Upstream gives some mistakes of the client's as a 500 with no reason, and clients expect that.
pub fn unclassified(message: impl Display) -> ApiError {
    ApiError { reason: Default::default(), ..ApiError::new(Reason::InternalError, message) }
}
