//! Decides what a step holds. It is a pure function of counts.

use actorlm_backends::LaneShape;

use crate::ticket::TicketId;

/// What one running session could compute now.
#[derive(Debug, Clone, Copy)]
pub(super) struct Demand {
    pub ticket: TicketId,
    /// At least 1.
    pub tokens: usize,
    pub priority: u32,
    /// When there are more sessions than rows, the lowest go first.
    pub turn: (usize, u64),
}

/// For each row, its ticket and how many tokens it computes.
///
/// Every session that lacks one token gets a row. The others share the lane's prefill tokens, or half
/// of them in a step with decoding sessions. If that makes too many rows, sessions take turns
/// whatever they are doing, so a long prompt never starves a decoding session, nor the reverse.
pub(super) fn plan(
    demands: impl Iterator<Item = Demand>,
    lane: LaneShape,
) -> Vec<(TicketId, usize)> {
    let (mut rows, prompts): (Vec<_>, Vec<_>) = demands.partition(|demand| demand.tokens == 1);
    let is_mixed = !rows.is_empty() && lane.rows > 1;
    let budget = lane.prefill_tokens.div_ceil(if is_mixed { 2 } else { 1 });
    rows.extend(share(prompts, budget).map(|(demand, _)| demand));
    if rows.len() > lane.rows {
        rows.select_nth_unstable_by_key(lane.rows, |demand| (demand.turn, demand.ticket));
        rows.truncate(lane.rows);
    }
    let (singles, prompts): (Vec<_>, Vec<_>) =
        rows.into_iter().partition(|demand| demand.tokens == 1);
    let singles = singles.into_iter().map(|demand| (demand, 1));
    let rows = singles.chain(share(prompts, budget));
    rows.map(|(demand, tokens)| (demand.ticket, tokens))
        .collect()
}

/// The oldest prompt is sure of half the budget, so it ends in bounded time. The rest goes to the
/// shortest for its priority first, so a short prompt does not wait out a long one.
fn share(mut prompts: Vec<Demand>, budget: usize) -> impl Iterator<Item = (Demand, usize)> {
    prompts.sort_unstable_by_key(|demand| {
        (
            ((demand.tokens as u64) << 10) / u64::from(demand.priority),
            demand.ticket,
        )
    });
    let mut shares: Vec<_> = prompts.into_iter().map(|demand| (demand, 0)).collect();
    let mut left = budget;
    if let Some((oldest, share)) = shares.iter_mut().min_by_key(|(demand, _)| demand.ticket) {
        *share = oldest.tokens.min(budget.div_ceil(2));
        left -= *share;
    }
    for (demand, share) in &mut shares {
        let more = left.min(demand.tokens - *share);
        *share += more;
        left -= more;
    }
    shares.into_iter().filter(|(_, share)| *share > 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn demands(tokens: &[usize]) -> Vec<Demand> {
        let demand = |(id, &tokens)| Demand {
            ticket: TicketId(id),
            tokens,
            priority: 10,
            turn: (0, 0),
        };
        (0..).zip(tokens).map(demand).collect()
    }

    #[test]
    fn a_long_prompt_holds_up_neither_decoding_nor_a_short_prompt() {
        let lane = LaneShape {
            rows: 8,
            prefill_tokens: 200,
        };
        let rows = plan(demands(&[9000, 1, 5000, 20, 1]).into_iter(), lane);
        let expected = [(1, 1), (4, 1), (3, 20), (2, 30), (0, 50)];
        assert_eq!(rows, expected.map(|(id, tokens)| (TicketId(id), tokens)));
        assert_eq!(
            plan(demands(&[9000]).into_iter(), lane),
            [(TicketId(0), 200)]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn steps_fit_the_lane_and_nobody_starves(
            tokens in prop::collection::vec(prop_oneof![Just(1), 2..200_usize], 1..40),
            rows in 1..12_usize,
            prefill_tokens in 1..80_usize,
        ) {
            // A session that has read its prompt decodes for ever.
            let mut demands = demands(&tokens);
            let bound = demands.len() as u64;
            for step in 1..600 {
                let planned = plan(demands.iter().copied(), LaneShape { rows, prefill_tokens });
                prop_assert!((1..=rows).contains(&planned.len()));
                let prompts = planned.iter().filter(|(id, _)| demands[id.0 as usize].tokens > 1);
                prop_assert!(prompts.map(|(_, tokens)| tokens).sum::<usize>() <= prefill_tokens);
                for (id, tokens) in planned {
                    let demand = &mut demands[id.0 as usize];
                    prop_assert!((1..=demand.tokens).contains(&tokens) && demand.turn.1 < step);
                    demand.tokens = (demand.tokens - tokens).max(1);
                    demand.turn.1 = step;
                }
                let decoding = demands.iter().filter(|demand| demand.tokens == 1 && demand.turn.1 > 0);
                prop_assert!(decoding.into_iter().all(|demand| step - demand.turn.1 <= bound));
                // The oldest prompt was served lately, or has only just become the oldest.
                if let Some(oldest) = demands.iter().position(|demand| demand.tokens > 1) {
                    let latest = demands[..=oldest].iter().map(|demand| demand.turn.1).max();
                    prop_assert!(step - latest.unwrap() <= bound);
                }
            }
        }
    }
}
