//! Seeded inputs for this crate's property tests.

use proptest::test_runner::{Config, RngSeed};
use skeg_api::{Value, value};

use crate::{ListKind, Shape, builtin, conform};

pub fn seeded() -> Config {
    Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// An object that conforms to the shape. Scalars come from small pools, so that two samples overlap.
pub fn sample(shape: &Shape, seed: u64) -> Value {
    conform(&generate(shape, &mut fastrand::Rng::with_seed(seed), 0), shape, &Value::Null).unwrap().value
}

fn generate(shape: &Shape, random: &mut fastrand::Rng, depth: u32) -> Value {
    let mut pick = |pool: Value| pool[random.usize(..pool.items().len())].clone();
    match shape {
        Shape::Bool => pick(value!([true, false])),
        Shape::Int32 | Shape::Int64 => pick(value!([0, 1, -7, 300])),
        Shape::Float => pick(value!([0.5, 2])),
        Shape::Str => pick(value!(["a", "b", "é\"\n", "x".repeat(200)])),
        Shape::Bytes => pick(value!(["AAEC", "Yg=="])),
        Shape::Time => pick(value!(["2025-01-02T03:04:05Z", "1960-01-01T00:00:00Z"])),
        Shape::MicroTime => pick(value!(["2025-01-02T03:04:05.000006Z", "1960-01-01T00:00:00.500000Z"])),
        Shape::Quantity => pick(value!(["100m", "1Gi", "0"])),
        Shape::IntOrString => pick(value!([0, 80, "http"])),
        Shape::Any | Shape::Opaque => pick(value!([{"a": [1, null]}, {"b": {}}])),
        Shape::Strings => pick(value!([["a"], ["a", "b"]])),
        Shape::SchemaOrBool | Shape::SchemaOrArray | Shape::SchemaOrStrings => {
            generate(builtin::json_schema(), random, depth + 1)
        }
        Shape::List(list) => {
            let mut items: Vec<_> = (0..random.usize(1..3)).map(|_| generate(&list.item, random, depth + 1)).collect();
            if let ListKind::Map(keys) = &list.kind {
                for (item, key) in items.iter_mut().flat_map(|item| Some((item, keys.first()?))) {
                    keys.iter()
                        .for_each(|key| item[key.as_str()] = generate(list.item.child(key).unwrap(), random, depth));
                    item.set(key, Some(item[key.as_str()].clone()).filter(|key| !key.is_zero()).unwrap_or(1.into()));
                }
                items.dedup_by(|a, b| a[keys[0].as_str()] == b[keys[0].as_str()]);
            }
            items.dedup();
            items.into()
        }
        Shape::Builtin { .. } | Shape::Object(_) => {
            let (object, mut value) = (shape.object().unwrap(), Value::object());
            let rest = object.rest.iter().flat_map(|rest| [("a", rest), ("b", rest)]);
            for (key, shape) in object.fields.iter().map(|field| (field.name.as_str(), &field.shape)).chain(rest) {
                if random.u32(..=depth) == 0 && depth < 9 {
                    value[key] = generate(shape, random, depth + 1);
                }
            }
            value
        }
    }
}
