use skeg_api::{
    Time, Value,
    names::{self, Problem},
};

use crate::At;

/// A kind's part in the request pipeline. Each starts from [`Kind::PLAIN`] and says how it differs.
pub struct Kind {
    pub name: fn(&str) -> Problem,
    /// Sets what the server decides, ahead of validation.
    pub prepare: fn(&mut Value, &Write),
    /// Checks a write to the object itself or to any subresource but `status`. Metadata is checked already.
    pub validate: fn(At),
    pub validate_status: fn(At),
    /// What a write to the object itself leaves as it was, where there is a `status` subresource.
    pub main_keeps: &'static [&'static str],
    /// What a write to `status` leaves as it was.
    pub status_keeps: &'static [&'static str],
    /// Whether a create may bring a status.
    pub creates_status: bool,
    /// A change under one of these paths raises `metadata.generation`. With none, there is no generation.
    pub generation: &'static [&'static str],
    /// Whether a PUT creates an object that is missing.
    pub creates_on_update: bool,
    /// Whether a PUT must name the resourceVersion that it replaces.
    pub needs_version: bool,
    /// Whether a DELETE replies with the object rather than a `Status`.
    pub returns_deleted: bool,
    /// Whether a DELETE orphans dependents unless it says otherwise.
    pub orphans_by_default: bool,
    /// What a field selector may name besides the name and the namespace: `PATH`, or `LABEL=PATH`.
    pub selectable: &'static [&'static str],
    /// See [`crate::table::columns`].
    pub columns: &'static str,
    /// A row's cells, less `Name`, `Age` and `Created At`.
    pub cells: fn(&Value, Time) -> Value,
    /// Set where objects are stored as another resource. The rules above then apply to the stored form.
    pub conversion: Option<Conversion>,
    /// A warning for every request.
    pub deprecation: &'static str,
}

pub struct Conversion {
    pub stored_api_version: &'static str,
    pub to_stored: fn(&mut Value),
    pub from_stored: fn(&mut Value),
}

pub struct Write<'a> {
    /// Null on create.
    pub old: &'a Value,
    pub subresource: &'a str,
    pub now: Time,
    /// Who writes, as a `UserInfo`.
    pub user: &'a Value,
}

impl Kind {
    pub(crate) const SPEC_AND_METADATA: &[&str] =
        &["spec", "metadata.labels", "metadata.annotations", "metadata.finalizers", "metadata.ownerReferences"];

    pub const PLAIN: Self = Self {
        name: names::dns_subdomain,
        prepare: |_, _| {},
        validate: |_| {},
        validate_status: |_| {},
        main_keeps: &["status"],
        status_keeps: &["spec"],
        creates_status: false,
        generation: &[],
        creates_on_update: false,
        needs_version: false,
        returns_deleted: false,
        orphans_by_default: false,
        selectable: &[],
        columns: "Name, Created At:date",
        cells: |_, _| Value::Null,
        conversion: None,
        deprecation: "",
    };
}

impl Write<'_> {
    pub fn is_create(&self) -> bool {
        self.old.is_null()
    }
}
