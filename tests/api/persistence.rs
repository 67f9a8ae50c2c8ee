//! Forks, rewinds, shared prefixes, parking and restarts, each against an undisturbed session.

use actorlm::{Activity, Device, Dispatch, Error, Message, Sampling, SessionOptions, SortBy};
use serde_json::json;

use crate::fixtures::{
    Altered, TINY, builder, complete, complete_all, go_on, greedy, sized, smollm2, start, tiny,
    tokens, unshared, until, until_quiet,
};

async fn forks_and_rewinds_change_no_bit(device: Device) {
    let runtime = start(TINY, device).await;
    let lone = unshared(TINY, device).await;
    let trunk = runtime.spawn().await.unwrap();
    let prompt = tokens(1, 300);
    trunk.append(&prompt).await.unwrap();
    let mut replies = Vec::new();
    for (seed, len) in (0..).zip([300, 299, 289, 288, 17, 1, 0]) {
        let branch = trunk.fork().await.unwrap();
        let added = tokens(seed + 2, 5);
        branch.rewind(len).await.unwrap();
        let sampling = greedy(40).temperature(1.0).seed(seed);
        let expected = complete(&lone, [&prompt[..len], &added].concat(), sampling.clone()).await;
        replies.push((branch.complete(added, sampling).await.unwrap(), expected));
    }
    assert_eq!(
        go_on(&trunk, greedy(40)).await,
        complete(&lone, &prompt, greedy(40)).await
    );
    for (reply, expected) in replies {
        assert_eq!(reply.finish().await.unwrap(), expected);
    }
    assert!(matches!(
        trunk.rewind(341).await,
        Err(Error::InvalidValue { .. })
    ));
    assert_eq!(runtime.admin().audit().await.unwrap().problems, [""; 0]);
}

async fn a_shared_prefix_is_computed_once_and_changes_no_bit(device: Device) {
    let prefix = sized(device, 640, 48);
    let job = |index| {
        (
            [tokens(0, prefix), tokens(index, 3)].concat().into(),
            greedy(1),
        )
    };
    let runtime = start(TINY, device).await;
    let shared = complete_all(&runtime, (1..=40).map(job)).await;
    assert_eq!(
        until_quiet(&runtime).await.computed_tokens,
        prefix as u64 + 40 * 3
    );
    assert_eq!(
        shared,
        complete_all(&unshared(TINY, device).await, (1..=40).map(job)).await
    );
}

async fn parking_restarts_and_new_dispatch_modes_change_no_bit(device: Device) {
    let runtime = unshared(TINY, device).await;
    let admin = runtime.admin();
    let session = runtime.spawn().await.unwrap();
    let prompt = tokens(1, 200);
    let undisturbed = complete(&runtime, &prompt, greedy(600)).await;
    session.append(&prompt).await.unwrap();
    let modes = [Dispatch::Streams, Dispatch::Serial, Dispatch::Batched]
        .into_iter()
        .cycle();
    for ((round, expected), dispatch) in undisturbed.pieces.chunks(100).enumerate().zip(modes) {
        match round % 3 {
            0 => admin.park(session.id()).await.unwrap(),
            1 => admin.restart(session.id()).await.unwrap(),
            _ => admin.crash(session.id()).await.unwrap(),
        }
        let info = session.info().await.unwrap();
        assert_eq!(
            (info.kv_bytes, info.state == Activity::Parked),
            (0, round % 3 == 0)
        );
        let mut reply = session.generate(greedy(100)).await.unwrap();
        for (index, expected) in expected.iter().enumerate() {
            assert_eq!(
                reply.next().await.unwrap().unwrap().logits_digest,
                expected.logits_digest
            );
            if index == 5 {
                admin.set_dispatch(dispatch).await.unwrap();
            }
        }
    }
}

async fn parked_smollm2_sessions_each_come_back_with_their_own_passcode(device: Device) {
    // There is room for two sessions of the eight.
    let runtime = builder(smollm2(), device)
        .kv_budget(6 << 20)
        .start()
        .await
        .unwrap();
    let mut sessions = Vec::new();
    for code in (0..8).map(|index| (48213 + 6007 * index).to_string()) {
        let session = runtime.spawn().await.unwrap();
        let filler =
            "The river was calm, the market opened on time, and the baker sold all of his bread.\n";
        session
            .append(format!("The secret code is {code}.\n{}", filler.repeat(4)))
            .await
            .unwrap();
        sessions.push((session, code));
    }
    for (session, code) in sessions {
        let reply = session
            .complete("The secret code is", greedy(6))
            .await
            .unwrap();
        assert_eq!(reply.finish().await.unwrap().text.trim(), code);
    }
    let stats = until_quiet(&runtime).await;
    assert!(stats.wakes >= 6 && stats.evictions == 0, "{stats:?}");
}

async fn a_stream_advances_between_the_chunks_of_long_prompts(device: Device) {
    let model = Altered::of(TINY).set("config.json", json!({ "max_position_embeddings": 4096 }));
    let chunk = sized(device, 250, 10);
    let runtime = builder(&model, device)
        .prefill_chunk(chunk)
        .dispatch(Dispatch::Batched)
        .start()
        .await
        .unwrap();
    runtime.admin().pause_all().await.unwrap();
    let mut prompts = Vec::new();
    for seed in 0..8 {
        prompts.push(
            runtime
                .spawn()
                .await
                .unwrap()
                .complete(tokens(seed, 16 * chunk), greedy(1))
                .await
                .unwrap(),
        );
    }
    let stream = runtime
        .spawn()
        .await
        .unwrap()
        .complete([5], greedy(60))
        .await
        .unwrap();
    until(&runtime, |stats| stats.held == 9).await;
    runtime.admin().resume_all().await.unwrap();
    // The prompts are 128 chunks, of which the stream's 60 steps take a half each. Had either waited
    // for the other, there would be 188 steps.
    let stats = until_quiet(&runtime).await;
    assert!(
        stats.sampled_tokens == 68 && (158..170).contains(&stats.steps),
        "{stats:?}"
    );
    assert_eq!(stream.finish().await.unwrap().pieces.len(), 60);
}

on_every_device!(
    forks_and_rewinds_change_no_bit,
    a_shared_prefix_is_computed_once_and_changes_no_bit,
    parking_restarts_and_new_dispatch_modes_change_no_bit,
    a_stream_advances_between_the_chunks_of_long_prompts;
    real weights:
    parked_smollm2_sessions_each_come_back_with_their_own_passcode,
);

#[tokio::test]
async fn a_conversation_forks_with_its_session_and_rewinds_by_whole_turns() {
    let session = tiny()
        .await
        .spawn_with(SessionOptions::default().system("Be brief."))
        .await
        .unwrap();
    let mut ends = Vec::new();
    for question in ["One?", "Two?"] {
        session
            .chat(question, greedy(5))
            .await
            .unwrap()
            .finish()
            .await
            .unwrap();
        ends.push(session.history().await.unwrap().len());
    }
    let whole = session.messages();
    let (first, second) = tokio::join!(session.fork(), session.fork());
    let first = first.unwrap();
    let second = second.unwrap();
    first.rewind(ends[0]).await.unwrap();
    second.rewind(ends[0] - 1).await.unwrap();
    assert_eq!(
        (first.messages(), second.messages()),
        (whole[..3].to_vec(), vec![Message::system("Be brief.")])
    );

    let reply = first.chat("Two?", greedy(5)).await.unwrap();
    assert!(matches!(first.fork().await, Err(Error::Busy)));
    reply.finish().await.unwrap();
    assert_eq!(
        (first.messages(), session.messages()),
        (whole.clone(), whole)
    );
}

#[tokio::test]
async fn a_labelled_session_outlives_its_handles_until_it_is_closed() {
    let runtime = builder(TINY, Device::Cpu)
        .max_sessions(2)
        .start()
        .await
        .unwrap();
    let spawn = |label: &str| runtime.spawn_with(SessionOptions::default().label(label));
    spawn("scout")
        .await
        .unwrap()
        .chat("Hello.", greedy(3))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    let found = runtime.session("scout").await.unwrap();
    assert_eq!((found.label(), found.messages().len()), (Some("scout"), 2));
    assert!(matches!(spawn("scout").await, Err(Error::LabelTaken(_))));
    for label in ["", "two\nlines", &"x".repeat(257)] {
        assert!(matches!(
            spawn(label).await,
            Err(Error::InvalidValue { .. })
        ));
    }
    found.fork_as("a copy").await.unwrap();
    assert!(matches!(
        found.fork().await,
        Err(Error::TooManySessions { limit: 2 })
    ));

    runtime.admin().close("scout").await.unwrap();
    assert!(matches!(found.append([5]).await, Err(Error::Closed)));
    assert!(matches!(
        runtime.session("scout").await,
        Err(Error::UnknownSession(_))
    ));
    assert_eq!(spawn("scout").await.unwrap().messages(), []);
}

#[tokio::test]
async fn a_list_puts_the_runaway_first_and_a_cancel_keeps_its_turn() {
    let runtime = tiny().await;
    let admin = runtime.admin();
    let quiet = runtime.spawn().await.unwrap();
    let runaway = runtime.spawn().await.unwrap();
    quiet.append(tokens(1, 500)).await.unwrap();
    let reply = runaway
        .chat("Go on.", Sampling::greedy().ignore_eos(true))
        .await
        .unwrap();
    until(&runtime, |stats| stats.stalled == 1).await;
    assert_eq!(runaway.info().await.unwrap().state, Activity::Stalled);
    for (order, first) in [
        (SortBy::TokensPerSecond, &runaway),
        (SortBy::State, &runaway),
        (SortBy::KvBytes, &quiet),
    ] {
        assert_eq!(admin.list(order).await.unwrap()[0].id, first.id());
    }
    assert!(matches!(
        admin.set_priority(runaway.id(), 0).await,
        Err(Error::InvalidValue { .. })
    ));
    assert!(matches!(
        admin.set_token_rate(runaway.id(), Some(f64::NAN)).await,
        Err(Error::InvalidValue { .. })
    ));

    admin.cancel(runaway.id()).await.unwrap();
    until_quiet(&runtime).await;
    let reply = reply.finish().await.unwrap();
    assert_eq!(
        (reply.pieces.len(), reply.finish_reason),
        (64, actorlm::FinishReason::Cancelled)
    );
    assert_eq!(runaway.messages()[1], Message::assistant(reply.text));
}
