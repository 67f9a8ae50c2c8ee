//! Each back end's sampler against the definition, written out with sorting and f64.

use super::Subject;
use super::harness::Harness;
use crate::sampling::hash;
use crate::{Input, LogitAdjustment, Penalties, SampledToken, SamplingParams};

const PROMPT: [u32; 1] = [5];

/// Samples once after `PROMPT` for each case.
fn sample_all(
    harness: &mut Harness,
    cases: &[(SamplingParams, Vec<LogitAdjustment>)],
) -> Vec<SampledToken> {
    let sessions: Vec<_> = (0..64).map(|stream| harness.session(stream, 1)).collect();
    let steps = cases.chunks(sessions.len()).flat_map(|cases| {
        let sequences = cases.iter().zip(&sessions);
        let sequences = sequences
            .map(|(case, session)| session.sequence(0, Input::Tokens(&PROMPT), &case.0, &case.1));
        harness.step(sequences.collect())
    });
    steps.map(Option::unwrap).collect()
}

/// Every token's log-probability, found by forcing each in turn.
fn all_logprobs(harness: &mut Harness) -> Vec<f32> {
    let force = |token| {
        (
            SamplingParams::default(),
            vec![LogitAdjustment {
                token,
                bias: 100.0,
                ..LogitAdjustment::default()
            }],
        )
    };
    let cases: Vec<_> = (0..harness.model.program.vocab_size as u32)
        .map(force)
        .collect();
    let forced = sample_all(harness, &cases);
    assert!(
        forced
            .iter()
            .zip(0..)
            .all(|(sampled, token)| sampled.chosen.token == token)
    );
    forced
        .iter()
        .map(|sampled| sampled.chosen.logprob)
        .collect()
}

/// The tokens that may be sampled, best first, with their weights.
fn kept(
    logprobs: &[f32],
    params: &SamplingParams,
    adjustments: &[LogitAdjustment],
) -> Vec<(u32, f64)> {
    let mut scores: Vec<_> = (0..)
        .zip(logprobs.iter().map(|&value| f64::from(value)))
        .collect();
    let Penalties {
        presence,
        frequency,
        ..
    } = params.penalties;
    for entry in adjustments {
        let penalty = presence * entry.generated.min(1) as f32 + frequency * entry.generated as f32;
        scores[entry.token as usize].1 += f64::from(entry.bias - penalty);
    }
    scores.sort_by(|a, b| b.1.total_cmp(&a.1));
    if params.temperature == 0.0 {
        return vec![(scores[0].0, 1.0)];
    }
    let best = scores[0].1;
    let temperature = f64::from(params.temperature);
    scores
        .iter_mut()
        .for_each(|(_, score)| *score = ((*score - best) / temperature).exp());
    if params.top_k > 0 {
        scores.truncate(params.top_k as usize);
    }
    let mut wanted = scores.iter().map(|(_, weight)| weight).sum::<f64>() * f64::from(params.top_p);
    scores.retain(|&(_, weight)| {
        wanted -= weight;
        wanted + weight > 0.0 && weight >= f64::from(params.min_p)
    });
    scores
}

pub(super) fn samples_follow_the_definition(subject: Subject) {
    let mut harness = subject.harness();
    let logprobs = all_logprobs(&mut harness);
    assert!(
        (logprobs
            .iter()
            .map(|&value| f64::from(value).exp())
            .sum::<f64>()
            - 1.0)
            .abs()
            < 1e-4
    );
    let likeliest = kept(
        &logprobs,
        &SamplingParams {
            temperature: 1.0,
            top_k: 20,
            ..SamplingParams::default()
        },
        &[],
    );

    let case = |seed: u64| {
        let pick = |salt, count: usize| hash(salt, seed) as usize % count;
        let params = SamplingParams {
            temperature: [0.0, 0.05, 0.3, 1.0, 2.0][pick(1, 5)],
            top_k: [0, 0, 1, 3, 50, 100_000][pick(2, 6)],
            top_p: [1.0, 1.0, 1e-9, 0.1, 0.5, 0.95][pick(3, 6)],
            min_p: [0.0, 0.0, 0.2, 1.0][pick(4, 4)],
            penalties: Penalties {
                repetition: 1.0,
                presence: 0.3,
                frequency: -0.2,
            },
            seed,
            top_logprobs: pick(5, 21),
        };
        let adjusted = likeliest.iter().zip(0..).take(pick(6, 6));
        let adjusted = adjusted.map(|(&(token, _), generated)| LogitAdjustment {
            token,
            in_prompt: 1,
            generated,
            bias: -0.4,
        });
        (params, adjusted.collect::<Vec<_>>())
    };
    let cases: Vec<_> = (0..600).map(case).collect();
    for ((params, adjustments), got) in cases.iter().zip(sample_all(&mut harness, &cases)) {
        let perturbed = |&(token, weight): &(u32, f64)| {
            let noise = hash(params.noise_key(PROMPT.len()), token.into()) >> 32;
            weight.ln() - (-(1.0 - (noise as f64 + 0.5) / 2f64.powi(32)).ln()).ln()
        };
        let kept = kept(&logprobs, params, adjustments).into_iter();
        let expected = kept
            .max_by(|a, b| perturbed(a).total_cmp(&perturbed(b)))
            .unwrap()
            .0;
        assert_eq!(got.chosen.token, expected, "{params:?}");
        assert_eq!(got.top.len(), params.top_logprobs);
        assert!(
            got.top
                .iter()
                .zip(&likeliest)
                .all(|(got, expected)| got.token == expected.0)
        );
        for got in got.top.iter().chain([&got.chosen]) {
            assert_eq!(got.logprob, logprobs[got.token as usize]);
        }
    }
}

pub(super) fn samples_are_as_frequent_as_they_are_likely(subject: Subject) {
    let mut harness = subject.harness();
    let params = |seed| SamplingParams {
        temperature: 0.25,
        top_k: 8,
        seed,
        top_logprobs: 8,
        ..SamplingParams::default()
    };
    let cases: Vec<_> = (0..subject.sized(4000, 1000))
        .map(|seed| (params(seed), Vec::new()))
        .collect();
    let samples = sample_all(&mut harness, &cases);
    let weight = |logprob: f32| (f64::from(logprob) / 0.25).exp();
    let total: f64 = samples[0].top.iter().map(|top| weight(top.logprob)).sum();
    let terms = samples[0].top.iter().map(|top| {
        let expected = weight(top.logprob) / total * samples.len() as f64;
        let seen = samples
            .iter()
            .filter(|sample| sample.chosen == *top)
            .count() as f64;
        (seen - expected).powi(2) / expected
    });
    // The 99.9th percentile of chi-squared with 7 degrees of freedom.
    assert!(terms.sum::<f64>() < 24.3);
}

pub(super) fn a_fed_token_counts_like_a_known_one(subject: Subject) {
    let mut harness = subject.harness();
    // The bias makes one token win until the penalties have counted it.
    let penalties = Penalties {
        repetition: 1.3,
        presence: 50.0,
        frequency: 1.0,
    };
    let rewards = Penalties {
        repetition: 0.5,
        presence: -50.0,
        frequency: 0.0,
    };
    let favoured = [LogitAdjustment {
        token: 9,
        bias: 30.0,
        ..LogitAdjustment::default()
    }];
    for (penalties, listed, repeats) in [(penalties, &favoured[..], false), (rewards, &[], true)] {
        let session = harness.session(3, 2);
        let params = SamplingParams {
            penalties,
            ..SamplingParams::default()
        };
        harness.submit(
            0,
            vec![session.sequence(0, Input::Tokens(&PROMPT), &params, listed)],
        );
        harness.submit(
            1,
            vec![session.sequence(1, Input::LastSampled, &params, listed)],
        );
        let [first, fed] = [(); 2].map(|()| {
            harness
                .backend
                .collect()
                .unwrap()
                .sampled
                .remove(0)
                .unwrap()
        });
        assert_eq!(fed.chosen.token == first.chosen.token, repeats);

        let token = [first.chosen.token];
        let counted = [LogitAdjustment {
            token: token[0],
            generated: 1,
            ..listed.first().copied().unwrap_or_default()
        }];
        assert_eq!(
            harness.step(vec![session.sequence(
                1,
                Input::Tokens(&token),
                &params,
                &counted
            )]),
            [Some(fed)]
        );
    }
}

pub(super) fn a_mask_forbids_like_a_ban(subject: Subject) {
    let mut harness = subject.harness();
    let vocab_size = harness.model.program.vocab_size as u32;
    let sessions = [0, 1].map(|stream| harness.session(stream, 1));
    for seed in 0..40 {
        let params = SamplingParams {
            temperature: [0.0, 0.5, 1.0][seed as usize % 3],
            top_k: [0, 4][seed as usize % 2],
            top_p: [1.0, 1.0, 1.0, 1.0, 0.6][seed as usize % 5],
            seed,
            top_logprobs: 2,
            ..SamplingParams::default()
        };
        let allows = |token: u32| token == vocab_size - 1 || hash(seed, token.into()) % 400 < seed;
        let mut mask = vec![0; vocab_size.div_ceil(32) as usize];
        for token in (0..vocab_size).filter(|&token| allows(token)) {
            mask[token as usize / 32] |= 1 << (token % 32);
        }
        let biased = |token, bias| LogitAdjustment {
            token,
            bias,
            ..LogitAdjustment::default()
        };
        let forbidden = || (0..vocab_size).filter(|&token| !allows(token));
        let bans: Vec<_> = forbidden().map(|token| biased(token, -1e4)).collect();
        // No bias lifts a forbidden token.
        let lures: Vec<_> = forbidden()
            .take(seed as usize % 4)
            .map(|token| biased(token, 100.0))
            .collect();
        let mut masked = sessions[0].sequence(0, Input::Tokens(&PROMPT), &params, &lures);
        masked.samples[0].mask = Some(&mask);
        let sampled = harness.step(vec![
            masked,
            sessions[1].sequence(0, Input::Tokens(&PROMPT), &params, &bans),
        ]);
        assert!(allows(sampled[0].as_ref().unwrap().chosen.token));
        assert_eq!(sampled[0], sampled[1], "{params:?}");

        // The same mask, bound while the forward pass runs, behind a sample that has adjustments.
        let mut late = sessions[0].sequence(0, Input::Tokens(&PROMPT), &params, &lures);
        late.samples[0].mask = Some(crate::LATE_MASK);
        harness.submit(
            0,
            vec![
                sessions[1].sequence(0, Input::Tokens(&PROMPT), &params, &bans),
                late,
            ],
        );
        harness
            .backend
            .bind_masks(crate::WorkspaceId(0), &[&mask])
            .unwrap();
        assert_eq!(harness.backend.collect().unwrap().sampled, sampled);
    }
}
