use std::sync::Arc;

use skeg_api::{ResourceId, Text, Time, Value};
use skeg_kinds::{At, Kind, table};
use skeg_openapi::{Served, Subresource};
use skeg_schema::{Conformed, DecodeError, Shape, ownership::FieldSet};

use super::Custom;
use crate::cache::Collection;

/// A resource at one version: all that the pipeline needs to know of it.
pub struct Resource {
    pub id: ResourceId,
    pub api_version: Text,
    pub kind: Text,
    pub list_kind: Text,
    pub singular: Text,
    pub namespaced: bool,
    pub verbs: Vec<Text>,
    pub short_names: Vec<Text>,
    pub categories: Vec<Text>,
    pub subresources: Vec<Subresource>,
    pub scale: Option<ScalePaths>,
    /// Each label that a field selector may use, and its path.
    pub selectable: Vec<(Text, Text)>,
    pub deprecation: Text,
    pub rules: &'static Kind,
    pub shape: Shape,
    /// The shape that the rules work on, which differs where [`Kind::conversion`] is set.
    pub working_shape: Shape,
    /// Go's zero object.
    pub blank: Value,
    /// What no write to the object itself, and what no write to its status, can change.
    pub fixed_by_main: FieldSet,
    pub fixed_by_status: FieldSet,
    pub collection: Arc<Collection>,
    pub custom: Option<Custom>,
}

/// Dotted paths into an object that has a `scale` subresource.
pub struct ScalePaths {
    pub desired: Text,
    pub current: Text,
    pub selector: Text,
}

impl Resource {
    pub fn is(&self, group: &str, plural: &str) -> bool {
        self.id.plural == plural && self.id.group == group
    }

    pub fn subresource(&self, name: &str) -> Option<&Subresource> {
        self.subresources.iter().find(|subresource| subresource.name == name)
    }

    pub fn has_status(&self) -> bool {
        self.subresource("status").is_some()
    }

    /// Custom resources have no protobuf form and no strategic merge, and their lists' items keep their kind.
    pub fn is_builtin(&self) -> bool {
        self.custom.is_none()
    }

    /// Checks the types of what a client sent, drops unknown fields and fills in defaults.
    pub fn conform(&self, object: &Value, known: &Value) -> Result<Conformed, DecodeError> {
        match &self.custom {
            Some(custom) => custom.schema.conform(object, known),
            None => skeg_kinds::defaults().conform(object, &self.shape, known),
        }
    }

    /// As [`Resource::conform`], for an object whose managedFields are yet to be worked out.
    pub fn decode(&self, object: &Value, known: &Value) -> Result<Conformed, DecodeError> {
        if self.is_builtin() {
            skeg_kinds::defaults().decode(object, &self.shape, known)
        } else {
            self.conform(object, known)
        }
    }

    /// As [`Resource::conform`], for an object in the working form.
    pub fn conform_working(&self, object: &Value, known: &Value) -> Result<Value, DecodeError> {
        match self.rules.conversion {
            Some(_) => skeg_kinds::defaults().conform(object, &self.working_shape, known),
            None => self.conform(object, known),
        }
        .map(|conformed| conformed.value)
    }

    pub fn to_working(&self, mut object: Value) -> Result<Value, DecodeError> {
        let Some(conversion) = &self.rules.conversion else { return Ok(object) };
        (conversion.to_stored)(&mut object);
        object.set("apiVersion", conversion.stored_api_version);
        self.conform_working(&object, &Value::Null)
    }

    pub fn to_served(&self, mut working: Value) -> Result<Value, DecodeError> {
        let Some(conversion) = self.rules.conversion.as_ref().filter(|_| working.is_set()) else { return Ok(working) };
        (conversion.from_stored)(&mut working);
        working.set("apiVersion", &self.api_version);
        Ok(self.conform(&working, &Value::Null)?.value)
    }

    pub fn stored_api_version(&self) -> &str {
        match (&self.custom, &self.rules.conversion) {
            (Some(custom), _) => &custom.definition.stored_api_version,
            (_, Some(conversion)) => conversion.stored_api_version,
            _ => &self.api_version,
        }
    }

    pub fn validate(&self, root: At) {
        match &self.custom {
            Some(custom) => custom.schema.validate(root),
            None if root.subresource == "status" => (self.rules.validate_status)(root),
            None => (self.rules.validate)(root),
        }
    }

    /// Tells one revision of a CRD from another.
    pub fn definition_id(&self) -> u64 {
        self.custom.as_ref().map_or(0, |custom| custom.definition.id)
    }

    pub fn columns(&self) -> Value {
        self.custom.as_ref().and_then(Custom::columns).unwrap_or_else(|| table::columns(self.rules.columns))
    }

    /// Of an object as it is served.
    pub fn cells(&self, object: &Value, now: Time) -> Value {
        let declared = self.custom.as_ref().and_then(|custom| custom.cells(object, now));
        declared.unwrap_or_else(|| table::cells(self.rules, &self.to_working(object.clone()).unwrap_or_default(), now))
    }

    pub fn for_openapi(&self) -> Served {
        Served {
            id: self.id.clone(),
            kind: self.kind.clone(),
            list_kind: self.list_kind.clone(),
            namespaced: self.namespaced,
            verbs: self.verbs.clone(),
            subresources: self.subresources.clone(),
            schema: self.custom.as_ref().map(|custom| &custom.schema.root).into(),
        }
    }
}
