use std::sync::Arc;

use skeg_api::{Api, ApiResult, Options, PatchType, Reason, Request, Resource, Value, Verb, meta::DeleteOptions};

/// Typed verbs. A namespace is empty for a cluster-wide kind.
#[derive(Clone)]
pub struct Client(Arc<dyn Api>);

impl Client {
    pub fn new(api: Arc<dyn Api>) -> Self {
        Self(api)
    }

    pub fn api(&self) -> &Arc<dyn Api> {
        &self.0
    }

    pub async fn call(&self, request: Request) -> ApiResult<Value> {
        self.0.call(request).await
    }

    pub async fn get<T: Resource>(&self, namespace: &str, name: &str) -> ApiResult<T> {
        self.typed(Verb::Get, namespace, name, "").await
    }

    /// [`Client::get`], for an object that may be missing.
    pub async fn find<T: Resource>(&self, namespace: &str, name: &str) -> ApiResult<Option<T>> {
        found(self.get(namespace, name).await)
    }

    /// An empty namespace lists them all.
    pub async fn list<T: Resource>(&self, namespace: &str, options: Options) -> ApiResult<Vec<T>> {
        let list = self.call(Request::new(Verb::List, T::ID, namespace, "").options(options)).await?;
        Ok(list["items"].items().iter().cloned().map(T::from).collect())
    }

    pub async fn create<T: Resource>(&self, object: &T) -> ApiResult<T> {
        self.typed(Verb::Create(object.as_ref().clone()), object.namespace(), "", "").await
    }

    /// Posts to a subresource, such as a service account's `token` or a pod's `eviction`.
    pub async fn post<T: Resource>(
        &self,
        namespace: &str,
        name: &str,
        subresource: &str,
        body: impl Into<Value>,
    ) -> ApiResult<Value> {
        self.call(Request::new(Verb::Create(body.into()), T::ID, namespace, name).subresource(subresource)).await
    }

    pub async fn update<T: Resource>(&self, object: &T) -> ApiResult<T> {
        self.typed(Verb::Update(object.as_ref().clone()), object.namespace(), object.name(), "").await
    }

    pub async fn update_status<T: Resource>(&self, object: &T) -> ApiResult<T> {
        self.typed(Verb::Update(object.as_ref().clone()), object.namespace(), object.name(), "status").await
    }

    pub async fn patch<T: Resource>(&self, namespace: &str, name: &str, kind: PatchType, patch: Value) -> ApiResult<T> {
        self.typed(Verb::Patch(kind, patch), namespace, name, "").await
    }

    pub async fn patch_status<T: Resource>(
        &self,
        namespace: &str,
        name: &str,
        kind: PatchType,
        patch: Value,
    ) -> ApiResult<T> {
        self.typed(Verb::Patch(kind, patch), namespace, name, "status").await
    }

    /// Succeeds if the object is already gone.
    pub async fn delete<T: Resource>(&self, namespace: &str, name: &str, options: DeleteOptions) -> ApiResult<()> {
        found(self.call(Request::new(Verb::Delete(options), T::ID, namespace, name)).await).map(drop)
    }

    async fn typed<T: Resource>(&self, verb: Verb, namespace: &str, name: &str, subresource: &str) -> ApiResult<T> {
        self.call(Request::new(verb, T::ID, namespace, name).subresource(subresource)).await.map(T::from)
    }
}

/// Turns `NotFound` into `None`.
pub fn found<T>(result: ApiResult<T>) -> ApiResult<Option<T>> {
    match result {
        Err(error) if error.is(Reason::NotFound) => Ok(None),
        other => other.map(Some),
    }
}
