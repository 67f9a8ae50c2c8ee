//! The actors' promises, on a simulated device that is short of everything.

mod simulator;

use std::future::poll_fn;
use std::time::{Duration, Instant};

use actorlm_backends::{Dispatch, Sampler};

use crate::*;
use simulator::{FATAL, PLAIN, POISON, Simulator, expected_digest};

async fn start(dispatch: Dispatch, pages: usize, streams: usize) -> Engine {
    let settings = Settings {
        dispatch,
        max_sessions: 100,
    };
    Engine::start(settings, move || {
        Ok(Box::new(Simulator::new(pages, streams)))
    })
    .await
    .unwrap()
}

fn generation(max_tokens: usize) -> Generation {
    let transcriber = Box::new(|_: &[u32], _| Ok(Transcribed::default()));
    Generation {
        sampler: Sampler::default(),
        logit_bias: vec![],
        max_tokens,
        end_tokens: vec![],
        transcriber,
    }
}

async fn generate(session: &SessionHandle, prompt: &[u32], generation: Generation) -> Reader {
    session
        .claim()
        .unwrap()
        .generate(Prompt::Append(prompt.to_vec()), generation)
        .await
        .unwrap()
}

async fn next(reader: &mut Reader) -> Option<Result<Piece, Error>> {
    let piece = poll_fn(|context| reader.poll_next(context));
    tokio::time::timeout(Duration::from_secs(60), piece)
        .await
        .expect("the session is stuck")
}

/// Reads up to `most` pieces onto `history`, checking each against the history before it.
async fn read(reader: &mut Reader, history: &mut Vec<u32>, most: usize) {
    for _ in 0..most {
        let Some(piece) = next(reader).await.map(Result::unwrap) else {
            break;
        };
        assert_eq!(
            piece.logits_digest,
            expected_digest(history),
            "after {} tokens",
            history.len()
        );
        history.push(piece.token);
    }
}

async fn until(engine: &Engine, holds: impl Fn(&Stats) -> bool) -> Stats {
    let started = Instant::now();
    loop {
        let stats = engine.stats().await.unwrap();
        if holds(&stats) {
            return stats;
        }
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "stuck at {stats:?}"
        );
        tokio::task::yield_now().await;
    }
}

async fn until_empty(engine: &Engine) -> Stats {
    until(engine, |s| {
        s.sessions + s.running + s.waiting + s.stalled + s.streams == 0 && s.kv_bytes == 0
    })
    .await
}

async fn live_at_random(engine: Engine, seed: u64) {
    let (mut random, session, mut history) = (
        fastrand::Rng::with_seed(seed),
        engine.spawn().await.unwrap(),
        vec![],
    );
    for _ in 0..25 {
        let added: Vec<_> = (0..random.usize(1..70))
            .map(|_| random.u32(..PLAIN))
            .collect();
        let claim = session.claim().unwrap();
        match random.u8(..5) {
            0 if history.len() < 300 => {
                history.extend(&added);
                assert_eq!(claim.append(added).await.unwrap(), history.len());
            }
            1 if history.len() < 300 => {
                // Given up after its first poll, unless that is enough.
                tokio::select! {
                    biased;
                    _ = claim.append(added.clone()) => history.extend(added),
                    () = std::future::ready(()) => {}
                }
            }
            _ => {
                history.truncate(random.usize(..400).min(250));
                history.extend(added);
                let mut request = generation(random.usize(1..130));
                request.end_tokens = (0..8).collect();
                request.transcriber = Box::new(|history, _| {
                    Ok(Transcribed {
                        text: String::new(),
                        stops: history[history.len() - 1] % 97 == 0,
                    })
                });
                let mut reader = claim
                    .generate(Prompt::Replace(history.clone()), request)
                    .await
                    .unwrap();
                read(&mut reader, &mut history, random.usize(..200)).await;
            }
        }
        assert_eq!(session.history().await.unwrap(), history);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn under_pressure_every_session_finishes_with_its_own_kv() {
    for dispatch in [Dispatch::Batched, Dispatch::Serial, Dispatch::Streams] {
        for (pages, streams) in [(45, 12), (120, 3), (400, 30)] {
            let engine = start(dispatch, pages, streams).await;
            let lives: Vec<_> = (0..24)
                .map(|seed| tokio::spawn(live_at_random(engine.clone(), seed)))
                .collect();
            for life in lives {
                life.await.unwrap();
            }
            assert!(until_empty(&engine).await.evictions > 0 || pages == 400);
        }
    }
}

#[tokio::test]
async fn slow_reader_stalls_only_itself_even_when_it_holds_the_whole_pool() {
    let engine = start(Dispatch::Batched, 30, 1).await;
    let (slow, quick) = (engine.spawn().await.unwrap(), engine.spawn().await.unwrap());
    let (mut slow_history, mut quick_history) = (vec![1; 200], vec![2; 200]);
    let mut slow_reader = generate(&slow, &slow_history, generation(100)).await;
    assert_eq!(
        until(&engine, |stats| stats.stalled == 1)
            .await
            .sampled_tokens,
        64
    );

    read(
        &mut generate(&quick, &quick_history, generation(100)).await,
        &mut quick_history,
        999,
    )
    .await;
    read(&mut slow_reader, &mut slow_history, 999).await;
    assert_eq!((slow_history.len(), quick_history.len()), (300, 300));
}

#[tokio::test]
async fn crashed_session_returns_its_pages_and_harms_no_other() {
    let engine = start(Dispatch::Batched, 100, 2).await;
    let (doomed, other) = (engine.spawn().await.unwrap(), engine.spawn().await.unwrap());
    let mut history = vec![3; 40];
    let mut other_reader = generate(&other, &history, generation(200)).await;
    let crash = Generation {
        transcriber: Box::new(|_, _| panic!("as asked")),
        ..generation(50)
    };
    assert!(matches!(
        next(&mut generate(&doomed, &[1; 90], crash).await).await,
        Some(Err(Error::Closed))
    ));

    read(&mut other_reader, &mut history, 999).await;
    assert_eq!(other.close().await.unwrap(), 240);
    until_empty(&engine).await;
}

#[tokio::test]
async fn failed_generation_restores_what_its_prompt_replaced() {
    let engine = start(Dispatch::Batched, 100, 2).await;
    let (session, mut history) = (engine.spawn().await.unwrap(), vec![7; 50]);
    session
        .claim()
        .unwrap()
        .append(history.clone())
        .await
        .unwrap();
    let mut reader = session
        .claim()
        .unwrap()
        .generate(Prompt::Replace(vec![7, 7, POISON]), generation(9))
        .await
        .unwrap();
    assert!(matches!(
        next(&mut reader).await,
        Some(Err(Error::NonFiniteLogits))
    ));
    assert!(next(&mut reader).await.is_none());

    assert_eq!(session.history().await.unwrap(), history);
    read(
        &mut generate(&session, &[], generation(9)).await,
        &mut history,
        9,
    )
    .await;
}

#[tokio::test]
async fn lost_device_fails_every_call_and_keeps_histories() {
    let engine = start(Dispatch::Batched, 100, 2).await;
    let session = engine.spawn().await.unwrap();
    session
        .claim()
        .unwrap()
        .append(vec![1, 2, 3])
        .await
        .unwrap();
    for tokens in [vec![FATAL, 1], vec![4, 5]] {
        assert!(matches!(
            session.claim().unwrap().append(tokens).await,
            Err(Error::Model(_))
        ));
    }
    assert_eq!(session.history().await.unwrap(), [1, 2, 3]);
}

#[tokio::test]
async fn sliding_layers_hold_their_window_and_a_cancel_needs_no_replay() {
    let engine = start(Dispatch::Batched, 1000, 2).await;
    let (session, mut history) = (engine.spawn().await.unwrap(), vec![5; 1600]);
    let mut reader = generate(&session, &history, generation(500)).await;
    read(&mut reader, &mut history, 16).await;
    until(&engine, |stats| stats.stalled == 1).await;
    drop(reader);
    let before = until(&engine, |stats| stats.stalled == 0)
        .await
        .computed_tokens;

    read(
        &mut generate(&session, &[], generation(1)).await,
        &mut history,
        1,
    )
    .await;
    let stats = until(&engine, |stats| stats.running == 0).await;
    assert_eq!(stats.computed_tokens, before + 1);
    assert_eq!(stats.kv_bytes, (101 + 2) * stats.kv_budget_bytes / 1000);
}
