use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use skeg_api::Value;
use skeg_schema::{Shape, protobuf};
use skeg_store::Revision;
use smol_str::ToSmolStr;

/// One revision of an object. Each encoding is made at most once, for all its readers, lists and watchers.
pub struct Stored {
    pub value: Value,
    pub revision: Revision,
    /// Its size in the store.
    pub bytes: usize,
    json: OnceLock<TypedJson>,
    protobuf: OnceLock<Bytes>,
    /// The custom resource schema under which it is known to need no pruning and no defaults.
    settled_under: AtomicU64,
}

/// An object's JSON with `apiVersion` and `kind` first, since the items of a built-in list go without them.
pub struct TypedJson {
    pub bytes: Bytes,
    rest: usize,
}

impl Stored {
    pub fn new(mut value: Value, revision: Revision, bytes: usize) -> Arc<Self> {
        value["metadata"].map_mut().insert("resourceVersion", revision.to_smolstr());
        Self::wrap(value, revision, bytes)
    }

    /// Something that is sent like an object but is not in the store, such as a converted one or a `Status`.
    pub fn transient(value: Value) -> Arc<Self> {
        let revision = value["metadata"]["resourceVersion"].str().parse().unwrap_or_default();
        Self::wrap(value, revision, 0)
    }

    fn wrap(value: Value, revision: Revision, bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            value,
            revision,
            bytes,
            json: OnceLock::new(),
            protobuf: OnceLock::new(),
            settled_under: AtomicU64::new(0),
        })
    }

    pub fn namespace(&self) -> &str {
        self.value["metadata"]["namespace"].str()
    }

    pub fn name(&self) -> &str {
        self.value["metadata"]["name"].str()
    }

    pub fn json(&self) -> &TypedJson {
        self.json.get_or_init(|| {
            let mut json = Vec::with_capacity(self.bytes + 64);
            let mut rest = self.value.clone();
            json.push(b'{');
            for key in ["kind", "apiVersion"] {
                if let Some(name) = rest.remove(key) {
                    json.extend([b"\"", key.as_bytes(), b"\":"].into_iter().flatten());
                    name.write_json(&mut json);
                    json.push(b',');
                }
            }
            // The rest opens with a brace of its own, which takes the place of the last separator.
            let separator = json.pop().filter(|separator| *separator == b'{' || !rest.is_zero());
            let start = json.len();
            rest.write_json(&mut json);
            json[start] = separator.unwrap_or(b' ');
            TypedJson { bytes: json.into(), rest: start + 1 }
        })
    }

    /// The message, without an envelope.
    pub fn protobuf(&self, shape: &Shape) -> &Bytes {
        self.protobuf.get_or_init(|| protobuf::encode_message(&self.value, shape).into_boxed_slice().into())
    }

    pub fn is_settled_under(&self, schema: u64) -> bool {
        self.settled_under.load(Ordering::Relaxed) == schema
    }

    pub fn settle_under(&self, schema: u64) {
        self.settled_under.store(schema, Ordering::Relaxed);
    }
}

impl TypedJson {
    pub fn write_untyped(&self, output: &mut Vec<u8>) {
        output.push(b'{');
        output.extend_from_slice(&self.bytes[self.rest..]);
    }
}
