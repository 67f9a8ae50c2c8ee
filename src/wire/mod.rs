//! The JSON that clients write, which is OpenAI's: request fields, messages and tools.

#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) mod fields;
pub(crate) mod message;
pub(crate) mod tool;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) mod value_count;
