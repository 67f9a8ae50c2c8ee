//! The sizes that a step's tokens are padded to.

/// The size that a count of tokens is padded to, which bounds how many graphs and cuBLASLt
/// algorithms there are.
pub(super) fn padded_tokens(tokens: usize) -> usize {
    let step = match tokens {
        0..=16 => 8,
        17..=64 => 16,
        65..=256 => 32,
        257..=1024 => 64,
        1025..=4096 => 128,
        _ => 1024,
    };
    tokens.next_multiple_of(step)
}

/// Every padded size up to that of `tokens`.
pub(super) fn padded_sizes(tokens: usize) -> impl Iterator<Item = usize> {
    let sizes = std::iter::successors(Some(padded_tokens(1)), |size| Some(padded_tokens(size + 1)));
    sizes.take_while(move |&size| size <= padded_tokens(tokens))
}
