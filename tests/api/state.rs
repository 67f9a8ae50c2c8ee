//! The state folder, across runtimes.

use std::fs;
use std::path::Path;

use actorlm::{Device, Error, Message, Runtime, SessionOptions, SortBy};

use crate::fixtures::{Altered, TINY, builder, go_on, greedy, tokens};

async fn open(model: &str, folder: impl AsRef<Path>) -> Result<Runtime, Error> {
    builder(model, Device::Cpu)
        .state_dir(folder.as_ref())
        .start()
        .await
}

async fn labels(runtime: &Runtime) -> Vec<String> {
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
    let (chat, cut, _unlabelled) = (
        spawn("chat'); --").await,
        spawn("cut").await,
        runtime.spawn().await.unwrap(),
    );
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
        let (history, policy) = (
            session.history().await.unwrap(),
            session.info().await.unwrap().policy,
        );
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
        let (history, policy) = (
            session.history().await.unwrap(),
            session.info().await.unwrap().policy,
        );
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
    assert!(matches!(
        small.clone().max_sessions(1).start().await,
        Err(Error::TooManySessions { .. })
    ));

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

/// It was written by the command that wrote version-1.session, with `--state-dir`.
#[tokio::test]
async fn version_1_opens_whole() {
    let folder = Altered::of("tests/fixtures/version-1-state");
    let runtime = open(TINY, &folder).await.unwrap();
    let (stored, saved) = (
        runtime.session("chat").await.unwrap(),
        runtime
            .load("tests/fixtures/version-1.session")
            .await
            .unwrap(),
    );
    assert_eq!(stored.messages()[1], Message::user("Hello there."));
    assert_eq!(
        (stored.messages(), stored.history().await.unwrap()),
        (saved.messages(), saved.history().await.unwrap())
    );
}
