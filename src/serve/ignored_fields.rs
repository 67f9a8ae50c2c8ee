//! Logs the request fields that the server does not know, each name once.

use std::collections::HashSet;

use parking_lot::Mutex;

/// Clients choose the names, so only this many are remembered and logged.
const MAX_NAMES: usize = 1024;

#[derive(Default)]
pub(super) struct IgnoredFields(Mutex<HashSet<String>>);

impl IgnoredFields {
    pub fn log(&self, names: Vec<String>) {
        for name in names {
            let is_new = {
                let mut seen = self.0.lock();
                seen.len() < MAX_NAMES && seen.insert(name.clone())
            };
            if is_new {
                tracing::warn!("a request has the field {name:?}, which is ignored");
            }
        }
    }
}
