//! Continuous batching with chunked prefill: decides which running tickets are in the next step, and
//! how many tokens each computes. It is a pure function of counts.

use actorlm_backends::WorkspaceSize;

use crate::ids::TicketId;

/// What one running ticket could compute now.
#[derive(Debug, Clone, Copy)]
pub(super) struct Candidate {
    pub ticket: TicketId,
    /// At least 1. A candidate with one token is decoding.
    pub tokens: usize,
    pub priority: u32,
    /// When not all candidates fit a step, the lowest ranks go first.
    pub rank: Rank,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    /// The steps that a new one would wait behind on the ticket's own stream.
    pub queued_steps: usize,
    /// The ticket's virtual time in stride scheduling.
    pub pass: u64,
}

/// Each ticket in the next step, and how many tokens it computes.
///
/// Every decoding ticket gets its token. Prompts share the workspace's prefill budget, or half of it in a
/// step with decoding tickets. If that makes too many sequences, tickets take turns whatever they are
/// doing, so a long prompt never starves a decoding ticket, nor the reverse.
pub(super) fn plan_batch(
    candidates: impl Iterator<Item = Candidate>,
    workspace: WorkspaceSize,
) -> Vec<(TicketId, usize)> {
    let is_decoding = |candidate: &Candidate| candidate.tokens == 1;
    let (mut chosen, prefills): (Vec<_>, Vec<_>) = candidates.partition(is_decoding);
    let is_mixed = !chosen.is_empty() && workspace.sequences > 1;
    let token_budget = workspace
        .prefill_tokens
        .div_ceil(if is_mixed { 2 } else { 1 });
    chosen.extend(chunk_prefills(prefills, token_budget).map(|(candidate, _)| candidate));
    if chosen.len() > workspace.sequences {
        chosen.select_nth_unstable_by_key(workspace.sequences, |candidate| {
            (candidate.rank, candidate.ticket)
        });
        chosen.truncate(workspace.sequences);
    }
    // The budget is divided again, as some prompts may have lost their place.
    let (decodes, prefills): (Vec<_>, Vec<_>) = chosen.into_iter().partition(is_decoding);
    let decodes = decodes.into_iter().map(|candidate| (candidate, 1));
    let batch = decodes.chain(chunk_prefills(prefills, token_budget));
    batch
        .map(|(candidate, tokens)| (candidate.ticket, tokens))
        .collect()
}

/// Divides the token budget among prompts. The oldest is guaranteed half of it, so it ends in bounded time.
/// The rest goes to the shortest first, weighted by priority, so a short prompt does not wait out a long one.
fn chunk_prefills(
    mut prefills: Vec<Candidate>,
    token_budget: usize,
) -> impl Iterator<Item = (Candidate, usize)> {
    prefills.sort_unstable_by_key(|candidate| {
        (
            ((candidate.tokens as u64) << 10) / u64::from(candidate.priority),
            candidate.ticket,
        )
    });
    let mut chunks: Vec<_> = prefills
        .into_iter()
        .map(|candidate| (candidate, 0))
        .collect();
    let mut left = token_budget;
    if let Some((oldest, chunk)) = chunks
        .iter_mut()
        .min_by_key(|(candidate, _)| candidate.ticket)
    {
        *chunk = oldest.tokens.min(token_budget.div_ceil(2));
        left -= *chunk;
    }
    for (candidate, chunk) in &mut chunks {
        let more = left.min(candidate.tokens - *chunk);
        *chunk += more;
        left -= more;
    }
    chunks.into_iter().filter(|(_, chunk)| *chunk > 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn candidates(tokens: &[usize]) -> Vec<Candidate> {
        let candidate = |(id, &tokens)| Candidate {
            ticket: TicketId(id),
            tokens,
            priority: 10,
            rank: Rank::default(),
        };
        (0..).zip(tokens).map(candidate).collect()
    }

    #[test]
    fn a_long_prompt_holds_up_neither_decoding_nor_a_short_prompt() {
        let workspace = WorkspaceSize {
            sequences: 8,
            prefill_tokens: 200,
        };
        let sequences = plan_batch(candidates(&[9000, 1, 5000, 20, 1]).into_iter(), workspace);
        let expected = [(1, 1), (4, 1), (3, 20), (2, 30), (0, 50)];
        assert_eq!(
            sequences,
            expected.map(|(id, tokens)| (TicketId(id), tokens))
        );
        assert_eq!(
            plan_batch(candidates(&[9000]).into_iter(), workspace),
            [(TicketId(0), 200)]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn steps_fit_the_workspace_and_nobody_starves(
            tokens in prop::collection::vec(prop_oneof![Just(1), 2..200_usize], 1..40),
            sequences in 1..12_usize,
            prefill_tokens in 1..80_usize,
        ) {
            // A session that has finished its prefill decodes for ever.
            let mut candidates = candidates(&tokens);
            let bound = candidates.len() as u64;
            for step in 1..600 {
                let planned = plan_batch(candidates.iter().copied(), WorkspaceSize { sequences, prefill_tokens });
                prop_assert!((1..=sequences).contains(&planned.len()));
                let prompts = planned.iter().filter(|(id, _)| candidates[id.0 as usize].tokens > 1);
                prop_assert!(prompts.map(|(_, tokens)| tokens).sum::<usize>() <= prefill_tokens);
                for (id, tokens) in planned {
                    let candidate = &mut candidates[id.0 as usize];
                    prop_assert!((1..=candidate.tokens).contains(&tokens) && candidate.rank.pass < step);
                    candidate.tokens = (candidate.tokens - tokens).max(1);
                    candidate.rank.pass = step;
                }
                let decoding = candidates.iter().filter(|candidate| candidate.tokens == 1 && candidate.rank.pass > 0);
                prop_assert!(decoding.into_iter().all(|candidate| step - candidate.rank.pass <= bound));
                // The oldest prompt was served lately, or has only just become the oldest.
                if let Some(oldest) = candidates.iter().position(|candidate| candidate.tokens > 1) {
                    let latest = candidates[..=oldest].iter().map(|candidate| candidate.rank.pass).max();
                    prop_assert!(step - latest.unwrap() <= bound);
                }
            }
        }
    }
}
