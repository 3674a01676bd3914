//! Creates, updates, patches and applies: one loop, which starts again if another write gets to the object first.

use std::sync::Arc;

use skeg_api::{ApiError, ApiResult, PatchType, Value, Verb};
use skeg_kinds::{Fault, FieldError};
use skeg_schema::ownership;

use super::{Call, Reply, delete};
use crate::{
    Attributes,
    admission::{Admission, Operation},
    cache::{Commit, Stored},
    errors,
    server::Core,
};

/// An object as a write finds it.
#[derive(Default)]
pub(super) struct Current {
    pub stored: Option<Arc<Stored>>,
    /// As the request's version shows it, and as its rules see it. Both are null if there is none.
    pub served: Value,
    pub working: Value,
}

impl Core {
    pub(super) async fn current(&self, call: &Call, stored: Option<Arc<Stored>>) -> ApiResult<Current> {
        let Some(stored) = stored else { return Ok(Current::default()) };
        let served = self.present(&call.resource, stored.clone()).await?.value.clone();
        let working = if call.resource.is_builtin() { stored.value.clone() } else { served.clone() };
        Ok(Current { stored: Some(stored), served, working })
    }

    pub(super) async fn write(&self, call: &Call) -> ApiResult<Reply> {
        loop {
            let stored = call.resource.collection.get(&call.namespace, &call.name);
            let current = self.current(call, stored).await?;
            let is_create = current.stored.is_none();
            if is_create {
                self.check_may_create(call)?;
            }
            let mut new =
                call.resource.to_working(self.produce(call, &current.served)?).map_err(ApiError::bad_request)?;
            check_identity(call, &current.working, &mut new)?;

            let admission = Admission::of_write(call, &current.working);
            self.admit_mutating(&admission, &mut new).await?;
            let held = self.settle(call, &current.working, &mut new)?;
            if is_create {
                self.check_name_is_free(call, &new)?;
            }
            self.admit_validating(&admission, &new).await?;
            if let Some(object) = self.persist(call, &current, new, held).await? {
                return Ok(Reply::Object { object, is_created: is_create });
            }
        }
    }

    fn check_may_create(&self, call: &Call) -> ApiResult<()> {
        if call.resource.custom.as_ref().is_some_and(|custom| custom.definition.is_terminating) {
            return Err(errors::forbidden(
                &call.resource.id,
                &call.name,
                "create not allowed while custom resource definition is terminating",
            ));
        }
        let creates = match call.verb {
            Verb::Create(_) => return Ok(()),
            Verb::Patch(patch_type, _) => patch_type == PatchType::Apply,
            _ => call.resource.rules.creates_on_update,
        };
        if !creates || !call.subresource.is_empty() {
            return Err(errors::not_found(&call.resource.id, &call.name));
        }
        self.authorize(&Attributes::of_object(&call.user, "create", &call.resource.id, &call.namespace, &call.name))
    }

    fn check_name_is_free(&self, call: &Call, new: &Value) -> ApiResult<()> {
        let name = new["metadata"]["name"].str();
        match call.resource.collection.get(&call.namespace, name).filter(|_| call.name.is_empty()) {
            Some(taken) => Err(errors::already_exists(
                &call.resource.id,
                name,
                taken.value["metadata"]["deletionTimestamp"].is_set(),
            )),
            None => Ok(()),
        }
    }

    /// Stores a settled object, unless nothing changed. Gives it as it is served, or `None` if it lost a race.
    pub(super) async fn persist(
        &self,
        call: &Call,
        current: &Current,
        mut new: Value,
        held: super::allocation::Held,
    ) -> ApiResult<Option<Arc<Stored>>> {
        let (resource, old) = (&call.resource, &current.working);
        if let Some(stored) = &current.stored
            && is_unchanged(old, &mut new)
            && stored.value["apiVersion"] == resource.stored_api_version()
        {
            return self.present(resource, stored.clone()).await.map(Some);
        }
        let is_removal = old.is_set() && delete::is_released(resource, &new);
        let object = self.stored_form(resource, new).await?;
        let written = if call.is_dry_run() {
            Some(Stored::transient(object))
        } else {
            let replaces = current.stored.as_ref().map_or(0, |stored| stored.revision);
            // Watchers last saw the finalizers that this write removes, and upstream's deletion event shows them still.
            let last = current.stored.as_ref().filter(|_| is_removal).map(|stored| stored.value.clone());
            let (object_to_store, is_apply) = (last.unwrap_or(object.clone()), call.is_apply());
            let commit = Commit { object: object_to_store, is_apply, replaces, is_removal, held };
            self.commit(&resource.collection, commit)
                .await?
                .map(|written| if is_removal { Stored::transient(object) } else { written })
        };
        match written {
            Some(written) => self.present(resource, written).await.map(Some),
            None => Ok(None),
        }
    }

    /// A change that the server makes itself, past admission and validation. `edit` runs again after a lost race.
    pub(crate) async fn amend(
        &self,
        call: &Call,
        edit: impl Fn(&mut Value) -> ApiResult<()>,
    ) -> ApiResult<Arc<Stored>> {
        loop {
            let current = self.current(call, Some(call.stored()?)).await?;
            let mut new = current.working.clone();
            edit(&mut new)?;
            let new = call.resource.conform_working(&new, &current.working).map_err(ApiError::internal)?;
            if let Some(written) = self.persist(call, &current, new, None).await? {
                return Ok(written);
            }
        }
    }
}

fn is_unchanged(old: &Value, new: &mut Value) -> bool {
    let (old_owners, new_owners) = (&old["metadata"]["managedFields"], new["metadata"]["managedFields"].clone());
    if old == new {
        return true;
    }
    if *old_owners == new_owners || !ownership::same_but_for_times(old_owners, &new_owners) {
        return false;
    }
    let mut timeless = new.clone();
    timeless["metadata"].set("managedFields", old_owners);
    timeless == *old
}

/// Whether the client means the object that is there. `new` then takes its resourceVersion.
pub(super) fn check_identity(call: &Call, old: &Value, new: &mut Value) -> ApiResult<()> {
    let (resource, name) = (&call.resource, &call.name);
    let (version, uid) = (&new["metadata"]["resourceVersion"], &new["metadata"]["uid"]);
    if old.is_null() {
        if uid.is_set() && !name.is_empty() {
            return Err(errors::conflict(
                &resource.id,
                name,
                format!(
                    "uid mismatch: the provided object specified uid {}, and no existing object was found",
                    uid.str()
                ),
            ));
        }
        if version.is_set() && version != "0" && name.is_empty() {
            return Err(errors::unclassified("resourceVersion should not be set on objects to be created"));
        }
        for field in [
            "resourceVersion",
            "uid",
            "creationTimestamp",
            "deletionTimestamp",
            "deletionGracePeriodSeconds",
            "selfLink",
        ] {
            new["metadata"].remove(field);
        }
        return Ok(());
    }
    let known = &old["metadata"];
    if uid.is_set() && *uid != known["uid"] && matches!(call.verb, Verb::Update(_)) {
        return Err(errors::conflict(
            &resource.id,
            name,
            format!(
                "Precondition failed: UID in precondition: {}, UID in object meta: {}",
                uid.str(),
                known["uid"].str()
            ),
        ));
    }
    if version.is_null() && resource.rules.needs_version && matches!(call.verb, Verb::Update(_)) {
        let error =
            FieldError::new(Fault::Invalid, "metadata.resourceVersion", &0.into(), "must be specified for an update");
        return Err(skeg_kinds::invalid(&resource.id.group, &resource.id.plural, name, &[error]));
    }
    if version.is_set() && version != "0" && *version != known["resourceVersion"] {
        return Err(errors::stale(&resource.id, name));
    }
    if *version != known["resourceVersion"] {
        new["metadata"].set("resourceVersion", &known["resourceVersion"]);
    }
    Ok(())
}

impl<'a> Admission<'a> {
    fn of_write(call: &'a Call, old: &'a Value) -> Self {
        Self::new(call, if old.is_null() { Operation::Create } else { Operation::Update }, old)
    }
}
