//! Perplexity on a text, from the log-probabilities of its own tokens as sessions decode them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use actorlm::{Error, Runtime, Sampling};

use crate::{Failure, all};

const MAX_BYTES: usize = 1 << 20;
/// Each session reads about this much, from the start of a word.
const PASSAGE_BYTES: usize = 4096;
/// Comes before each passage, after the model's own first token if it has one.
const OPENING: &str = "\n";

pub fn read(path: &Path) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    let refusal = |cause: String| format!("cannot use {path:?}: {cause}");
    let read =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| refusal(cause.to_string()))? > MAX_BYTES {
        return Err(refusal("it is over 1 MiB; give a part of it".into()).into());
    }
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| refusal("it is not UTF-8 text; save it as that".into()))?;
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err(refusal("it is empty".into()).into()),
        text => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
    }
}

pub async fn measure(runtime: &Runtime, mut text: &str) -> Result<f64, Failure> {
    let mut passages = Vec::new();
    while !text.is_empty() {
        let most = text.floor_char_boundary(PASSAGE_BYTES);
        let end = text[..most]
            .rfind(' ')
            .filter(|&end| end > 0 && most < text.len())
            .unwrap_or(most);
        let tokens = runtime.tokenize(&text[..end])?;
        passages.extend(
            tokens
                .chunks(runtime.max_context().saturating_sub(4).max(1))
                .map(<[u32]>::to_vec),
        );
        text = &text[end..];
    }
    let count: usize = passages.iter().map(Vec::len).sum();
    let sums = all(passages
        .into_iter()
        .map(|tokens| score(runtime.clone(), tokens)))
    .await?;
    Ok((-sums.iter().sum::<f64>() / count as f64).exp())
}

/// The log-probability of a passage. A bias forces each token, and leaves what is reported of it alone.
async fn score(runtime: Runtime, tokens: Vec<u32>) -> Result<f64, Error> {
    let session = runtime.spawn().await?;
    let mut sum = 0.0;
    session.append(OPENING).await?;
    for token in tokens {
        let forced = Sampling::greedy()
            .max_tokens(1)
            .ignore_eos(true)
            .logit_bias(token, 100.0);
        match session
            .generate(forced)
            .await?
            .finish()
            .await?
            .pieces
            .first()
        {
            Some(piece) if piece.token == token => sum += f64::from(piece.logprob),
            _ => {
                return Err(Error::Text(
                    "the model finds a token of the text impossible; use another text".into(),
                ));
            }
        }
    }
    Ok(sum)
}
