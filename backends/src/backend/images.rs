//! Rows of a step that take an image's embeddings in place of token ids.

use std::ops::Range;
use std::sync::Arc;

use half::bf16;

/// What a model that can see needs of its steps.
#[derive(Debug, Clone, Copy)]
pub struct ImageInput {
    /// The values in one row of [`Embeddings`].
    pub width: usize,
    /// The id that an image's row has wherever else the model looks one up.
    pub token: u32,
    /// If the rows of a tile attend to each other in both directions, the most that one has, and else 0. A step that
    /// computes such a row must reach its tile's end. Each workspace's `prefill_tokens` includes room for that.
    pub block_tokens: usize,
    /// The device memory that the vision tower takes once it is in use.
    pub tower_bytes: u64,
    /// Tells this tower and its settings from others.
    pub digest: u128,
}

/// What a vision tower has made of an image: one row for each of its tokens.
#[derive(Debug, PartialEq)]
pub struct Embeddings {
    width: usize,
    values: Vec<bf16>,
}

impl Embeddings {
    /// Rounds `values`, which are whole rows of `width`, to bf16.
    pub fn new(width: usize, values: &[f32]) -> Self {
        assert!(width > 0 && values.len().is_multiple_of(width));
        Self {
            width,
            values: values.iter().copied().map(bf16::from_f32).collect(),
        }
    }

    /// How many tokens they stand for.
    pub fn rows(&self) -> usize {
        self.values.len() / self.width
    }

    /// One token's embedding.
    pub fn row(&self, index: usize) -> &[bf16] {
        &self.values[index * self.width..][..self.width]
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.values[..])
    }
}

/// One tile of an image in a sequence. It may begin before the sequence's input, and end after it.
#[derive(Debug, Clone)]
pub struct ImageRows {
    /// Its positions in the history.
    pub positions: Range<usize>,
    /// Those of the whole image.
    pub embeddings: Arc<Embeddings>,
    /// The row for its first position.
    pub first_row: usize,
}

impl ImageRows {
    /// The embedding for one of its positions.
    pub fn at(&self, position: usize) -> &[bf16] {
        self.embeddings
            .row(self.first_row + position - self.positions.start)
    }

    pub(super) fn assert_fits(&self, input: ImageInput, sequence_end: usize) {
        assert!(
            self.embeddings.width == input.width
                && self.first_row + self.positions.len() <= self.embeddings.rows()
        );
        assert!(
            input.block_tokens == 0 || self.positions.end <= sequence_end,
            "a step ends inside a tile"
        );
    }
}
