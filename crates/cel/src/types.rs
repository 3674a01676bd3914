use std::{collections::BTreeMap, fmt, sync::Arc};

use skeg_api::Text;

/// What the checker knows of a value, and how the evaluator reads JSON as one.
#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Dyn,
    /// `bool`, `string`, `timestamp`, `quantity` and every other type without parts.
    Named(&'static str),
    List(Arc<Type>),
    /// A list that equals any other with the same items.
    Set(Arc<Type>),
    /// By its values.
    Map(Arc<Type>),
    Optional(Arc<Type>),
    Object(Arc<ObjectType>),
}

/// Fields by the name that an expression uses, each with its JSON key.
#[derive(Debug, Default, PartialEq)]
pub struct ObjectType(pub(crate) BTreeMap<Text, (Text, Type)>);

const RESERVED: &str = "true false null in as break const continue else for function if import let loop package namespace return var void while";

impl Type {
    pub const BOOL: Self = Self::Named("bool");
    pub const INT: Self = Self::Named("int");
    pub const DOUBLE: Self = Self::Named("double");
    pub const STRING: Self = Self::Named("string");
    pub const BYTES: Self = Self::Named("bytes");
    pub const TIMESTAMP: Self = Self::Named("timestamp");
    pub const DURATION: Self = Self::Named("duration");
    pub const AUTHORIZER: Self = Self::Named("authorizer");

    pub fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        let mut object = ObjectType::default();
        for (key, field) in fields {
            if RESERVED.split(' ').any(|word| word == key) {
                object.0.insert(format!("__{key}__").into(), (key.into(), field.clone()));
            }
            let escaped = key
                .replace("__", "__underscores__")
                .replace('.', "__dot__")
                .replace('-', "__dash__")
                .replace('/', "__slash__");
            object.0.insert(escaped.into(), (key.into(), field));
        }
        Self::Object(Arc::new(object))
    }

    /// The items of a list, the values of a map or the content of an optional.
    pub(crate) fn inner(&self) -> &Self {
        match self {
            Self::List(inner) | Self::Set(inner) | Self::Map(inner) | Self::Optional(inner) => inner,
            _ => &Self::Dyn,
        }
    }

    pub(crate) fn is_list(&self) -> bool {
        matches!(self, Self::List(_) | Self::Set(_))
    }

    /// Whether a value could be of both types.
    pub(crate) fn fits(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Dyn, _) | (_, Self::Dyn) | (Self::Object(_), Self::Object(_)) => true,
            (Self::Named("null_type"), other) | (other, Self::Named("null_type")) => {
                !matches!(other, Self::Named("bool" | "int" | "uint" | "double"))
            }
            (Self::Named(ours), Self::Named(theirs)) => ours == theirs,
            (Self::Map(ours), Self::Map(theirs)) | (Self::Optional(ours), Self::Optional(theirs)) => ours.fits(theirs),
            _ => self.is_list() && other.is_list() && self.inner().fits(other.inner()),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Dyn => output.write_str("dyn"),
            Self::Named(name) => output.write_str(name),
            Self::List(item) | Self::Set(item) => write!(output, "list({item})"),
            Self::Map(value) => write!(output, "map({value})"),
            Self::Optional(inner) => write!(output, "optional({inner})"),
            Self::Object(_) => output.write_str("object"),
        }
    }
}
