use std::fmt;

use ecow::EcoVec;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor},
};

use super::{Map, Text, Value};

impl Value {
    /// Nesting is limited to 128 levels.
    pub fn from_json(json: &[u8]) -> serde_json::Result<Self> {
        Ok(Self::from_json_with_duplicates(json)?.0)
    }

    /// Also gives the path of each key that appeared twice in one map.
    pub fn from_json_with_duplicates(json: &[u8]) -> serde_json::Result<(Self, Vec<Text>)> {
        // One check of the whole text is cheaper than serde_json's check of each string.
        let text = str::from_utf8(json).map_err(serde_json::Error::custom)?;
        let mut deserializer = serde_json::Deserializer::from_str(text);
        let parsed = Self::deserialize_with_duplicates(&mut deserializer)?;
        deserializer.end()?;
        Ok(parsed)
    }

    pub fn deserialize_with_duplicates<'de, D: Deserializer<'de>>(input: D) -> Result<(Self, Vec<Text>), D::Error> {
        let mut builder = Builder::default();
        let value = DeserializeSeed::deserialize(&mut builder, input)?;
        Ok((value, builder.duplicates))
    }

    /// Canonical: keys are sorted, and there is no white space.
    pub fn to_json(&self) -> Vec<u8> {
        let mut json = Vec::with_capacity(256);
        self.write_json(&mut json);
        json
    }

    pub fn write_json(&self, json: &mut Vec<u8>) {
        let written = serde_json::to_writer(json, self);
        debug_assert!(written.is_ok(), "keys are strings and a Vec takes any write");
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => output.serialize_unit(),
            Self::Bool(flag) => output.serialize_bool(*flag),
            Self::Int(number) => output.serialize_i64(*number),
            Self::Float(number) => output.serialize_f64(*number),
            Self::Str(text) => output.serialize_str(text),
            Self::List(items) => output.collect_seq(items),
            Self::Map(map) => output.collect_map(map.iter().map(|(key, value)| (key.as_str(), value))),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Self::deserialize_with_duplicates(input)?.0)
    }
}

/// Compact JSON, or indented with `{:#}`.
impl fmt::Display for Value {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let json = if output.alternate() { serde_json::to_string_pretty(self) } else { serde_json::to_string(self) };
        output.write_str(&json.map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, output)
    }
}

/// Children gather on shared stacks, so that each list and map is allocated once, at its exact size.
#[derive(Default)]
struct Builder {
    items: Vec<Value>,
    entries: Vec<(Text, Value)>,
    duplicates: Vec<Text>,
}

const MAX_DUPLICATES: usize = 100;

impl Builder {
    /// Puts a step in front of the paths of the duplicates past the first `known`. Gives how many there are now.
    fn place_duplicates(&mut self, known: usize, step: fmt::Arguments) -> usize {
        for path in &mut self.duplicates[known..] {
            *path = format!("{step}{}{path}", if path.starts_with('[') { "" } else { "." }).into();
        }
        self.duplicates.len()
    }
}

impl<'de> DeserializeSeed<'de> for &mut Builder {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Builder {
    type Value = Value;

    fn expecting(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Value, E> {
        if number.is_finite() { Ok(number.into()) } else { Err(E::custom("JSON has no infinity or NaN")) }
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let start = self.items.len();
        let mut known = self.duplicates.len();
        while let Some(item) = input.next_element_seed(&mut *self)? {
            known = self.place_duplicates(known, format_args!("[{}]", self.items.len() - start));
            self.items.push(item);
        }
        Ok(Value::List(self.items.drain(start..).collect()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let start = self.entries.len();
        while let Some(key) = input.next_key_seed(&mut *self)? {
            // YAML allows any scalar as a key.
            let key = if let Value::Str(text) = key { text } else { key.to_string().into() };
            let known = self.duplicates.len();
            let value = input.next_value_seed(&mut *self)?;
            // Cut short, since each duplicate below it repeats it.
            self.place_duplicates(known, format_args!("{:.400}", key.as_str()));
            self.entries.push((key, value));
        }
        let entries: EcoVec<_> = self.entries.drain(start..).collect();
        Ok(Value::Map(Map::from_entries(entries, |key| {
            self.duplicates.extend((self.duplicates.len() < MAX_DUPLICATES).then(|| key.clone()))
        })))
    }
}
