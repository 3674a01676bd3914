//! The vocabulary that every part of skeg shares: the one object form ([`Value`]), typed views of it ([`core::Pod`]
//! and the like), and the API as a trait ([`Api`]).
//!
//! This crate does no I/O and knows no kind's rules.

#![forbid(unsafe_code)]

pub mod cron;
mod error;
pub mod names;
mod object;
mod placement;
pub mod pod;
mod quantity;
pub mod quota;
mod request;
mod selector;
pub mod table;
pub mod time;
mod value;
mod view;
pub mod volume;

pub use error::{ApiError, Reason};
pub use object::{AnyObject, Object, Resource, condition, condition_is_true};
pub use quantity::{Quantity, QuantityError};
pub use request::{Api, ApiResult, Options, PatchType, Request, ResourceId, Verb, WatchEvent, WatchStream};
pub use selector::{FieldSelector, Operator, Requirement, Selector, SelectorError};
pub use time::Time;
pub use value::{List, Map, Text, ToValue, Value};
pub use view::{Element, IntOrString, ListOf, MapOf, View};
use view::{Zero, list_of};

#[allow(clippy::all)]
mod views {
    include!(concat!(env!("OUT_DIR"), "/views.rs"));
}
pub use views::*;
