//! The kinds of tokenizer that a GGUF file can name: how each cuts text into words, merges them and decodes them.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenizers::models::bpe::Merges;

use super::{Metadata, NORMAL, refusal};
use crate::Error;
use crate::text::METASPACE;

/// These bound the work of finding merges.
const MAX_MERGED_TOKEN_BYTES: usize = 256;
const MAX_MERGES: usize = 2_000_000;

/// All that differs between kinds of tokenizer. The JSON is as in a `tokenizer.json`.
pub(super) struct Scheme {
    pub merges: Merges,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub ignores_merges: bool,
    pub is_byte_level: bool,
    pub adds_bos: bool,
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub decoder: Value,
}

/// GPT-2's kind, where `tokenizer.ggml.pre` names how text is cut into words.
pub(super) fn byte_level(metadata: &mut Metadata) -> Result<Scheme, Error> {
    let name: String = metadata.require("pre")?;
    let bytes = |use_regex| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex });
    let split = |pattern: String| {
        vec![
            json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
            bytes(false),
        ]
    };
    let contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let spaces = r"\s*[\r\n]+|\s+(?!\S)|\s+";
    let by_letters = |digits: &str| {
        split(format!(
            r"{contraction}|{lead}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{spaces}"
        ))
    };
    let by_case = |ending: &str, digits: &str| {
        let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        split(format!(
            r"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{spaces}"
        ))
    };
    // The flag marks those that take whole words, which are also those that start with BOS unless the file says otherwise.
    let (steps, takes_whole_words) = match name.as_str() {
        "gpt-2" => (vec![bytes(true)], false),
        "smollm" | "starcoder" | "refact" => (
            vec![
                json!({ "type": "Digits", "individual_digits": true }),
                bytes(true),
            ],
            false,
        ),
        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" => (by_letters("{1,3}"), true),
        "dbrx" | "smaug-bpe" => (by_letters("{1,3}"), false),
        "qwen2" | "deepseek-r1-qwen" => (by_letters(""), false),
        "qwen35" => (
            split(format!(
                r"{contraction}|{lead}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{spaces}"
            )),
            false,
        ),
        "tekken" | "pixtral" => (by_case("", ""), true),
        "gpt-4o" => (by_case(&format!("{contraction}?"), "{1,3}"), false),
        _ => {
            return Err(refusal(format!(
                "its pre-tokenizer \"{:.60}\" is not implemented",
                name.escape_debug().to_string()
            )));
        }
    };
    Ok(Scheme {
        merges: metadata.merges()?,
        ignores_merges: takes_whole_words,
        is_byte_level: true,
        adds_bos: takes_whole_words,
        normalizer: Value::Null,
        pre_tokenizer: json!({ "type": "Sequence", "pretokenizers": steps }),
        decoder: bytes(true),
    })
}

/// SentencePiece's kind, which spells spaces as a character of their own and falls back on tokens for bytes.
pub(super) fn sentencepiece(merges: Merges, adds_space: bool) -> Scheme {
    let replace = |from: char, to: char| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(' ', METASPACE)];
    let mut decoders = vec![
        replace(METASPACE, ' '),
        json!({ "type": "ByteFallback" }),
        json!({ "type": "Fuse" }),
    ];
    if adds_space {
        normalizers.insert(0, json!({ "type": "Prepend", "prepend": METASPACE }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    Scheme {
        merges,
        ignores_merges: false,
        is_byte_level: false,
        adds_bos: true,
        normalizer: json!({ "type": "Sequence", "normalizers": normalizers }),
        pre_tokenizer: Value::Null,
        decoder: json!({ "type": "Sequence", "decoders": decoders }),
    }
}

/// SentencePiece joins the two neighbours that make the token with the highest score. These merges do the same.
pub(super) fn merges_by_score(
    tokens: &[String],
    types: &[u8],
    scores: &[f32],
) -> Result<Merges, Error> {
    let ids: HashMap<&str, usize> = tokens.iter().map(String::as_str).zip(0..).collect();
    let mut merged = Vec::from_iter(
        (0..tokens.len())
            .filter(|&id| types[id] == NORMAL && tokens[id].len() <= MAX_MERGED_TOKEN_BYTES),
    );
    merged.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut merges = Vec::new();
    for id in merged {
        let halves = tokens[id]
            .char_indices()
            .skip(1)
            .map(|(at, _)| tokens[id].split_at(at));
        let mut halves = Vec::from_iter(
            halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)),
        );
        // Among equals it joins the leftmost pair, which in a run of spaces has the longest left half.
        halves.reverse();
        merges.extend(
            halves
                .into_iter()
                .map(|(left, right)| (left.to_owned(), right.to_owned())),
        );
        if merges.len() > MAX_MERGES {
            return Err(refusal(format!(
                "its tokens give more than {MAX_MERGES} merges"
            )));
        }
    }
    Ok(merges)
}
