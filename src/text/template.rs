//! Renders a model's chat template as transformers does.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;
use std::path::Path;

use actorlm_backends::read_text;
use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter};
use serde_json::{Map, Value};

use crate::Error;

const NAME: &str = "chat_template";
/// Far more instructions than any real template runs, so that a faulty one cannot spin for ever.
const FULL_FUEL: u64 = 50_000_000;
/// About as many instructions as run within the time of a job in the workers' quick queue.
const QUICK_FUEL: u64 = 300_000;

/// How many instructions a rendering may run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fuel {
    Quick,
    Full,
}

pub(super) struct Template {
    environment: Environment<'static>,
    /// The same environment, with the lower limit on instructions.
    quick_environment: Environment<'static>,
}

/// Collects a rendering for as long as `check` accepts its length.
struct CheckedOutput<F> {
    bytes: Vec<u8>,
    check: F,
    refusal: Option<Error>,
}

impl<F: Fn(usize) -> Result<(), Error>> io::Write for CheckedOutput<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Err(refusal) = (self.check)(self.bytes.len() + bytes.len()) {
            self.refusal = Some(refusal);
            return Err(io::ErrorKind::Other.into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn template<'a>(environment: &'a Environment<'static>) -> minijinja::Template<'a, 'a> {
    environment.get_template(NAME).expect("added when opened")
}

/// A token in `tokenizer_config.json` is its text, or an object that holds it.
pub(super) fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

fn source(folder: &Path, settings: &Map<String, Value>) -> Result<String, Error> {
    let file = folder.join("chat_template.jinja");
    if file.exists() {
        return Ok(read_text(&file)?);
    }
    let source = match settings.get(NAME) {
        Some(Value::Array(named)) => named
            .iter()
            .find(|entry| entry["name"] == "default")
            .map(|entry| &entry["template"]),
        other => other,
    };
    source
        .and_then(Value::as_str)
        .map(str::to_owned)
        .ok_or_else(|| {
            Error::Text(
                "the model has no chat template; use its instruct version, or send raw text".into(),
            )
        })
}

fn refuse(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| refuse(format!("{format:?} is not a date format")))?;
    Ok(text)
}

/// Python's `json.dumps` puts a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}

fn format_json(value: &Value, formatter: impl Formatter) -> String {
    let mut text = Vec::new();
    value
        .serialize(&mut serde_json::Serializer::with_formatter(
            &mut text, formatter,
        ))
        .expect("its keys are strings");
    String::from_utf8(text).expect("JSON is UTF-8")
}

pub(super) fn spaced_json(value: &Value) -> String {
    format_json(value, Spaced)
}

/// The filter of transformers, which unlike Jinja's escapes nothing for HTML.
fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut value = serde_json::to_value(value).map_err(|cause| refuse(cause.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    Ok(match options.get::<Option<u8>>("indent")? {
        Some(indent) => format_json(
            &value,
            PrettyFormatter::with_indent(&vec![b' '; indent.into()]),
        ),
        None => spaced_json(&value),
    })
}

impl Template {
    pub fn open(folder: &Path, settings: &Map<String, Value>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FULL_FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(refuse(message))
        });
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", tojson);
        let tokens = settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let tokens: BTreeMap<_, _> = tokens
            .filter_map(|(name, token)| Some((name, token_text(token)?)))
            .collect();
        for (name, text) in tokens {
            environment.add_global(name.clone(), text);
        }
        for unset in ["tools", "documents"] {
            environment.add_global(unset, ());
        }
        // Jinja reads every kind of line ending as a line feed.
        let source = source(folder, settings)?.replace("\r\n", "\n");
        environment
            .add_template_owned(NAME, source)
            .map_err(|cause| {
                Error::Text(format!(
                    "the model's chat template is not valid: {cause}; mend it, or send raw text"
                ))
            })?;
        let mut quick_environment = environment.clone();
        quick_environment.set_fuel(Some(QUICK_FUEL));
        Ok(Self {
            environment,
            quick_environment,
        })
    }

    pub fn source(&self) -> String {
        template(&self.environment).source().into()
    }

    /// `check` sees the length of the text as it grows. `None` if [`Fuel::Quick`] was not enough.
    pub fn render(
        &self,
        variables: minijinja::Value,
        fuel: Fuel,
        check: impl Fn(usize) -> Result<(), Error>,
    ) -> Result<Option<String>, Error> {
        let environment = match fuel {
            Fuel::Quick => &self.quick_environment,
            Fuel::Full => &self.environment,
        };
        let mut output = CheckedOutput {
            bytes: Vec::new(),
            check,
            refusal: None,
        };
        let Err(cause) = template(environment)
            .render_captured_to(variables, &mut output)
            .map(drop)
        else {
            return Ok(Some(
                String::from_utf8(output.bytes).expect("a template writes text"),
            ));
        };
        if fuel == Fuel::Quick && cause.kind() == ErrorKind::OutOfFuel {
            return Ok(None);
        }
        Err(output.refusal.unwrap_or_else(|| {
            Error::Text(format!(
                "the chat template refused the conversation: {cause}"
            ))
        }))
    }
}
