//! The forward pass is right, and its bits depend on the token history alone.

use super::rig::Rig;
use super::{Subject, coded_programs, twin, varied_programs};
use crate::sampling::hash;
use crate::{Input, Program, Sampled, Sampler};

/// Long enough for three splits of attention, and to leave both windows.
pub(super) const LEN: usize = 600;
/// Leaves both windows too, in the third of wgpu's tiles of keys.
const SLIM_LEN: usize = 320;

fn sampler() -> Sampler {
    Sampler {
        temperature: 0.8,
        top_p: 0.9,
        seed: 7,
        top_logprobs: 3,
        ..Sampler::default()
    }
}

/// The draw after each chunk, with the length of the history by then.
fn run_alone(
    rig: &mut Rig,
    tokens: &[u32],
    chunk: impl Fn(usize) -> usize,
) -> Vec<(usize, Sampled)> {
    let seat = rig.seat(0, tokens.len());
    let sampler = sampler();
    let mut done = 0;
    let mut draws = Vec::new();
    while done < tokens.len() {
        let end = tokens.len().min(done + chunk(done));
        let row = seat.row(done, Input::Tokens(&tokens[done..end]), &sampler, &[]);
        draws.push((end, rig.step(vec![row]).remove(0).expect("finite logits")));
        done = end;
    }
    draws
}

/// How far the log-probabilities of `draws` lie from the twin's, in ascending order.
fn errors(rig: &Rig, tokens: &[u32], draws: &[(usize, Sampled)]) -> Vec<f32> {
    let expected = twin::logprobs(&rig.model, tokens);
    let mut errors = Vec::new();
    for (len, sampled) in draws {
        let expected = &expected[(len - 1) * rig.model.program.vocab_size..];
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

pub(super) fn agrees_with_the_plain_burn_twin(subject: Subject) {
    let mut rig = subject.rig();
    let tokens = rig.tokens(1, subject.sized(LEN, SLIM_LEN));
    let draws = run_alone(&mut rig, &tokens, |done| 1 + done % 11);
    let errors = errors(&rig, &tokens, &draws);
    // Activations and KV are rounded to bf16; a wrong mask or rotation is off by whole nats.
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    let worst = errors.iter().copied().fold(0.0, f32::max);
    assert!(
        mean < 0.05 && worst < 0.3,
        "mean error {mean}, worst {worst}"
    );
}

pub(super) fn chunks_do_not_change_a_bit(subject: Subject) {
    check_chunks(&mut subject.rig(), subject.sized(LEN, SLIM_LEN), &[]);
}

pub(super) fn check_chunks(rig: &mut Rig, len: usize, more_cuts: &[&dyn Fn(usize) -> usize]) {
    let tokens = rig.tokens(2, len);
    let decoded = run_alone(rig, &tokens, |_| 1);
    let cuts: [&dyn Fn(usize) -> usize; 5] = [
        &|_| len,
        &|_| 257,
        &|_| 64,
        &|done| 1 + hash(1, done as u64) as usize % 9,
        &|done| 1 + hash(2, done as u64) as usize % 100,
    ];
    for (cut, chunk) in cuts.iter().chain(more_cuts).enumerate() {
        for (len, sampled) in run_alone(rig, &tokens, chunk) {
            assert_eq!(sampled, decoded[len - 1].1, "cut {cut}, after {len} tokens");
        }
    }
}

pub(super) fn company_does_not_change_a_bit(subject: Subject) {
    let mut rig = subject.rig();
    let tokens = rig.tokens(3, subject.sized(300, 80));
    let alone = run_alone(&mut rig, &tokens, |_| 1);
    check_company(&mut rig, &tokens, &alone, subject.sized(100, 11));
}

/// Everyone reads the same text at their own pace, so every row of every step is checked.
fn check_company(rig: &mut Rig, tokens: &[u32], alone: &[(usize, Sampled)], most_rows: usize) {
    let rows = rig.backend.capacity().lanes[0].rows.min(most_rows);
    let sampler = sampler();
    let lens: Vec<_> = (0..rows)
        .map(|index| tokens.len() - index * index % (tokens.len() - 20))
        .collect();
    let seats: Vec<_> = lens
        .iter()
        .enumerate()
        .map(|(index, &len)| rig.seat(index, len))
        .collect();
    let mut done = vec![0; rows];
    for step in 0.. {
        let mut rows = Vec::new();
        let mut ends = Vec::new();
        for (index, (seat, done)) in seats.iter().zip(&mut done).enumerate() {
            let chunk = if step % 3 == 0 {
                1 + hash(step, index as u64) as usize % 10
            } else {
                1
            };
            let end = lens[index].min(*done + chunk);
            if end > *done {
                rows.push(seat.row(*done, Input::Tokens(&tokens[*done..end]), &sampler, &[]));
                ends.push(end);
                *done = end;
            }
        }
        if rows.is_empty() {
            break;
        }
        for (sampled, end) in rig.step(rows).iter().zip(&ends) {
            assert_eq!(
                sampled.as_ref(),
                Some(&alone[end - 1].1),
                "among {} rows",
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

fn check_varied(subject: Subject, program: (String, Program)) {
    check_programs(subject, vec![program], subject.sized(LEN, 135));
}

pub(super) fn quantised_weights_are_right_and_exact(subject: Subject) {
    check_programs(subject, coded_programs(), subject.sized(LEN, 30));
}

fn check_programs(subject: Subject, programs: Vec<(String, Program)>, len: usize) {
    for (name, program) in programs {
        let mut rig = Rig::of(subject.open, program);
        let tokens = rig.tokens(5, len);
        let decoded = run_alone(&mut rig, &tokens, |_| 1);
        // Rounding can swap two experts or two codes, so single positions may be far off.
        let errors = errors(&rig, &tokens, &decoded);
        // That error grows with the root of a code's step, which at 4 bits is 17 times as large.
        let steps = if rig.model.program.kv.dtype == crate::KvDtype::Int4 {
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

        for (len, sampled) in run_alone(&mut rig, &tokens, |done| {
            if done == 0 {
                3
            } else {
                1 + hash(3, done as u64) as usize % 400
            }
        }) {
            assert_eq!(sampled, decoded[len - 1].1, "{name}, after {len} tokens");
        }
        let (company_len, rows) = subject.sized((300, 20), (25, 3));
        check_company(&mut rig, &tokens[..company_len], &decoded, rows);
        super::transfer::check_read(&mut rig, 35);
    }
}

pub(super) fn a_row_can_draw_after_each_of_its_tokens(subject: Subject) {
    let mut rig = subject.rig();
    let tokens = rig.tokens(6, subject.sized(300, 60));
    let sampler = sampler();
    let alone = run_alone(&mut rig, &tokens, |_| 1);
    let seats = [0, 1, 2].map(|stream| rig.seat(stream, tokens.len()));
    let mut done = [0; 3];
    for step in 0.. {
        let mut rows = Vec::new();
        let mut expected = Vec::new();
        for (index, (seat, done)) in seats
            .iter()
            .zip(&mut done)
            .enumerate()
            .filter(|(_, (_, done))| **done < tokens.len())
        {
            let end = tokens
                .len()
                .min(*done + 1 + hash(step, index as u64) as usize % 12);
            // Now and then the row begins with tokens that do not draw.
            let first = if step % 4 == 3 {
                done.midpoint(end)
            } else {
                *done
            };
            let mut row = seat.row(*done, Input::Tokens(&tokens[*done..end]), &sampler, &[]);
            row.draws = row.draws.repeat(end - first);
            rows.push(row);
            expected.extend(
                alone[first..end]
                    .iter()
                    .map(|(_, sampled)| Some(sampled.clone())),
            );
            *done = end;
        }
        if rows.is_empty() {
            break;
        }
        assert_eq!(rig.step(rows), expected, "in step {step}");
    }
}

pub(super) fn a_row_that_reads_nan_fails_alone(subject: Subject) {
    let mut rig = subject.rig();
    let tokens = rig.tokens(4, 5);
    let sampler = sampler();
    let alone = run_alone(&mut rig, &tokens, |_| 5).remove(0).1;
    let unwritten = rig.seat(0, 20);
    let sound = rig.seat(1, 5);
    let rows = vec![
        unwritten.row(10, Input::Tokens(&tokens), &sampler, &[]),
        sound.row(0, Input::Tokens(&tokens), &sampler, &[]),
    ];
    assert_eq!(rig.step(rows), [None, Some(alone)]);
}
