//! What a URL and a method ask for.

use std::str::FromStr;

use http::Method;
use percent_encoding::percent_decode_str;
use skeg_api::{ApiError, ApiResult, Options, Request, ResourceId, Text, Value, Verb, value};
use skeg_kinds::Fault;
use skeg_schema::{Shape, builtin};

use crate::{Attributes, errors, registry::Resource};

pub struct Target {
    /// The user is filled in later.
    pub attributes: Attributes,
    /// The name in the path, which a field selector does not stand in for.
    name: Text,
    /// Steps after the subresource, which only a proxy has.
    has_tail: bool,
    query: Vec<(Text, Text)>,
}

impl Target {
    pub fn of<B>(request: &http::Request<B>) -> Self {
        let (uri, method) = (request.uri(), request.method());
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
            .map(|(key, value)| (key.into(), value.into()));
        let attributes = Attributes::of_path(&Default::default(), &method.as_str().to_lowercase(), uri.path());
        let mut target = Self { attributes, name: Text::default(), has_tail: false, query: query.collect() };

        let steps: Vec<Text> = uri
            .path()
            .trim_matches('/')
            .splitn(10, '/')
            .map(|step| percent_decode_str(step).decode_utf8_lossy().into())
            .collect();
        let steps: Vec<&str> = steps.iter().map(Text::as_str).collect();
        match steps[..] {
            ["api", version, ref rest @ ..] if !rest.is_empty() => target.read_resource("", version, rest, method),
            ["apis", group, version, ref rest @ ..] if !rest.is_empty() && !group.is_empty() => {
                target.read_resource(group, version, rest, method)
            }
            _ => {}
        }
        target
    }

    fn read_resource(&mut self, group: &str, version: &str, steps: &[&str], method: &Method) {
        let (is_watch_path, steps) = if let ["watch", _, ..] = steps { (true, &steps[1..]) } else { (false, steps) };
        // A namespace counts as being in itself, so that a role there can grant access to it.
        let (namespace, steps) = match steps {
            ["namespaces", namespace] | ["namespaces", namespace, "status" | "finalize"] if group.is_empty() => {
                (*namespace, steps)
            }
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", steps),
        };
        let step = |at: usize| Text::from(steps.get(at).copied().unwrap_or_default());
        (self.name, self.has_tail) = (step(1), steps.len() > 3);
        let verb = match *method {
            Method::GET | Method::HEAD if is_watch_path || self.flag("watch") == Some(true) && steps.len() < 3 => {
                "watch"
            }
            Method::GET | Method::HEAD if self.name.is_empty() => "list",
            Method::GET | Method::HEAD => "get",
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE if self.name.is_empty() => "deletecollection",
            Method::DELETE => "delete",
            _ => "",
        };
        let resource = ResourceId { group: group.into(), version: version.into(), plural: step(0) };
        let path = std::mem::take(&mut self.attributes.path);
        let about = Attributes::of_object(&Default::default(), verb, &resource, namespace, &self.name);
        self.attributes = Attributes { subresource: step(2), path, ..about }.selecting(&self.text("fieldSelector"));
    }

    pub fn parameter(&self, key: &str) -> Option<&Text> {
        self.query.iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    fn text(&self, key: &str) -> Text {
        self.parameter(key).cloned().unwrap_or_default()
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.parameter(key).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn number<N: FromStr>(&self, key: &str) -> ApiResult<Option<N>> {
        let parse = |text: &Text| {
            text.parse().map_err(|_| ApiError::bad_request(format!("{key} must be a whole number, not {text:?}")))
        };
        self.parameter(key).filter(|text| !text.is_empty()).map(parse).transpose()
    }

    pub fn options(&self) -> ApiResult<Options> {
        if self.has_tail {
            return Err(errors::no_such_route());
        }
        if let Some((_, stage)) = self.query.iter().find(|(key, stage)| key == "dryRun" && stage != "All") {
            return Err(errors::bad_option(
                "CreateOptions",
                Fault::NotSupported,
                "dryRun",
                stage,
                "supported values: \"All\"",
            ));
        }
        let count = |key| Ok::<_, ApiError>(self.number::<i64>(key)?.unwrap_or_default().max(0).unsigned_abs());
        Ok(Options {
            label_selector: self.text("labelSelector"),
            field_selector: self.text("fieldSelector"),
            resource_version: self.text("resourceVersion"),
            resource_version_match: self.text("resourceVersionMatch"),
            limit: count("limit")?,
            continue_token: self.text("continue"),
            timeout_seconds: count("timeoutSeconds")?,
            allow_watch_bookmarks: self.flag("allowWatchBookmarks") == Some(true),
            send_initial_events: self.flag("sendInitialEvents"),
            dry_run: self.parameter("dryRun").is_some(),
            field_manager: self.text("fieldManager"),
            field_validation: self.text("fieldValidation"),
            force: self.flag("force"),
        })
    }

    pub fn request(&self, verb: Verb, options: Options) -> Request {
        let Attributes { resource, namespace, subresource, .. } = self.attributes.clone();
        Request { verb, resource, namespace, name: self.name.clone(), subresource, options }
    }

    /// The query as the object that admission sees, such as a `PodExecOptions`.
    pub fn connect_options(&self, resource: &Resource) -> Value {
        let kind = resource
            .subresource(&self.attributes.subresource)
            .map(|subresource| subresource.kind.clone())
            .unwrap_or_default();
        let (shape, mut options) = (builtin::kind("v1", &kind).unwrap_or(Shape::Any), Value::object());
        for (key, text) in &self.query {
            match shape.field(key).map(|field| (&field.shape, field.shape.item())) {
                Some((Shape::Bool, _)) => options.set(key, self.flag(key).filter(|is_on| *is_on)),
                Some((Shape::Str, _)) => options.set(key, self.parameter(key)),
                Some((_, Shape::Str)) => options[key.as_str()].list_mut().push(text.into()),
                Some(_) => options[key.as_str()]
                    .list_mut()
                    .extend(text.split(',').filter_map(|port| port.parse::<i64>().ok()).map(Value::from)),
                None => {}
            }
        }
        options.map_mut().extend(value!({"apiVersion": "v1", "kind": kind}).entries().clone());
        options
    }
}
