use base64::prelude::*;
use skeg_api::{Text, Time, Value, time};

use super::{
    Layout, MAGIC, ProtobufError, Slot,
    wire::{Reader, Record},
};
use crate::{Field, MAX_NESTING, Presence, Shape, builtin};

type Decoded<T = Value> = Result<T, ProtobufError>;

/// Reads a body as the kind that its envelope names, or as `expected` if that is no built-in kind. The result still
/// needs [`conform`](crate::conform).
pub fn decode(body: &[u8], expected: &Shape) -> Decoded {
    let envelope = body.strip_prefix(MAGIC).ok_or(ProtobufError("the body does not start with \"k8s\\0\""))?;
    let [type_meta, raw] = Record::Bytes(envelope).fields()?;
    let [api_version, kind] = type_meta.unwrap_or(EMPTY).fields()?.map(|field| text(field.unwrap_or(EMPTY)));
    let (api_version, kind) = (api_version?, kind?);
    let named = builtin::kind(&api_version, &kind);
    let mut object = value(raw.unwrap_or(EMPTY), named.as_ref().unwrap_or(expected), 0)?;
    for (key, text) in [("apiVersion", api_version), ("kind", kind)] {
        object.set(key, Some(text).filter(|text| !text.is_empty()));
    }
    Ok(object)
}

const EMPTY: Record = Record::Bytes(&[]);
const ZERO: Record = Record::Number(0);

fn text(record: Record) -> Decoded<Text> {
    Ok(String::from_utf8_lossy(record.bytes()?).into())
}

fn value(record: Record, shape: &Shape, depth: usize) -> Decoded {
    if depth > MAX_NESTING {
        return Err(ProtobufError("messages nest too deeply"));
    }
    let schema = |record: Record<'_>| value(record, builtin::json_schema(), depth + 1);
    Ok(match shape {
        Shape::Bool => (record.number()? != 0).into(),
        Shape::Int32 => (record.number()? as i32).into(),
        Shape::Int64 => (record.number()? as i64).into(),
        Shape::Float => {
            let number = Some(f64::from_bits(record.number()?)).filter(|number| number.is_finite());
            number.ok_or(ProtobufError("JSON has no infinity or NaN"))?.into()
        }
        Shape::Str => text(record)?.into(),
        Shape::Bytes => BASE64_STANDARD.encode(record.bytes()?).into(),
        Shape::Time | Shape::MicroTime if record.bytes()?.is_empty() => Value::Null,
        Shape::Time | Shape::MicroTime => {
            let [seconds, nanos] = record.fields()?.map(|field| field.unwrap_or(ZERO).number());
            let parsed = Time::from_nanosecond(i128::from(seconds? as i64) * 1_000_000_000 + i128::from(nanos? as i32));
            let print = if matches!(shape, Shape::Time) { time::seconds } else { time::micro };
            print(parsed.map_err(|_| ProtobufError("a time is out of range"))?)
        }
        Shape::Quantity => record.fields::<1>()?[0].map(text).transpose()?.into(),
        Shape::IntOrString => match record.fields()? {
            [Some(Record::Number(1)), _, string] => text(string.unwrap_or(EMPTY))?.into(),
            [_, number, _] => value(number.unwrap_or(ZERO), &Shape::Int32, depth)?,
        },
        Shape::Any | Shape::Opaque => match record.fields::<1>()?[0].unwrap_or(EMPTY).bytes()? {
            [] => Value::Null,
            json => Value::from_json(json).map_err(|_| ProtobufError("an embedded object is not JSON"))?,
        },
        Shape::Strings => repeated(record, 1, |item| text(item).map(Value::Str))?,
        Shape::SchemaOrBool => match record.fields()? {
            [_, Some(inner)] => schema(inner)?,
            [allows, None] => value(allows.unwrap_or(ZERO), &Shape::Bool, depth)?,
        },
        Shape::SchemaOrArray | Shape::SchemaOrStrings => match record.fields()? {
            [Some(inner)] => schema(inner)?,
            [None] if matches!(shape, Shape::SchemaOrArray) => repeated(record, 2, schema)?,
            [None] => repeated(record, 2, |item| text(item).map(Value::Str))?,
        },
        Shape::Builtin { index, .. } => {
            let builtin = builtin::get(*index);
            let mut members = Members { fields: &builtin.shape.fields, entries: Vec::new(), depth: depth + 1 };
            members.read(record, &builtin.layout)?;
            members.finish()
        }
        Shape::List(_) | Shape::Object(_) => return Err(ProtobufError("this kind has no protobuf form")),
    })
}

fn repeated(message: Record, wanted: u32, read: impl Fn(Record) -> Decoded) -> Decoded {
    let (mut reader, mut items) = (Reader(message.bytes()?), Vec::new());
    while let Some((number, record)) = reader.record()? {
        items.extend((number == wanted).then(|| read(record)).transpose()?);
    }
    Ok(items.into())
}

/// A struct's members as they arrive: each item of a list and each entry of a map is a record of its own.
struct Members {
    fields: &'static [Field],
    entries: Vec<(usize, Text, Value)>,
    depth: usize,
}

impl Members {
    fn read(&mut self, message: Record, layout: &Layout) -> Decoded<()> {
        let mut reader = Reader(message.bytes()?);
        while let Some((number, record)) = reader.record()? {
            match layout.position(number).map(|at| &layout.0[at].1) {
                Ok(Slot::Field(at)) => self.add(*at, record)?,
                Ok(Slot::Inline(inner)) => self.read(record, inner)?,
                // A newer client's field, which upstream also drops unseen.
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn add(&mut self, at: usize, record: Record) -> Decoded<()> {
        let (field, no_key) = (&self.fields[at], Text::default());
        match (&field.shape, record) {
            (Shape::List(list), Record::Bytes(packed)) if matches!(list.item, Shape::Int32 | Shape::Int64) => {
                let mut reader = Reader(packed);
                while !reader.0.is_empty() {
                    self.add(at, Record::Number(reader.varint()?))?;
                }
            }
            (Shape::List(list), _) => self.entries.push((at, no_key, value(record, &list.item, self.depth)?)),
            (Shape::Object(map), _) => {
                let [key, member] = record.fields()?;
                let member = value(member.unwrap_or(EMPTY), map.rest.as_ref().unwrap_or(&Shape::Any), self.depth)?;
                self.entries.push((at, text(key.unwrap_or(EMPTY))?, member));
            }
            (shape, _) => {
                let member = value(record, shape, self.depth)?;
                if field.presence != Presence::OmitZero || !member.is_zero() {
                    self.entries.push((at, no_key, member));
                }
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Value {
        self.entries.sort_by_key(|(at, ..)| *at);
        let members = self.entries.chunk_by_mut(|a, b| a.0 == b.0).map(|run| {
            let field = &self.fields[run[0].0];
            let records = run.iter_mut().map(|(_, key, member)| (std::mem::take(key), member.take()));
            let member = match field.shape {
                Shape::List(_) => records.map(|(_, item)| item).collect(),
                Shape::Object(_) => Value::Map(records.collect()),
                _ => records.last().map(|(_, last)| last).unwrap_or_default(),
            };
            (field.name.clone(), member)
        });
        Value::Map(members.collect())
    }
}
