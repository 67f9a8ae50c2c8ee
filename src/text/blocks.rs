//! Tokenises a prompt in blocks, so that a turn pays only for the text that is new, and a prompt that
//! is far too long is refused before all of it has been read.
//!
//! A tokenizer first splits its input at added tokens, and treats the text between them alone. A
//! block therefore begins with a special token, and its tokens are those that it has in the whole.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::{AddedToken, Tokenizer};

use super::special_tokens::{Rendered, SpecialTokens};
use crate::Error;
use crate::runtime::workers::Cancellation;

/// A block ends at the first special token after this many bytes.
const MIN_BLOCK_BYTES: usize = 512;
/// With less text left than this, tokenising goes on past the limit, so the error has the exact count.
const EXACT_COUNT_BYTES: usize = 32 << 10;
/// A long block is first counted in pieces of this size. A cut adds far fewer tokens than the slack.
const PROBE_BYTES: usize = 8 << 10;
const PROBE_SLACK_TOKENS: usize = 32;

/// The blocks of a session's latest prompt. It holds neither text nor tokens. A block is reused only
/// if the new text and the session's history still give its hash, so it can never be stale.
#[derive(Clone, Default)]
pub(crate) struct BlockIndex(Arc<[Block]>);

#[derive(Clone, Copy)]
struct Block {
    tokens: usize,
    hash: u64,
}

/// Finds where one tokenizer's input can be cut.
pub(super) struct BlockSplitter {
    /// The added tokens that are matched in the raw text, with the tokenizer's own rule.
    added: AhoCorasick,
    can_cut_before: Vec<bool>,
    hasher: RandomState,
}

/// A prompt whose unchanged blocks have their tokens.
pub(super) struct PartialPrompt {
    prompt: Rendered,
    tokens: Vec<u32>,
    blocks: Vec<Block>,
    remaining: Vec<Range<usize>>,
}

impl PartialPrompt {
    pub fn remaining_bytes(&self) -> usize {
        self.remaining.iter().map(Range::len).sum()
    }
}

impl BlockSplitter {
    pub fn new(tokenizer: &Tokenizer, special_tokens: &SpecialTokens) -> Result<Self, Error> {
        let added = tokenizer.get_added_tokens_decoder();
        let raw: Vec<(&u32, &AddedToken)> = added
            .iter()
            .filter(|(_, token)| !token.normalized)
            .collect();
        // The other kinds look at the text before them, or change how the text before them ends.
        let is_self_contained = |(id, token): &(&u32, &AddedToken)| {
            special_tokens.is_guarded(**id)
                && !token.lstrip
                && !token.single_word
                && token.content.starts_with(['<', '['])
        };
        let added = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(raw.iter().map(|(_, token)| &token.content));
        Ok(Self {
            added: added.map_err(|cause| super::failed(cause.into()))?,
            can_cut_before: raw.iter().map(is_self_contained).collect(),
            hasher: RandomState::new(),
        })
    }

    fn split(&self, prompt: &Rendered) -> Vec<Range<usize>> {
        let mut blocks = Vec::new();
        let mut start = 0;
        for token in self.added.find_iter(&prompt.text) {
            if token.start() >= start + MIN_BLOCK_BYTES
                && self.can_cut_before[token.pattern()]
                && prompt.forged_within(token.range()).is_empty()
            {
                blocks.push(start..token.start());
                start = token.start();
            }
        }
        blocks.push(start..prompt.text.len());
        blocks
    }

    fn hash(&self, prompt: &Rendered, block: Range<usize>, tokens: &[u32]) -> u64 {
        let forged = prompt.forged_within(block.clone());
        self.hasher.hash_one((&prompt.text[block], forged, tokens))
    }

    /// Takes the tokens of the leading blocks that have not changed from `history`. They follow `lead`.
    pub fn reuse(
        &self,
        prompt: Rendered,
        lead: &[u32],
        known: &BlockIndex,
        history: &[u32],
    ) -> PartialPrompt {
        let mut remaining = self.split(&prompt);
        let mut tokens = lead.to_vec();
        let mut blocks = Vec::new();
        for (range, block) in remaining.iter().zip(known.0.iter()) {
            match history.get(tokens.len()..tokens.len() + block.tokens) {
                Some(old) if self.hash(&prompt, range.clone(), old) == block.hash => {
                    tokens.extend_from_slice(old);
                    blocks.push(*block);
                }
                _ => break,
            }
        }
        remaining.drain(..blocks.len());
        PartialPrompt {
            prompt,
            tokens,
            blocks,
            remaining,
        }
    }

    /// Tokenises the other blocks. It may give up once there are sure to be more than `limit` tokens.
    pub fn finish(
        &self,
        partial: PartialPrompt,
        tokenizer: &Tokenizer,
        special_tokens: &SpecialTokens,
        limit: usize,
        cancellation: &Cancellation,
    ) -> Result<(Vec<u32>, BlockIndex), Error> {
        let PartialPrompt {
            prompt,
            mut tokens,
            mut blocks,
            remaining,
        } = partial;
        let text = &prompt.text;
        let check = |bytes_read: usize, tokens_so_far: usize| {
            if tokens_so_far > limit && text.len() - bytes_read > EXACT_COUNT_BYTES {
                let got = tokens_so_far.saturating_mul(text.len()) / bytes_read.max(1);
                return Err(Error::ContextOverflow { got, limit });
            }
            cancellation.check()
        };
        for range in remaining {
            check(range.start, tokens.len())?;
            if range.len() > EXACT_COUNT_BYTES && tokens.len() + range.len() > limit {
                let mut start = range.start;
                let mut at_least = tokens.len();
                while start + EXACT_COUNT_BYTES < range.end {
                    let end = text.floor_char_boundary(start + PROBE_BYTES);
                    let piece = special_tokens.encode(tokenizer, &text[start..end], &[])?;
                    at_least += piece.len().saturating_sub(PROBE_SLACK_TOKENS);
                    start = end;
                    check(start, at_least)?;
                }
            }
            let forged = prompt.forged_within(range.clone()).iter();
            let forged: Vec<usize> = forged.map(|at| at - range.start).collect();
            let new = special_tokens.encode(tokenizer, &text[range.clone()], &forged)?;
            blocks.push(Block {
                tokens: new.len(),
                hash: self.hash(&prompt, range, &new),
            });
            tokens.extend(new);
        }
        Ok((tokens, BlockIndex(blocks.into())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const FRAGMENTS: [&str; 20] = [
        "<|im_start|>",
        "<|im_end|>",
        "<|begin|>",
        "<|end|>",
        "<|im_",
        "|>",
        "<",
        " ",
        "   ",
        "\n",
        "\n\n",
        "the",
        " river",
        "e\u{301}",
        "\u{301}",
        "🦀",
        "1234567",
        "'s",
        "word",
        "<|end|>x",
    ];

    /// The tiny model's tokenizer, with the settings that make published ones depend on context.
    fn tokenizers() -> Vec<Tokenizer> {
        let path = "tests/fixtures/tiny-bf16/tokenizer.json";
        let original: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let metaspace = json!({ "type": "Metaspace", "replacement": "Ġ", "prepend_scheme": "first", "split": false });
        let prepend = json!({ "type": "Prepend", "prepend": "Ġ" });
        let variants = [
            vec![],
            vec![("/pre_tokenizer", metaspace)],
            vec![("/pre_tokenizer/add_prefix_space", json!(true))],
            vec![("/normalizer", json!({ "type": "NFC" }))],
            vec![
                ("/normalizer", prepend),
                ("/added_tokens/1/normalized", json!(true)),
            ],
            vec![
                ("/added_tokens/2/lstrip", json!(true)),
                ("/added_tokens/3/rstrip", json!(true)),
            ],
            vec![("/added_tokens/0/single_word", json!(true))],
        ];
        let build = |changes: Vec<(&str, Value)>| {
            let mut json = original.clone();
            for (pointer, value) in changes {
                *json.pointer_mut(pointer).unwrap() = value;
            }
            json.to_string().parse().unwrap()
        };
        variants.map(build).into()
    }

    #[test]
    fn after_any_edit_blocks_give_the_tokens_of_the_whole_and_only_the_changed_are_read() {
        for (seed, tokenizer) in tokenizers().iter().enumerate() {
            let special_tokens = SpecialTokens::new(tokenizer).unwrap();
            let splitter = BlockSplitter::new(tokenizer, &special_tokens).unwrap();
            let mut random = fastrand::Rng::with_seed(seed as u64);
            let mut known = BlockIndex::default();
            let mut history = Vec::new();
            // Each fragment, and whether a user wrote it.
            let mut fragments: Vec<(&str, bool)> = Vec::new();
            let mut appends_checked = 0;
            for _ in 0..40 {
                let is_append = random.u8(..4) > 0;
                if !is_append && !history.is_empty() {
                    let fragment = random.usize(..fragments.len());
                    let token = random.usize(..history.len());
                    match random.u8(..4) {
                        0 => fragments.truncate(fragment),
                        1 => fragments[fragment].1 ^= true,
                        2 => history.truncate(token),
                        _ => history[token] ^= 1,
                    }
                }
                for _ in 0..random.usize(1..100) {
                    fragments.push((random.choice(FRAGMENTS).unwrap(), random.u8(..20) == 0));
                }
                let mut prompt = Rendered::from(String::new());
                for (fragment, is_users) in &fragments {
                    if *is_users && fragment.starts_with("<|") {
                        prompt.forged.push(prompt.text.len());
                    }
                    prompt.text += fragment;
                }
                let whole = special_tokens
                    .encode(tokenizer, &prompt.text, &prompt.forged)
                    .unwrap();
                let len = prompt.text.len();
                let partial = splitter.reuse(prompt, &[], &known, &history);
                if is_append && len > 3000 {
                    assert!(partial.remaining_bytes() < 2000, "tokenizer {seed}");
                    appends_checked += 1;
                }
                (history, known) = splitter
                    .finish(
                        partial,
                        tokenizer,
                        &special_tokens,
                        usize::MAX,
                        &Cancellation::default(),
                    )
                    .unwrap();
                assert_eq!(history, whole, "tokenizer {seed}");
            }
            assert!(appends_checked > 0, "tokenizer {seed}");
        }
    }
}
