use super::{List, Map, Text, Value};

/// Writes a [`Value`] as JSON is written. A key is a literal or `(expression)`; a value is anything [`ToValue`], and is
/// borrowed. `None` becomes null, which removes the key in a merge patch.
#[macro_export]
macro_rules! value {
    (null) => { $crate::Value::Null };
    ([$($rest:tt)*]) => { $crate::value!(@list [] $($rest)*) };
    ({$($rest:tt)*}) => { $crate::value!(@map [] $($rest)*) };

    (@list [$($done:expr,)*]) => { $crate::Value::list_from([$($done,)*]) };
    (@list [$($done:expr,)*] $item:tt $(, $($rest:tt)*)?) => {
        $crate::value!(@list [$($done,)* $crate::value!($item),] $($($rest)*)?)
    };
    (@list [$($done:expr,)*] $item:expr $(, $($rest:tt)*)?) => {
        $crate::value!(@list [$($done,)* $crate::value!($item),] $($($rest)*)?)
    };

    (@map [$($done:expr,)*]) => { $crate::Value::map_from([$($done,)*]) };
    (@map [$($done:expr,)*] $key:tt : $item:tt $(, $($rest:tt)*)?) => {
        $crate::value!(@map [$($done,)* ($crate::value!(@key $key), $crate::value!($item)),] $($($rest)*)?)
    };
    (@map [$($done:expr,)*] $key:tt : $item:expr $(, $($rest:tt)*)?) => {
        $crate::value!(@map [$($done,)* ($crate::value!(@key $key), $crate::value!($item)),] $($($rest)*)?)
    };
    (@key $key:literal) => { $crate::Text::new_static($key) };
    (@key ($key:expr)) => { $crate::Text::new(&$key) };

    ($other:expr) => { $crate::ToValue::to_value(&$other) };
}

pub trait ToValue {
    fn to_value(&self) -> Value;
}

impl Value {
    pub fn list_from<const N: usize>(items: [Value; N]) -> Self {
        Self::List(items.into())
    }

    pub fn map_from<const N: usize>(entries: [(Text, Value); N]) -> Self {
        Self::Map(Map::from_entries(entries.into(), |_| {}))
    }
}

macro_rules! conversions {
    ($($source:ty => |$name:ident| $converted:expr,)*) => {$(
        impl From<$source> for Value {
            #[inline]
            fn from($name: $source) -> Self {
                $converted
            }
        }

        impl ToValue for $source {
            fn to_value(&self) -> Value {
                self.clone().into()
            }
        }
    )*};
}

conversions! {
    bool => |flag| Self::Bool(flag),
    i64 => |number| Self::Int(number),
    i32 => |number| Self::Int(number.into()),
    u32 => |number| Self::Int(number.into()),
    u16 => |number| Self::Int(number.into()),
    u64 => |number| i64::try_from(number).map_or(Self::Float(number as f64), Self::Int),
    usize => |number| (number as u64).into(),
    // A whole number has one form, so that 1.0 equals 1.
    f64 => |number| if number.fract() == 0.0 && number.abs() < 9e18 { Self::Int(number as i64) } else { Self::Float(number) },
    String => |text| Self::Str(text.into()),
    Text => |text| Self::Str(text),
    List => |items| Self::List(items),
    Map => |map| Self::Map(map),
    crate::Time => |time| crate::time::seconds(time),
    crate::Quantity => |quantity| quantity.to_string().into(),
}

impl From<&str> for Value {
    #[inline]
    fn from(text: &str) -> Self {
        Self::Str(text.into())
    }
}

impl From<&Text> for Value {
    fn from(text: &Text) -> Self {
        Self::Str(text.clone())
    }
}

impl From<&Value> for Value {
    fn from(value: &Value) -> Self {
        value.clone()
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(option: Option<T>) -> Self {
        option.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        items.into_iter().collect()
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl ToValue for Value {
    fn to_value(&self) -> Value {
        self.clone()
    }
}

impl ToValue for str {
    fn to_value(&self) -> Value {
        self.into()
    }
}

impl<T: ToValue + ?Sized> ToValue for &T {
    fn to_value(&self) -> Value {
        (**self).to_value()
    }
}

impl<T: ToValue> ToValue for Option<T> {
    fn to_value(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::to_value)
    }
}

impl<T: ToValue> ToValue for [T] {
    fn to_value(&self) -> Value {
        self.iter().map(T::to_value).collect()
    }
}

impl<T: ToValue> ToValue for Vec<T> {
    fn to_value(&self) -> Value {
        self.as_slice().to_value()
    }
}
