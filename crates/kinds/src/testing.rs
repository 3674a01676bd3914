//! Runs a kind's rules on YAML, as the pipeline does.

use std::{collections::HashSet, sync::LazyLock};

use skeg_api::{Time, Value, table};
use skeg_schema::{builtin, patch, yaml};

use crate::{Report, Write, defaults, meta};

/// Catches a misspelt field, which would otherwise read as absent and pass every check.
pub fn assert_known_fields(path: &str) {
    static NAMES: LazyLock<HashSet<&str>> =
        LazyLock::new(|| table::types().iter().flat_map(|row| &row.fields).map(|field| field.name).collect());
    path.split('.')
        .filter(|name| !name.is_empty())
        .for_each(|name| assert!(NAMES.contains(name), "no type has a field {name:?}"));
}

/// A resource, and the least that an object of it needs.
pub struct Fixture(pub &'static str, pub &'static str, pub &'static str);

impl Fixture {
    fn write(&self, old: &Value, changes: &str, subresource: &str) -> Result<Value, String> {
        let row = table::resources().find(|row| row.api_version == self.0 && row.name == self.1).unwrap();
        let (kind, shape) = (crate::builtin(self.0, self.1), builtin::kind(self.0, row.kind).unwrap());
        let parse = |text: &str| yaml::parse(format!("{{{text}}}").as_bytes()).unwrap();
        let mut object = if old.is_set() {
            old.clone()
        } else {
            parse(&format!("kind: {}, metadata: {{name: x, uid: u}}, {}", row.kind, self.2))
        };
        patch::strategic(&mut object, &parse(changes), &shape).unwrap();
        let conformed = defaults().conform(&object, &shape, &Value::Null).unwrap();
        assert_eq!(conformed.unknown_fields, [""; 0]);
        let (mut object, report) = (conformed.value, Report::default());
        (kind.prepare)(&mut object, &Write { old, subresource, now: Time::UNIX_EPOCH, user: &Value::Null });
        let root = report.root(&object, old, subresource);
        meta::validate(root.field("metadata"), kind.name);
        if subresource == "status" {
            (kind.validate_status)(root)
        } else {
            (kind.validate)(root)
        }
        let shown = |errors: Vec<crate::FieldError>| {
            errors.iter().map(|error| format!("{} {:?}", error.field, error.fault)).collect::<Vec<_>>().join("; ")
        };
        report.finish().map_err(shown)?;
        Ok(object)
    }

    /// The stored object, with `changes` as a strategic patch on the fixture.
    #[track_caller]
    pub fn create(&self, changes: &str) -> Value {
        self.write(&Value::Null, changes, "").unwrap()
    }

    /// Each line of `cases` is `CHANGES => FIELD FAULT; …`, or `CHANGES => ok`.
    #[track_caller]
    pub fn check_creates(&self, cases: &str) {
        self.check(&Value::Null, "", cases);
    }

    #[track_caller]
    pub fn check_updates(&self, subresource: &str, cases: &str) {
        self.check(&self.create(""), subresource, cases);
    }

    #[track_caller]
    fn check(&self, old: &Value, subresource: &str, cases: &str) {
        for line in cases.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (changes, wanted) = line.rsplit_once("=> ").unwrap();
            assert_eq!(self.write(old, changes, subresource).err().unwrap_or("ok".into()), wanted, "{changes}");
        }
    }

    pub fn row(&self, changes: &str) -> String {
        crate::table::cells(crate::builtin(self.0, self.1), &self.create(changes), Time::UNIX_EPOCH).to_string()
    }
}
