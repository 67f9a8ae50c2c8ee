//! The state folder, across runtimes.

use std::fs;
use std::path::Path;
use std::time::Duration;

use actorlm::{Device, Error, Message, Runtime, SessionOptions, SortBy};

use crate::fixtures::{Altered, TINY, builder, go_on, greedy, labelled, tokens, until};

pub async fn open(model: &str, folder: impl AsRef<Path>) -> Result<Runtime, Error> {
    builder(model, Device::Cpu)
        .state_dir(folder.as_ref())
        .start()
        .await
}

pub async fn labels(runtime: &Runtime) -> Vec<String> {
    let sessions = runtime.admin().list(SortBy::Label).await.unwrap();
    sessions
        .into_iter()
        .map(|session| session.label.unwrap())
        .collect()
}

#[tokio::test]
async fn labelled_sessions_come_back_as_each_operation_left_them() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = open(TINY, &folder).await.unwrap();
    let spawn = async |label| {
        runtime
            .spawn_with(SessionOptions::default().label(label).system("Be brief."))
            .await
            .unwrap()
    };
    let chat = spawn("chat'); --").await;
    let cut = spawn("cut").await;
    let _unlabelled = runtime.spawn().await.unwrap();
    spawn("empty").await;
    spawn("closed").await.close().await.unwrap();
    chat.chat("Hello 🦀", greedy(8))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    let rewound = chat.fork_as("rewound").await.unwrap();
    rewound.append(tokens(1, 50)).await.unwrap();
    rewound.rewind(7).await.unwrap();
    runtime.admin().set_priority("rewound", 77).await.unwrap();
    cut.chat("Go on.", greedy(500))
        .await
        .unwrap()
        .next()
        .await
        .unwrap()
        .unwrap();
    let mut expected = Vec::new();
    for session in [&chat, &cut, &rewound] {
        let history = session.history().await.unwrap();
        let policy = session.info().await.unwrap().policy;
        let next = go_on(&session.fork().await.unwrap(), greedy(5)).await;
        expected.push((
            session.label().unwrap(),
            (session.messages(), history, policy, next),
        ));
    }
    // The operation that a shutdown cuts off is not kept.
    let _unfinished = chat.chat("More.", greedy(500)).await.unwrap();
    runtime.shutdown().await;

    let runtime = open(TINY, &folder).await.unwrap();
    assert_eq!(
        labels(&runtime).await,
        ["chat'); --", "cut", "empty", "rewound"]
    );
    for (label, expected) in expected {
        let session = runtime.session(label).await.unwrap();
        let history = session.history().await.unwrap();
        let policy = session.info().await.unwrap().policy;
        assert_eq!(
            (
                session.messages(),
                history,
                policy,
                go_on(&session, greedy(5)).await
            ),
            expected
        );
    }
    runtime.admin().close("empty").await.unwrap();
    drop(runtime);
    assert_eq!(
        labels(&open(TINY, &folder).await.unwrap()).await,
        ["chat'); --", "cut", "rewound"]
    );
}

#[tokio::test]
async fn a_folder_that_cannot_be_used_is_refused_and_loses_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = open(TINY, &folder).await.unwrap();
    for label in ["a", "b"] {
        runtime
            .spawn_with(SessionOptions::default().label(label))
            .await
            .unwrap()
            .append(tokens(1, 40))
            .await
            .unwrap();
    }
    let refusal = async |model| open(model, &folder).await.unwrap_err().to_string();
    assert!(refusal(TINY).await.contains("another runtime has it open"));
    runtime.shutdown().await;
    assert!(
        refusal("tests/fixtures/tiny-f16")
            .await
            .contains("another model")
    );
    let small = builder(TINY, Device::Cpu).state_dir(folder.path());

    let file = folder.path().join("sessions.sqlite");
    let good = fs::read(&file).unwrap();
    // SQLite's header has the user version at byte 60, and the application id at 68.
    for (at, cause) in [
        (63, "upgrade actorlm"),
        (68, "not actorlm's database"),
        (0, "not a database"),
    ] {
        fs::write(&file, [&good[..at], &[9], &good[at + 1..]].concat()).unwrap();
        assert!(refusal(TINY).await.contains(cause), "{cause}");
    }
    fs::write(&file, good).unwrap();
    let runtime = small.max_context(16).start().await.unwrap();
    assert_eq!(
        runtime.session("b").await.unwrap().history().await.unwrap(),
        tokens(1, 40)
    );
}

/// Each was written by the command that wrote version-1.session, with `--state-dir`.
#[tokio::test]
async fn every_version_opens_whole() {
    for version in [1, 2] {
        let folder = Altered::of(&format!("tests/fixtures/version-{version}-state"));
        // The second time, version 1 has been migrated.
        for _ in 0..2 {
            let runtime = open(TINY, &folder).await.unwrap();
            let stored = runtime.session("chat").await.unwrap();
            let saved = runtime
                .load("tests/fixtures/version-1.session")
                .await
                .unwrap();
            assert_eq!(stored.messages()[1], Message::user("Hello there."));
            assert_eq!(
                (stored.messages(), stored.history().await.unwrap()),
                (saved.messages(), saved.history().await.unwrap())
            );
            runtime.shutdown().await;
        }
    }
}

#[tokio::test]
async fn more_stored_sessions_than_fit_in_memory_take_turns() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = open(TINY, &folder).await.unwrap();
    for index in 0..40 {
        let session = labelled(&runtime, &format!("s{index}")).await;
        session.append(tokens(index, 20)).await.unwrap();
    }
    runtime.shutdown().await;

    let small = builder(TINY, Device::Cpu).state_dir(folder.path());
    let runtime = small.max_sessions(3).start().await.unwrap();
    let stats = runtime.admin().stats().await.unwrap();
    assert_eq!(
        (stats.sessions, stats.unloaded, stats.history_bytes),
        (40, 40, 0)
    );
    for index in (0..40).chain(0..40) {
        let session = runtime.session(format!("s{index}")).await.unwrap();
        assert_eq!(session.history().await.unwrap(), tokens(index, 20));
    }
    assert_eq!(labels(&runtime).await.len(), 40);
}

#[tokio::test]
async fn idle_time_goes_on_across_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = open(TINY, &folder).await.unwrap();
    labelled(&runtime, "old").await;
    runtime.shutdown().await;
    let downtime = Duration::from_millis(300);
    tokio::time::sleep(downtime).await;

    let runtime = open(TINY, &folder).await.unwrap();
    assert!(runtime.admin().list(SortBy::Id).await.unwrap()[0].idle >= downtime);
    runtime.shutdown().await;
    let expiring = builder(TINY, Device::Cpu).state_dir(folder.path());
    let runtime = expiring.expire_after(downtime).start().await.unwrap();
    until(&runtime, |stats| stats.sessions == 0).await;
    runtime.shutdown().await;
    assert!(labels(&open(TINY, &folder).await.unwrap()).await.is_empty());
}

#[tokio::test]
async fn a_turn_stores_only_what_it_adds() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = open(TINY, &folder).await.unwrap();
    let session = labelled(&runtime, "long").await;
    for _ in 0..50 {
        let reply = session.chat("the river", greedy(1)).await.unwrap();
        reply.finish().await.unwrap();
    }
    runtime.shutdown().await;
    let database = rusqlite::Connection::open(folder.path().join("sessions.sqlite")).unwrap();
    let query = "SELECT count(*), min(length(body)), max(length(body)) FROM entries";
    let (count, shortest, longest): (i64, i64, i64) =
        database.query_row(query, [], |row| row.try_into()).unwrap();
    assert_eq!((count, shortest), (51, longest));
}

#[tokio::test]
async fn closing_erases_the_text_from_files_that_only_their_owner_can_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let runtime = open(TINY, &path).await.unwrap();
    let secret = |index: usize| format!("secret-{index:03}-text");
    let mut sessions = Vec::new();
    for index in 0..60 {
        sessions.push(labelled(&runtime, &format!("s{index}")).await);
    }
    // Turns of different sessions lie side by side in the file.
    for repeats in [1, 30, 3] {
        for (index, session) in sessions.iter().enumerate() {
            let reply = session.chat(secret(index).repeat(repeats), greedy(1));
            reply.await.unwrap().finish().await.unwrap();
        }
    }
    for session in sessions.iter().step_by(2) {
        session.close().await.unwrap();
    }
    let check = || {
        let mut bytes = Vec::new();
        for file in fs::read_dir(&path).unwrap().map(Result::unwrap) {
            #[cfg(unix)]
            assert_eq!(
                std::os::unix::fs::MetadataExt::mode(&file.metadata().unwrap()) & 0o777,
                0o600,
                "{file:?}"
            );
            bytes.extend(fs::read(file.path()).unwrap());
        }
        let text = String::from_utf8_lossy(&bytes);
        for index in 0..60 {
            assert_eq!(text.contains(&secret(index)), index % 2 == 1, "{index}");
        }
    };
    check();
    runtime.shutdown().await;
    check();
}
