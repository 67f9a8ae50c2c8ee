//! The forward pass is right, and its bits depend on the token history alone.

use super::harness::Harness;
use super::{
    Subject, gpt_oss_programs, quantized_programs, recurrent_programs, reference, varied_programs,
};
use crate::model::WeightFormat;
use crate::sampling::hash;
use crate::{Input, Program, SampledToken, SamplingParams};

/// Long enough for three splits of attention, and to leave both windows.
pub(super) const LEN: usize = 600;
/// Leaves both windows too, in the third of wgpu's tiles of keys.
const SLIM_LEN: usize = 320;

fn params() -> SamplingParams {
    SamplingParams {
        temperature: 0.8,
        top_p: 0.9,
        seed: 7,
        top_logprobs: 3,
        ..SamplingParams::default()
    }
}

/// The sample after each chunk, with the length of the history by then.
fn run_alone(
    harness: &mut Harness,
    tokens: &[u32],
    chunk: impl Fn(usize) -> usize,
) -> Vec<(usize, SampledToken)> {
    let session = harness.session(0, tokens.len());
    let params = params();
    let mut done = 0;
    let mut samples = Vec::new();
    while done < tokens.len() {
        let end = tokens.len().min(done + chunk(done));
        let sequence = session.sequence(done, Input::Tokens(&tokens[done..end]), &params, &[]);
        samples.push((
            end,
            harness
                .step(vec![sequence])
                .remove(0)
                .expect("finite logits"),
        ));
        done = end;
    }
    samples
}

/// How far the log-probabilities of `samples` lie from the reference's, in ascending order.
fn errors(harness: &Harness, tokens: &[u32], samples: &[(usize, SampledToken)]) -> Vec<f32> {
    let expected = reference::logprobs(&harness.model, tokens);
    let mut errors = Vec::new();
    for (len, sampled) in samples {
        let expected = &expected[(len - 1) * harness.model.program.vocab_size..];
        errors.extend(
            sampled
                .top
                .iter()
                .chain([&sampled.chosen])
                .map(|got| (got.logprob - expected[got.token as usize]).abs()),
        );
    }
    errors.sort_by(f32::total_cmp);
    errors
}

pub(super) fn agrees_with_the_reference(subject: Subject) {
    let mut harness = subject.harness();
    let tokens = harness.tokens(1, subject.sized(LEN, SLIM_LEN));
    let samples = run_alone(&mut harness, &tokens, |done| 1 + done % 11);
    let errors = errors(&harness, &tokens, &samples);
    // Activations and KV are rounded to bf16; a wrong mask or rotation is off by whole nats.
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    let worst = errors.iter().copied().fold(0.0, f32::max);
    assert!(
        mean < 0.05 && worst < 0.3,
        "mean error {mean}, worst {worst}"
    );
}

pub(super) fn chunked_prefill_does_not_change_a_bit(subject: Subject) {
    check_chunks(&mut subject.harness(), subject.sized(LEN, SLIM_LEN), &[]);
}

pub(super) fn check_chunks(
    harness: &mut Harness,
    len: usize,
    more_cuts: &[&dyn Fn(usize) -> usize],
) {
    let tokens = harness.tokens(2, len);
    let decoded = run_alone(harness, &tokens, |_| 1);
    let cuts: [&dyn Fn(usize) -> usize; 5] = [
        &|_| len,
        &|_| 257,
        &|_| 64,
        &|done| 1 + hash(1, done as u64) as usize % 9,
        &|done| 1 + hash(2, done as u64) as usize % 100,
    ];
    for (cut, chunk) in cuts.iter().chain(more_cuts).enumerate() {
        for (len, sampled) in run_alone(harness, &tokens, chunk) {
            assert_eq!(sampled, decoded[len - 1].1, "cut {cut}, after {len} tokens");
        }
    }
}

pub(super) fn batching_does_not_change_a_bit(subject: Subject) {
    let mut harness = subject.harness();
    let tokens = harness.tokens(3, subject.sized(300, 80));
    let alone = run_alone(&mut harness, &tokens, |_| 1);
    check_batching(&mut harness, &tokens, &alone, subject.sized(100, 11));
}

/// All sessions read the same text, each at its own pace, so every sequence of every step is checked.
fn check_batching(
    harness: &mut Harness,
    tokens: &[u32],
    alone: &[(usize, SampledToken)],
    most_sequences: usize,
) {
    let sequences = harness.backend.capacity().workspaces[0]
        .sequences
        .min(most_sequences);
    let params = params();
    let lens: Vec<_> = (0..sequences)
        .map(|index| tokens.len() - index * index % (tokens.len() - 20))
        .collect();
    let sessions: Vec<_> = lens
        .iter()
        .enumerate()
        .map(|(index, &len)| harness.session(index, len))
        .collect();
    let mut done = vec![0; sequences];
    for step in 0.. {
        let mut sequences = Vec::new();
        let mut ends = Vec::new();
        for (index, (session, done)) in sessions.iter().zip(&mut done).enumerate() {
            let chunk = if step % 3 == 0 {
                1 + hash(step, index as u64) as usize % 10
            } else {
                1
            };
            let end = lens[index].min(*done + chunk);
            if end > *done {
                sequences.push(session.sequence(
                    *done,
                    Input::Tokens(&tokens[*done..end]),
                    &params,
                    &[],
                ));
                ends.push(end);
                *done = end;
            }
        }
        if sequences.is_empty() {
            break;
        }
        for (sampled, end) in harness.step(sequences).iter().zip(&ends) {
            assert_eq!(
                sampled.as_ref(),
                Some(&alone[end - 1].1),
                "among {} sequences",
                ends.len()
            );
        }
    }
}

// Each varied program has a test of its own, so that they can run side by side under racecheck.
pub(super) fn gemma_with_a_sink_is_right_and_exact(subject: Subject) {
    let [program, _, _, _] = varied_programs();
    check_varied(subject, program);
}

pub(super) fn gemma_with_int4_kv_is_right_and_exact(subject: Subject) {
    let [_, program, _, _] = varied_programs();
    check_varied(subject, program);
}

pub(super) fn qwen_experts_with_int8_kv_are_right_and_exact(subject: Subject) {
    let [_, _, program, _] = varied_programs();
    check_varied(subject, program);
}

pub(super) fn qwen_with_a_sink_and_int8_kv_is_right_and_exact(subject: Subject) {
    let [_, _, _, program] = varied_programs();
    check_varied(subject, program);
}

pub(super) fn delta_nets_are_right_and_exact(subject: Subject) {
    let programs = recurrent_programs().into_iter().take(subject.sized(2, 1));
    check_programs(subject, programs.collect(), subject.sized(LEN, 70));
}

pub(super) fn sink_logits_and_biased_experts_are_right_and_exact(subject: Subject) {
    let programs = gpt_oss_programs().into_iter().take(subject.sized(2, 1));
    check_programs(subject, programs.collect(), subject.sized(LEN, 40));
}

fn check_varied(subject: Subject, program: (String, Program)) {
    check_programs(subject, vec![program], subject.sized(LEN, 135));
}

pub(super) fn quantised_weights_are_right_and_exact(subject: Subject) {
    check_programs(subject, quantized_programs(), subject.sized(LEN, 30));
}

fn check_programs(subject: Subject, programs: Vec<(String, Program)>, len: usize) {
    for (name, program) in programs {
        let mut harness = Harness::of(subject.open, program);
        let tokens = harness.tokens(5, len);
        let decoded = run_alone(&mut harness, &tokens, |_| 1);
        // Rounding can swap two experts or two codes, so single positions may be far off.
        let errors = errors(&harness, &tokens, &decoded);
        // That error grows with the root of a code's step, which at 4 bits is 17 times as large.
        // Inputs in FP8 have steps 16 times as large as in bf16.
        let program = &harness.model.program;
        let has_fp8 = program
            .matrices
            .iter()
            .any(|matrix| matches!(matrix.format, WeightFormat::Fp8(_)));
        let steps =
            if program.kv.dtype == crate::KvDtype::Int4 || (has_fp8 && subject.has_fp8_inputs) {
                4.0
            } else {
                1.0
            };
        let [median, most] = [50, 95].map(|percent| errors[errors.len() * percent / 100]);
        println!("{name}: median error {median}, 95th percentile {most}");
        assert!(
            median < 0.03 * steps && most < 0.15 * steps,
            "{name}: median error {median}, 95th percentile {most}"
        );

        for (len, sampled) in run_alone(&mut harness, &tokens, |done| {
            if done == 0 {
                3
            } else {
                1 + hash(3, done as u64) as usize % 400
            }
        }) {
            assert_eq!(sampled, decoded[len - 1].1, "{name}, after {len} tokens");
        }
        let (batched_len, sequences) = subject.sized((300, 20), (25, 3));
        check_batching(&mut harness, &tokens[..batched_len], &decoded, sequences);
        super::transfer::check_read(&mut harness, 42);
    }
}

pub(super) fn a_sequence_can_sample_after_each_of_its_tokens(subject: Subject) {
    let mut harness = subject.harness();
    let tokens = harness.tokens(6, subject.sized(300, 60));
    let params = params();
    let alone = run_alone(&mut harness, &tokens, |_| 1);
    let sessions = [0, 1, 2].map(|stream| harness.session(stream, tokens.len()));
    let mut done = [0; 3];
    for step in 0.. {
        let mut sequences = Vec::new();
        let mut expected = Vec::new();
        for (index, (session, done)) in sessions
            .iter()
            .zip(&mut done)
            .enumerate()
            .filter(|(_, (_, done))| **done < tokens.len())
        {
            let end = tokens
                .len()
                .min(*done + 1 + hash(step, index as u64) as usize % 12);
            // Now and then the sequence begins with tokens that do not sample.
            let first = if step % 4 == 3 {
                done.midpoint(end)
            } else {
                *done
            };
            let mut sequence =
                session.sequence(*done, Input::Tokens(&tokens[*done..end]), &params, &[]);
            sequence.samples = sequence.samples.repeat(end - first);
            sequences.push(sequence);
            expected.extend(
                alone[first..end]
                    .iter()
                    .map(|(_, sampled)| Some(sampled.clone())),
            );
            *done = end;
        }
        if sequences.is_empty() {
            break;
        }
        assert_eq!(harness.step(sequences), expected, "in step {step}");
    }
}

pub(super) fn a_sequence_that_reads_nan_fails_alone(subject: Subject) {
    let mut harness = subject.harness();
    let tokens = harness.tokens(4, 5);
    let params = params();
    let alone = run_alone(&mut harness, &tokens, |_| 5).remove(0).1;
    let unwritten = harness.session(0, 20);
    let sound = harness.session(1, 5);
    let sequences = vec![
        unwritten.sequence(10, Input::Tokens(&tokens), &params, &[]),
        sound.sequence(0, Input::Tokens(&tokens), &params, &[]),
    ];
    assert_eq!(harness.step(sequences), [None, Some(alone)]);
}
