//! A message's content as clients write it: a string, or parts with texts and images in any dialect's spelling.
//!
//! Only inline data is taken. A URL is never fetched, as that would let any client send requests from the server's network.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde_json::Value;

use crate::{ContentPart, Image};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const INLINE: &str = "send the file itself, as in data:image/png;base64,...";

fn text_of(part: &Value) -> Result<&str, String> {
    part["text"].as_str().ok_or_else(|| {
        format!(
            "a content part of type {:.100} has no text, and is not supported here",
            part["type"].to_string()
        )
    })
}

/// The texts of a content that can have no images. It is a string, a list of parts, or null.
pub(super) fn text_parts(content: &Value) -> Result<Vec<&str>, String> {
    match content {
        Value::String(text) => Ok(vec![text]),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        Value::Null => Ok(Vec::new()),
        _ => Err("a message's content must be a string or a list of parts".into()),
    }
}

/// The same for a content that can.
pub(super) fn content_parts(content: &Value) -> Result<Vec<ContentPart>, String> {
    let Value::Array(parts) = content else {
        return Ok(text_parts(content)?.into_iter().map(Into::into).collect());
    };
    let read = |part: &Value| match part["type"].as_str() {
        Some("image_url" | "input_image") => {
            let url = part["image_url"]
                .as_str()
                .or(part["image_url"]["url"].as_str());
            image_at(url.ok_or_else(|| {
                format!(
                    "an image part needs an image_url, as there are no uploaded files; {INLINE}"
                )
            })?)
            .map(Into::into)
        }
        Some("image") => image_of_source(&part["source"]).map(Into::into),
        _ => text_of(part).map(Into::into),
    };
    parts.iter().map(read).collect()
}

/// The `source` of one of Anthropic's image blocks.
pub(super) fn image_of_source(source: &Value) -> Result<Image, String> {
    match (source["data"].as_str(), source["url"].as_str()) {
        (Some(data), _) => image_of_base64(data),
        (None, Some(url)) => image_at(url),
        (None, None) => Err(
            "an image block needs a source of the type base64, as there are no uploaded files"
                .into(),
        ),
    }
}

/// The media type is ignored, as clients often give the wrong one.
fn image_at(url: &str) -> Result<Image, String> {
    let url = url.trim_start();
    if !url
        .get(..5)
        .is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
    {
        return Err(format!(
            "an image's URL is never fetched, nor a path opened, as that would let clients reach what only the server can; {INLINE}"
        ));
    }
    match url.split_once(',') {
        Some((header, data)) if header.trim_end().to_ascii_lowercase().ends_with("base64") => {
            image_of_base64(data)
        }
        _ => Err(format!("an image's data URL is not in base64; {INLINE}")),
    }
}

/// The `base64` command breaks its lines, and some encoders use the alphabet for URLs.
fn image_of_base64(data: &str) -> Result<Image, String> {
    let digits = data
        .bytes()
        .filter(|byte| !byte.is_ascii_whitespace())
        .map(|byte| match byte {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        });
    let bytes = BASE64
        .decode(Vec::from_iter(digits))
        .map_err(|cause| format!("an image's base64 is damaged or cut short: {cause}"))?;
    Image::new(bytes).map_err(|cause| cause.to_string())
}

pub(super) fn data_url(image: &Image) -> String {
    format!(
        "data:{};base64,{}",
        image.media_type(),
        BASE64.encode(image.bytes())
    )
}
