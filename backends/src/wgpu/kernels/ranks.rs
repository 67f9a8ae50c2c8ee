//! Tokens' ranks as 64-bit integers, and how a workgroup of 256 threads combines such integers.

use cubecl::prelude::*;

use super::layout::NONE;
use super::ordered;

#[cube]
pub(super) fn join(high: u32, low: u32) -> u64 {
    (u64::cast_from(high) << 32) | u64::cast_from(low)
}

/// An integer that is larger for a higher score, and among equal scores for a lower token.
#[cube]
pub(super) fn rank(score: f32, token: usize) -> u64 {
    join(ordered(score), NONE - token as u32)
}

#[cube]
pub(super) fn token_of(rank: u64) -> u32 {
    NONE - u32::cast_from(rank & 0xffff_ffffu64)
}

#[cube]
pub(super) fn score_of(rank: u64) -> f32 {
    let ordered = u32::cast_from(rank >> 32);
    f32::reinterpret(select(
        ordered >= 0x8000_0000u32,
        ordered & 0x7fff_ffffu32,
        ordered ^ NONE,
    ))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Combine {
    Max,
    Sum,
    /// Of floats, by their bits.
    FloatSum,
}

/// Combines one value from each thread. All of them get the result.
#[cube]
pub(super) fn across(
    tree: &mut SharedMemory<u64>,
    value: u64,
    #[comptime] combine: Combine,
) -> u64 {
    let thread = UNIT_POS_X as usize;
    tree[thread] = value;
    sync_cube();
    // Two levels of sixteen.
    #[unroll]
    for level in 0..2usize {
        let stride = comptime!(if level == 0 { 16usize } else { 1usize });
        if thread < stride {
            let mut whole = tree[thread];
            for index in 1..16usize {
                let next = tree[thread + index * stride];
                if comptime!(combine == Combine::Max) {
                    whole = whole.max(next);
                } else if comptime!(combine == Combine::Sum) {
                    whole += next;
                } else {
                    let sum = f32::reinterpret(u32::cast_from(whole))
                        + f32::reinterpret(u32::cast_from(next));
                    whole = u64::cast_from(u32::reinterpret(sum));
                }
            }
            tree[thread] = whole;
        }
        sync_cube();
    }
    let whole = tree[0];
    sync_cube();
    whole
}
