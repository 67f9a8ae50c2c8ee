//! Carries images through the reshaping of a conversation, as marks in its messages' text.
//!
//! A mark is the escape of `special_tokens.rs`, the image's number and a semicolon. In tagged text the escape is followed
//! only by itself or the tag, so no user can write one.

use crate::text::special_tokens::{ESCAPE, is_tag};

#[derive(Debug, PartialEq)]
pub(super) enum Segment<'a> {
    Text(&'a str),
    Image(usize),
}

pub(super) fn mark(image: usize) -> String {
    format!("{ESCAPE}{image};")
}

/// Cuts tagged text at its marks. The newlines that join a mark to the texts beside it are left out, as is an empty text.
pub(super) fn segments(text: &str) -> Vec<Segment<'_>> {
    let mut segments = Vec::new();
    let mut start = 0;
    let mut at = 0;
    while let Some(skipped) = text[at..].find(ESCAPE) {
        let escape = at + skipped;
        at = escape + ESCAPE.len_utf8();
        let rest = &text[at..];
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        if let Some(escaped) = rest.chars().next().filter(|&c| is_tag(c)) {
            at += escaped.len_utf8();
        } else if let (Ok(image), true) = (rest[..digits].parse(), rest[digits..].starts_with(';'))
        {
            let before = &text[start..escape];
            segments.extend([
                Segment::Text(before.strip_suffix('\n').unwrap_or(before)),
                Segment::Image(image),
            ]);
            at += digits + 1;
            at += usize::from(text[at..].starts_with('\n'));
            start = at;
        }
    }
    segments.push(Segment::Text(&text[start..]));
    segments.retain(|segment| *segment != Segment::Text(""));
    segments
}

#[cfg(test)]
mod tests {
    use super::Segment::*;
    use super::*;

    #[test]
    fn an_escaped_mark_is_text() {
        let escaped = format!("{ESCAPE}{}", mark(7));
        let text = format!("{}\n{}\n{escaped}\n\n{}", mark(0), mark(12), mark(1));
        assert_eq!(
            segments(&text),
            [Image(0), Image(12), Text(&format!("{escaped}\n")), Image(1)]
        );
    }
}
