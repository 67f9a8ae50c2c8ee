//! From an image's file to upright RGB pixels, as transformers gets them from Pillow.

use std::io::Cursor;

use image::codecs::{gif::GifDecoder, jpeg::JpegDecoder, png::PngDecoder, webp::WebPDecoder};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageResult, Limits, Rgb, RgbImage};

use super::{ImageFile, ImageFormat};

/// What a PNG's decoder may allocate beside the pixels, as for a compressed colour profile.
const MAX_METADATA_BYTES: u64 = 16 << 20;
/// Enough for a GIF frame with the most pixels. A frame can claim to be larger than its image.
const MAX_FRAME_BYTES: u64 = 256 << 20;

fn damaged(cause: impl std::fmt::Display) -> String {
    format!(
        "the image is damaged, or of a rare kind: {:.200}; save it again",
        cause.to_string().trim_end_matches(['.', ' ', '\n'])
    )
}

fn open(bytes: &[u8], format: ImageFormat) -> ImageResult<Box<dyn ImageDecoder + '_>> {
    let file = Cursor::new(bytes);
    let limits = |bytes| {
        let mut limits = Limits::no_limits();
        limits.max_alloc = Some(bytes);
        limits
    };
    Ok(match format {
        ImageFormat::Png => Box::new(PngDecoder::with_limits(file, limits(MAX_METADATA_BYTES))?),
        ImageFormat::Jpeg => Box::new(JpegDecoder::new(file)?),
        ImageFormat::WebP => Box::new(WebPDecoder::new(file)?),
        ImageFormat::Gif => {
            let mut decoder = GifDecoder::new(file)?;
            decoder.set_limits(limits(MAX_FRAME_BYTES))?;
            Box::new(decoder)
        }
    })
}

/// Viewers show an image whose EXIF data is damaged as it is stored.
fn orientation(bytes: &[u8], format: ImageFormat, decoder: &mut dyn ImageDecoder) -> Orientation {
    let exif = match format {
        // The decoder would look only before the pixels.
        ImageFormat::Png => png_chunks(bytes)
            .find(|(name, _)| *name == b"eXIf")
            .map(|(_, data)| data.to_vec()),
        _ => decoder.exif_metadata().ok().flatten(),
    };
    // Many writers leave in the prefix that JPEG has.
    let read = |exif: Vec<u8>| {
        Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif))
    };
    exif.and_then(read).unwrap_or(Orientation::NoTransforms)
}

/// An image's upright width and height.
pub(super) fn measure(bytes: &[u8], format: ImageFormat) -> Result<[u32; 2], String> {
    let end = match format {
        ImageFormat::Png => png_end(bytes),
        ImageFormat::Jpeg => jpeg_end(bytes),
        ImageFormat::Gif => gif_end(bytes),
        ImageFormat::WebP => {
            Some(8 + u32::from_le_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]) as usize)
        }
    };
    if end.is_none_or(|end| end > bytes.len()) {
        return Err(format!(
            "the image is cut short or damaged, as its {} bytes lack the end of the file; send all of it",
            bytes.len()
        ));
    }
    let mut decoder = open(bytes, format).map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    Ok(match orientation(bytes, format, &mut *decoder) {
        Orientation::Rotate90
        | Orientation::Rotate270
        | Orientation::Rotate90FlipH
        | Orientation::Rotate270FlipH => [height, width],
        _ => [width, height],
    })
}

// The decoders would find a missing end only after they had allocated the pixels, and JPEG's would fill the rest with grey.

fn png_end(bytes: &[u8]) -> Option<usize> {
    let mut end = 8;
    png_chunks(bytes).find_map(|(name, data)| {
        end += 12 + data.len();
        (name == b"IEND").then_some(end)
    })
}

/// The name and data of each chunk that is whole.
fn png_chunks(bytes: &[u8]) -> impl Iterator<Item = (&[u8; 4], &[u8])> {
    let mut rest = bytes.get(8..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (len, named) = rest.split_first_chunk()?;
        let (name, after) = named.split_first_chunk()?;
        let (data, checksum) = after.split_at_checked(u32::from_be_bytes(*len) as usize)?;
        rest = checksum.get(4..)?;
        Some((name, data))
    })
}

/// Segments are skipped by their lengths, as one may hold a thumbnail with an end of its own.
fn jpeg_end(bytes: &[u8]) -> Option<usize> {
    let mut at = 2;
    loop {
        at += bytes.get(at..)?.iter().position(|&byte| byte == 0xff)? + 1;
        match *bytes.get(at)? {
            0xd9 => return Some(at + 1),
            // Padding, an escaped byte of a scan, and the markers that have no segment.
            0xff | 0x00 | 0x01 | 0xd0..=0xd8 => {}
            _ => at += 1 + usize::from(u16::from_be_bytes(*bytes.get(at + 1..)?.first_chunk()?)),
        }
    }
}

/// The end of the first frame, which is all that is shown.
fn gif_end(bytes: &[u8]) -> Option<usize> {
    let palette_len = |flags: u8| {
        if flags & 0x80 == 0 {
            0
        } else {
            6_usize << (flags & 7)
        }
    };
    let mut at = 13 + palette_len(*bytes.get(10)?);
    loop {
        let is_frame = *bytes.get(at)? == b',';
        at += if is_frame {
            11 + palette_len(*bytes.get(at + 9)?)
        } else {
            2
        };
        while let len @ 1.. = usize::from(*bytes.get(at)?) {
            at += 1 + len;
        }
        at += 1;
        if is_frame {
            return Some(at);
        }
    }
}

/// What is transparent is laid over white. Of an animation, this is the first frame.
pub(super) fn decode(file: &ImageFile) -> Result<RgbImage, String> {
    // The size of a stored image was not read from its header.
    if measure(file.bytes(), file.format())? != file.size() {
        return Err(damaged("it has another size than was stored with it"));
    }
    let mut decoder = open(file.bytes(), file.format()).map_err(damaged)?;
    let orientation = orientation(file.bytes(), file.format(), &mut *decoder);
    let decoded = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    let mut opaque = DynamicImage::from(match decoded.has_alpha() {
        true => over_white(decoded),
        false => decoded.into_rgb8(),
    });
    opaque.apply_orientation(orientation);
    Ok(opaque.into_rgb8())
}

fn over_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue]
            .map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pixels(path: &str) -> RgbImage {
        let bytes = std::fs::read(format!("../tests/fixtures/images/{path}")).unwrap();
        decode(&ImageFile::new(bytes).unwrap()).unwrap()
    }

    /// Decoders of lossy formats may round, and spread colour over pixels, in their own ways.
    #[test]
    fn files_as_users_save_them_give_the_pixels_that_pillow_shows() {
        let files = std::fs::read_dir("../tests/fixtures/images/saved").unwrap();
        let names =
            Vec::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()));
        assert!(names.len() > 20);
        for name in names {
            let ours = pixels(&format!("saved/{name}"));
            let theirs = pixels(&format!("shown/{name}.png"));
            assert_eq!(ours.dimensions(), theirs.dimensions(), "{name}");
            let errors = ours
                .iter()
                .zip(&*theirs)
                .map(|(ours, theirs)| f64::from(ours.abs_diff(*theirs)));
            let mean_error = errors.sum::<f64>() / ours.len() as f64;
            let allowed = if name.ends_with(".jpg") { 0.5 } else { 0.0 };
            assert!(mean_error <= allowed, "{name}: {mean_error}");
        }
    }
}
