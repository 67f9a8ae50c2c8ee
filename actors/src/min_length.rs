//! Keeps a generation from ending before its `min_tokens`.

use std::sync::Arc;

/// Whether it applies depends on the position alone, so steps can still be queued ahead and drafts verified.
#[derive(Clone)]
pub(crate) struct MinLength {
    /// The first position at which an end token may be sampled.
    first_end: usize,
    /// Allows every token but the end tokens.
    mask: Arc<[u32]>,
}

impl MinLength {
    pub fn new(first_end: usize, end_tokens: &[u32], vocab_size: usize) -> Self {
        let mut mask = vec![u32::MAX; vocab_size.div_ceil(32)];
        for &token in end_tokens
            .iter()
            .filter(|&&token| (token as usize) < vocab_size)
        {
            mask[token as usize / 32] &= !(1 << (token % 32));
        }
        Self {
            first_end,
            mask: mask.into(),
        }
    }

    pub fn mask_at(&self, position: usize) -> Option<&[u32]> {
        (position < self.first_end).then_some(&self.mask)
    }

    /// Takes the end tokens out of a grammar's mask, unless that would leave no token.
    pub fn restrict(&self, grammar_mask: &mut [u32], position: usize) {
        let Some(mask) = self.mask_at(position) else {
            return;
        };
        if grammar_mask
            .iter()
            .zip(mask)
            .any(|(allowed, not_end)| allowed & not_end != 0)
        {
            for (allowed, not_end) in grammar_mask.iter_mut().zip(mask) {
                *allowed &= not_end;
            }
        }
    }
}
