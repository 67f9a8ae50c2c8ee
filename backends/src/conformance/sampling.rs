//! Each back end's sampler against the definition, written out with sorting and f64.

use super::Subject;
use super::rig::Rig;
use crate::sampling::hash;
use crate::{Adjustment, Input, Penalties, Sampled, Sampler};

const PROMPT: [u32; 1] = [5];

/// Draws once after `PROMPT` for each case.
fn draw_all(rig: &mut Rig, cases: &[(Sampler, Vec<Adjustment>)]) -> Vec<Sampled> {
    let seats: Vec<_> = (0..64).map(|stream| rig.seat(stream, 1)).collect();
    let steps = cases.chunks(seats.len()).flat_map(|cases| {
        let rows = cases.iter().zip(&seats);
        let rows = rows.map(|(case, seat)| seat.row(0, Input::Tokens(&PROMPT), &case.0, &case.1));
        rig.step(rows.collect())
    });
    steps.map(Option::unwrap).collect()
}

/// Every token's log-probability, found by forcing each in turn.
fn all_logprobs(rig: &mut Rig) -> Vec<f32> {
    let force = |token| {
        (
            Sampler::default(),
            vec![Adjustment {
                token,
                bias: 100.0,
                ..Adjustment::default()
            }],
        )
    };
    let cases: Vec<_> = (0..rig.model.program.vocab_size as u32)
        .map(force)
        .collect();
    let forced = draw_all(rig, &cases);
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

/// The tokens that may be drawn, best first, with their weights.
fn kept(logprobs: &[f32], sampler: &Sampler, adjustments: &[Adjustment]) -> Vec<(u32, f64)> {
    let mut scores: Vec<_> = (0..)
        .zip(logprobs.iter().map(|&value| f64::from(value)))
        .collect();
    let Penalties {
        presence,
        frequency,
        ..
    } = sampler.penalties;
    for entry in adjustments {
        let penalty = presence * entry.generated.min(1) as f32 + frequency * entry.generated as f32;
        scores[entry.token as usize].1 += f64::from(entry.bias - penalty);
    }
    scores.sort_by(|a, b| b.1.total_cmp(&a.1));
    if sampler.temperature == 0.0 {
        return vec![(scores[0].0, 1.0)];
    }
    let best = scores[0].1;
    let temperature = f64::from(sampler.temperature);
    scores
        .iter_mut()
        .for_each(|(_, score)| *score = ((*score - best) / temperature).exp());
    if sampler.top_k > 0 {
        scores.truncate(sampler.top_k as usize);
    }
    let mut wanted =
        scores.iter().map(|(_, weight)| weight).sum::<f64>() * f64::from(sampler.top_p);
    scores.retain(|&(_, weight)| {
        wanted -= weight;
        wanted + weight > 0.0 && weight >= f64::from(sampler.min_p)
    });
    scores
}

pub(super) fn draws_follow_the_definition(subject: Subject) {
    let mut rig = subject.rig();
    let logprobs = all_logprobs(&mut rig);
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
        &Sampler {
            temperature: 1.0,
            top_k: 20,
            ..Sampler::default()
        },
        &[],
    );

    let case = |seed: u64| {
        let pick = |salt, count: usize| hash(salt, seed) as usize % count;
        let sampler = Sampler {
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
        let adjusted = adjusted.map(|(&(token, _), generated)| Adjustment {
            token,
            in_prompt: 1,
            generated,
            bias: -0.4,
        });
        (sampler, adjusted.collect::<Vec<_>>())
    };
    let cases: Vec<_> = (0..600).map(case).collect();
    for ((sampler, adjustments), got) in cases.iter().zip(draw_all(&mut rig, &cases)) {
        let perturbed = |&(token, weight): &(u32, f64)| {
            let noise = hash(sampler.noise_key(PROMPT.len()), token.into()) >> 32;
            weight.ln() - (-(1.0 - (noise as f64 + 0.5) / 2f64.powi(32)).ln()).ln()
        };
        let kept = kept(&logprobs, sampler, adjustments).into_iter();
        let expected = kept
            .max_by(|a, b| perturbed(a).total_cmp(&perturbed(b)))
            .unwrap()
            .0;
        assert_eq!(got.chosen.token, expected, "{sampler:?}");
        assert_eq!(got.top.len(), sampler.top_logprobs);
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

pub(super) fn draws_are_as_frequent_as_they_are_likely(subject: Subject) {
    let mut rig = subject.rig();
    let sampler = |seed| Sampler {
        temperature: 0.25,
        top_k: 8,
        seed,
        top_logprobs: 8,
        ..Sampler::default()
    };
    let cases: Vec<_> = (0..subject.sized(4000, 1000))
        .map(|seed| (sampler(seed), Vec::new()))
        .collect();
    let draws = draw_all(&mut rig, &cases);
    let weight = |logprob: f32| (f64::from(logprob) / 0.25).exp();
    let total: f64 = draws[0].top.iter().map(|top| weight(top.logprob)).sum();
    let terms = draws[0].top.iter().map(|top| {
        let expected = weight(top.logprob) / total * draws.len() as f64;
        let seen = draws.iter().filter(|draw| draw.chosen == *top).count() as f64;
        (seen - expected).powi(2) / expected
    });
    // The 99.9th percentile of chi-squared with 7 degrees of freedom.
    assert!(terms.sum::<f64>() < 24.3);
}

pub(super) fn a_fed_token_counts_like_a_known_one(subject: Subject) {
    let mut rig = subject.rig();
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
    let favoured = [Adjustment {
        token: 9,
        bias: 30.0,
        ..Adjustment::default()
    }];
    for (penalties, listed, repeats) in [(penalties, &favoured[..], false), (rewards, &[], true)] {
        let seat = rig.seat(3, 2);
        let sampler = Sampler {
            penalties,
            ..Sampler::default()
        };
        rig.submit(
            0,
            vec![seat.row(0, Input::Tokens(&PROMPT), &sampler, listed)],
        );
        rig.submit(1, vec![seat.row(1, Input::LastSampled, &sampler, listed)]);
        let [first, fed] =
            [(); 2].map(|()| rig.backend.collect().unwrap().sampled.remove(0).unwrap());
        assert_eq!(fed.chosen.token == first.chosen.token, repeats);

        let token = [first.chosen.token];
        let counted = [Adjustment {
            token: token[0],
            generated: 1,
            ..listed.first().copied().unwrap_or_default()
        }];
        assert_eq!(
            rig.step(vec![seat.row(1, Input::Tokens(&token), &sampler, &counted)]),
            [Some(fed)]
        );
    }
}

pub(super) fn a_mask_forbids_like_a_ban(subject: Subject) {
    let mut rig = subject.rig();
    let vocab_size = rig.model.program.vocab_size as u32;
    let seats = [0, 1].map(|stream| rig.seat(stream, 1));
    for seed in 0..40 {
        let sampler = Sampler {
            temperature: [0.0, 0.5, 1.0][seed as usize % 3],
            top_k: [0, 4][seed as usize % 2],
            top_p: [1.0, 1.0, 1.0, 1.0, 0.6][seed as usize % 5],
            seed,
            top_logprobs: 2,
            ..Sampler::default()
        };
        let allows = |token: u32| token == vocab_size - 1 || hash(seed, token.into()) % 400 < seed;
        let mut mask = vec![0; vocab_size.div_ceil(32) as usize];
        for token in (0..vocab_size).filter(|&token| allows(token)) {
            mask[token as usize / 32] |= 1 << (token % 32);
        }
        let biased = |token, bias| Adjustment {
            token,
            bias,
            ..Adjustment::default()
        };
        let forbidden = || (0..vocab_size).filter(|&token| !allows(token));
        let bans: Vec<_> = forbidden().map(|token| biased(token, -1e4)).collect();
        // No bias lifts a forbidden token.
        let lures: Vec<_> = forbidden()
            .take(seed as usize % 4)
            .map(|token| biased(token, 100.0))
            .collect();
        let mut masked = seats[0].row(0, Input::Tokens(&PROMPT), &sampler, &lures);
        masked.draws[0].mask = Some(&mask);
        let drawn = rig.step(vec![
            masked,
            seats[1].row(0, Input::Tokens(&PROMPT), &sampler, &bans),
        ]);
        assert!(allows(drawn[0].as_ref().unwrap().chosen.token));
        assert_eq!(drawn[0], drawn[1], "{sampler:?}");
    }
}
