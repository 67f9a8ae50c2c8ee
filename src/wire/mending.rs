//! Mends the JSON that clients and models get slightly wrong.

use crate::chat::json_scanner::JsonScanner;

const ESCAPE_LEN: usize = br"\ufffd".len();

/// The arguments of a call in a history, as they would have been read from the model.
pub(super) fn mend(arguments: &str) -> Vec<u8> {
    let mut scanner = JsonScanner::default();
    let mut mended = String::new();
    for c in arguments.chars() {
        scanner.push(c, &mut mended);
    }
    let mut mended = mended.into_bytes();
    replace_lone_surrogates(&mut mended);
    mended
}

/// Rewrites each escaped half of a surrogate pair that lacks its other half as U+FFFD, which has the same length.
/// JavaScript clients write those when they cut a string in the middle of an emoji.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    let code_unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + ESCAPE_LEN)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(skipped) = json
        .get(at..)
        .and_then(|rest| rest.iter().position(|&byte| byte == b'\\'))
    {
        at += skipped;
        at += match code_unit(json, at) {
            Some(0xd800..=0xdbff)
                if matches!(code_unit(json, at + ESCAPE_LEN), Some(0xdc00..=0xdfff)) =>
            {
                2 * ESCAPE_LEN
            }
            Some(0xd800..=0xdfff) => {
                json[at..at + ESCAPE_LEN].copy_from_slice(br"\ufffd");
                ESCAPE_LEN
            }
            _ => 2,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lone_half_is_replaced() {
        let mut json = br#""\ud83d\ude00 \ud83d\ud83d\ude00 \\ud83d \uDE00\ud83d""#.to_vec();
        replace_lone_surrogates(&mut json);
        assert_eq!(
            serde_json::from_slice::<String>(&json).unwrap(),
            "😀 \u{fffd}😀 \\ud83d \u{fffd}\u{fffd}"
        );
    }
}
