//! Crashes, failed rows and a lost device.

use super::simulator::{FATAL, POISON};
use super::*;

#[tokio::test]
async fn crashed_session_is_restarted_as_it_was_and_harms_no_other() {
    let engine = start(100, 0, 2).await;
    let mut doomed = Tracked::with(&engine, &[1; 90]).await;
    let mut other = Tracked::spawn(&engine).await;
    let mut events = engine.admin(AdminMessage::Subscribe).await.unwrap();
    let mut other_reader = other.generate(&[3; 40], 200).await;
    let crash: OutputProcessor<Piece> = Box::new(|_, _, _| panic!("as asked"));
    let mut reader = doomed
        .claim()
        .generate(Prompt::Replace(vec![1, 2], vec![]), generation(50), crash)
        .await
        .unwrap();
    assert!(matches!(
        next(&mut reader).await,
        Some(Err(Error::Restarted))
    ));

    doomed.run(&[], 20).await;
    let restarted = Event::Restarted {
        session: doomed.handle.id(),
        cause: "as asked".into(),
    };
    assert_eq!(events.next().await, Some(restarted));
    other.read(&mut other_reader, 999).await.unwrap();
    assert_eq!(other.handle.close().await.unwrap(), 240);
    drop((doomed, reader));
    assert_eq!(until_empty(&engine).await.restarts, 1);
}

#[tokio::test]
async fn a_reply_that_was_whole_before_a_kill_is_kept() {
    let engine = start(100, 0, 2).await;
    let mut session = Tracked::spawn(&engine).await;
    let mut reader = session.generate(&[1; 9], 30).await;
    until(&engine, |stats| {
        stats.sampled_tokens == 30 && tickets(stats) == 0
    })
    .await;
    session.info().await;
    tell(&engine, |reply| {
        AdminMessage::Restart(session.target(), reply)
    })
    .await;
    session.read(&mut reader, 99).await.unwrap();
    session.run(&[], 1).await;
    assert_eq!(session.history.len(), 40);
}

#[tokio::test(start_paused = true)]
async fn restarts_in_a_row_are_slowed_and_calls_wait_them_out() {
    let engine = start(100, 0, 2).await;
    let session = Tracked::spawn(&engine).await;
    let started = tokio::time::Instant::now();
    for _ in 0..6 {
        tell(&engine, |reply| {
            AdminMessage::Crash(session.target(), reply)
        })
        .await;
    }
    assert_eq!(started.elapsed().as_millis() / 10, (50 + 100 + 200) / 10);

    let crash = tell(&engine, |reply| {
        AdminMessage::Crash(session.target(), reply)
    });
    let call = async {
        while engine
            .admin(|reply| AdminMessage::Inspect(session.target(), reply))
            .await
            .unwrap()
            .state
            != Activity::Restarting
        {}
        session.info().await.state
    };
    assert_eq!(tokio::join!(crash, call).1, Activity::Idle);
}

#[tokio::test]
async fn failed_row_fails_alone_and_restores_what_its_prompt_replaced() {
    let engine = start(100, 0, 2).await;
    let mut session = Tracked::with(&engine, &[7; 50]).await;
    let mut other = Tracked::spawn(&engine).await;
    let mut other_reader = other.generate(&[3; 40], 200).await;
    let mut reader = session
        .claim()
        .generate(
            Prompt::Replace(vec![7, 7, POISON], vec![]),
            generation(9),
            pieces(),
        )
        .await
        .unwrap();
    assert!(matches!(
        next(&mut reader).await,
        Some(Err(Error::NonFiniteLogits))
    ));
    assert!(next(&mut reader).await.is_none());

    session.run(&[], 9).await;
    other.read(&mut other_reader, 999).await.unwrap();
    assert_eq!(other.history.len(), 240);
}

#[tokio::test]
async fn lost_device_fails_every_call_and_keeps_histories() {
    let engine = start(100, 100, 2).await;
    let session = Tracked::with(&engine, &[1, 2, 3]).await;
    let mut stalled = Tracked::with(&engine, &[4]).await;
    let mut events = engine.admin(AdminMessage::Subscribe).await.unwrap();
    let mut reader = stalled.generate(&[], 500).await;
    assert_eq!(
        until(&engine, |stats| stats.stalled == 1).await.failure,
        None
    );
    for tokens in [vec![FATAL, 1], vec![4, 5]] {
        assert!(matches!(
            session.claim().append(tokens).await,
            Err(Error::Model(_))
        ));
    }
    assert!(matches!(
        events.next().await,
        Some(Event::DeviceLost { .. })
    ));
    assert!(
        until_quiet(&engine)
            .await
            .failure
            .unwrap()
            .contains("as asked")
    );
    assert!(matches!(
        stalled.read(&mut reader, 999).await,
        Err(Error::Model(_))
    ));
    assert_eq!(
        (session.handle.history(), stalled.handle.history()),
        (vec![1, 2, 3], vec![4])
    );
    drop((session, stalled));
    until_empty(&engine).await;
}
