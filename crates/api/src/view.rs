//! Typed views: a [`Value`] under the name of its API type, with no decoding and no copy.
//!
//! The build script gives each type of the schema table these methods for a field `fooBar`:
//!
//! | Method | Does |
//! |---|---|
//! | `foo_bar()` | Reads it. Absent reads as zero, except that Go's pointers, times and quantities are `Option`s |
//! | `set_foo_bar(new)`, `with_foo_bar(new)` | Writes it, leaving out a zero that the server would leave out |
//! | `foo_bar_mut()` | The struct, list or map to change in place, made if it is missing |
//! | `clear_foo_bar()` | Removes one that reads as an `Option` |

use std::{fmt, marker::PhantomData};

use base64::prelude::*;
use bytemuck::TransparentWrapper;

use crate::{List, Map, Quantity, Text, Time, ToValue, Value};

#[derive(TransparentWrapper)]
#[repr(transparent)]
#[transparent(Value)]
pub struct View<Tag>(Value, PhantomData<fn() -> Tag>);

pub struct ListTag<T>(PhantomData<T>);
pub struct MapTag<T>(PhantomData<T>);
pub type ListOf<T> = View<ListTag<T>>;
pub type MapOf<T> = View<MapTag<T>>;

pub(crate) enum Zero {
    Keep,
    Omit,
}

impl<Tag> View<Tag> {
    pub const fn new() -> Self {
        Self(Value::object(), PhantomData)
    }

    #[inline]
    pub fn of(value: &Value) -> &Self {
        Self::wrap_ref(value)
    }

    #[inline]
    pub fn of_mut(value: &mut Value) -> &mut Self {
        Self::wrap_mut(value)
    }

    #[inline]
    pub fn slice(values: &[Value]) -> &[Self] {
        Self::wrap_slice(values)
    }

    /// The same value as another type, such as an `EphemeralContainer` as a `Container`.
    pub fn cast<Other>(&self) -> &View<Other> {
        View::of(&self.0)
    }

    #[inline]
    pub fn raw(&self) -> &Value {
        &self.0
    }

    #[inline]
    pub fn raw_mut(&mut self) -> &mut Value {
        &mut self.0
    }

    pub(crate) fn place(&mut self, key: &str, is_list: bool) -> &mut Value {
        let place = &mut self.0[key];
        if place.is_null() {
            *place = if is_list { Value::List(List::new()) } else { Value::object() };
        }
        place
    }

    pub(crate) fn put(&mut self, key: &'static str, new: Value, zero: Zero) {
        if new.is_null() || matches!(zero, Zero::Omit) && new.is_zero() {
            self.0.remove(key);
        } else if self.0[key] != new {
            self.0.map_mut().insert(Text::new_static(key), new);
        }
    }
}

pub(crate) fn list_of<T: Element>(items: impl IntoIterator<Item = impl Into<T>>) -> Value {
    items.into_iter().map(|item| item.into().write()).collect()
}

impl<T: Element> ListOf<T> {
    pub fn len(&self) -> usize {
        self.0.items().len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.items().is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T::Ref<'_>> + Clone {
        self.0.items().iter().filter_map(T::read)
    }

    pub fn first(&self) -> Option<T::Ref<'_>> {
        self.iter().next()
    }

    pub fn push(&mut self, item: impl Into<T>) {
        self.0.list_mut().push(item.into().write());
    }

    pub fn retain(&mut self, mut keep: impl FnMut(T::Ref<'_>) -> bool) {
        self.0.list_mut().retain(|item| T::read(item).is_some_and(&mut keep));
    }
}

impl ListOf<Text> {
    pub fn contains(&self, wanted: &str) -> bool {
        self.iter().any(|item| item == wanted)
    }
}

impl<Tag> ListOf<View<Tag>> {
    pub fn as_mut_slice(&mut self) -> &mut [View<Tag>] {
        View::wrap_slice_mut(self.0.items_mut())
    }

    pub fn iter_mut(&mut self) -> std::slice::IterMut<'_, View<Tag>> {
        self.as_mut_slice().iter_mut()
    }
}

impl<T: Element> MapOf<T> {
    pub fn len(&self) -> usize {
        self.0.entries().len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.entries().is_empty()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.entries().contains(key)
    }

    pub fn get(&self, key: &str) -> Option<T::Ref<'_>> {
        T::read(&self.0[key])
    }

    /// In the order of the keys.
    pub fn iter(&self) -> impl Iterator<Item = (&str, T::Ref<'_>)> + Clone {
        self.0.entries().iter().filter_map(|(key, value)| Some((key.as_str(), T::read(value)?)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.entries().keys().map(Text::as_str)
    }

    pub fn insert(&mut self, key: impl Into<Text>, value: impl Into<T>) {
        self.0.map_mut().insert(key, value.into().write());
    }

    pub fn remove(&mut self, key: &str) -> bool {
        self.0.remove(key).is_some()
    }
}

impl<K: Into<Text>, V: Into<T>, T: Element> FromIterator<(K, V)> for MapOf<T> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Value::Map(entries.into_iter().map(|(key, value)| (key, value.into().write())).collect::<Map>()).into()
    }
}

/// A Rust type that a field, a list item or a map value reads as.
pub trait Element: Sized {
    type Ref<'a>
    where
        Self: 'a;

    fn read(value: &Value) -> Option<Self::Ref<'_>>;
    fn write(self) -> Value;
}

macro_rules! elements {
    ($($element:ty as $borrowed:ty => |$value:ident| $read:expr,)*) => {$(
        impl Element for $element {
            type Ref<'a> = $borrowed;

            #[inline]
            fn read($value: &Value) -> Option<Self::Ref<'_>> {
                $read
            }

            #[inline]
            fn write(self) -> Value {
                self.into()
            }
        }
    )*};
}

elements! {
    Text as &'a str => |value| value.as_str(),
    bool as bool => |value| value.as_bool(),
    i64 as i64 => |value| value.as_int(),
    f64 as f64 => |value| value.as_float(),
    Time as Time => |value| value.as_str()?.parse().ok(),
    Quantity as Quantity => |value| value.as_int().map(Quantity::from_units).or_else(|| value.as_str()?.parse().ok()),
    Value as &'a Value => |value| Some(value),
    IntOrString as IntOrString => |value| value.as_int().map(Self::Int).or_else(|| Some(value.as_str()?.into())),
}

impl Element for Vec<u8> {
    type Ref<'a> = Vec<u8>;

    fn read(value: &Value) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(value.as_str()?).ok()
    }

    fn write(self) -> Value {
        BASE64_STANDARD.encode(self).into()
    }
}

impl<Tag> Element for View<Tag> {
    type Ref<'a>
        = &'a Self
    where
        Self: 'a;

    #[inline]
    fn read(value: &Value) -> Option<&Self> {
        value.is_set().then(|| Self::of(value))
    }

    fn write(self) -> Value {
        self.0
    }
}

/// A number, or a string such as a port's name or `25%`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum IntOrString {
    Int(i64),
    Str(Text),
}

impl IntOrString {
    pub fn percent(&self) -> Option<i64> {
        if let Self::Str(text) = self { text.strip_suffix('%')?.parse().ok() } else { None }
    }

    /// The number, or that percentage of `total`, rounded down. Any other string is `None`.
    pub fn floor_of(&self, total: i64) -> Option<i64> {
        self.scale(total, 0)
    }

    pub fn ceil_of(&self, total: i64) -> Option<i64> {
        self.scale(total, 99)
    }

    fn scale(&self, total: i64, bias: i64) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            Self::Str(_) => Some(self.percent()?.saturating_mul(total).saturating_add(bias) / 100),
        }
    }
}

impl From<i64> for IntOrString {
    fn from(number: i64) -> Self {
        Self::Int(number)
    }
}

impl From<&str> for IntOrString {
    fn from(text: &str) -> Self {
        Self::Str(text.into())
    }
}

impl From<IntOrString> for Value {
    fn from(either: IntOrString) -> Self {
        match either {
            IntOrString::Int(number) => number.into(),
            IntOrString::Str(text) => text.into(),
        }
    }
}

impl fmt::Display for IntOrString {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Int(number) => number.fmt(output),
            Self::Str(text) => text.fmt(output),
        }
    }
}

impl<Tag> From<Value> for View<Tag> {
    fn from(value: Value) -> Self {
        Self(value, PhantomData)
    }
}

impl<Tag> From<&View<Tag>> for View<Tag> {
    fn from(view: &View<Tag>) -> Self {
        view.clone()
    }
}

impl<Tag> From<View<Tag>> for Value {
    fn from(view: View<Tag>) -> Self {
        view.0
    }
}

impl<Tag> AsRef<Value> for View<Tag> {
    fn as_ref(&self) -> &Value {
        &self.0
    }
}

impl<Tag> AsMut<Value> for View<Tag> {
    fn as_mut(&mut self) -> &mut Value {
        &mut self.0
    }
}

impl<Tag> ToValue for View<Tag> {
    fn to_value(&self) -> Value {
        self.0.clone()
    }
}

impl<Tag> Clone for View<Tag> {
    fn clone(&self) -> Self {
        self.0.clone().into()
    }
}

impl<Tag> Default for View<Tag> {
    fn default() -> Self {
        Self::new()
    }
}

/// An absent struct, list or map equals an empty one.
impl<Tag> PartialEq for View<Tag> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || self.0.is_zero() && other.0.is_zero()
    }
}

impl<Tag> Eq for View<Tag> {}

impl<Tag> fmt::Debug for View<Tag> {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(output)
    }
}

#[cfg(test)]
mod tests {
    use crate::{IntOrString, apps::DeploymentStatus, core::*, value};

    #[test]
    fn absent_fields_read_as_go_reads_them() {
        let pod = Pod::from(value!({"spec": {"containers": [{"name": "web"}]}}));
        assert_eq!(pod.spec().containers()[0].name(), "web");
        assert_eq!(pod.spec().node_name(), "");
        assert_eq!(pod.spec().priority(), None);
        assert!(pod.status().pod_ips().is_empty());
    }

    #[test]
    fn setters_leave_out_what_the_server_leaves_out() {
        assert_eq!(DeploymentStatus::new().with_replicas(0).raw(), &value!({}));
        assert_eq!(ContainerStatus::new().with_ready(false).raw(), &value!({"ready": false}));
        assert_eq!(PodSpec::new().with_priority(0).raw(), &value!({"priority": 0}));
    }

    #[test]
    fn percentages_round_both_ways() {
        let quarter = IntOrString::from("25%");
        let rounded = [1, 3, 4].map(|total| (quarter.ceil_of(total).unwrap(), quarter.floor_of(total).unwrap()));
        assert_eq!(rounded, [(1, 0), (1, 0), (1, 1)]);
    }
}
