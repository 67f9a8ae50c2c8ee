//! Keeps users' text from forging a template's special tokens.
//!
//! Before rendering, a tag is put in front of each special token that a message spells. Afterwards
//! the tags show which markers the template wrote and which a user did. Text with no such spelling
//! is tokenised exactly as transformers would.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;

use aho_corasick::AhoCorasick;
use serde_json::{Map, Value};
use tokenizers::{AddedToken, Tokenizer};

use super::chat_format::is_structural;
use super::failed;
use crate::Error;

/// Rare characters that are printable and have no case, so that no filter of a template alters them.
/// Where a user's text has either, the escape is put in front of it.
const TAG: char = '\u{2bd1}';
pub(super) const ESCAPE: char = '\u{2bd2}';

/// A prompt's text.
pub(super) struct Rendered {
    pub text: String,
    /// The ascending offsets of the special tokens in it that a user spelled.
    pub forged: Vec<usize>,
}

/// In raw text, every special token is a true one.
impl From<String> for Rendered {
    fn from(text: String) -> Self {
        Self {
            text,
            forged: Vec::new(),
        }
    }
}

impl Rendered {
    /// Reads what a template made of [tagged](SpecialTokens::tag) variables.
    pub fn untag(tagged: String) -> Self {
        if !tagged.contains(TAG) && !tagged.contains(ESCAPE) {
            return tagged.into();
        }
        let mut prompt = Self::from(String::with_capacity(tagged.len()));
        let mut chars = tagged.chars().peekable();
        while let Some(next) = chars.next() {
            match next {
                TAG => prompt.forged.push(prompt.text.len()),
                ESCAPE => prompt.text.extend(chars.next_if(|c| is_tag(*c))),
                _ => prompt.text.push(next),
            }
        }
        prompt
    }

    /// Adds a part of another prompt.
    pub fn append(&mut self, other: &Self, range: Range<usize>) {
        let forged = other.forged_within(range.clone()).iter();
        self.forged
            .extend(forged.map(|at| at - range.start + self.text.len()));
        self.text += &other.text[range];
    }

    pub fn forged_within(&self, range: Range<usize>) -> &[usize] {
        let [start, end] =
            [range.start, range.end].map(|at| self.forged.partition_point(|&other| other < at));
        &self.forged[start..end]
    }
}

pub(super) struct SpecialTokens {
    /// The tokens that only a template may write.
    guarded: HashMap<u32, AddedToken>,
    /// Finds their spellings, and the tag and the escape.
    spellings: AhoCorasick,
    /// A copy of the tokenizer that knows no special tokens, made when first needed.
    plain: OnceLock<Tokenizer>,
}

pub(super) fn is_tag(c: char) -> bool {
    c == TAG || c == ESCAPE
}

impl SpecialTokens {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        let added = tokenizer.get_added_tokens_decoder().into_iter();
        let guarded: HashMap<_, _> = added
            .filter(|(_, token)| token.special || is_structural(&token.content))
            .collect();
        let contents = guarded.values().map(|token| token.content.clone());
        let spellings = AhoCorasick::new(contents.chain([TAG, ESCAPE].map(String::from)));
        Ok(Self {
            spellings: spellings.map_err(|cause| failed(cause.into()))?,
            guarded,
            plain: OnceLock::new(),
        })
    }

    /// Whether only a template may write this token.
    pub fn is_guarded(&self, token: u32) -> bool {
        self.guarded.contains_key(&token)
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.guarded.get(&token).is_some_and(|token| token.special)
    }

    pub fn needs_tags(&self, text: &str) -> bool {
        self.spellings.is_match(text)
    }

    /// Tags the special tokens in all strings and keys of `value`.
    pub fn tag(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.tag_text(text),
            Value::Array(items) => {
                for item in items {
                    self.tag(item);
                }
            }
            Value::Object(fields) => self.tag_object(fields),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    pub fn tag_object(&self, fields: &mut Map<String, Value>) {
        for (mut key, mut field) in std::mem::take(fields) {
            self.tag_text(&mut key);
            self.tag(&mut field);
            fields.insert(key, field);
        }
    }

    pub fn tag_text(&self, text: &mut String) {
        let found = self.spellings.find_overlapping_iter(text.as_str());
        let mut starts: Vec<usize> = found.map(|spelling| spelling.start()).collect();
        if starts.is_empty() {
            return;
        }
        starts.sort_unstable();
        starts.dedup();
        let mut tagged = String::new();
        let mut copied = 0;
        for start in starts {
            tagged += &text[copied..start];
            tagged.push(if text[start..].starts_with(is_tag) {
                ESCAPE
            } else {
                TAG
            });
            copied = start;
        }
        *text = tagged + &text[copied..];
    }

    /// Tokenises `text`. Runs between true markers that hold a forged one, which start at the
    /// ascending offsets `forged`, are tokenised again as plain text.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        forged: &[usize],
    ) -> Result<Vec<u32>, Error> {
        if forged.is_empty() {
            return Ok(tokenizer
                .encode_fast(text, false)
                .map_err(failed)?
                .get_ids()
                .to_vec());
        }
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
        let mut tokens = Vec::new();
        let mut run = Vec::new();
        let mut run_start = 0;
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
