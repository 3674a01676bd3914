use std::fmt::{self, Display};

use crate::{Text, Value, value};

macro_rules! reasons {
    ($($reason:ident = $code:literal,)*) => {
        /// Why a request failed, as a `Status` names it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($reason,)*
        }

        impl Reason {
            const ALL: &[(Self, &str, u16)] = &[$((Self::$reason, stringify!($reason), $code),)*];

            fn code(self) -> u16 {
                Self::ALL[self as usize].2
            }
        }
    };
}

reasons! {
    BadRequest = 400,
    Unauthorized = 401,
    Forbidden = 403,
    NotFound = 404,
    MethodNotAllowed = 405,
    NotAcceptable = 406,
    Conflict = 409,
    AlreadyExists = 409,
    Expired = 410,
    Gone = 410,
    RequestEntityTooLarge = 413,
    UnsupportedMediaType = 415,
    Invalid = 422,
    TooManyRequests = 429,
    InternalError = 500,
    ServerTimeout = 500,
    ServiceUnavailable = 503,
    Timeout = 504,
}

/// A failed `Status`. A client that cannot reach the server gives one too, as `ServiceUnavailable`.
#[derive(Clone, Debug, PartialEq)]
pub struct ApiError {
    pub code: u16,
    /// Free text, since webhooks choose their own; compare with [`ApiError::is`].
    pub reason: Text,
    pub message: String,
    /// A `StatusDetails`, or null.
    pub details: Value,
}

impl ApiError {
    pub fn new(reason: Reason, message: impl Display) -> Self {
        let name = Text::new_static(Reason::ALL[reason as usize].1);
        Self { code: reason.code(), reason: name, message: message.to_string(), details: Value::Null }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(Reason::BadRequest, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(Reason::InternalError, format!("Internal error occurred: {message}"))
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(Reason::ServiceUnavailable, message)
    }

    /// Names the object in the details. `kind` is a resource's plural or a kind.
    #[must_use]
    pub fn about(mut self, group: &str, kind: &str, name: &str) -> Self {
        for (key, text) in [("group", group), ("kind", kind), ("name", name)] {
            self.details.set(key, Some(text).filter(|text| !text.is_empty()));
        }
        self
    }

    #[must_use]
    pub fn with_cause(mut self, reason: &str, field: &str, message: &str) -> Self {
        let mut cause = value!({"message": message});
        for (key, text) in [("reason", reason), ("field", field)] {
            cause.set(key, Some(text).filter(|text| !text.is_empty()));
        }
        self.details["causes"].list_mut().push(cause);
        self
    }

    #[must_use]
    pub fn retry_after(mut self, seconds: i64) -> Self {
        self.details.set("retryAfterSeconds", seconds);
        self
    }

    pub fn is(&self, reason: Reason) -> bool {
        match Reason::ALL.iter().find(|(_, name, _)| self.reason == *name) {
            Some((known, ..)) => *known == reason,
            None => {
                Reason::ALL.iter().find(|(.., code)| *code == self.code).is_some_and(|(usual, ..)| *usual == reason)
            }
        }
    }

    pub fn has_cause(&self, reason: &str) -> bool {
        self.details["causes"].items().iter().any(|cause| cause["reason"] == reason)
    }

    pub fn from_status(status: &Value) -> Self {
        let code = u16::try_from(status["code"].int()).ok().filter(|code| (400..600).contains(code)).unwrap_or(500);
        Self {
            code,
            reason: status["reason"].text(),
            message: status["message"].str().into(),
            details: status["details"].clone(),
        }
    }

    pub fn to_status(&self) -> Value {
        let mut status = value!({
            "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
            "code": self.code, "message": self.message,
        });
        status.set("reason", Some(&self.reason).filter(|reason| !reason.is_empty()));
        status.set("details", &self.details);
        status
    }
}

impl Display for ApiError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
