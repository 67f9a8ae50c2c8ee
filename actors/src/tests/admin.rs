//! What admin messages do to running sessions.

use super::*;

#[tokio::test]
async fn priorities_share_out_the_steps_and_starve_nobody() {
    let steps = Arc::default();
    let (opened, gate) = std::sync::mpsc::channel();
    let mut device = Simulator::new(capacity(100, 0, 4));
    device.served = Arc::clone(&steps);
    device.gate = Some(gate);
    let settings = Settings {
        dispatch: Some(Dispatch::Serial),
        ..settings()
    };
    let engine = Engine::start(settings, move || {
        Ok((Box::new(device) as _, crate::Drafting::Off))
    })
    .await
    .unwrap();
    let mut readers = Vec::new();
    for priority in [1, 10, 30] {
        let mut session = Tracked::spawn(&engine).await;
        tell(&engine, |reply| {
            AdminMessage::SetPriority(session.target(), priority, reply)
        })
        .await;
        readers.push(session.generate(&[1], 64).await);
    }
    until(&engine, |stats| stats.running == 3).await;
    opened.send(()).unwrap();
    until(&engine, |stats| stats.sampled_tokens == 3 * 64).await;
    // After the two that were queued before all had arrived, and before any has finished.
    let steps = &steps.lock()[2..84];
    let [low, middle, high] =
        [0, 1, 2].map(|id| steps.iter().filter(|stream| stream.0 == id).count());
    assert!(
        (1..=3).contains(&low) && (19..=27).contains(&middle) && high >= 2 * middle,
        "{steps:?}"
    );
}

#[tokio::test]
async fn a_paused_session_takes_no_step_and_can_be_parked_meanwhile() {
    let engine = start(100, 100, 4).await;
    let mut paused = Tracked::with(&engine, &[1; 40]).await;
    let mut other = Tracked::spawn(&engine).await;
    tell(&engine, |reply| AdminMessage::Pause(paused.target(), reply)).await;
    let mut reader = paused.generate(&[], 10).await;
    other.run(&[2], 30).await;
    assert_eq!(
        until(&engine, |stats| stats.held == 1 && stats.running == 0)
            .await
            .sampled_tokens,
        30
    );
    tell(&engine, |reply| AdminMessage::Park(paused.target(), reply)).await;
    let info = paused.info().await;
    assert_eq!(
        (info.state, info.kv_bytes, info.cached_tokens),
        (Activity::Paused, 0, 39)
    );

    tell(&engine, |reply| {
        AdminMessage::Resume(paused.target(), reply)
    })
    .await;
    paused.read(&mut reader, 99).await.unwrap();
    assert_eq!(paused.history.len(), 50);
}

#[tokio::test]
async fn a_token_rate_holds_across_generations_until_it_is_lifted() {
    let engine = start(100, 0, 4).await;
    let mut session = Tracked::spawn(&engine).await;
    tell(&engine, |reply| {
        AdminMessage::SetTokenRate(session.target(), Some(0.01), reply)
    })
    .await;
    session.run(&[1], 1).await;
    let mut reader = session.generate(&[], 20).await;
    assert_eq!(
        until(&engine, |stats| stats.held == 1).await.sampled_tokens,
        1
    );
    assert_eq!(session.info().await.state, Activity::Throttled);

    tell(&engine, |reply| {
        AdminMessage::SetTokenRate(session.target(), Some(1000.0), reply)
    })
    .await;
    session.read(&mut reader, 99).await.unwrap();
    assert_eq!(session.history.len(), 22);
}

#[tokio::test]
async fn length_limits_end_a_generation_in_progress_and_refuse_the_next() {
    let engine = start(100, 0, 4).await;
    let mut session = Tracked::spawn(&engine).await;
    let mut reader = session.generate(&[1], 500).await;
    until(&engine, |stats| stats.stalled == 1).await;
    let limits = LengthLimits {
        max_tokens: Some(5),
        max_history: Some(74),
    };
    tell(&engine, |reply| {
        AdminMessage::SetLengthLimits(session.target(), limits, reply)
    })
    .await;
    session.read(&mut reader, 999).await.unwrap();
    assert_eq!(
        (session.history.len(), reader.outcome().unwrap().unwrap()),
        (66, FinishReason::Length)
    );
    for len in [71, 74] {
        session.run(&[], 500).await;
        assert_eq!(session.history.len(), len);
    }
    assert!(matches!(
        session.claim().append(vec![1]).await,
        Err(Error::SessionLimit { got: 75, limit: 74 })
    ));
}

#[tokio::test]
async fn a_drain_waits_for_work_refuses_more_and_cancels_at_its_deadline() {
    let engine = start(100, 0, 4).await;
    let mut prompt = Tracked::spawn(&engine).await;
    let mut late = Tracked::spawn(&engine).await;
    let mut reader = prompt.generate(&[1], 200).await;
    let drain = engine.admin(|reply| AdminMessage::Drain(Duration::MAX, reply));
    let (cancelled, ()) = tokio::join!(drain, async {
        until(&engine, |stats| stats.draining).await;
        assert!(matches!(
            late.claim().append(vec![1]).await,
            Err(Error::Draining)
        ));
        assert!(matches!(
            engine.spawn(init(&engine, &[])).await,
            Err(Error::Draining)
        ));
        prompt.read(&mut reader, 999).await.unwrap();
    });
    assert_eq!((cancelled.unwrap(), prompt.history.len()), (0, 201));

    tell(&engine, AdminMessage::ResumeAll).await;
    let mut reader = late.generate(&[1], 200).await;
    until(&engine, |stats| stats.stalled == 1).await;
    assert_eq!(
        engine
            .admin(|reply| AdminMessage::Drain(Duration::ZERO, reply))
            .await
            .unwrap(),
        1
    );
    late.read(&mut reader, 999).await.unwrap();
    assert_eq!(
        (late.history.len(), reader.outcome().unwrap().unwrap()),
        (65, FinishReason::Cancelled)
    );
    assert_eq!(late.handle.history(), late.history);
}

#[tokio::test]
async fn only_idle_sessions_expire() {
    let settings = Settings {
        expire_after: Some(Duration::from_millis(5)),
        ..settings()
    };
    let engine = start_with(settings, capacity(100, 0, 4)).await;
    let mut events = engine.admin(AdminMessage::Subscribe).await.unwrap();
    let busy = engine.spawn(init(&engine, &[1])).await.unwrap();
    let idle = Tracked::spawn(&engine).await;
    until(&engine, |stats| stats.sessions == 1).await;
    assert!(matches!(idle.handle.claim(), Err(Error::Closed)));
    busy.append(vec![2]).await.unwrap().keep();
    let seen = [
        events.next().await,
        events.next().await,
        events.next().await,
    ];
    assert_eq!(
        seen[2],
        Some(Event::Closed {
            session: idle.handle.id(),
            expired: true
        })
    );
}

#[tokio::test]
async fn a_slow_subscriber_is_told_what_it_missed_and_of_the_end() {
    let engine = start(100, 0, 4).await;
    let mut events = engine.admin(AdminMessage::Subscribe).await.unwrap();
    for _ in 0..4100 {
        tell(&engine, AdminMessage::PauseAll).await;
    }
    tell(&engine, AdminMessage::ShutDown).await;
    assert_eq!(events.next().await, Some(Event::Missed { count: 4 }));
    for _ in 0..4096 {
        assert_eq!(events.next().await, Some(Event::Paused { session: None }));
    }
    assert_eq!(events.next().await, None);
}

#[tokio::test]
async fn a_device_that_batches_inexactly_stays_serial_and_says_why() {
    let faulty = Capacity {
        default_dispatch: Dispatch::Serial,
        batch_invariance_fault: Some("its bits drift".into()),
        ..capacity(100, 0, 4)
    };
    let engine = start_with(
        Settings {
            dispatch: Some(Dispatch::Batched),
            ..settings()
        },
        faulty,
    )
    .await;
    let refusal = engine
        .admin(|reply| AdminMessage::SetDispatch(Dispatch::Batched, reply))
        .await;
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("as its bits drift")
    );
    let stats = engine.admin(AdminMessage::Stats).await.unwrap();
    assert_eq!(
        (stats.dispatch, stats.dispatch_reason.as_str()),
        (Dispatch::Serial, "its bits drift")
    );
    tell(&engine, |reply| {
        AdminMessage::SetDispatch(Dispatch::Streams, reply)
    })
    .await;
}

#[tokio::test]
async fn in_serial_mode_a_long_prompt_takes_turns_with_a_decoding_session() {
    let steps = Arc::default();
    let (opened, gate) = std::sync::mpsc::channel();
    let mut device = Simulator::new(capacity(400, 0, 4));
    device.served = Arc::clone(&steps);
    device.gate = Some(gate);
    let settings = Settings {
        dispatch: Some(Dispatch::Serial),
        ..settings()
    };
    let engine = Engine::start(settings, move || {
        Ok((Box::new(device) as _, crate::Drafting::Off))
    })
    .await
    .unwrap();
    let mut reading = Tracked::spawn(&engine).await;
    let mut decoding = Tracked::spawn(&engine).await;
    let _readers = [
        reading.generate(&[1; 960], 1).await,
        decoding.generate(&[2], 40).await,
    ];
    until(&engine, |stats| stats.running == 2).await;
    opened.send(()).unwrap();
    until(&engine, |stats| stats.sampled_tokens == 41).await;
    let steps = steps.lock();
    assert_eq!(steps.len(), 40 + 40);
    assert!(
        steps[4..76]
            .windows(3)
            .all(|three| three[0] != three[1] || three[1] != three[2]),
        "{steps:?}"
    );
}
