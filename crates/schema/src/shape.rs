use std::sync::Arc;

use skeg_api::{Text, Value};

use crate::builtin;

/// What a value may be, and how it is encoded and merged.
#[derive(Clone, Debug)]
pub enum Shape {
    Bool,
    Int32,
    Int64,
    Float,
    Str,
    Bytes,
    Time,
    MicroTime,
    Quantity,
    IntOrString,
    /// Any JSON. Its maps merge by key, and its lists are atomic.
    Any,
    /// Any JSON, owned as one.
    Opaque,
    /// A list of strings that protobuf wraps in a message.
    Strings,
    SchemaOrArray,
    SchemaOrBool,
    SchemaOrStrings,
    List(Arc<ListShape>),
    /// A type of the table, by index since types refer to each other in cycles.
    Builtin {
        index: u16,
        is_atomic: bool,
    },
    Object(Arc<ObjectShape>),
}

#[derive(Debug)]
pub struct ListShape {
    pub item: Shape,
    pub kind: ListKind,
}

/// How server-side apply tells a list's items apart.
#[derive(Debug, PartialEq)]
pub enum ListKind {
    Atomic,
    Set,
    /// By these fields, which are sorted.
    Map(Vec<Text>),
}

/// A struct, a map, or in a custom resource both at once.
#[derive(Debug, Default)]
pub struct ObjectShape {
    /// Sorted by name.
    pub fields: Vec<Field>,
    /// The shape under any other key.
    pub rest: Option<Shape>,
    pub is_atomic: bool,
}

#[derive(Debug)]
pub struct Field {
    pub name: Text,
    pub shape: Shape,
    pub presence: Presence,
    /// What a list key is taken to be when an item leaves it out.
    pub default: Value,
    pub patch: PatchRule,
}

/// What Go's JSON makes of a field that is absent, and of one that is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    /// Both are left out.
    OmitZero,
    /// Absent is left out and zero stays: a pointer.
    Optional,
    /// Both appear as zero.
    Always,
    /// Absent appears as null and zero stays.
    Nullable,
}

/// How a strategic merge patch treats a field.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PatchRule {
    /// A map merges, and a list is replaced.
    #[default]
    Plain,
    Replace,
    MergeScalars,
    MergeBy(&'static str),
}

impl Shape {
    pub fn object(&self) -> Option<&ObjectShape> {
        match self {
            Self::Builtin { index, .. } => Some(&builtin::get(*index).shape),
            Self::Object(object) => Some(object),
            _ => None,
        }
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.object()?.field(name)
    }

    /// The shape under a key, if the key is allowed.
    pub fn child(&self, key: &str) -> Option<&Shape> {
        match self.object() {
            Some(object) => object.field(key).map(|field| &field.shape).or(object.rest.as_ref()),
            None => matches!(self, Self::Any).then_some(self),
        }
    }

    pub fn item(&self) -> &Shape {
        if let Self::List(list) = self { &list.item } else { &Self::Any }
    }

    /// Whether a map of this shape has an owner for each key.
    pub fn is_granular_map(&self) -> bool {
        match self {
            Self::Builtin { is_atomic, .. } => !is_atomic,
            Self::Object(object) => !object.is_atomic,
            other => matches!(other, Self::Any),
        }
    }

    /// The list, if it has an owner for each item.
    pub fn granular_list(&self) -> Option<&ListShape> {
        if let Self::List(list) = self { (list.kind != ListKind::Atomic).then_some(list) } else { None }
    }
}

impl ObjectShape {
    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.binary_search_by(|field| field.name.as_str().cmp(name)).ok().map(|at| &self.fields[at])
    }
}
