//! A ticket's images. It holds the embeddings of one at a time, and computes only as far as those reach.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use actorlm_backends::{Embeddings, ImageFile, ImageRows};

use crate::images::{ImageSpan, spans_from, spans_within};
use crate::memory::CacheSalt;

pub(crate) struct TicketImages {
    pub spans: Vec<ImageSpan>,
    /// The image that has been asked for, and where its embeddings arrive.
    current: Option<(ImageFile, Arc<OnceLock<Arc<Embeddings>>>)>,
}

/// Asks a session to encode one of its images for a ticket.
pub(crate) struct ImageRequest {
    pub image: ImageFile,
    pub salt: CacheSalt,
    /// The rows that the history has of it.
    pub rows: usize,
    pub result: Weak<OnceLock<Arc<Embeddings>>>,
}

impl TicketImages {
    pub fn new(spans: Vec<ImageSpan>) -> Self {
        Self {
            spans,
            current: None,
        }
    }

    fn embeddings_of(&self, span: &ImageSpan) -> Option<&Arc<Embeddings>> {
        self.current
            .as_ref()
            .filter(|(image, _)| *image == span.image)?
            .1
            .get()
    }

    /// Turns to the next image after so many `computed` positions. If that is a new one, it must be asked for.
    pub fn advance(&mut self, computed: usize, salt: CacheSalt) -> Option<ImageRequest> {
        let later = spans_from(&self.spans, computed);
        let next = later.first().map(|span| &span.image);
        if next == self.current.as_ref().map(|(image, _)| image) {
            return None;
        }
        self.current = next.map(|image| (image.clone(), Arc::default()));
        let (image, result) = self.current.as_ref()?;
        // After an eviction the ticket comes to earlier spans of the image too.
        let own = self.spans.iter().filter(|span| span.image == *image);
        Some(ImageRequest {
            image: image.clone(),
            salt,
            rows: own
                .map(|span| span.first_row + span.positions.len())
                .fold(0, usize::max),
            result: Arc::downgrade(result),
        })
    }

    /// Whether it waits for embeddings that have been asked for.
    pub fn is_waiting(&self) -> bool {
        self.current
            .as_ref()
            .is_some_and(|(_, result)| result.get().is_none())
    }

    /// Lets go of the embeddings, or gives up waiting for them.
    pub fn release(&mut self) {
        self.current = None;
    }

    /// Lets go of them if no span is left after so many `computed` positions.
    pub fn release_if_past(&mut self, computed: usize) {
        if spans_from(&self.spans, computed).is_empty() {
            self.release();
        }
    }

    /// How many positions from `start` on can be computed with the embeddings at hand.
    pub fn computable(&self, start: usize) -> usize {
        let lacking = spans_from(&self.spans, start)
            .iter()
            .find(|span| self.embeddings_of(span).is_none());
        lacking.map_or(usize::MAX, |span| {
            span.positions.start.saturating_sub(start)
        })
    }

    /// For a model whose tiles cannot be cut, moves the end of a chunk out of one: on to the tile's end if the step has that many
    /// `spare` tokens, and else back to its start. Returns the chunk's length, which may be 0.
    pub fn fit_chunk(&self, chunk: Range<usize>, spare: &mut usize) -> usize {
        let Some(cut) = spans_from(&self.spans, chunk.end)
            .first()
            .filter(|span| span.positions.start < chunk.end)
        else {
            return chunk.len();
        };
        match spare.checked_sub(cut.positions.end - chunk.end) {
            Some(left) => {
                *spare = left;
                cut.positions.end - chunk.start
            }
            None => cut.positions.start.saturating_sub(chunk.start),
        }
    }

    /// The tiles of a chunk that is [`computable`](Self::computable).
    pub fn rows(&self, chunk: Range<usize>) -> Vec<ImageRows> {
        let rows = |span: &ImageSpan| ImageRows {
            positions: span.positions.clone(),
            embeddings: self
                .embeddings_of(span)
                .expect("the chunk is computable")
                .clone(),
            first_row: span.first_row,
        };
        spans_within(&self.spans, chunk).iter().map(rows).collect()
    }
}
