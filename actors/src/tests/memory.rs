//! Forks, shared prefixes, parking and windows, counted in pages and in tokens computed.

use super::*;

fn text(init: u32, len: u32) -> Vec<u32> {
    (0..len).map(|at| (init * 131 + at * 7) % 1000).collect()
}

#[tokio::test]
async fn a_fork_copies_one_page_for_each_group_and_only_when_it_writes() {
    let engine = start(1000, 0, 4).await;
    let mut trunk = Tracked::with(&engine, &text(1, 2040)).await;
    let before = until_quiet(&engine).await;
    let mut branch = trunk.fork().await;
    let forked = until_quiet(&engine).await;
    assert_eq!((forked.kv_bytes, forked.copied_pages), (before.kv_bytes, 0));

    branch.run(&[1], 1).await;
    trunk.run(&[2], 1).await;
    let after = until_quiet(&engine).await;
    assert_eq!(
        (after.copied_pages, after.computed_tokens),
        (2, before.computed_tokens + 4)
    );
}

#[tokio::test]
async fn a_prefix_is_computed_and_stored_once_even_for_sessions_that_arrive_together() {
    let engine = start(1000, 0, 40).await;
    tell(&engine, AdminMessage::PauseAll).await;
    let mut started = Vec::new();
    for index in 0..32 {
        let mut session = Tracked::spawn(&engine).await;
        started.push((
            session
                .generate(&[text(1, 1600), vec![index; 4]].concat(), 1)
                .await,
            session,
        ));
    }
    until(&engine, |stats| stats.held == 32).await;
    tell(&engine, AdminMessage::ResumeAll).await;
    for (reader, session) in &mut started {
        session.read(reader, 1).await.unwrap();
    }
    let stats = until_quiet(&engine).await;
    assert_eq!(
        (stats.computed_tokens, stats.shared_tokens),
        (1600 + 32 * 4, 31 * 1600)
    );
    // The full layers' pages, the window's one, and each session's last for both groups.
    assert_eq!(stats.kv_bytes, (100 + 1 + 32 * 2) * PAGE_BYTES);
    assert_eq!(
        started
            .iter()
            .filter(|(reader, _)| reader.cached_tokens() == 1600)
            .count(),
        31
    );
}

#[tokio::test]
async fn followers_go_on_when_their_leader_is_paused() {
    let engine = start(1000, 0, 4).await;
    let mut leader = Tracked::spawn(&engine).await;
    let mut follower = Tracked::spawn(&engine).await;
    let _paused = leader.generate(&text(1, 4000), 1).await;
    let mut reader = follower.generate(&text(1, 3999), 1).await;
    tell(&engine, |reply| AdminMessage::Pause(leader.target(), reply)).await;
    follower.read(&mut reader, 1).await.unwrap();
    assert_eq!(follower.history.len(), 4000);
}

#[tokio::test]
async fn a_closed_sessions_prefix_is_reused_unless_sharing_is_off() {
    for (prefix_sharing, computed) in [(true, 100 + 4), (false, 200)] {
        let engine = start_with(
            Settings {
                prefix_sharing,
                ..settings()
            },
            capacity(100, 0, 4),
        )
        .await;
        for _ in 0..2 {
            Tracked::spawn(&engine).await.run(&text(1, 100), 1).await;
            until_empty(&engine).await;
        }
        assert_eq!(until_quiet(&engine).await.computed_tokens, computed);
    }
}

#[tokio::test]
async fn loaded_kv_serves_its_own_session_and_no_other() {
    let engine = start(100, 0, 4).await;
    let forged = SavedKv {
        tokens: 99,
        bytes: vec![1; engine.saved_kv_bytes(99)],
    };
    let loaded = engine.spawn(init(&engine, &text(1, 100))).await.unwrap();
    loaded.import(forged).await.unwrap();
    loaded.append(text(2, 40)).await.unwrap().keep();
    assert_eq!(until_quiet(&engine).await.computed_tokens, 40);
    Tracked::spawn(&engine)
        .await
        .run(&loaded.session().history(), 1)
        .await;
    assert_eq!(until_quiet(&engine).await.shared_tokens, 0);
}

#[tokio::test]
async fn the_longest_idle_are_parked_first_and_past_the_host_budget_dropped() {
    // Each session keeps 12 pages, and takes 20 on the way.
    let engine = start(47, 24, 8).await;
    let mut sessions = Vec::new();
    for index in 0..6 {
        sessions.push(Tracked::with(&engine, &text(index, 160)).await);
    }
    let before = until(&engine, |stats| tickets(stats) == 0 && stats.parked == 2).await;
    let mut places = Vec::new();
    for session in &sessions {
        let info = session.info().await;
        places.push((info.state, info.cached_tokens));
    }
    let idle = (Activity::Idle, 159);
    let parked = (Activity::Parked, 159);
    assert_eq!(
        places,
        [(Activity::Idle, 0), parked, parked, idle, idle, idle]
    );
    assert_eq!(
        (before.streams, before.host_bytes, before.evictions),
        (3, 24 * PAGE_BYTES, 1)
    );

    sessions[2].run(&[], 1).await;
    let after = until_quiet(&engine).await;
    assert_eq!(
        (after.wakes, after.computed_tokens),
        (1, before.computed_tokens + 1)
    );
    sessions[0].run(&[], 5).await;
}

#[tokio::test]
async fn an_idle_session_parks_in_time_and_gives_its_stream_back() {
    let settings = Settings {
        park_after: Some(Duration::from_millis(5)),
        ..settings()
    };
    let engine = start_with(settings, capacity(100, 100, 2)).await;
    let mut session = Tracked::with(&engine, &text(1, 100)).await;
    let stats = until(&engine, |stats| stats.parked == 1).await;
    assert_eq!((stats.kv_bytes, stats.streams), (0, 0));
    session.run(&[], 1).await;
    assert_eq!(until_quiet(&engine).await.computed_tokens, 100);
}

#[tokio::test]
async fn slow_reader_stalls_only_itself_even_when_it_holds_the_whole_pool() {
    for host_pages in [0, 100] {
        let engine = start(30, host_pages, 1).await;
        let mut slow = Tracked::spawn(&engine).await;
        let mut quick = Tracked::spawn(&engine).await;
        let mut reader = slow.generate(&[1; 200], 100).await;
        assert_eq!(
            until(&engine, |stats| stats.stalled == 1)
                .await
                .sampled_tokens,
            64
        );

        quick.run(&[2; 200], 100).await;
        slow.read(&mut reader, 999).await.unwrap();
        assert_eq!((slow.history.len(), quick.history.len()), (300, 300));
        assert_eq!(until_quiet(&engine).await.evictions == 0, host_pages > 0);
    }
}

#[tokio::test]
async fn sliding_layers_hold_their_window_and_a_cancel_replays_only_its_last_page() {
    let engine = start_with(
        Settings {
            prefix_sharing: false,
            ..settings()
        },
        capacity(1000, 0, 2),
    )
    .await;
    let mut session = Tracked::spawn(&engine).await;
    let mut reader = session.generate(&[5; 1600], 500).await;
    session.read(&mut reader, 16).await.unwrap();
    until(&engine, |stats| stats.stalled == 1).await;
    drop(reader);
    let before = until_quiet(&engine).await.computed_tokens;

    session.run(&[], 1).await;
    assert_eq!(until_quiet(&engine).await.computed_tokens, before + 16);
    // The last page behind the window goes only when the session has its cache back.
    until(&engine, |stats| stats.kv_bytes == (101 + 2) * PAGE_BYTES).await;
}

#[tokio::test]
async fn a_rewind_past_the_window_finds_it_in_the_prefix_cache() {
    let engine = start(1000, 0, 2).await;
    let mut session = Tracked::with(&engine, &text(1, 1001)).await;
    session.claim().rewind(500).unwrap().keep();
    session.history.truncate(500);
    session.run(&[], 1).await;
    assert_eq!(until_quiet(&engine).await.computed_tokens, 1000 + 4);
}

#[tokio::test]
async fn a_sliding_layer_peaks_at_its_window_even_for_a_reader_that_lags() {
    let engine = start_with(settings(), with_sinks(capacity(1000, 0, 2))).await;
    let mut session = Tracked::with(&engine, &text(1, 800)).await;
    let mut reader = session.generate(&[], 64).await;
    until(&engine, |stats| stats.sampled_tokens == 64).await;
    session.read(&mut reader, 99).await.unwrap();
    // The sink's page, and three for a window of 20.
    assert_eq!(
        session.info().await.kv_peak_bytes,
        (54 + 1 + 3) * PAGE_BYTES
    );
}

#[tokio::test]
async fn the_window_at_a_turns_start_outlasts_a_reply_that_cycles_the_pool() {
    for prefix_sharing in [true, false] {
        let engine = start_with(
            Settings {
                prefix_sharing,
                ..settings()
            },
            with_sinks(capacity(100, 0, 2)),
        )
        .await;
        let mut session = Tracked::spawn(&engine).await;
        session.run(&text(1, 200), 1000).await;
        let before = until_quiet(&engine).await.computed_tokens;
        session.claim().rewind(195).unwrap().keep();
        session.history.truncate(195);
        session.run(&[], 1).await;
        assert_eq!(until_quiet(&engine).await.computed_tokens, before + 3);
    }
}
