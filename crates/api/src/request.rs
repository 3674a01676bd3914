//! The API as a trait. The server implements it in-process, and `skeg-client` over HTTPS.

use std::fmt;

use futures_util::{future::BoxFuture, stream::BoxStream};

use crate::{ApiError, Text, Value, meta::DeleteOptions};

pub type ApiResult<T> = Result<T, ApiError>;

/// An error is the last item. `Expired` means that the watcher must list again; after any other end it resumes from
/// the last revision that it saw.
pub type WatchStream = BoxStream<'static, ApiResult<WatchEvent>>;

/// Every object in a reply, a list's `items` or an event has its `apiVersion` and `kind` when it comes from the server
/// in-process. Over HTTP, upstream leaves them out of a built-in list's items.
pub trait Api: Send + Sync + 'static {
    fn call(&self, request: Request) -> BoxFuture<'_, ApiResult<Value>>;

    /// Watches what a [`Verb::List`] request would list.
    fn watch(&self, request: Request) -> BoxFuture<'_, ApiResult<WatchStream>>;

    /// The JSON at a path that names no resource, such as discovery's `/apis/apps/v1`.
    fn get_path<'a>(&'a self, path: &'a str) -> BoxFuture<'a, ApiResult<Value>>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ResourceId {
    /// Empty for the core group.
    pub group: Text,
    pub version: Text,
    pub plural: Text,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub verb: Verb,
    pub resource: ResourceId,
    /// Empty for a cluster-wide resource, and for a list across namespaces.
    pub namespace: Text,
    /// Empty for a collection, which includes creating an object, though not creating its subresource.
    pub name: Text,
    pub subresource: Text,
    pub options: Options,
}

#[derive(Clone, Debug)]
pub enum Verb {
    Get,
    List,
    Create(Value),
    Update(Value),
    Patch(PatchType, Value),
    /// Replies with the object while it lingers, and otherwise with the object or a `Status`, as upstream does.
    Delete(DeleteOptions),
    DeleteCollection(DeleteOptions),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchType {
    Json,
    Merge,
    Strategic,
    Apply,
}

/// A request's query parameters. Empty and zero mean unset.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub label_selector: Text,
    pub field_selector: Text,
    pub resource_version: Text,
    pub resource_version_match: Text,
    pub limit: u64,
    pub continue_token: Text,
    pub timeout_seconds: u64,
    pub allow_watch_bookmarks: bool,
    pub send_initial_events: Option<bool>,
    pub dry_run: bool,
    pub field_manager: Text,
    pub field_validation: Text,
    pub force: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WatchEvent {
    Added(Value),
    Modified(Value),
    Deleted(Value),
    Bookmark(Value),
}

impl ResourceId {
    pub const fn new_static(group: &'static str, version: &'static str, plural: &'static str) -> Self {
        Self { group: Text::new_static(group), version: Text::new_static(version), plural: Text::new_static(plural) }
    }

    pub fn new(api_version: &str, plural: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        Self { group: group.into(), version: version.into(), plural: plural.into() }
    }

    pub fn api_version(&self) -> Text {
        if self.group.is_empty() {
            self.version.clone()
        } else {
            smol_str::format_smolstr!("{}/{}", self.group, self.version)
        }
    }
}

/// `pods` or `deployments.apps`.
impl fmt::Display for ResourceId {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}{}{}", self.plural, if self.group.is_empty() { "" } else { "." }, self.group)
    }
}

impl Request {
    pub fn new(verb: Verb, resource: ResourceId, namespace: &str, name: &str) -> Self {
        let (namespace, name) = (namespace.into(), name.into());
        Self { verb, resource, namespace, name, subresource: Text::default(), options: Options::default() }
    }

    #[must_use]
    pub fn subresource(self, subresource: &str) -> Self {
        Self { subresource: subresource.into(), ..self }
    }

    #[must_use]
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }
}

impl PatchType {
    pub const ALL: [Self; 4] = [Self::Json, Self::Merge, Self::Strategic, Self::Apply];

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json-patch+json",
            Self::Merge => "application/merge-patch+json",
            Self::Strategic => "application/strategic-merge-patch+json",
            Self::Apply => "application/apply-patch+yaml",
        }
    }
}

impl WatchEvent {
    pub fn object(&self) -> &Value {
        let (Self::Added(object) | Self::Modified(object) | Self::Deleted(object) | Self::Bookmark(object)) = self;
        object
    }
}
