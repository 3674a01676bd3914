//! Request bodies.

use bytes::Bytes;
use http::{HeaderMap, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use skeg_api::{ApiError, ApiResult, PatchType, Reason, Text, Value, Verb, meta::DeleteOptions};
use skeg_schema::{Shape, builtin, conform, protobuf, yaml};

use super::target::Target;
use crate::{errors, pipeline, registry::Resource};

const MAX_BYTES: usize = 3 << 20;

/// A value, and a message for each key that it had twice.
type Parsed = (Value, Vec<Text>);

pub async fn read(headers: &HeaderMap, body: Incoming) -> ApiResult<Bytes> {
    let too_large =
        || ApiError::new(Reason::RequestEntityTooLarge, format!("Request entity too large: limit is {MAX_BYTES}"));
    if headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok())
        > Some(MAX_BYTES as u64)
    {
        return Err(too_large());
    }
    match Limited::new(body, MAX_BYTES).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(ApiError::bad_request(format!("cannot read the request's body: {error}"))),
    }
}

/// The write that a method and its body make.
pub fn verb(target: &Target, resource: &Resource, headers: &HeaderMap, body: Bytes) -> ApiResult<(Verb, Vec<Text>)> {
    let media_type = headers
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.to_str().ok()?.split(';').next())
        .unwrap_or_default()
        .trim();
    let is_protobuf_known = resource.is_builtin() || target.attributes.subresource == "scale";
    let with = |verb: fn(Value) -> Verb| {
        parse(media_type, &body, is_protobuf_known.then_some(&resource.shape))
            .map(|(object, duplicates)| (verb(object), duplicates))
    };
    match target.attributes.verb.as_str() {
        "create" => with(Verb::Create),
        "update" => with(Verb::Update),
        "patch" => {
            let patch_type = PatchType::ALL.into_iter().find(|known| known.media_type() == media_type);
            let patch_type = patch_type.ok_or_else(|| pipeline::unsupported_patch(&PatchType::ALL))?;
            let (patch, duplicates) =
                parse(if patch_type == PatchType::Apply { "application/yaml" } else { "" }, &body, None)?;
            Ok((Verb::Patch(patch_type, patch), duplicates))
        }
        "delete" => Ok((Verb::Delete(delete_options(target, media_type, &body)?), Vec::new())),
        "deletecollection" => Ok((Verb::DeleteCollection(delete_options(target, media_type, &body)?), Vec::new())),
        _ => Err(errors::wrong_method()),
    }
}

fn parse(media_type: &str, body: &[u8], protobuf_shape: Option<&Shape>) -> ApiResult<Parsed> {
    match (media_type, protobuf_shape) {
        ("" | "application/json", _) => {
            yaml::json_with_duplicates(body).map_err(|error| ApiError::bad_request(format!("invalid JSON: {error}")))
        }
        ("application/yaml", _) => yaml::parse_with_duplicates(body).map_err(ApiError::bad_request),
        (protobuf::MEDIA_TYPE, Some(shape)) => {
            Ok((protobuf::decode(body, shape).map_err(ApiError::bad_request)?, Vec::new()))
        }
        _ => {
            let accepted = format!(
                "application/json, application/yaml{}",
                protobuf_shape.map(|_| format!(", {}", protobuf::MEDIA_TYPE)).unwrap_or_default()
            );
            Err(ApiError::new(
                Reason::UnsupportedMediaType,
                format!("the body of the request was in an unknown format - accepted media types include: {accepted}"),
            ))
        }
    }
}

/// From the body, or from the query if there is none.
fn delete_options(target: &Target, media_type: &str, body: &[u8]) -> ApiResult<DeleteOptions> {
    let (shape, mut options) = (builtin::named("meta.v1.DeleteOptions"), Value::object());
    if body.is_empty() {
        options.set("gracePeriodSeconds", target.number::<i64>("gracePeriodSeconds")?);
        options.set("propagationPolicy", target.parameter("propagationPolicy"));
        options.set("orphanDependents", target.flag("orphanDependents"));
    } else {
        options = parse(media_type, body, Some(&shape))?.0;
    }
    Ok(conform(&options, &shape, &Value::Null)
        .map_err(|error| ApiError::bad_request(format!("invalid DeleteOptions: {error}")))?
        .value
        .into())
}
