//! A session's logits depend on its token history alone. Pieces are compared whole, and each holds
//! a digest of the bits of every logit.

use actorlm::{Completion, Device, Dispatch, Input, Runtime, Sampling};

use crate::fixtures::{
    TINY, builder, complete, complete_all, greedy, sized, smollm2, tokens, unshared, until,
};

const DISPATCHES: [Dispatch; 3] = [Dispatch::Batched, Dispatch::Serial, Dispatch::Streams];

fn seeded(count: usize, seed: u64) -> Sampling {
    greedy(count)
        .temperature(0.9)
        .top_k(200)
        .top_p(0.95)
        .min_p(0.001)
        .seed(seed)
}

/// Sessions with different lengths and settings. Prompts are up to `longest` tokens.
pub fn crowd(longest: usize, most_generated: usize) -> Vec<(Input, Sampling)> {
    let job = |index: usize| {
        let seed = index as u64;
        let count = 2 + index * 7 % most_generated;
        let sampling = match index % 3 {
            0 => greedy(count),
            1 => seeded(count, seed),
            _ => seeded(count, seed)
                .repetition_penalty(1.3)
                .frequency_penalty(0.5)
                .logit_bias(9, 2.0)
                .top_logprobs(2),
        };
        (
            tokens(seed, 1 + index * index * 31 % longest).into(),
            sampling,
        )
    };
    (0..64).map(job).collect()
}

async fn each_alone(runtime: &Runtime, jobs: &[(Input, Sampling)]) -> Vec<Completion> {
    let mut alone = Vec::new();
    for (input, sampling) in jobs.iter().cloned() {
        alone.push(complete(runtime, input, sampling).await);
    }
    alone
}

pub async fn check_company(
    model: &str,
    device: Device,
    kv_budget: u64,
    jobs: Vec<(Input, Sampling)>,
) {
    let alone = each_alone(&unshared(model, device).await, &jobs).await;
    for dispatch in DISPATCHES {
        let runtime = builder(model, device)
            .kv_budget(kv_budget)
            .dispatch(dispatch)
            .start()
            .await
            .unwrap();
        for (index, (together, alone)) in complete_all(&runtime, jobs.clone())
            .await
            .iter()
            .zip(&alone)
            .enumerate()
        {
            assert_eq!(together, alone, "session {index}, {dispatch:?}");
        }
        let stats = runtime.admin().stats().await.unwrap();
        assert_eq!(
            stats.steps < stats.sampled_tokens,
            dispatch == Dispatch::Batched,
            "{stats:?}"
        );
        runtime.shutdown().await;
    }
}

async fn check_cuts(model: &str, device: Device, prompt: Vec<u32>, chunks: &[usize]) {
    let runtime = unshared(model, device).await;
    for sampling in [greedy(12), seeded(12, 5)] {
        let whole = complete(&runtime, &prompt, sampling.clone()).await;
        for &chunk in chunks {
            let chunked = builder(model, device)
                .prefill_chunk(chunk)
                .start()
                .await
                .unwrap();
            assert_eq!(
                complete(&chunked, &prompt, sampling.clone()).await,
                whole,
                "chunks of {chunk}"
            );
        }

        let session = runtime.spawn().await.unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut rest = &prompt[..];
        while let Some(part) = rest
            .split_off(..random.usize(1..50).min(rest.len()))
            .filter(|part| !part.is_empty())
        {
            session.append(part).await.unwrap();
        }
        assert_eq!(
            session
                .generate(sampling.clone())
                .await
                .unwrap()
                .finish()
                .await
                .unwrap(),
            whole
        );

        for decoded in [1, 11] {
            let replayed = [&prompt, &whole.tokens()[..decoded]].concat();
            let rest = complete(
                &runtime,
                replayed,
                sampling.clone().max_tokens(12 - decoded),
            )
            .await;
            assert_eq!(rest.tokens(), whole.tokens()[decoded..]);
            for (replayed, decoded) in rest.pieces.iter().zip(&whole.pieces[decoded..]) {
                assert_eq!(
                    (replayed.logits_digest, replayed.logprob),
                    (decoded.logits_digest, decoded.logprob)
                );
            }
        }
    }
    runtime.shutdown().await;
}

async fn company_and_dispatch_change_no_bit(device: Device) {
    check_company(
        TINY,
        device,
        64 << 20,
        sized(device, crowd(700, 90), crowd(23, 3)),
    )
    .await;
}

async fn sixteen_streams_give_the_bits_of_lone_runs(device: Device) {
    let jobs: Vec<_> = (0..16)
        .map(|seed| (tokens(seed, 20).into(), seeded(100, seed)))
        .collect();
    let alone = each_alone(&unshared(TINY, device).await, &jobs).await;
    let runtime = builder(TINY, device)
        .dispatch(Dispatch::Streams)
        .start()
        .await
        .unwrap();
    assert_eq!(complete_all(&runtime, jobs).await, alone);
}

async fn cuts_and_replay_change_no_bit(device: Device) {
    let (len, chunks) = sized(
        device,
        (508, &[1, 7, 16, 100, 257][..]),
        (124, &[1, 7, 100]),
    );
    check_cuts(TINY, device, tokens(1, len), chunks).await;
}

async fn company_and_dispatch_change_no_bit_of_smollm2(device: Device) {
    let jobs = if device == Device::Cpu {
        crowd(23, 4)
    } else {
        crowd(1100, 90)
    };
    check_company(&smollm2(), device, 2 << 30, jobs).await;
}

async fn cuts_and_replay_change_no_bit_of_smollm2(device: Device) {
    let (len, chunks) = if device == Device::Cpu {
        (60, &[7][..])
    } else {
        (1020, &[1, 7, 100, 257][..])
    };
    check_cuts(&smollm2(), device, tokens(1, len), chunks).await;
}

async fn running_out_of_pages_changes_no_bit(device: Device) {
    // The sessions need about twenty times the pages that there are, or on wgpu three times.
    let few = (0..6)
        .map(|seed| (tokens(seed, 5).into(), seeded(50, seed)))
        .collect();
    let (jobs, pages) = sized(device, (crowd(300, 90), 40), (few, 8));
    // Those may pass by each other. These stall at five pages each, so one must give way in mid-reply.
    let unread: Vec<_> = (100..=100 + pages / 5)
        .map(|seed| (tokens(seed, 5).into(), seeded(70, seed)))
        .collect();
    let lone = unshared(TINY, device).await;
    let alone = each_alone(&lone, &jobs).await;
    let unread_alone = each_alone(&lone, &unread).await;
    let host_budgets = [0, (pages * 3 / 2) << 13, 64 << 20];
    for (dispatch, host_budget) in DISPATCHES
        .into_iter()
        .flat_map(|dispatch| host_budgets.map(|bytes| (dispatch, bytes)))
    {
        let runtime = builder(TINY, device)
            .kv_budget(pages << 13)
            .host_budget(host_budget)
            .dispatch(dispatch)
            .start()
            .await
            .unwrap();
        let mut replies = Vec::new();
        for (input, sampling) in unread.clone() {
            let session = runtime.spawn().await.unwrap();
            replies.push((session.complete(input, sampling).await.unwrap(), session));
        }
        until(&runtime, |stats| stats.stalled == unread.len()).await;
        assert_eq!(complete_all(&runtime, jobs.clone()).await, alone);
        for ((reply, _session), alone) in replies.into_iter().zip(&unread_alone) {
            assert_eq!(&reply.finish().await.unwrap(), alone);
        }
        let stats = until(&runtime, |stats| {
            stats.kv_bytes + stats.host_bytes == 0 && stats.streams == 0
        })
        .await;
        assert!(
            if host_budget == 0 {
                stats.evictions > 0
            } else {
                stats.wakes > 0
            },
            "{stats:?}"
        );
        runtime.shutdown().await;
    }
}

async fn more_sessions_than_rows_or_streams_change_no_bit(device: Device) {
    let runtime = unshared(TINY, device).await;
    let jobs = sized(device, crowd(40, 30), crowd(8, 3));
    let alone = each_alone(&runtime, &jobs).await;
    let together = complete_all(
        &runtime,
        jobs.into_iter().cycle().take(sized(device, 1500, 200)),
    )
    .await;
    assert!(
        together
            .iter()
            .zip(alone.iter().cycle())
            .all(|(together, alone)| together == alone)
    );
    runtime.shutdown().await;
}

on_every_device!(
    company_and_dispatch_change_no_bit,
    cuts_and_replay_change_no_bit,
    running_out_of_pages_changes_no_bit,
    more_sessions_than_rows_or_streams_change_no_bit,
    sixteen_streams_give_the_bits_of_lone_runs;
    real weights:
    company_and_dispatch_change_no_bit_of_smollm2,
    cuts_and_replay_change_no_bit_of_smollm2,
);
