use std::sync::Arc;

use parking_lot::RwLock;

/// Something computed from collections, such as compiled webhooks. It is brought up to date when it is next needed, so
/// a request always sees the effect of the writes before it.
pub struct Derived<T>(RwLock<Option<(u64, Arc<T>)>>);

impl<T> Derived<T> {
    /// `version` grows whenever an input changes, and is read before the inputs are. `build` gets the last result.
    pub fn get(&self, version: u64, build: impl FnOnce(Option<&T>) -> T) -> Arc<T> {
        let fresh = |known: &Option<(u64, Arc<T>)>| {
            known.as_ref().filter(|(built_at, _)| *built_at >= version).map(|(_, value)| value.clone())
        };
        if let Some(value) = fresh(&self.0.read()) {
            return value;
        }
        let mut known = self.0.write();
        fresh(&known).unwrap_or_else(|| {
            let value = Arc::new(build(known.as_ref().map(|(_, last)| &**last)));
            known.insert((version, value)).1.clone()
        })
    }
}

impl<T> Default for Derived<T> {
    fn default() -> Self {
        Self(RwLock::new(None))
    }
}
