//! Drafts by copying: it finds the longest earlier match of the history's end, and goes on as that did.

use std::collections::HashMap;

use actorlm_backends::Error;

use super::{Draft, DraftRequest, Drafter};
use crate::ids::TicketId;

const BUCKET_BITS: u32 = 11;
/// How many of the latest places with the same last two tokens are compared, and how far back.
const CANDIDATES: usize = 24;
const LONGEST_MATCH: usize = 64;
/// A match of `n` tokens is taken to go on with the probability `n / (n + HALF_CERTAIN_MATCH)`.
const HALF_CERTAIN_MATCH: f32 = 4.0;

#[derive(Default)]
pub(super) struct Ngram(HashMap<TicketId, Index>);

/// Chains the positions that follow each pair of tokens. Position 0 ends a chain.
struct Index {
    latest: Vec<u32>,
    earlier: Vec<u32>,
}

fn bucket(before: &[u32]) -> Option<usize> {
    let &[first, second] = before.last_chunk()?;
    let pair = u64::from(first) << 32 | u64::from(second);
    Some((pair.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKET_BITS)) as usize)
}

impl Index {
    /// The longest match, and the position after it. Among equals, the latest.
    fn find(&mut self, history: &[u32]) -> Option<(usize, usize)> {
        for position in self.earlier.len()..history.len() {
            let latest = bucket(&history[..position]).map(|bucket| &mut self.latest[bucket]);
            self.earlier
                .push(latest.map_or(0, |latest| std::mem::replace(latest, position as u32)));
        }
        let chain = std::iter::successors(Some(self.latest[bucket(history)?]), |&at| {
            Some(self.earlier[at as usize])
        });
        let matched = |at: u32| {
            let pairs = history[..at as usize]
                .iter()
                .rev()
                .zip(history.iter().rev());
            (
                pairs
                    .take(LONGEST_MATCH)
                    .take_while(|(a, b)| a == b)
                    .count(),
                at as usize,
            )
        };
        chain
            .take_while(|&at| at > 0)
            .take(CANDIDATES)
            .map(matched)
            .max()
            .filter(|(len, _)| *len >= 2)
    }
}

impl Ngram {
    fn draft(&mut self, request: &DraftRequest<'_>) -> Draft {
        let index = self.0.entry(request.ticket).or_insert_with(|| Index {
            latest: vec![0; 1 << BUCKET_BITS],
            earlier: Vec::new(),
        });
        let mut draft = Draft::default();
        let mut probability = 1.0;
        if let Some((matched, at)) = index.find(request.history) {
            // A match that reaches the end of the history repeats itself.
            for (len, &token) in (matched..).zip(
                request.history[at..]
                    .iter()
                    .cycle()
                    .take(request.max_tokens),
            ) {
                probability *= len as f32 / (len as f32 + HALF_CERTAIN_MATCH);
                if probability < request.threshold.min_probability {
                    break;
                }
                draft.push(token, probability);
            }
        }
        draft
    }
}

impl Drafter for Ngram {
    fn expected_gain(&mut self, request: &DraftRequest<'_>) -> Option<f32> {
        let Draft {
            tokens,
            expected_accepted,
            ..
        } = self.draft(request);
        (!tokens.is_empty())
            .then_some(expected_accepted - tokens.len() as f32 * request.threshold.min_probability)
    }

    fn propose(&mut self, requests: &[DraftRequest<'_>]) -> Result<Vec<Draft>, Error> {
        Ok(requests.iter().map(|request| self.draft(request)).collect())
    }

    fn forget(&mut self, ticket: TicketId) {
        self.0.remove(&ticket);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::draft::DraftThreshold;

    fn draft(history: &[u32], min_probability: f32) -> Vec<u32> {
        let params = &Default::default();
        let threshold = DraftThreshold {
            min_probability,
            drafting_cost: 0.0,
        };
        Ngram::default()
            .draft(&DraftRequest {
                tenant: &crate::Tenants::default()
                    .get(crate::DEFAULT_TENANT)
                    .unwrap(),
                cache_salt: Default::default(),
                ticket: TicketId(0),
                history,
                params,
                max_tokens: 4,
                threshold,
            })
            .tokens
    }

    #[test]
    fn the_longest_match_is_followed_for_as_long_as_it_pays() {
        let history = [1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 0, 1, 2, 3];
        assert_eq!(draft(&history, 0.0), [4, 5, 6, 7]);
        assert_eq!(draft(&history, 0.2), [4, 5]);
        assert_eq!(draft(&history, 0.5), [0; 0]);
        assert_eq!(draft(&[7, 8, 7, 8], 0.0), [7, 8, 7, 8]);
        assert_eq!(draft(&[7, 8, 9, 8], 0.0), [0; 0]);
        assert_eq!(draft(&[7], 0.0), [0; 0]);
    }
}
