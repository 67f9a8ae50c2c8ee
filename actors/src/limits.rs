//! The limits that the model and the KV pool put on a request.

use actorlm_backends::Capacity;

use crate::memory::Footprint;
use crate::{Error, ImageSpan, SavedKv};

pub(crate) struct Limits {
    pub vocab_size: usize,
    pub max_context: usize,
    /// The longest history within the context whose KV fits the pool.
    pub max_history: usize,
    pub page_bytes: usize,
    footprint: Footprint,
    /// The longest tile that a step has room for, if tiles cannot be cut.
    max_tile_tokens: Option<usize>,
}

impl Limits {
    pub fn new(capacity: &Capacity) -> Self {
        let footprint = Footprint::new(capacity);
        let mut fits = 0;
        let mut too_long = capacity.max_context + 1;
        while fits + 1 < too_long {
            let middle = fits.midpoint(too_long);
            if footprint.pages(middle) <= capacity.pages {
                fits = middle;
            } else {
                too_long = middle;
            }
        }
        Self {
            vocab_size: capacity.vocab_size,
            max_context: capacity.max_context,
            max_history: fits,
            page_bytes: capacity.kv.page_bytes(),
            footprint,
            max_tile_tokens: capacity
                .image_input
                .map(|input| input.block_tokens)
                .filter(|&tokens| tokens > 0),
        }
    }

    /// The most pages that are needed on the way to `tokens` positions.
    pub fn pages(&self, tokens: usize) -> usize {
        self.footprint.pages(tokens)
    }

    /// The size of the saved KV of `tokens` positions.
    pub fn saved_bytes(&self, tokens: usize) -> usize {
        let position_bytes = if self.has_state() {
            SavedKv::STORED_POSITION_BYTES
        } else {
            0
        };
        self.footprint.live_pages(tokens) * self.page_bytes + position_bytes
    }

    /// Whether the model has recurrent layers.
    pub fn has_state(&self) -> bool {
        self.footprint.has_state()
    }

    pub fn check_len(&self, got: usize) -> Result<(), Error> {
        if got > self.max_context {
            Err(Error::ContextOverflow {
                got,
                limit: self.max_context,
            })
        } else if got > self.max_history {
            Err(Error::KvOverflow {
                got,
                limit: self.max_history,
            })
        } else {
            Ok(())
        }
    }

    /// A stored history may have been tiled with other settings.
    pub fn check_tiles(&self, spans: &[ImageSpan]) -> Result<(), Error> {
        match spans.iter().any(|span| {
            self.max_tile_tokens
                .is_some_and(|most| span.positions.len() > most)
        }) {
            true => Err(crate::images::tiled_otherwise()),
            false => Ok(()),
        }
    }

    pub fn check_tokens(&self, mut tokens: impl Iterator<Item = u32>) -> Result<(), Error> {
        match tokens.find(|&token| token as usize >= self.vocab_size) {
            Some(token) => Err(Error::UnknownToken {
                token,
                vocab_size: self.vocab_size,
            }),
            None => Ok(()),
        }
    }
}
