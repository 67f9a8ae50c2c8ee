//! Finds stop strings in a reply as it comes, in time linear in its length (Knuth-Morris-Pratt).

use std::sync::Arc;

pub(crate) const MAX_STOP_STRINGS: usize = 64;
pub(crate) const MAX_STOP_BYTES: usize = 1024;

/// Cheap to clone, so that the choices of one request share it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct StopString {
    text: Arc<str>,
    /// For each prefix, the length of the longest shorter prefix that is also its suffix.
    fallback: Arc<[u16]>,
}

impl StopString {
    /// One that is too long is refused later, and gets no table.
    pub fn new(text: String) -> Self {
        let bytes = if text.len() <= MAX_STOP_BYTES {
            text.as_bytes()
        } else {
            &[]
        };
        let mut fallback = vec![0; bytes.len()];
        for end in 1..bytes.len() {
            fallback[end] = advance(bytes, &fallback, fallback[end - 1], bytes[end]);
        }
        Self {
            text: text.into(),
            fallback: fallback.into(),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn len(&self) -> usize {
        self.text.len()
    }
}

/// How much of `pattern` matches after `byte`, if `matched` bytes did before it.
fn advance(pattern: &[u8], fallback: &[u16], mut matched: u16, byte: u8) -> u16 {
    while matched > 0 && pattern.get(usize::from(matched)) != Some(&byte) {
        matched = fallback[usize::from(matched) - 1];
    }
    matched + u16::from(pattern[usize::from(matched)] == byte)
}

/// Holds back text for as long as it could be the start of a stop string.
pub(super) struct StopMatcher {
    /// Each with how many of its bytes the held text ends with.
    stops: Vec<(StopString, u16)>,
    held: String,
    /// So many more tokens pass without a search.
    exempt_tokens: usize,
}

/// The text that can no longer be part of a stop string.
pub(super) struct Released {
    pub text: String,
    /// The stop string that follows it.
    pub stop: Option<String>,
}

impl StopMatcher {
    pub fn new(stops: Vec<StopString>) -> Self {
        Self {
            stops: stops.into_iter().map(|stop| (stop, 0)).collect(),
            held: String::new(),
            exempt_tokens: 0,
        }
    }

    pub fn after_tokens(self, exempt_tokens: usize) -> Self {
        Self {
            exempt_tokens,
            ..self
        }
    }

    /// Takes the text of one token.
    pub fn push(&mut self, new: &str, is_last: bool) -> Released {
        if self.exempt_tokens > 0 {
            self.exempt_tokens -= 1;
            return Released {
                text: new.into(),
                stop: None,
            };
        }
        let before = self.held.len();
        self.held.push_str(new);
        let mut earliest_stop: Option<(usize, &str)> = None;
        let mut longest_partial = 0;
        for (stop, matched) in &mut self.stops {
            for (index, byte) in new.bytes().enumerate() {
                *matched = advance(stop.text.as_bytes(), &stop.fallback, *matched, byte);
                if usize::from(*matched) == stop.len() {
                    let start = before + index + 1 - stop.len();
                    if earliest_stop.is_none_or(|(other, _)| start < other) {
                        earliest_stop = Some((start, &stop.text));
                    }
                    break;
                }
            }
            longest_partial = longest_partial.max(usize::from(*matched));
        }
        let kept = if is_last { 0 } else { longest_partial };
        let end = earliest_stop.map_or_else(|| self.held.len() - kept, |(start, _)| start);
        Released {
            text: self.held.drain(..end).collect(),
            stop: earliest_stop.map(|(_, stop)| stop.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass_all(stops: &[&str], parts: &[&str]) -> Vec<(String, bool)> {
        let stops = stops.iter().map(|&stop| StopString::new(stop.into()));
        let mut matcher = StopMatcher::new(stops.collect());
        let mut passed: Vec<(String, bool)> = Vec::new();
        for (index, part) in parts.iter().enumerate() {
            if passed.last().is_none_or(|(_, stops)| !stops) {
                let released = matcher.push(part, index + 1 == parts.len());
                passed.push((released.text, released.stop.is_some()));
            }
        }
        passed
    }

    #[test]
    fn held_text_is_released_when_the_match_fails_or_the_reply_ends() {
        let passed = pass_all(&["aab"], &["xa", "a", "a", "c", "aa"]);
        assert_eq!(
            passed,
            ["x", "", "a", "aac", "aa"].map(|text| (text.to_owned(), false))
        );
    }

    #[test]
    fn the_earliest_stop_wins_and_nothing_after_it_is_given() {
        let passed = pass_all(&["c", "é🦀"], &["1é", "🦀c2"]);
        assert_eq!(passed, [("1".to_owned(), false), (String::new(), true)]);
    }

    #[test]
    fn it_agrees_with_a_plain_search() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut words = |count: usize, most: usize| -> Vec<String> {
            let mut word = || {
                (0..random.usize(1..=most))
                    .map(|_| ['a', 'a', 'é'][random.usize(..3)])
                    .collect()
            };
            (0..count).map(|_| word()).collect()
        };
        for _ in 0..3000 {
            let stops = words(3, 9);
            let parts = words(6, 3);
            let [stops, parts] =
                [&stops, &parts].map(|all| Vec::from_iter(all.iter().map(String::as_str)));
            let passed = pass_all(&stops, &parts);
            let find = |text: &str| stops.iter().filter_map(|stop| text.find(stop)).min();
            let seen = parts[..passed.len()].concat();
            assert_eq!(find(&parts[..passed.len() - 1].concat()), None);
            assert_eq!(passed[passed.len() - 1].1, find(&seen).is_some());
            let given: String = passed.into_iter().map(|(text, _)| text).collect();
            assert_eq!(given, seen[..find(&seen).unwrap_or(seen.len())]);
        }
    }
}
