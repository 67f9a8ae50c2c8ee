//! Sessions on disk: snapshot files, and the state folder.
//!
//! Users keep both across upgrades. A change of format needs a new version number, and a reader for
//! every earlier one.

#[cfg(feature = "state")]
mod database;
pub(crate) mod snapshot;
mod state;

use std::path::Path;

use crate::Error;
pub(crate) use state::{Receipt, StateFolder};

fn problem(path: &Path, cause: impl ToString) -> Error {
    Error::Storage {
        path: path.to_owned(),
        cause: cause.to_string(),
    }
}

pub(crate) fn token_bytes(tokens: &[u32]) -> Vec<u8> {
    tokens
        .iter()
        .flat_map(|token| token.to_le_bytes())
        .collect()
}

fn tokens_of(bytes: &[u8]) -> Option<Vec<u32>> {
    let (tokens, rest) = bytes.as_chunks();
    rest.is_empty()
        .then(|| tokens.iter().copied().map(u32::from_le_bytes).collect())
}
