//! What the server itself keeps in the API: the objects that every cluster starts with, and those that mirror others.

mod addresses;
mod definitions;
mod objects;

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use skeg_api::{ApiError, ApiResult, Request, Value, Verb};
use tokio::task::JoinSet;

use crate::{
    cache::{Collection, Filter, HISTORY_AGE, Notice, Watcher},
    server::Core,
};

const RETRY: Duration = Duration::from_secs(1);

pub async fn run(core: &Arc<Core>) -> ApiResult<JoinSet<()>> {
    // Each stage's writes share one commit.
    try_join_all(objects::namespaces().map(|namespace| core.create_if_missing(namespace))).await?;
    let defaults = try_join_all(objects::defaults(core)?.into_iter().map(|object| core.create_if_missing(object)));
    let own = try_join_all(objects::of_this_server(core).into_iter().map(|object| core.overwrite(object)));
    tokio::try_join!(defaults, own)?;

    let mut tasks = JoinSet::new();
    tasks.spawn(forget_history(core.clone()));
    tasks.spawn(addresses::mirror(core.clone()));
    tasks.spawn(definitions::establish(core.clone()));
    tasks.spawn(crate::aggregation::check_availability(core.clone()));
    Ok(tasks)
}

pub async fn advertise(core: &Core, servers: &[std::net::SocketAddr]) -> ApiResult<()> {
    try_join_all(objects::endpoints(servers).into_iter().map(|object| core.overwrite(object))).await.map(drop)
}

/// A resource that has gone quiet would otherwise keep its last burst of changes for ever.
async fn forget_history(core: Arc<Core>) {
    loop {
        tokio::time::sleep(HISTORY_AGE / 2).await;
        core.cache.collections().iter().for_each(|collection| collection.forget_old_history());
    }
}

/// Hands each object of a collection to `react`, and then each change. After a failure it starts again from the list.
pub async fn follow<Reaction: Future<Output = ApiResult<()>>>(
    collection: Arc<Collection>,
    mut react: impl FnMut(Notice) -> Reaction,
) {
    loop {
        let followed = async {
            let mut watcher = Watcher::new(&collection, Filter::default(), None, true)?;
            while let Some(notice) = watcher.next().await {
                react(notice?).await?;
            }
            Ok::<_, ApiError>(())
        };
        if let Err(error) = followed.await {
            tracing::warn!("following {}: {error}", collection.plural);
            tokio::time::sleep(RETRY).await;
        }
    }
}

impl Core {
    fn place_of(&self, object: &Value) -> ApiResult<(Request, Option<Value>)> {
        let resource = self
            .resource_of_kind(object["apiVersion"].str(), object["kind"].str())
            .ok_or_else(crate::errors::no_such_route)?;
        let (namespace, name) = (object["metadata"]["namespace"].str(), object["metadata"]["name"].str());
        let existing = resource.collection.get(namespace, name).map(|stored| stored.value.clone());
        Ok((Request::new(Verb::Create(object.clone()), resource.id.clone(), namespace, ""), existing))
    }

    /// Another server of a shared store may be starting too.
    async fn create_unless_beaten(&self, create: Request, object: &Value) -> ApiResult<()> {
        let mut call = self.own_call(create)?;
        call.is_bootstrap = true;
        match self.execute(&call).await {
            Err(error) if self.place_of(object)?.1.is_none() => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) async fn create_if_missing(&self, object: Value) -> ApiResult<()> {
        match self.place_of(&object)? {
            (create, None) => self.create_unless_beaten(create, &object).await,
            _ => Ok(()),
        }
    }

    /// Creates the object, or gives it these values for all its fields but the metadata. That skips admission, since
    /// the server must start even though no webhook is running yet.
    pub(crate) async fn overwrite(&self, object: Value) -> ApiResult<()> {
        match self.place_of(&object)? {
            (create, None) => self.create_unless_beaten(create, &object).await,
            (create, Some(_)) => {
                let call =
                    self.own_call(Request { verb: Verb::Get, name: object["metadata"]["name"].text(), ..create })?;
                let fields = object.entries().into_iter().filter(|(key, _)| key != "metadata").cloned();
                let replace = |stored: &mut Value| {
                    stored.map_mut().extend(fields.clone());
                    Ok(())
                };
                self.amend(&call, replace).await.map(drop)
            }
        }
    }
}
