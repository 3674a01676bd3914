use std::fmt;

use skeg_api::{ApiError, Reason, Value};

/// How much of a bad value a message repeats.
const MAX_SHOWN_CHARS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Required,
    Invalid,
    TypeInvalid,
    NotSupported,
    Forbidden,
    Duplicate,
    NotFound,
    TooLong,
    TooMany,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FieldError {
    pub fault: Fault,
    pub field: String,
    /// Such as `Invalid value: -1: must be greater than zero`.
    pub message: String,
}

impl FieldError {
    pub fn new(fault: Fault, field: impl fmt::Display, value: &Value, detail: impl fmt::Display) -> Self {
        let shown = || value.to_string().chars().take(MAX_SHOWN_CHARS).collect::<String>();
        let head = match fault {
            Fault::Required => "Required value".into(),
            Fault::Forbidden => "Forbidden".into(),
            Fault::TooLong => "Too long".into(),
            Fault::TooMany => format!("Too many: {}", value.items().len() + value.entries().len()),
            Fault::Invalid | Fault::TypeInvalid => format!("Invalid value: {}", shown()),
            Fault::NotSupported => format!("Unsupported value: {}", shown()),
            Fault::Duplicate => format!("Duplicate value: {}", shown()),
            Fault::NotFound => format!("Not found: {}", shown()),
        };
        let (field, detail) = (field.to_string(), detail.to_string());
        let field = if field.is_empty() { "<nil>".into() } else { field };
        Self { fault, field, message: if detail.is_empty() { head } else { format!("{head}: {detail}") } }
    }
}

impl fmt::Display for FieldError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}: {}", self.field, self.message)
    }
}

/// The 422 for an object with these errors.
pub fn invalid(group: &str, kind: &str, name: &str, errors: &[FieldError]) -> ApiError {
    let list = errors.iter().map(FieldError::to_string).collect::<Vec<_>>().join(", ");
    let list = if errors.len() > 1 { format!("[{list}]") } else { list };
    let dot = if group.is_empty() { "" } else { "." };
    let error = ApiError::new(Reason::Invalid, format!("{kind}{dot}{group} {name:?} is invalid: {list}"));
    errors.iter().fold(error.about(group, kind, name), |error, cause| {
        error.with_cause(&format!("FieldValue{:?}", cause.fault), &cause.field, &cause.message)
    })
}
