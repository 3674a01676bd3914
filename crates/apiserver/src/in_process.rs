use std::sync::Arc;

use futures_util::{StreamExt, future::BoxFuture};
use skeg_api::{Api, ApiResult, Request, Value, WatchEvent, WatchStream};

use crate::{Attributes, User, discovery, errors, pipeline::Call, server::Core};

pub struct InProcess {
    pub core: Arc<Core>,
    pub user: User,
}

impl InProcess {
    fn authorized(&self, request: Request, is_watch: bool) -> ApiResult<Call> {
        self.core.authorize(&Attributes::of_request(&self.user, &request, is_watch))?;
        self.core.call(self.user.clone(), request, "skeg")
    }
}

impl Api for InProcess {
    fn call(&self, request: Request) -> BoxFuture<'_, ApiResult<Value>> {
        Box::pin(async move {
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
            discovery::document(&self.core, path).ok_or_else(errors::no_such_route)
        })
    }
}
