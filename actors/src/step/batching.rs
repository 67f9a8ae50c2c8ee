//! Continuous batching with chunked prefill: decides which running tickets are in the next step, and
//! how many tokens each computes. It works with counts alone. Tenants' parts come from `fairness.rs`.

use actorlm_backends::WorkspaceSize;

use super::fairness::{Demand, FairQueue};
use crate::ids::TicketId;
use crate::tenant::TenantId;

/// What one running ticket could compute now.
#[derive(Debug, Clone, Copy)]
pub(super) struct Candidate {
    pub ticket: TicketId,
    pub tenant: TenantId,
    /// That tenant's weight.
    pub weight: u32,
    /// At least 1. A candidate with one token is decoding.
    pub tokens: usize,
    pub priority: u32,
    /// When not all of a tenant's candidates fit its part of a step, the lowest ranks go first.
    pub rank: Rank,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    /// The steps that a new one would wait behind on the ticket's own stream.
    pub queued_steps: usize,
    /// The ticket's virtual time in stride scheduling.
    pub pass: u64,
}

/// A step's prompt tokens go to at least so many tenants, if that many have prompts. More would cut prompts into small chunks.
const PROMPT_QUANTA: usize = 2;

/// Plans steps, and remembers what each tenant has had of them.
pub(super) struct BatchPlanner {
    sequences: FairQueue,
    prompt_tokens: FairQueue,
    /// Past this many sequences a step's time grows in proportion, so one tenant's extra sequences are no
    /// longer spare capacity: they slow the others down.
    saturating_sequences: usize,
}

/// One tenant's candidates.
struct TenantCandidates {
    tenant: TenantId,
    weight: u32,
    decodes: Vec<Candidate>,
    prefills: Vec<Candidate>,
}

impl TenantCandidates {
    fn demand(&self, amount: usize) -> Demand {
        Demand {
            tenant: self.tenant,
            weight: self.weight,
            amount,
        }
    }

    fn prompt_demand(&self) -> Demand {
        self.demand(self.prefills.iter().map(|candidate| candidate.tokens).sum())
    }

    /// Keeps the `count` candidates whose turn it is.
    fn keep(&mut self, count: usize) {
        if self.decodes.len() + self.prefills.len() > count {
            let mut all = std::mem::take(&mut self.decodes);
            all.append(&mut self.prefills);
            all.select_nth_unstable_by_key(count, |candidate| (candidate.rank, candidate.ticket));
            all.truncate(count);
            (self.decodes, self.prefills) =
                all.into_iter().partition(|candidate| candidate.tokens == 1);
        }
    }
}

fn group_by_tenant(candidates: impl Iterator<Item = Candidate>) -> Vec<TenantCandidates> {
    let mut candidates = Vec::from_iter(candidates);
    candidates.sort_by_key(|candidate| candidate.tenant);
    let groups = candidates.chunk_by(|a, b| a.tenant == b.tenant).map(|own| {
        let (decodes, prefills) = own.iter().partition(|candidate| candidate.tokens == 1);
        TenantCandidates {
            tenant: own[0].tenant,
            weight: own[0].weight,
            decodes,
            prefills,
        }
    });
    groups.collect()
}

impl BatchPlanner {
    pub fn new(saturating_sequences: usize) -> Self {
        Self {
            sequences: FairQueue::default(),
            prompt_tokens: FairQueue::default(),
            saturating_sequences,
        }
    }

    /// Each ticket in the next step, and how many tokens it computes.
    ///
    /// Every decoding ticket gets its token. Prompts share the workspace's prefill budget, or half of it in a
    /// step with decoding tickets. If that makes too many sequences, tickets take turns whatever they are
    /// doing, so a long prompt never starves a decoding ticket, nor the reverse.
    pub fn plan_batch(
        &mut self,
        candidates: impl Iterator<Item = Candidate>,
        workspace: WorkspaceSize,
    ) -> Vec<(TicketId, usize)> {
        let mut tenants = group_by_tenant(candidates);
        let is_mixed = workspace.sequences > 1 && tenants.iter().any(|own| !own.decodes.is_empty());
        let token_budget = workspace
            .prefill_tokens
            .div_ceil(if is_mixed { 2 } else { 1 });
        let quantum = token_budget.div_ceil(PROMPT_QUANTA);

        // Only the prompts that would get tokens compete for a place in the step.
        let all_prompts = Vec::from_iter(tenants.iter().map(TenantCandidates::prompt_demand));
        for (own, tokens) in tenants.iter_mut().zip(self.prompt_tokens.divide(
            &all_prompts,
            token_budget,
            quantum,
        )) {
            own.prefills = chunk_prefills(std::mem::take(&mut own.prefills), tokens)
                .map(|(candidate, _)| candidate)
                .collect();
        }
        let places = Vec::from_iter(
            tenants
                .iter()
                .map(|own| own.demand(own.decodes.len() + own.prefills.len())),
        );
        let granted = self.sequences.divide(
            &places,
            workspace.sequences.min(self.fair_step_size(&places)),
            1,
        );
        self.sequences.charge(&places, &granted);
        for (own, count) in tenants.iter_mut().zip(granted) {
            own.keep(count);
        }

        // The budget is divided again, as some prompts may have lost their place.
        let prompts = Vec::from_iter(tenants.iter().map(TenantCandidates::prompt_demand));
        let granted = self.prompt_tokens.divide(&prompts, token_budget, quantum);
        self.prompt_tokens.charge(&all_prompts, &granted);
        let decodes = tenants.iter().flat_map(|own| &own.decodes);
        let mut batch = Vec::from_iter(decodes.map(|candidate| (candidate.ticket, 1)));
        // The oldest tickets tend to have the longest histories, whose attention should start first.
        batch.sort_unstable();
        for (own, tokens) in tenants.into_iter().zip(granted) {
            batch.extend(
                chunk_prefills(own.prefills, tokens)
                    .map(|(candidate, tokens)| (candidate.ticket, tokens)),
            );
        }
        batch
    }

    /// The largest step in which all tenants have sequences in proportion to their weights, or else one that saturates the device.
    fn fair_step_size(&self, demands: &[Demand]) -> usize {
        let wanting = || demands.iter().filter(|demand| demand.amount > 0);
        let total_weight: usize = wanting().map(|demand| demand.weight as usize).sum();
        let proportional = wanting()
            .map(|demand| (demand.amount * total_weight).div_ceil(demand.weight as usize))
            .min();
        proportional.unwrap_or(0).max(self.saturating_sequences)
    }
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
            tenant: 0,
            weight: 1,
            tokens,
            priority: 10,
            rank: Rank::default(),
        };
        (0..).zip(tokens).map(candidate).collect()
    }

    fn plan_batch(
        candidates: impl Iterator<Item = Candidate>,
        workspace: WorkspaceSize,
    ) -> Vec<(TicketId, usize)> {
        BatchPlanner::new(1).plan_batch(candidates, workspace)
    }

    /// The tokens that each tenant gets in 200 steps, if it has a weight and so many tickets that always want so many tokens.
    fn tokens_of_tenants(
        loads: &[(u32, usize, usize)],
        sequences: usize,
        saturating: usize,
    ) -> Vec<usize> {
        let mut all = Vec::new();
        for (tenant, &(weight, count, tokens)) in loads.iter().enumerate() {
            for _ in 0..count {
                all.push(Candidate {
                    ticket: TicketId(all.len() as u64),
                    tenant,
                    weight,
                    ..candidates(&[tokens])[0]
                });
            }
        }
        let mut planner = BatchPlanner::new(saturating);
        let mut totals = vec![0; loads.len()];
        for _ in 0..200 {
            for (id, tokens) in planner.plan_batch(
                all.iter().copied(),
                WorkspaceSize {
                    sequences,
                    prefill_tokens: 100,
                },
            ) {
                totals[all[id.0 as usize].tenant] += tokens;
            }
        }
        totals
    }

    #[test]
    fn tenants_share_sequences_and_prompt_tokens_by_weight_however_many_tickets_they_have() {
        assert_eq!(
            tokens_of_tenants(&[(3, 8, 1), (1, 90, 1)], 8, 99),
            [1200, 400]
        );
        assert_eq!(
            tokens_of_tenants(&[(3, 8, 1), (1, 90, 1)], 1, 99),
            [150, 50]
        );
        assert_eq!(
            tokens_of_tenants(&[(3, 1, 900), (1, 90, 900)], 8, 99),
            [15_000, 5000]
        );
    }

    #[test]
    fn spare_sequences_go_to_whoever_can_use_them_until_the_device_is_saturated() {
        assert_eq!(
            tokens_of_tenants(&[(3, 6, 1), (1, 30, 1)], 64, 64),
            [1200, 6000]
        );
        assert_eq!(
            tokens_of_tenants(&[(3, 6, 1), (1, 30, 1)], 64, 16),
            [1200, 2000]
        );
        assert_eq!(
            tokens_of_tenants(&[(3, 30, 1), (1, 30, 1)], 64, 16),
            [6000, 2000]
        );
        assert_eq!(tokens_of_tenants(&[(3, 50, 1)], 64, 16), [10_000]);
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
