//! How sessions start, stop, cancel and close.

use std::collections::HashSet;

use actorlm::{Admin, Device, Error, FinishReason, Message, Reply, Runtime, Sampling, Session};

use crate::fixtures::{TINY, builder, complete, greedy, start, tiny, tokens, until};

async fn a_client_that_hangs_up_keeps_what_it_read_and_leaks_nothing(device: Device) {
    let runtime = start(TINY, device).await;
    let session = runtime.spawn().await.unwrap();
    let prompt = tokens(1, 30);
    let undisturbed = complete(&runtime, &prompt, greedy(150)).await;
    session.append(&prompt).await.unwrap();
    for round in 0..50 {
        let mut reply = session.generate(greedy(1000)).await.unwrap();
        for expected in &undisturbed.pieces[round * 3..][..3] {
            assert_eq!(
                reply.next().await.unwrap().unwrap().logits_digest,
                expected.logits_digest
            );
        }
    }
    assert_eq!(
        session.history().await.unwrap(),
        [prompt, undisturbed.tokens()].concat()
    );
    let stats = until(&runtime, |stats| {
        stats.running + stats.stalled == 0 && stats.kv_bytes == 12 << 13
    })
    .await;
    assert!(stats.sampled_tokens <= 150 + 50 * 64);
    drop(session);
    until(&runtime, |stats| {
        stats.kv_bytes == 0 && stats.streams == 0 && stats.sessions == 0
    })
    .await;
    runtime.shutdown().await;
}

async fn penalties_and_bias_steer_the_draw(device: Device) {
    let runtime = start(TINY, device).await;
    let run = async |sampling| complete(&runtime, [5, 6, 7], sampling).await;
    let plain = run(greedy(60)).await;
    let distinct = |tokens: Vec<u32>| tokens.iter().collect::<HashSet<_>>().len();
    assert!(distinct(plain.tokens()) < 60);

    let fresh = run(greedy(60).repetition_penalty(100.0)).await.tokens();
    assert_eq!(distinct([vec![5, 6, 7], fresh].concat()), 63);
    for penalised in [
        greedy(60).presence_penalty(2.0),
        greedy(60).frequency_penalty(2.0),
    ] {
        assert!(distinct(run(penalised).await.tokens()) > distinct(plain.tokens()));
    }
    let banned = run(greedy(1)
        .logit_bias(plain.pieces[0].token, -100.0)
        .top_logprobs(2))
    .await
    .pieces
    .remove(0);
    assert_eq!(banned.top_logprobs[0].logprob, plain.pieces[0].logprob);
    assert_eq!(
        (banned.token, banned.logprob),
        (banned.top_logprobs[1].token, banned.top_logprobs[1].logprob)
    );

    let unseeded = greedy(60).temperature(2.0);
    assert_ne!(
        run(unseeded.clone()).await.tokens(),
        run(unseeded).await.tokens()
    );
    runtime.shutdown().await;
}

on_every_device!(
    a_client_that_hangs_up_keeps_what_it_read_and_leaks_nothing,
    penalties_and_bias_steer_the_draw,
);

#[test]
fn handles_can_cross_threads() {
    fn shareable<T: Clone + Send + Sync + 'static>() {}
    fn sendable<T: Send + Unpin + 'static>() {}
    shareable::<(Runtime, Session, Admin, Error)>();
    sendable::<Reply>();
}

#[tokio::test]
async fn a_session_is_busy_until_its_last_piece_is_read() {
    let session = tiny().await.spawn().await.unwrap();
    let mut reply = session.complete([5], greedy(2)).await.unwrap();
    reply.next().await.unwrap().unwrap();
    assert!(matches!(
        session.clone().append([6]).await,
        Err(Error::Busy)
    ));
    assert!(session.info().await.unwrap().busy);

    assert_eq!(
        reply.next().await.unwrap().unwrap().finish_reason,
        Some(FinishReason::Length)
    );
    assert_eq!(session.append([6]).await.unwrap(), 4);
    let info = session.info().await.unwrap();
    assert_eq!(
        (
            info.history_tokens,
            info.cached_tokens,
            info.kv_bytes,
            info.busy
        ),
        (4, 3, 1 << 13, false)
    );
}

#[tokio::test]
async fn a_chat_turn_computes_only_what_is_new() {
    let runtime = tiny().await;
    let session = runtime.spawn().await.unwrap();
    let mut reply = session
        .chat("The river was calm. ".repeat(20), greedy(50))
        .await
        .unwrap();
    let read = reply.next().await.unwrap().unwrap().text;
    let first_prompt = reply.prompt_tokens();
    drop(reply);
    assert_eq!(session.messages()[1], Message::assistant(read));

    let before = until(&runtime, |stats| {
        stats.running + stats.waiting + stats.stalled == 0
    })
    .await
    .computed_tokens;
    let second = session
        .chat("Hello there.", greedy(1))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    let computed = runtime.admin().stats().await.unwrap().computed_tokens - before;
    assert!(computed as usize <= second.prompt_tokens - first_prompt);

    let whole = session.messages()[..3].to_vec();
    let fresh = runtime
        .spawn()
        .await
        .unwrap()
        .chat(whole, greedy(1))
        .await
        .unwrap();
    assert_eq!(fresh.finish().await.unwrap(), second);
}

#[tokio::test]
async fn closing_ends_the_reply_and_frees_the_place_at_once() {
    let runtime = builder(TINY, Device::Cpu)
        .max_sessions(1)
        .start()
        .await
        .unwrap();
    for _ in 0..20 {
        let session = runtime.spawn().await.unwrap();
        assert!(matches!(
            runtime.spawn().await,
            Err(Error::TooManySessions { limit: 1 })
        ));
        let reply = session.complete([5], greedy(1000)).await.unwrap();
        session.close().await.unwrap();
        assert_eq!(runtime.admin().stats().await.unwrap().kv_bytes, 0);
        assert!(matches!(session.append([5]).await, Err(Error::Closed)));
        assert!(matches!(reply.finish().await, Err(Error::Closed)));
        assert!(matches!(session.history().await, Err(Error::Closed)));
        drop(runtime.spawn().await.unwrap());
    }
}

#[tokio::test]
async fn shutting_down_one_runtime_ends_its_calls_and_spares_another() {
    let runtime = tiny().await;
    let other = tiny().await;
    let session = runtime.spawn().await.unwrap();
    let reply = session.complete([5], greedy(1000)).await.unwrap();
    runtime.shutdown().await;
    assert!(matches!(reply.finish().await, Err(Error::ShutDown)));
    assert!(matches!(session.append([5]).await, Err(Error::ShutDown)));
    assert!(matches!(runtime.spawn().await, Err(Error::ShutDown)));
    assert_eq!(complete(&other, [5], greedy(3)).await.pieces.len(), 3);
}

#[tokio::test]
async fn a_reply_ends_where_the_context_or_the_budget_does() {
    let small = builder(TINY, Device::Cpu);
    for limited in [small.clone().max_context(48), small.kv_budget(3 << 13)] {
        let reply = complete(
            &limited.start().await.unwrap(),
            tokens(1, 40),
            Sampling::greedy().ignore_eos(true),
        )
        .await;
        assert_eq!(
            (reply.pieces.len(), reply.finish_reason),
            (8, FinishReason::Length)
        );
    }
}
