//! A program written against release 0.1.0 (commit 1b120ca). It uses every public item, flag, route and
//! RPC of that release, and passes there too.
//!
//! Do not edit it to make it pass: if it fails, users' programs fail in the same way. A later release
//! adds files of its own.

#![cfg(all(unix, feature = "cli", feature = "serve"))]

mod commands;
mod library;
mod servers;
mod types;

use std::collections::BTreeSet;

use serde_json::Value;

const MODEL: &str = "tests/fixtures/tiny-bf16";

/// The path of every key in `value`, with `[]` for the items of a list.
fn key_paths(value: &Value, prefix: &str, paths: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => {
            for item in items {
                key_paths(item, &format!("{prefix}[]"), paths);
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                let path = format!("{prefix}.{key}");
                key_paths(field, &path, paths);
                paths.insert(path);
            }
        }
        _ => {}
    }
}

/// Checks that `value` has all the keys that the release gave for the output called `name`.
#[track_caller]
fn assert_keys(name: &str, value: &Value) {
    let mut found = BTreeSet::new();
    key_paths(value, "", &mut found);
    let released = include_str!("keys.txt")
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    for path in released.expect("keys.txt has this output").split(' ') {
        assert!(found.contains(path), "{name} has lost {path}: {value}");
    }
}
