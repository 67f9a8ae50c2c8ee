//! Transfers on the CPU. Host pages lie after the device's in the same buffers.

use super::forward::LoadedModel;
use crate::model::KeyOrder;
use crate::{PageId, Transfer};

impl LoadedModel {
    /// # Safety
    /// Nothing else may write the pages that `transfer` reads, or use those that it writes.
    pub(super) unsafe fn transfer(&self, transfer: &Transfer) -> Vec<u8> {
        let kv = &self.program.kv;
        let len = self.program.kv.slot_len;
        let buffers = || self.kv_buffers.iter().map(|buffer| buffer.shared());
        let read = |page: PageId| {
            // SAFETY: passed on to the caller.
            buffers().map(move |buffer| unsafe { buffer.read(page.0 as usize * len, len) })
        };
        let write = |page: PageId| {
            // SAFETY: passed on to the caller.
            buffers().map(move |buffer| unsafe { buffer.write(page.0 as usize * len, len) })
        };
        let mut out = Vec::new();
        match transfer {
            Transfer::Copy(pairs) => {
                for &(from, to) in pairs {
                    for (from, to) in read(from).zip(write(to)) {
                        to.copy_from_slice(from);
                    }
                }
            }
            Transfer::Read(parts) => {
                out.reserve_exact(parts.len() * kv.page_bytes());
                for slot in parts.iter().flat_map(|part| read(part.page)) {
                    out.extend_from_slice(bytemuck::cast_slice(slot));
                }
                self.program
                    .zero_unwritten(parts, &mut out, KeyOrder::Pairs);
            }
            Transfer::Write(pages, bytes) => {
                let slots = pages.iter().flat_map(|&page| write(page));
                for (slot, bytes) in slots.zip(bytes.chunks(2 * len)) {
                    bytemuck::cast_slice_mut(slot).copy_from_slice(bytes);
                }
            }
        }
        out
    }
}
