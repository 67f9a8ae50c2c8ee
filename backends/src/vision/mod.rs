//! Images: their files, each family's way of cutting them into tiles, and the vision towers that turn those into embeddings.
//!
//! ```text
//! ImageFile ──decode.rs──► pixels ──tiling.rs──► tiles ──towers/──► Embeddings
//! ```

#[cfg(feature = "vision")]
mod decode;
#[cfg(feature = "vision")]
mod encoder;
mod file;
#[cfg(feature = "vision")]
mod settings;
#[cfg(feature = "vision")]
mod tiling;
#[cfg(feature = "vision")]
mod towers;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::{Device, Embeddings, Error, Model};
pub use file::{ImageFile, ImageFormat, MAX_IMAGE_BYTES};

#[cfg(not(feature = "vision"))]
const NOT_COMPILED: &str = "this build cannot read images; build with the `vision` feature";

/// How many threads may call [`Vision::encode`]. The tower's memory is reckoned for so many.
pub const ENCODER_THREADS: usize = 2;

/// A model's way of seeing.
pub trait Vision: Send + Sync {
    /// The tokens that concern images.
    fn tokens(&self) -> &ImagePrompt;

    /// What takes the place of an image's marker in a prompt. It depends on the image's size alone.
    fn prompt(&self, image: &ImageFile) -> Vec<PromptPart>;

    /// Decodes an image and runs the tower over its tiles. The first call loads the tower. The result depends on the file alone.
    ///
    /// It blocks, and on a GPU it uses a stream that belongs to the calling thread.
    fn encode(&self, image: &ImageFile, pacer: &dyn Pacer) -> Result<Embeddings, EncodeError>;

    /// Frees the tower's memory. No call to [`encode`](Self::encode) may be running.
    fn unload(&self);
}

/// The tokens with which a prompt shows images.
#[derive(Debug, Clone, Default)]
pub struct ImagePrompt {
    /// What a chat template writes for an image.
    pub marker: u32,
    /// What the history has for each row of an image's embeddings.
    pub placeholder: u32,
    /// Any others that come before or after those.
    pub delimiters: Vec<u32>,
}

/// A part of what stands for an image in a prompt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PromptPart {
    /// Text, in which special tokens count as such.
    Text(String),
    /// One of [`ImagePrompt::delimiters`].
    Token(u32),
    /// So many placeholders, which take the next rows of the embeddings.
    Tile(usize),
}

/// Lets a tower share the device with sessions' steps. It is asked after each layer.
pub trait Pacer: Sync {
    /// Whether nobody waits for the embeddings any more.
    fn is_cancelled(&self) -> bool;

    /// Whether steps are running.
    fn has_competition(&self) -> bool;

    /// Leaves the device to those steps, after the tower has had it for so long.
    fn pause_after(&self, worked: Duration);
}

/// Why an image has no embeddings.
#[derive(Debug)]
pub enum EncodeError {
    /// The file cannot be decoded.
    Damaged(String),
    /// The tower cannot be loaded or run.
    Model(Error),
    /// The [`Pacer`] said so.
    Cancelled,
}

impl From<Error> for EncodeError {
    fn from(cause: Error) -> Self {
        Self::Model(cause)
    }
}

impl Model {
    /// Prepares the model at `path` to take images on `device`, or says why it cannot. This loads nothing yet.
    ///
    /// A model whose tower cannot be used still serves text, so that is no error.
    pub fn open_vision(
        &mut self,
        path: &Path,
        device: Device,
        threads: Option<usize>,
    ) -> Result<Arc<dyn Vision>, String> {
        #[cfg(feature = "vision")]
        return Ok(Arc::new(encoder::Encoder::open(
            self, path, device, threads,
        )?));
        #[cfg(not(feature = "vision"))]
        {
            let _ = (path, device, threads);
            Err(NOT_COMPILED.into())
        }
    }
}

/// Has the kernels of vision towers kept on the disk, where the back end builds them with a slow compiler. It changes a
/// setting of the whole process, and must come before the first device is opened.
pub fn cache_tower_kernels() {
    #[cfg(all(feature = "cuda", feature = "vision"))]
    crate::cuda::cache_burn_kernels();
}
