//! The JSON that clients write, which is OpenAI's unless a module says otherwise: request fields, messages and tools.

#[cfg(feature = "serve")]
mod anthropic;
#[cfg(any(feature = "cli", feature = "serve"))]
mod chat_fields;
mod content;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) mod fields;
#[cfg(any(feature = "cli", feature = "serve"))]
mod format_fields;
#[cfg(feature = "serve")]
pub(crate) mod items;
pub(crate) mod mending;
pub(crate) mod message;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) mod sampling_fields;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) mod size;
pub(crate) mod tool;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) mod value_count;
