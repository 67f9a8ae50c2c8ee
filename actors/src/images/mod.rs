//! Images in a history, and the pool of threads that turns them into embeddings.
//!
//! A history has a placeholder token for each row of an image's embeddings, and a list of [`ImageSpan`]s says which
//! image those stand for. Like KV, embeddings are only a cache: they are computed when a ticket comes to a span that has no KV.

mod cache;
mod pool;

use std::ops::Range;

use actorlm_backends::ImageFile;

use crate::Error;
pub(crate) use pool::{EncodeJob, EncoderPool};

/// The placeholders of one tile of an image. A history's spans ascend, and a token follows the last.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageSpan {
    /// Where they lie in the history.
    pub positions: Range<usize>,
    /// The whole image.
    pub image: ImageFile,
    /// The row of its embeddings that the first of them stands for.
    pub first_row: usize,
}

impl ImageSpan {
    /// Checks the spans of a history of `len` tokens.
    pub fn check_all(spans: &[Self], len: usize) -> Result<(), Error> {
        let mut previous_end = 0;
        for Self {
            positions,
            first_row,
            ..
        } in spans
        {
            if positions.is_empty()
                || positions.start < previous_end
                || positions.end >= len
                || *first_row >= len
            {
                return Err(Error::invalid(
                    "the place of an image",
                    positions,
                    "within the history, and after the image before it",
                ));
            }
            previous_end = positions.end;
        }
        Ok(())
    }
}

/// The spans that end after `position`.
pub(crate) fn spans_from(spans: &[ImageSpan], position: usize) -> &[ImageSpan] {
    &spans[spans.partition_point(|span| span.positions.end <= position)..]
}

/// The spans that have any of `positions`.
pub(crate) fn spans_within(spans: &[ImageSpan], positions: Range<usize>) -> &[ImageSpan] {
    let later = spans_from(spans, positions.start);
    &later[..later.partition_point(|span| span.positions.start < positions.end)]
}

/// Where two histories first differ in their images, if they do.
pub(crate) fn first_difference(a: &[ImageSpan], b: &[ImageSpan]) -> Option<usize> {
    let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    [a, b]
        .iter()
        .filter_map(|spans| Some(spans.get(same)?.positions.start))
        .min()
}

pub(crate) fn tiled_otherwise() -> Error {
    Error::Image("the history has an image that was tiled with other settings; go on with a chat turn, which tiles it anew".into())
}
