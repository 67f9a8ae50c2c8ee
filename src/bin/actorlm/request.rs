//! Reads one line of `actorlm generate`'s input.

use std::collections::BTreeMap;

use actorlm::{Input, Message, Sampling};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const DEFAULT_MAX_TOKENS: usize = 256;

pub enum Prompt {
    Raw(Input),
    Chat(Vec<Message>),
}

pub struct Request {
    pub prompt: Prompt,
    pub sampling: Sampling,
    /// Fields that mean nothing here.
    pub ignored: Vec<String>,
}

/// The line's `id`, if it can be read, and its request or what is wrong with it.
pub fn parse(line: &[u8]) -> (Option<Value>, Result<Request, String>) {
    match object(line) {
        Ok(mut fields) => {
            fields.retain(|_, value| !value.is_null());
            (fields.remove("id"), Fields(fields).request())
        }
        Err(cause) => (None, Err(cause)),
    }
}

fn object(line: &[u8]) -> Result<Map<String, Value>, String> {
    let text = str::from_utf8(line)
        .ok()
        .filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text; save the file as UTF-8")?;
    serde_json::from_str(text.trim_start_matches('\u{feff}').trim()).map_err(|cause| {
        let cause = cause.to_string().replace("at line 1 column", "at column");
        format!("{cause}; write one JSON object on each line")
    })
}

/// Data tools write 16 as 16.0 in a column that has gaps.
fn drop_zero_fractions(value: &mut Value) {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_zero_fractions),
        _ => {
            if let Some(whole) = value
                .as_f64()
                .filter(|n| n.fract() == 0.0 && n.abs() < EXACT)
            {
                *value = (whole as i64).into();
            }
        }
    }
}

struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str, kind: &str) -> Result<Option<T>, String> {
        let Some(mut value) = self.0.remove(name) else {
            return Ok(None);
        };
        drop_zero_fractions(&mut value);
        serde_json::from_value(value).map_err(|cause| format!("{name} must be {kind}: {cause}"))
    }

    fn prompt(&mut self) -> Result<Prompt, String> {
        let text = self.take("prompt", "a string")?;
        let tokens = self.take("token_ids", "a list of token ids")?;
        match (
            text,
            tokens,
            self.take("messages", "a list of objects with a role and a content")?,
        ) {
            (Some(text), None, None) => Ok(Prompt::Raw(Input::Text(text))),
            (None, Some(tokens), None) => Ok(Prompt::Raw(Input::Tokens(tokens))),
            (None, None, Some(messages)) => Ok(Prompt::Chat(messages)),
            _ => Err("give exactly one of prompt, messages and token_ids".into()),
        }
    }

    fn request(mut self) -> Result<Request, String> {
        let prompt = self.prompt()?;
        let mut sampling = Sampling::greedy().max_tokens(DEFAULT_MAX_TOKENS);
        // Each field has the name of the method that sets it.
        macro_rules! set {
            ($kind:literal: $($name:ident),+) => {$(
                sampling = self.take(stringify!($name), $kind)?.into_iter().fold(sampling, Sampling::$name);
            )+};
        }
        set!("a whole number, not below 0": max_tokens, top_k, seed, top_logprobs);
        set!("a number": temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty);
        set!("true or false": ignore_eos);

        if let Some(stop) = self.0.get_mut("stop").filter(|stop| stop.is_string()) {
            *stop = Value::Array(vec![stop.take()]);
        }
        let stops: Option<Vec<String>> = self.take("stop", "a string or a list of strings")?;
        sampling = stops.into_iter().flatten().fold(sampling, Sampling::stop);
        let biases: Option<BTreeMap<u32, f32>> =
            self.take("logit_bias", "an object from token ids to numbers")?;
        for (token, bias) in biases.into_iter().flatten() {
            sampling = sampling.logit_bias(token, bias);
        }
        Ok(Request {
            prompt,
            sampling,
            ignored: self.0.into_iter().map(|(name, _)| name).collect(),
        })
    }
}
