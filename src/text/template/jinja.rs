//! Runs a Jinja template in minijinja, with the settings and functions of transformers and a limit on its work.

use std::fmt::Write;
use std::io;

use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use super::{python, source};
use crate::Error;

const NAME: &str = "chat_template";
/// Far more instructions than any real template runs, so that a faulty one cannot spin for ever.
const FULL_FUEL: u64 = 50_000_000;
/// About as many instructions as run within the time of a job in the workers' quick queue.
const QUICK_FUEL: u64 = 300_000;

/// How many instructions a rendering may run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::text) enum Fuel {
    Quick,
    Full,
}

pub(super) enum RenderError {
    OutOfQuickFuel,
    /// The template raised an exception, or failed.
    Refused(minijinja::Error),
    /// The check of the text's length failed.
    Stopped(Error),
}

pub(super) struct Jinja {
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
pub(in crate::text) fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

pub(super) fn refuse(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| refuse(format!("{format:?} is not a date format")))?;
    Ok(text)
}

impl Jinja {
    /// `settings` is the model's `tokenizer_config.json`, whose special tokens become variables.
    pub fn compile(source: &str, settings: &Map<String, Value>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FULL_FUEL));
        python::install(&mut environment);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(refuse(message))
        });
        environment.add_function("strftime_now", strftime_now);
        for (name, token) in settings {
            if let Some(text) = token_text(token).filter(|_| name.ends_with("_token")) {
                environment.add_global(name.clone(), text);
            }
        }
        for unset in ["tools", "documents"] {
            environment.add_global(unset, ());
        }
        environment
            .add_template_owned(NAME, source::for_minijinja(source))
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

    /// `check` sees the length of the text as it grows.
    pub fn render(
        &self,
        variables: minijinja::Value,
        fuel: Fuel,
        check: &dyn Fn(usize) -> Result<(), Error>,
    ) -> Result<String, RenderError> {
        let environment = match fuel {
            Fuel::Quick => &self.quick_environment,
            Fuel::Full => &self.environment,
        };
        let mut output = CheckedOutput {
            bytes: Vec::new(),
            check,
            refusal: None,
        };
        let outcome = template(environment)
            .render_captured_to(variables, &mut output)
            .map(drop);
        match (outcome, output.refusal) {
            (Ok(()), _) => Ok(String::from_utf8(output.bytes).expect("a template writes text")),
            (Err(_), Some(failure)) => Err(RenderError::Stopped(failure)),
            (Err(cause), None) if fuel == Fuel::Quick && cause.kind() == ErrorKind::OutOfFuel => {
                Err(RenderError::OutOfQuickFuel)
            }
            (Err(cause), None) => Err(RenderError::Refused(cause)),
        }
    }
}
