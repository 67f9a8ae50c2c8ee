//! Images in messages.

use std::io::Read;
use std::path::Path;

use actorlm_backends::{ImageFile, MAX_IMAGE_BYTES};

use crate::Error;

/// A PNG, JPEG, WebP or GIF file, for a [`Message`](crate::Message) to a model that [can see](crate::Runtime::can_see).
///
/// Clones share the bytes, and two are equal if their bytes are. The pixels are decoded only when the model needs them.
///
/// ```
/// use actorlm::{Image, Message, Sampling};
///
/// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
/// # let (model, file) = ("tests/fixtures/vision-idefics3", "tests/fixtures/images/wide.png");
/// let runtime = actorlm::Runtime::builder(model).start().await?;
/// let session = runtime.spawn().await?;
/// let question = Message::user("What is this?").with_image(Image::open(file)?);
/// let reply = session.chat(question, Sampling::greedy().max_tokens(20)).await?;
/// println!("{}", reply.finish().await?.text);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Image(pub(crate) ImageFile);

impl Image {
    /// Takes the bytes of a file, whose format they tell. It is refused if it is cut short, or has more than 32 MiB,
    /// 64 million pixels, or 32,768 on a side.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Self, Error> {
        ImageFile::new(bytes.into()).map(Self).map_err(Error::Image)
    }

    /// The same for a file on the disk. This blocks while it is read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| {
            file.take(MAX_IMAGE_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
        });
        read.map_err(|cause| {
            Error::Image(format!(
                "cannot read the image {path:?}: {cause}; check the path"
            ))
        })?;
        Self::new(bytes).map_err(|cause| Error::Image(format!("{path:?}: {cause}")))
    }

    /// The file as it was given.
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// Such as `image/png`.
    pub fn media_type(&self) -> &'static str {
        self.0.format().media_type()
    }

    /// Its width in pixels, once it has been turned as its EXIF data says.
    pub fn width(&self) -> u32 {
        self.0.size()[0]
    }

    /// Its height, likewise.
    pub fn height(&self) -> u32 {
        self.0.size()[1]
    }
}

/// A part of a message's content.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContentPart {
    /// Plain text.
    Text(String),
    /// An image.
    Image(Image),
}

impl From<&str> for ContentPart {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for ContentPart {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Image> for ContentPart {
    fn from(image: Image) -> Self {
        Self::Image(image)
    }
}
