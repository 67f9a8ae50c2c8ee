//! Sequences that share the pages of a prefix get the bits that they would get alone.

use super::harness::Harness;
use super::programs::slim_mixed_program;
use super::{Subject, varied_programs};
use crate::{Input, PAGE_TOKENS, SamplingParams};

/// The pages that forks share with their parent: two of CUDA's splits and more, exactly two, and one and a part.
const SHARED_PAGES: [usize; 3] = [33, 32, 31];
const LEN: usize = 33 * PAGE_TOKENS + 4;

pub(super) fn a_shared_prefix_does_not_change_a_bit(subject: Subject) {
    let [(_, with_sinks), (_, int4), (_, int8), _] = varied_programs();
    let programs = [slim_mixed_program(), int8, with_sinks, int4];
    for program in programs.into_iter().take(subject.sized(4, 1)) {
        let mut harness = Harness::of(subject.open, program);
        let forks = subject
            .sized(70, 42)
            .min(harness.backend.capacity().workspaces[0].sequences - 1);
        check_forks(&mut harness, forks);
    }
}

fn check_forks(harness: &mut Harness, count: usize) {
    let params = SamplingParams::default();
    let tokens = harness.tokens(7, LEN);
    let parent = harness.session(0, LEN);
    let read = |start: usize, end: usize| Input::Tokens(&tokens[start..end]);
    let first = SHARED_PAGES[2] * PAGE_TOKENS;
    harness.step(vec![parent.sequence(0, read(0, first), &params, &[])]);
    let alone: Vec<_> = (first..LEN)
        .map(|at| {
            harness
                .step(vec![parent.sequence(at, read(at, at + 1), &params, &[])])
                .remove(0)
        })
        .collect();

    let shared = |index: usize| SHARED_PAGES[index % SHARED_PAGES.len()];
    let forks: Vec<_> = (0..count)
        .map(|index| harness.fork(&parent, shared(index), 1 + index, LEN))
        .collect();
    for step in 0..3 {
        // In the last step one fork reads a prompt beside the others.
        let len = |index: usize| if step == 2 && index == 4 { 2 } else { 1 };
        let start = |index: usize| shared(index) * PAGE_TOKENS + step;
        let sequences = forks.iter().enumerate().map(|(index, fork)| {
            fork.sequence(
                start(index),
                read(start(index), start(index) + len(index)),
                &params,
                &[],
            )
        });
        for (index, sampled) in harness.step(sequences.collect()).iter().enumerate() {
            assert!(sampled.is_some());
            assert_eq!(
                *sampled,
                alone[start(index) + len(index) - 1 - first],
                "fork {index} in step {step}"
            );
        }
    }
}
