//! The KV cache on a device: what is kept of it, how it is quantised, and how it lies in pages.

mod layout;
mod policy;
pub(crate) mod quant;
mod state;

pub(crate) use layout::{KeyOrder, KvSite};
pub use layout::{KvLayout, PAGE_TOKENS};
pub use policy::{AttentionWindow, KvDtype, KvWindow};
pub use state::MAX_STATE_LAG;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use state::RING_ROWS;
pub(crate) use state::{HISTORY_ROWS, StateSite};
