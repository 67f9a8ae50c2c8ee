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
            sampling = with_tool_choice(sampling, &choice)?;
        }
        if let Some(choice) = self.take::<Value>("function_call", "JSON")? {
            let named = choice["name"]
                .as_str()
                .map(|name| ToolChoice::Named(name.into()));
            let choice = named
                .or(mode(&choice))
                .ok_or("function_call must be auto, none, or an object with a name")?;
            sampling = sampling.tool_choice(choice);
        }
        self.output_format(sampling)
    }
}

pub(crate) fn mode(choice: &Value) -> Option<ToolChoice> {
    match choice.as_str()? {
        "auto" => Some(ToolChoice::Auto),
        "none" => Some(ToolChoice::None),
        "required" => Some(ToolChoice::Required),
        _ => None,
    }
}

fn with_tool_choice(sampling: Sampling, choice: &Value) -> Result<Sampling, &'static str> {
    let name_of = |tool: &Value| tool["function"]["name"].as_str().map(String::from);
    if choice["type"] == "allowed_tools" {
        let allowed = &choice["allowed_tools"];
        let names: Option<Vec<String>> = allowed["tools"]
            .as_array()
            .and_then(|tools| tools.iter().map(name_of).collect());
        let (names, mode) = names.zip(mode(&allowed["mode"])).ok_or(
            "allowed_tools must have a mode, auto or required, and tools that each name a function",
        )?;
        return Ok(sampling.tool_choice(mode).allowed_tools(names));
    }
    let choice = mode(choice).or(name_of(choice).map(ToolChoice::Named));
    Ok(sampling.tool_choice(choice.ok_or("tool_choice must be auto, none, required, allowed_tools, or an object that names a function")?))
}
