//! The pipeline's rules, through the in-process client. HTTP is tested end to end, in the `skeg` crate.

mod access;
mod admission;
mod reads;
mod writes;

use std::sync::Arc;

use skeg_api::{Api, ApiResult, Options, PatchType, Request, ResourceId, Value, Verb};
use skeg_schema::yaml;

use crate::{Config, Server, user};

const POD: &str = "spec: {containers: [{name: app, image: i}]}";

/// One user's view of a server. Objects are named as `API_VERSION/PLURAL[/NAME[/SUBRESOURCE]]`, in `default`.
struct Session {
    server: Server,
    api: Arc<dyn Api>,
    options: Options,
}

fn flow(fields: &str) -> Value {
    yaml::parse(format!("{{{fields}}}").as_bytes()).unwrap()
}

async fn start() -> Session {
    let session = start_with(Config::default()).await;
    session.create("v1/serviceaccounts/default", "").await.unwrap();
    session
}

async fn start_with(config: Config) -> Session {
    let server = Server::start(config).await.unwrap();
    Session { api: server.client(user("admin", &["system:masters"])), server, options: Options::default() }
}

impl Session {
    fn as_user(&self, name: &str, groups: &[&str]) -> Self {
        Self { server: self.server.clone(), api: self.server.client(user(name, groups)), options: Options::default() }
    }

    fn with(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut options = self.options.clone();
        change(&mut options);
        Self { server: self.server.clone(), api: self.api.clone(), options }
    }

    fn request(&self, verb: Verb, path: &str) -> Request {
        let steps: Vec<_> = path.split('/').collect();
        let (api_version, rest) = steps.split_at(if steps[0] == "v1" { 1 } else { 2 });
        let (id, step) =
            (ResourceId::new(&api_version.join("/"), rest[0]), |at| rest.get(at).copied().unwrap_or_default());
        let namespace =
            if self.server.core().resource(&id).is_none_or(|resource| resource.namespaced) { "default" } else { "" };
        Request::new(verb, id, namespace, step(1)).subresource(step(2)).options(self.options.clone())
    }

    async fn send(&self, verb: Verb, path: &str) -> ApiResult<Value> {
        self.api.call(self.request(verb, path)).await
    }

    fn object(&self, path: &str, fields: &str) -> Value {
        let (request, mut object) = (self.request(Verb::Get, path), flow(fields));
        if let Some(resource) =
            self.server.core().resource(&request.resource).filter(|_| request.subresource.is_empty())
        {
            object.map_mut().extend([("apiVersion", &resource.api_version), ("kind", &resource.kind)]);
        }
        object["metadata"].set("name", Some(request.name).filter(|name| !name.is_empty()));
        object
    }

    async fn create(&self, path: &str, fields: &str) -> ApiResult<Value> {
        let mut request = self.request(Verb::Create(self.object(path, fields)), path);
        if request.subresource.is_empty() {
            request.name = Default::default();
        }
        self.api.call(request).await
    }

    async fn get(&self, path: &str) -> ApiResult<Value> {
        self.send(Verb::Get, path).await
    }

    async fn patch(&self, path: &str, fields: &str) -> ApiResult<Value> {
        self.send(Verb::Patch(PatchType::Merge, flow(fields)), path).await
    }

    async fn apply(&self, manager: &str, path: &str, fields: &str) -> ApiResult<Value> {
        self.with(|options| options.field_manager = manager.into())
            .send(Verb::Patch(PatchType::Apply, self.object(path, fields)), path)
            .await
    }

    async fn delete(&self, path: &str, options: &str) -> ApiResult<Value> {
        self.send(Verb::Delete(flow(options).into()), path).await
    }
}

/// The HTTP status of an outcome.
fn code(outcome: ApiResult<Value>) -> u16 {
    outcome.map_or_else(|error| error.code, |_| 200)
}

#[track_caller]
fn assert_refused(outcome: ApiResult<Value>, code: u16, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.code == code && error.message.contains(words), "{} {error}", error.code);
}
