//! Measures and compares free-form JSON: schemas, template arguments and the arguments of tool calls.

use std::ops::AddAssign;

use serde_json::{Map, Value};

/// Stored conversations are parsed with a limit of 128 levels, of which they take some themselves.
pub(crate) const MAX_JSON_DEPTH: usize = 100;
/// The most JSON values in a request or a conversation. A message counts as one.
pub(crate) const MAX_JSON_VALUES: usize = 1 << 18;
/// What a parsed value takes on the heap beside its text, at most, with its share of its container.
pub(crate) const HEAP_BYTES_PER_VALUE: usize = 256;

/// The size of some JSON, or of what will become JSON.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct JsonSize {
    /// Of all strings and keys.
    pub text_bytes: usize,
    pub values: usize,
    /// Levels past [`MAX_JSON_DEPTH`] + 1 are not visited.
    pub depth: usize,
    /// The images of messages, and the bytes of their files.
    pub images: usize,
    pub image_bytes: usize,
}

impl JsonSize {
    pub fn of(value: &Value) -> Self {
        let mut size = Self::default();
        size.add_value(value, 0);
        size
    }

    pub fn of_object(fields: &Map<String, Value>) -> Self {
        let mut size = Self::default();
        size.add_fields(fields, 1);
        size
    }

    /// One value that holds these strings.
    pub fn of_strings<'a>(strings: impl IntoIterator<Item = &'a String>) -> Self {
        Self {
            text_bytes: strings.into_iter().map(String::len).sum(),
            values: 1,
            ..Self::default()
        }
    }

    pub fn heap_bytes(self) -> usize {
        self.text_bytes + self.image_bytes + self.values * HEAP_BYTES_PER_VALUE
    }

    fn add_value(&mut self, value: &Value, depth: usize) {
        self.values += 1;
        match value {
            Value::String(text) => self.text_bytes += text.len(),
            Value::Array(items) if self.enter(depth + 1) => {
                for item in items {
                    self.add_value(item, depth + 1);
                }
            }
            Value::Object(fields) => self.add_fields(fields, depth + 1),
            _ => {}
        }
    }

    fn add_fields(&mut self, fields: &Map<String, Value>, depth: usize) {
        if self.enter(depth) {
            for (key, field) in fields {
                self.text_bytes += key.len();
                self.add_value(field, depth);
            }
        }
    }

    /// Notes a container at this depth, and says whether to look inside it.
    fn enter(&mut self, depth: usize) -> bool {
        self.depth = self.depth.max(depth);
        depth <= MAX_JSON_DEPTH
    }
}

impl AddAssign for JsonSize {
    fn add_assign(&mut self, other: Self) {
        self.text_bytes += other.text_bytes;
        self.values += other.values;
        self.images += other.images;
        self.image_bytes += other.image_bytes;
        self.depth = self.depth.max(other.depth);
    }
}

/// Whether two values are written the same way. `==` ignores the order of keys and the sign of zero,
/// and a chat template shows both.
pub(crate) fn is_same_value(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Object(a), Value::Object(b)) => is_same_object(a, b),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same_value(a, b))
        }
        (Value::Number(a), Value::Number(b)) => {
            a == b && a.as_f64().map(f64::to_bits) == b.as_f64().map(f64::to_bits)
        }
        _ => a == b,
    }
}

pub(crate) fn is_same_object(a: &Map<String, Value>, b: &Map<String, Value>) -> bool {
    let mut pairs = a.iter().zip(b);
    a.len() == b.len() && pairs.all(|(a, b)| a.0 == b.0 && is_same_value(a.1, b.1))
}
