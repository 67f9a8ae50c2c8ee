//! How keys and values lie in a page on the CPU.
//!
//! A head's keys are `[head_dim / 2, 16, 2]`, which gives each position a vector lane, and its values
//! `[16, head_dim]`. At 4 bits a byte holds a pair of keys, or values `i` and `i + 16` of a group.

use half::bf16;

use super::memory::Disjoint;
use super::simd::{LANES, round_to_bf16};
use crate::backend::Batch;
use crate::model::kv_quant::Scale;
use crate::model::{HeadShape, KvSite};
use crate::{KvDtype, PAGE_TOKENS, PageId, PageTable};

const _: () = assert!(PAGE_TOKENS == LANES);

/// One layer's part of the KV pool.
#[derive(Clone, Copy)]
pub(super) struct LayerPages<'a> {
    pub buffer: &'a Disjoint<'a, bf16>,
    pub slot_len: usize,
    pub dtype: KvDtype,
    pub heads: HeadShape,
    pub site: KvSite,
}

/// One position of one head's keys or values.
#[derive(Clone, Copy)]
pub(super) struct Line {
    /// Where its block begins in the buffer.
    block: usize,
    slot: usize,
    is_value: bool,
}

impl LayerPages<'_> {
    #[inline(always)]
    pub fn block_len(&self) -> usize {
        self.dtype.block_bytes(self.heads.dim) / 2
    }

    #[inline(always)]
    pub fn keys_offset(&self, page: PageId, head: usize) -> usize {
        page.0 as usize * self.slot_len + head % self.site.slot_heads * 2 * self.block_len()
    }

    #[inline(always)]
    pub fn table<'b>(&self, batch: &'b Batch<'_>, token: usize, head: usize) -> PageTable<'b> {
        batch.page_table(token, self.site.group + head / self.site.slot_heads)
    }

    /// Where a token's `head` goes. The values' heads follow the keys'.
    #[inline(always)]
    pub fn line(&self, batch: &Batch<'_>, token: usize, head: usize) -> Line {
        let position = batch.tokens[token].position;
        let is_value = head >= self.heads.kv;
        let head = head % self.heads.kv;
        let keys = self.keys_offset(self.table(batch, token, head).page_of(position), head);
        Line {
            block: keys + usize::from(is_value) * self.block_len(),
            slot: position % PAGE_TOKENS,
            is_value,
        }
    }

    /// Stores dimensions `at..at + 16` in bf16.
    ///
    /// # Safety
    /// Nothing else may use them meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, line: Line, at: usize, values: &[f32; LANES]) {
        let values = values.map(bf16::from_f32);
        // SAFETY: passed on to the caller.
        unsafe {
            if line.is_value {
                return self
                    .buffer
                    .write(line.block + line.slot * self.heads.dim + at, LANES)
                    .copy_from_slice(&values);
            }
            for (pair, values) in (at / 2..).zip(values.as_chunks::<2>().0) {
                self.buffer
                    .write(line.block + (pair * PAGE_TOKENS + line.slot) * 2, 2)
                    .copy_from_slice(values);
            }
        }
    }

    /// Stores a whole head in the pool's type.
    ///
    /// # Safety
    /// Nothing else may use the line meanwhile.
    pub unsafe fn write_head(&self, line: Line, head: &[f32]) {
        if self.dtype == KvDtype::Bf16 {
            // SAFETY: passed on to the caller.
            let write = |(at, values)| unsafe { self.write(line, at, values) };
            return (0..).step_by(LANES).zip(head.as_chunks().0).for_each(write);
        }
        let dtype = self.dtype;
        let dim = self.heads.dim;
        let bytes = self.buffer.bytes();
        let put = |at: usize, values: &[u8]| {
            // SAFETY: passed on to the caller.
            unsafe { bytes.write(2 * line.block + at, values.len()) }.copy_from_slice(values)
        };
        for (group, values) in head.chunks(dtype.group()).enumerate() {
            let (scale, quantised) = Scale::quantize(dtype, values);
            put(
                dtype.code_bytes(dim) + 4 * (group * PAGE_TOKENS + line.slot),
                bytemuck::bytes_of(&scale),
            );
            let first = group * dtype.group();
            let mut codes = [0; 64];
            codes
                .iter_mut()
                .zip(quantised)
                .for_each(|(code, quantised)| *code = quantised);
            let pairs = (first / 2..).zip(&codes.as_chunks::<2>().0[..values.len() / 2]);
            match (line.is_value, dtype.bits()) {
                (true, 8) => put(line.slot * dim + first, &codes),
                (true, _) => put(
                    (line.slot * dim + first) / 2,
                    &std::array::from_fn::<_, LANES, _>(|i| codes[i] | codes[i + LANES] << 4),
                ),
                (false, 8) => {
                    pairs.for_each(|(pair, codes)| put((pair * PAGE_TOKENS + line.slot) * 2, codes))
                }
                (false, _) => pairs.for_each(|(pair, codes)| {
                    put(pair * PAGE_TOKENS + line.slot, &[codes[0] | codes[1] << 4])
                }),
            }
        }
    }

    #[inline(always)]
    fn scales<'b>(&self, block: &'b [bf16], dimension: usize) -> &'b [u32] {
        let group = dimension >> self.dtype.group().ilog2();
        bytemuck::cast_slice(
            &block[self.dtype.code_bytes(self.heads.dim) / 2 + group * 2 * PAGE_TOKENS..]
                [..2 * PAGE_TOKENS],
        )
    }

    /// One pair of dimensions of a quantised block's sixteen keys.
    #[inline(always)]
    pub fn decode_keys(&self, block: &[bf16], pair: usize) -> [bf16; 2 * LANES] {
        let mut codes = [0; LANES];
        let bits = self.dtype.bits();
        if bits == 8 {
            let stored: &[u16] = bytemuck::must_cast_slice(&block[pair * LANES..][..LANES]);
            codes
                .iter_mut()
                .zip(stored)
                .for_each(|(code, stored)| *code = u32::from(*stored));
        } else {
            let stored: &[u8] = bytemuck::must_cast_slice(&block[pair * LANES / 2..][..LANES / 2]);
            codes
                .iter_mut()
                .zip(stored)
                .for_each(|(code, stored)| *code = u32::from(*stored));
        }
        for (code, &scale) in codes.iter_mut().zip(self.scales(block, 2 * pair)) {
            *code = decode(*code & ((1 << bits) - 1), scale) >> 16 | decode(*code >> bits, scale);
        }
        bytemuck::must_cast(codes)
    }

    /// Dimensions `at..at + 16` of one of a quantised block's values.
    #[inline(always)]
    pub fn decode_values(&self, block: &[bf16], slot: usize, at: usize) -> [bf16; LANES] {
        let index = slot * self.heads.dim + at;
        let scale = self.scales(block, at)[slot];
        let (first, shift, mask) = if self.dtype.bits() == 8 {
            (index, 0, 255)
        } else {
            (index / 32 * LANES, at % 32 / 4, 15)
        };
        let stored: &[u8] = bytemuck::must_cast_slice(block);
        let mut values = [bf16::ZERO; LANES];
        for (value, &code) in values.iter_mut().zip(&stored[first..][..LANES]) {
            *value = bf16::from_bits((decode(u32::from(code) >> shift & mask, scale) >> 16) as u16);
        }
        values
    }
}

/// The bits of a code's value in bf16, as an f32.
#[inline(always)]
fn decode(code: u32, scale: u32) -> u32 {
    round_to_bf16(
        code as i32 as f32 * f32::from_bits(scale << 16) + f32::from_bits(scale & 0xffff_0000),
    )
}
