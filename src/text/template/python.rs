//! Makes minijinja test and print values as Jinja2 does in Python, since a model was trained on exactly that text.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, Value};

use super::jinja::refuse;
use crate::chat::json_scanner::push_escaped;
use crate::text::special_tokens::is_tag;

pub(super) fn install(environment: &mut Environment<'static>) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, _, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&to_text(value))?),
    });
    environment.add_filter("string", |value: &Value| to_text(value));
    environment.add_filter("tojson", tojson);
    let is_collection = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    };
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
    });
}

/// Python's `str`.
fn to_text(value: &Value) -> String {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => value.to_string(),
        _ => Printer {
            is_json: false,
            ..Printer::json()
        }
        .print(value),
    }
}

/// Python's `json.dumps`, with a space after each comma and colon.
pub(in crate::text) fn spaced_json(value: &serde_json::Value) -> String {
    Printer::json().print(&Value::from_serialize(value))
}

/// The filter of transformers, which unlike Jinja's escapes nothing for HTML.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut printer = Printer::json();
    printer.ensures_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    printer.sorts_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    printer.indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        [printer.comma, printer.colon] = separators
            .try_into()
            .map_err(|_| refuse("separators must be a pair".into()))?;
    } else if printer.indent.is_some() {
        printer.comma = ",".into();
    }
    Ok(printer.print(value))
}

/// Writes values as `json.dumps` or as `repr` does.
struct Printer {
    is_json: bool,
    ensures_ascii: bool,
    sorts_keys: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Printer {
    fn json() -> Self {
        Self {
            is_json: true,
            ensures_ascii: false,
            sorts_keys: false,
            indent: None,
            comma: ", ".into(),
            colon: ": ".into(),
        }
    }

    fn print(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    /// The nesting of a conversation's JSON has been checked, which bounds the recursion.
    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match (value.kind(), value.as_str()) {
            (_, Some(text)) if self.is_json => self.write_json_string(text, out),
            (_, Some(text)) => write_repr(text, out),
            (ValueKind::Map | ValueKind::Seq | ValueKind::Iterable, _) => {
                self.write_collection(value, depth, out)
            }
            (ValueKind::Number, _) if !value.is_integer() => {
                *out += &float_repr(f64::try_from(value.clone()).unwrap_or(f64::NAN))
            }
            (ValueKind::Bool, _) if self.is_json => {
                *out += if value.is_true() { "true" } else { "false" }
            }
            (ValueKind::None | ValueKind::Undefined, _) if self.is_json => *out += "null",
            _ => *out += &value.to_string(),
        }
    }

    fn write_collection(&self, value: &Value, depth: usize, out: &mut String) {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter().into_iter().flatten().collect();
        if is_map && self.sorts_keys {
            items.sort();
        }
        let new_line = |depth: usize, out: &mut String| {
            if let Some(indent) = self.indent {
                out.push('\n');
                *out += &" ".repeat(indent * depth);
            }
        };
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                *out += &self.comma;
            }
            new_line(depth + 1, out);
            self.write(item, depth + 1, out);
            if is_map {
                *out += &self.colon;
                self.write(&value.get_item(item).unwrap_or_default(), depth + 1, out);
            }
        }
        if !items.is_empty() {
            new_line(depth, out);
        }
        out.push(if is_map { '}' } else { ']' });
    }

    fn write_json_string(&self, text: &str, out: &mut String) {
        out.push('"');
        for c in text.chars() {
            // A tag must stay as it is, to keep marking a special token that a user spelled.
            if self.ensures_ascii && c > '~' && !is_tag(c) {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    write!(out, "\\u{unit:04x}").expect("strings take any text");
                }
            } else {
                push_escaped(c, out);
            }
        }
        out.push('"');
    }
}

fn write_repr(text: &str, out: &mut String) {
    let quote = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    // Rust and Python agree on what is printable, except for a combining mark at the start of a string.
    let is_printable =
        |c: char| (' '..='~').contains(&c) || format!("a{c}").escape_debug().count() == 2;
    out.push(quote);
    for c in text.chars() {
        match c {
            '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            _ if is_printable(c) => out.push(c),
            '\0'..='\u{ff}' => *out += &format!("\\x{:02x}", u32::from(c)),
            '\0'..='\u{ffff}' => *out += &format!("\\u{:04x}", u32::from(c)),
            _ => *out += &format!("\\U{:08x}", u32::from(c)),
        }
    }
    out.push(quote);
}

/// Rust's debug format changes to an exponent at the same sizes as Python, but writes no sign and no leading zero there.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_print_and_test_as_in_python() {
        let mut environment = Environment::new();
        install(&mut environment);
        let value = json!({ "b": [1e-7, 1e16, 2.0, true, null], "a": "it's é\u{a0}\n" });
        for (template, expected) in [
            (
                "{{ v }}",
                r#"{'b': [1e-07, 1e+16, 2.0, True, None], 'a': "it's é\xa0\n"}"#,
            ),
            (
                "{{ v | tojson(sort_keys=true, ensure_ascii=true, separators=[',', ':']) }}",
                r#"{"a":"it's \u00e9\u00a0\n","b":[1e-07,1e+16,2.0,true,null]}"#,
            ),
            (
                "{{ [[], {'k': 1}] | tojson(indent=1) }}",
                "[\n [],\n {\n  \"k\": 1\n }\n]",
            ),
            ("{{ none is iterable }} {{ v.a is sequence }}", "False True"),
        ] {
            let rendered = environment.render_str(template, json!({ "v": value }));
            assert_eq!(rendered.unwrap(), expected);
        }
    }
}
