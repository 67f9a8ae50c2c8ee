//! An image's file, of which only the header has been read.

use std::sync::Arc;

/// The longest file.
pub const MAX_IMAGE_BYTES: usize = 32 << 20;
const MAX_PIXELS: u64 = 64_000_000;
const MAX_SIDE: u32 = 32_768;

/// The formats that can be decoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants are the formats' names")]
pub enum ImageFormat {
    Png,
    Jpeg,
    Gif,
    WebP,
}

impl ImageFormat {
    /// Tells a file's format by its first bytes.
    fn of(bytes: &[u8]) -> Result<Self, String> {
        let start = bytes.trim_ascii_start();
        let other = match bytes {
            [0x89, b'P', b'N', b'G', ..] => return Ok(Self::Png),
            [0xff, 0xd8, 0xff, ..] => return Ok(Self::Jpeg),
            [b'G', b'I', b'F', b'8', ..] => return Ok(Self::Gif),
            [
                b'R',
                b'I',
                b'F',
                b'F',
                _,
                _,
                _,
                _,
                b'W',
                b'E',
                b'B',
                b'P',
                ..,
            ] => return Ok(Self::WebP),
            [] => "empty",
            [b'B', b'M', ..] => "a BMP file",
            [b'I', b'I', b'*', 0, ..] | [b'M', b'M', 0, b'*', ..] => "a TIFF file",
            [_, _, _, _, b'f', b't', b'y', b'p', ..] => "a HEIC, AVIF or video file",
            [b'%', b'P', b'D', b'F', ..] => "a PDF file",
            _ if start.starts_with(b"<") => "SVG or other markup",
            _ => "in no known format",
        };
        Err(format!(
            "the image is {other}; give a PNG, JPEG, WebP or GIF file"
        ))
    }

    /// As in a `Content-Type` header.
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Png => "image/png",
            Self::Jpeg => "image/jpeg",
            Self::Gif => "image/gif",
            Self::WebP => "image/webp",
        }
    }
}

/// The bytes of an image whose size is within the limits. Clones share them, and two are equal if their bytes are.
#[derive(Clone)]
pub struct ImageFile(Arc<Inner>);

struct Inner {
    bytes: Box<[u8]>,
    hash: [u8; 32],
    format: ImageFormat,
    size: [u32; 2],
}

impl ImageFile {
    /// Reads the header, and checks that the file has its end. No pixel is decoded.
    pub fn new(bytes: Vec<u8>) -> Result<Self, String> {
        check_len(&bytes)?;
        #[cfg(feature = "vision")]
        return super::decode::measure(&bytes, ImageFormat::of(&bytes)?)
            .and_then(|size| Self::with_size(bytes, size));
        #[cfg(not(feature = "vision"))]
        Err(super::NOT_COMPILED.into())
    }

    /// An image that was stored with its [`size`](Self::size). This needs no decoder, so any build can keep it.
    pub fn with_size(bytes: Vec<u8>, size: [u32; 2]) -> Result<Self, String> {
        check_len(&bytes)?;
        let [width, height] = size;
        let pixels = u64::from(width) * u64::from(height);
        if pixels == 0 {
            return Err("the image has no pixels".into());
        } else if pixels > MAX_PIXELS || width.max(height) > MAX_SIDE {
            return Err(format!(
                "the image has {width} by {height} pixels, and the limits are {} million in all and {MAX_SIDE} on a side; scale it down",
                MAX_PIXELS / 1_000_000
            ));
        }
        Ok(Self(Arc::new(Inner {
            format: ImageFormat::of(&bytes)?,
            hash: blake3::hash(&bytes).into(),
            bytes: bytes.into(),
            size,
        })))
    }

    /// The file as it was given.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// The BLAKE3 hash of those bytes.
    pub fn hash(&self) -> &[u8; 32] {
        &self.0.hash
    }

    /// What its first bytes say that it is.
    pub fn format(&self) -> ImageFormat {
        self.0.format
    }

    /// Its width and height in pixels, once it has been turned as its EXIF data says.
    pub fn size(&self) -> [u32; 2] {
        self.0.size
    }
}

fn check_len(bytes: &[u8]) -> Result<(), String> {
    match bytes.len() {
        ..=MAX_IMAGE_BYTES => Ok(()),
        _ => Err(format!(
            "the image is longer than {} MiB; scale it down, or save it as JPEG",
            MAX_IMAGE_BYTES >> 20
        )),
    }
}

impl PartialEq for ImageFile {
    fn eq(&self, other: &Self) -> bool {
        self.hash() == other.hash()
    }
}

impl Eq for ImageFile {}

impl std::fmt::Debug for ImageFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [width, height] = self.size();
        write!(
            f,
            "{:?} of {width} by {height} pixels in {} bytes",
            self.format(),
            self.bytes().len()
        )
    }
}
