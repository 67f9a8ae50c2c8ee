//! Keeps users' text from forging a template's special tokens.
//!
//! Before rendering, each special token spelled in a message is tagged with a character that
//! occurs nowhere else. Afterwards the tags show which markers the template wrote and which a user
//! did. Text with no such spelling is tokenised in one call, exactly as transformers would.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;

use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use super::dialect::STRUCTURAL;
use super::failed;
use crate::Error;

pub(super) struct Markers {
    /// The tokens that only a template may write.
    guarded: HashMap<u32, AddedToken>,
    /// A copy of the tokenizer that knows no special tokens, made when first needed.
    plain: OnceLock<Tokenizer>,
}

fn each_string(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_string(item, visit)),
        Value::Object(fields) => {
            let fields_visited = std::mem::take(fields)
                .into_iter()
                .map(|(mut key, mut field)| {
                    visit(&mut key);
                    each_string(&mut field, visit);
                    (key, field)
                });
            *fields = fields_visited.collect();
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

impl Markers {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let added = tokenizer.get_added_tokens_decoder().into_iter();
        let guarded: HashMap<_, _> = added
            .filter(|(_, token)| token.special || STRUCTURAL.contains(&&*token.content))
            .collect();
        Self {
            guarded,
            plain: OnceLock::new(),
        }
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.guarded.get(&token).is_some_and(|token| token.special)
    }

    /// Tokenises what `render` makes of `variables`, whose strings all stay plain text.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        mut variables: Value,
        render: impl Fn(&Value) -> Result<String, Error>,
    ) -> Result<Vec<u32>, Error> {
        let mut spelled = HashSet::new();
        each_string(&mut variables, &mut |text| {
            spelled.extend(
                self.guarded
                    .values()
                    .map(|token| &token.content)
                    .filter(|spelling| text.contains(*spelling)),
            );
        });
        let untagged = render(&variables)?;
        if spelled.is_empty() {
            return Ok(tokenizer
                .encode_fast(untagged, false)
                .map_err(failed)?
                .get_ids()
                .to_vec());
        }

        let used: HashSet<char> = untagged.chars().collect();
        let tag = ('\u{f0000}'..=char::MAX).find(|tag| !used.contains(tag));
        let tag = tag.ok_or_else(|| {
            Error::Text("the conversation uses every private-use character; remove some".into())
        })?;
        each_string(&mut variables, &mut |text| {
            let starts = spelled
                .iter()
                .flat_map(|spelling| text.match_indices(*spelling));
            let starts: HashSet<usize> = starts.map(|(start, _)| start).collect();
            let tagged = text
                .char_indices()
                .flat_map(|(at, c)| starts.contains(&at).then_some(tag).into_iter().chain([c]));
            *text = tagged.collect();
        });
        let (mut text, mut forged) = (String::new(), Vec::new());
        for c in render(&variables)?.chars() {
            if c == tag {
                forged.push(text.len());
            } else {
                text.push(c);
            }
        }
        self.encode_around(tokenizer, &text, &forged)
    }

    /// Tokenises `text`. Runs between true markers that hold a forged one, which start at the
    /// ascending offsets `forged`, are tokenised again as plain text.
    fn encode_around(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        forged: &[usize],
    ) -> Result<Vec<u32>, Error> {
        let plain = self.plain.get_or_init(|| {
            let mut plain = tokenizer.clone();
            let unspecial = self.guarded.values().filter(|token| !token.special);
            let _ = plain.add_special_tokens(unspecial.map(|token| token.clone().special(true)));
            plain.set_encode_special_tokens(true);
            plain
        });
        let holds_forged = |start, end| {
            forged
                .get(forged.partition_point(|&at| at < start))
                .is_some_and(|&at| at < end)
        };
        let encoding = tokenizer.encode(text, false).map_err(failed)?;
        let found = encoding
            .get_ids()
            .iter()
            .zip(encoding.get_offsets())
            .map(|(&id, &span)| (Some(id), span));
        let (mut tokens, mut run, mut run_start) = (Vec::new(), Vec::new(), 0);
        for (id, (start, end)) in found.chain([(None, (text.len(), text.len()))]) {
            if let Some(id) =
                id.filter(|id| !self.guarded.contains_key(id) || holds_forged(start, end))
            {
                run.push(id);
                continue;
            }
            if holds_forged(run_start, start) {
                run = plain
                    .encode_fast(&text[run_start..start], false)
                    .map_err(failed)?
                    .get_ids()
                    .to_vec();
            }
            tokens.append(&mut run);
            tokens.extend(id);
            run_start = end;
        }
        Ok(tokens)
    }
}
