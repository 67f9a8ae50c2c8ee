//! The fields of a request that say how tokens are chosen, and when a reply ends.

use std::collections::BTreeMap;

use serde_json::Value;

use super::fields::{Fields, TokenIds};
use crate::{Sampling, ToolChoice};

impl Fields<'_> {
    /// Takes every field that changes `sampling`.
    pub fn sampling(&mut self, mut sampling: Sampling) -> Result<Sampling, String> {
        // Each field has the name of the method that sets it.
        macro_rules! set {
            ($take:ident $(($kind:literal))?: $name:ident $(, $rest:ident)*) => {
                if let Some(value) = self.$take(stringify!($name) $(, $kind)?)? {
                    sampling = sampling.$name(value);
                }
                set!($take $(($kind))?: $($rest),*);
            };
            ($take:ident $(($kind:literal))?:) => {};
        }
        if self.take_minus_one("top_k") {
            sampling = sampling.top_k(0);
        }
        self.take_minus_one("seed");
        set!(take_count: max_tokens, min_tokens, top_k, seed, top_logprobs);
        set!(take("a number"): temperature, min_p, repetition_penalty, presence_penalty, frequency_penalty);
        set!(take("true or false"): ignore_eos, parallel_tool_calls);
        sampling = match self.take::<f32>("top_p", "a number")? {
            // No probability at all leaves just the best token.
            Some(0.0) => sampling.top_k(1),
            Some(share) => sampling.top_p(share),
            None => sampling,
        };

        let kind = "a string or a list of strings";
        let stops: Option<Vec<String>> = match self.peek("stop") {
            Some(json) if json.starts_with('"') => self.take("stop", kind)?.map(|stop| vec![stop]),
            _ => self.take("stop", kind)?,
        };
        for stop in stops.into_iter().flatten().filter(|stop| !stop.is_empty()) {
            sampling = sampling.stop(stop);
        }
        let stop_tokens: Option<TokenIds> = self.take("stop_token_ids", "a list of token ids")?;
        for token in stop_tokens.map(Vec::from).unwrap_or_default() {
            sampling = sampling.stop_token(token);
        }
        let biases: Option<BTreeMap<u32, f32>> =
            self.take("logit_bias", "an object from token ids to numbers")?;
        for (token, bias) in biases.unwrap_or_default() {
            sampling = sampling.logit_bias(token, bias);
        }
        if let Some(choice) = self.take::<Value>("tool_choice", "JSON")? {
            sampling = sampling.tool_choice(tool_choice(&choice)?);
        }
        self.output_format(sampling)
    }
}

fn tool_choice(choice: &Value) -> Result<ToolChoice, &'static str> {
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
        _ => Err("tool_choice must be auto, none, required, or an object that names a function"),
    }
}
