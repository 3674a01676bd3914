use std::{cmp::Ordering, net::IpAddr, sync::Arc};

use jiff::SignedDuration;
use skeg_api::{Element, Quantity, Text, Time, Value};

use crate::{Error, Result, Type, fail, formats, library::Semver};

/// The names that stand for types, as in `type(x) == string`.
pub(crate) const TYPE_NAMES: [&str; 11] =
    ["bool", "int", "uint", "double", "string", "bytes", "list", "map", "null_type", "type", "optional_type"];

#[derive(Clone, Debug)]
pub enum Val {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    Str(Text),
    Bytes(Arc<[u8]>),
    Timestamp(Time),
    Duration(SignedDuration),
    List(Arc<[Val]>),
    Map(Arc<[(Val, Val)]>),
    /// A list or a map of an object, whose parts are read only when they are used.
    Json(Value, Type),
    Optional(Option<Arc<Val>>),
    Type(&'static str),
    Quantity(Quantity),
    Ip(IpAddr),
    Cidr(ipnet::IpNet),
    Url(Text),
    Semver(Semver),
    Format(Text),
    /// A question about access as it is being built, and then its answer.
    Authorizer(Value),
    /// A policy's variable that could not be computed. That is an error only if it is used.
    Failed(Error),
}

impl Val {
    pub fn of(json: &Value, declared: &Type) -> Self {
        let parsed = match (json, declared) {
            (Value::Str(text), Type::Named("timestamp")) => formats::date_time(text).map(Self::Timestamp),
            (Value::Str(text), Type::Named("duration")) => formats::duration(text).map(Self::Duration),
            (Value::Str(_), Type::Named("bytes")) => Vec::<u8>::read(json).map(|bytes| Self::Bytes(bytes.into())),
            (Value::Int(number), Type::Named("double")) => Some(Self::Double(*number as f64)),
            _ => None,
        };
        parsed.unwrap_or_else(|| match json {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(*flag),
            Value::Int(number) => Self::Int(*number),
            Value::Float(number) => Self::Double(*number),
            Value::Str(text) => Self::Str(text.clone()),
            Value::List(_) | Value::Map(_) => Self::Json(json.clone(), declared.clone()),
        })
    }

    pub fn optional(inner: Option<Self>) -> Self {
        Self::Optional(inner.map(Arc::new))
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Str(text) = self { Some(text) } else { None }
    }

    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null_type",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Uint(_) => "uint",
            Self::Double(_) => "double",
            Self::Str(_) => "string",
            Self::Bytes(_) => "bytes",
            Self::Timestamp(_) => "timestamp",
            Self::Duration(_) => "duration",
            Self::List(_) | Self::Json(Value::List(_), _) => "list",
            Self::Map(_) | Self::Json(..) => "map",
            Self::Optional(_) => "optional_type",
            Self::Type(_) => "type",
            Self::Quantity(_) => "quantity",
            Self::Ip(_) => "ip",
            Self::Cidr(_) => "cidr",
            Self::Url(_) => "url",
            Self::Semver(_) => "semver",
            Self::Format(_) => "format",
            Self::Authorizer(_) => "authorizer",
            Self::Failed(_) => "error",
        }
    }

    /// How many items, entries or bytes it has, at its top level.
    pub(crate) fn length(&self) -> usize {
        match self {
            Self::Str(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::List(items) => items.len(),
            Self::Map(entries) => entries.len(),
            Self::Json(json, _) => json.items().len() + json.entries().len(),
            _ => 0,
        }
    }

    pub(crate) fn item(&self, index: usize) -> Option<Self> {
        match self {
            Self::List(items) => items.get(index).cloned(),
            Self::Json(json, declared) => json.items().get(index).map(|item| Self::of(item, declared.inner())),
            _ => None,
        }
    }

    pub(crate) fn items(&self) -> Option<Arc<[Self]>> {
        match self {
            Self::List(items) => Some(items.clone()),
            Self::Json(Value::List(items), declared) => {
                Some(items.iter().map(|item| Self::of(item, declared.inner())).collect())
            }
            _ => None,
        }
    }

    pub(crate) fn entries(&self) -> Option<Arc<[(Self, Self)]>> {
        match self {
            Self::Map(entries) => Some(entries.clone()),
            Self::Json(Value::Map(map), declared) => Some(
                map.iter().map(|(key, value)| (Self::Str(key.clone()), Self::of(value, declared.inner()))).collect(),
            ),
            _ => None,
        }
    }

    /// A map's value or an object's field, if it has one.
    pub(crate) fn lookup(&self, key: &Self) -> Result<Option<Self>> {
        let found = match (self, key) {
            (Self::Json(json, Type::Object(object)), Self::Str(name)) => {
                let (key, declared) = object.0.get(name).map_or((name, &Type::Dyn), |(key, declared)| (key, declared));
                json.get(key).map(|field| Self::of(field, declared))
            }
            // Go's JSON shows some absent fields as null.
            (Self::Json(json @ Value::Map(_), declared), key) => {
                key.as_str().and_then(|key| json.get(key)).map(|value| Self::of(value, declared.inner()))
            }
            (Self::Map(entries), _) => {
                entries.iter().find(|(known, _)| known.equals(key)).map(|(_, value)| value.clone())
            }
            (Self::Authorizer(question), Self::Str(name)) if name == "requestResource" => {
                Some(Self::Authorizer(question["request"].clone()))
            }
            _ => return fail(format_args!("no such key: {}", key.as_str().unwrap_or(key.type_name()))),
        };
        if let Some(Self::Failed(error)) = found { Err(error) } else { Ok(found) }
    }

    pub(crate) fn compare(&self, other: &Self) -> Option<Ordering> {
        let integer = |value: &Self| match value {
            Self::Int(number) => Some(i128::from(*number)),
            Self::Uint(number) => Some(i128::from(*number)),
            _ => None,
        };
        let real = |value: &Self| {
            if let Self::Double(number) = value { Some(*number) } else { integer(value).map(|number| number as f64) }
        };
        match (self, other) {
            (Self::Str(ours), Self::Str(theirs)) => Some(ours.cmp(theirs)),
            (Self::Bool(ours), Self::Bool(theirs)) => Some(ours.cmp(theirs)),
            (Self::Bytes(ours), Self::Bytes(theirs)) => Some(ours.cmp(theirs)),
            (Self::Timestamp(ours), Self::Timestamp(theirs)) => Some(ours.cmp(theirs)),
            (Self::Duration(ours), Self::Duration(theirs)) => Some(ours.cmp(theirs)),
            (Self::Quantity(ours), Self::Quantity(theirs)) => Some(ours.cmp(theirs)),
            (Self::Semver(ours), Self::Semver(theirs)) => Some(ours.cmp(theirs)),
            (Self::Double(_), _) | (_, Self::Double(_)) => real(self)?.partial_cmp(&real(other)?),
            _ => Some(integer(self)?.cmp(&integer(other)?)),
        }
    }

    pub(crate) fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Type(ours), Self::Type(theirs)) => ours == theirs,
            (Self::Ip(ours), Self::Ip(theirs)) => ours == theirs,
            (Self::Cidr(ours), Self::Cidr(theirs)) => ours == theirs,
            (Self::Url(ours), Self::Url(theirs)) => ours == theirs,
            (Self::Optional(Some(ours)), Self::Optional(Some(theirs))) => ours.equals(theirs),
            (Self::Optional(ours), Self::Optional(theirs)) => ours.is_none() && theirs.is_none(),
            (Self::Json(ours, declared), Self::Json(theirs, _))
                if ours == theirs || !matches!(declared, Type::Set(_)) =>
            {
                ours == theirs
            }
            (Self::Json(ours, _), Self::Json(theirs, _)) => {
                let [ours, theirs] = [ours, theirs].map(|side| side.items().iter().collect::<foldhash::HashSet<_>>());
                ours == theirs
            }
            _ if self.length() != other.length() => false,
            _ => match (self.items().zip(other.items()), self.entries().filter(|_| other.type_name() == "map")) {
                (Some((ours, theirs)), _) if matches!(self, Self::Json(_, Type::Set(_))) => {
                    ours.iter().all(|item| theirs.iter().any(|other| item.equals(other)))
                }
                (Some((ours, theirs)), _) => ours.iter().zip(theirs.iter()).all(|(ours, theirs)| ours.equals(theirs)),
                (_, Some(ours)) => ours.iter().all(|(key, value)| {
                    other.lookup(key).is_ok_and(|found| found.is_some_and(|found| found.equals(value)))
                }),
                _ => self.compare(other).is_some_and(Ordering::is_eq),
            },
        }
    }
}

impl From<&str> for Val {
    fn from(text: &str) -> Self {
        Self::Str(text.into())
    }
}

impl From<String> for Val {
    fn from(text: String) -> Self {
        Self::Str(text.into())
    }
}

impl From<bool> for Val {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<i64> for Val {
    fn from(number: i64) -> Self {
        Self::Int(number)
    }
}

impl<T: Into<Val>> FromIterator<T> for Val {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
