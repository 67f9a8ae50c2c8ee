//! A state folder that is damaged, cut or deleted.

use std::fs;
use std::path::Path;

use actorlm::Runtime;
use rusqlite::Connection;

use crate::fixtures::{Altered, TINY, greedy, labelled, tokens};
use crate::state::{labels, open};

fn files_set_aside(folder: &Path) -> Vec<String> {
    let files = fs::read_dir(folder.join("damaged")).unwrap();
    let read =
        |file: fs::DirEntry| String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned();
    files.map(Result::unwrap).map(read).collect()
}

async fn history(runtime: &Runtime, label: &str) -> Vec<u32> {
    runtime
        .session(label)
        .await
        .unwrap()
        .history()
        .await
        .unwrap()
}

#[tokio::test]
async fn a_damaged_session_is_set_aside_and_named_and_the_rest_are_served() {
    let original = tempfile::tempdir().unwrap();
    let runtime = open(TINY, &original).await.unwrap();
    for (label, seed) in [("before", 1), ("victim", 2), ("after", 3)] {
        labelled(&runtime, label)
            .await
            .append(tokens(seed, 40))
            .await
            .unwrap();
    }
    runtime.shutdown().await;
    let good = fs::read(original.path().join("sessions.sqlite")).unwrap();
    let find = |bytes: &[u8]| {
        good.windows(bytes.len())
            .position(|window| window == bytes)
            .unwrap()
    };
    let victims_tokens = find(&Vec::from_iter(
        tokens(2, 40).into_iter().flat_map(u32::to_le_bytes),
    ));
    // A token's lowest and highest bit, the brace that ends the JSON before it, and the session's summary.
    for (at, bit) in [
        (victims_tokens, 1),
        (victims_tokens + 3, 128),
        (victims_tokens - 1, 1),
        (find(b"victim{") + 10, 1),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let mut damaged = good.clone();
        damaged[at] ^= bit;
        fs::write(folder.path().join("sessions.sqlite"), damaged).unwrap();
        let runtime = open(TINY, &folder).await.unwrap();
        let failure = runtime.session("victim").await.unwrap_err().to_string();
        assert!(failure.contains("victim"), "{failure}");
        assert!(matches!(&files_set_aside(folder.path())[..], [file] if file.contains("victim")));
        assert_eq!(labels(&runtime).await, ["after", "before"]);
        assert_eq!(history(&runtime, "before").await, tokens(1, 40));
        assert_eq!(history(&runtime, "after").await, tokens(3, 40));
        labelled(&runtime, "victim").await;
    }
}

#[tokio::test]
async fn the_migration_sets_damaged_rows_of_version_1_aside() {
    let folder = Altered::of("tests/fixtures/version-1-state");
    let database = Connection::open(folder.file("sessions.sqlite")).unwrap();
    let damage = "INSERT INTO sessions SELECT 'bad json', policy, '{', tokens FROM sessions;
        INSERT INTO sessions SELECT 'high bit', policy, conversation, X'05000080' FROM sessions WHERE label = 'chat'";
    database.execute_batch(damage).unwrap();
    drop(database);
    let runtime = open(TINY, &folder).await.unwrap();
    assert_eq!(labels(&runtime).await, ["chat"]);
    let set_aside = files_set_aside(folder.as_ref()).concat();
    assert!(set_aside.contains("bad json") && set_aside.contains("high bit"));
}

#[tokio::test]
async fn a_database_that_is_cut_to_nothing_is_refused() {
    let folder = Altered::of("tests/fixtures/version-2-state");
    fs::write(folder.file("sessions.sqlite"), "").unwrap();
    assert!(
        open(TINY, &folder)
            .await
            .unwrap_err()
            .to_string()
            .contains("0 bytes")
    );
}

#[cfg(unix)]
#[tokio::test]
async fn nothing_is_acknowledged_once_the_folder_is_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = open(TINY, &folder).await.unwrap();
    let session = labelled(&runtime, "a").await;
    fs::remove_dir_all(&folder).unwrap();
    let reply = session.chat("Hello.", greedy(2)).await.unwrap();
    assert!(
        reply
            .finish()
            .await
            .unwrap_err()
            .to_string()
            .contains("deleted")
    );
    assert!(session.messages().is_empty() && session.close().await.is_err());
    assert!(
        runtime
            .admin()
            .stats()
            .await
            .unwrap()
            .storage_failure
            .is_some()
    );
}
