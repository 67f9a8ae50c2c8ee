//! Images in snapshots and in the state folder.

use std::fs;

use actorlm::{Device, Message};

use super::{GEMMA4, IDEFICS3, converse, showing, turn};
use crate::fixtures::{Altered, go_on, greedy, labelled, start, until_quiet};
use crate::state::open;

#[tokio::test]
async fn a_snapshot_has_its_images_and_with_kv_encodes_none_again() {
    let folder = tempfile::tempdir().unwrap();
    let [with_kv, without_kv] = ["whole", "small"].map(|name| folder.path().join(name));
    let session = start(GEMMA4, Device::Cpu).await.spawn().await.unwrap();
    for name in ["wide.png", "small.png"] {
        turn(&session, showing(name)).await;
    }
    session.save(&with_kv).await.unwrap();
    session.save_without_kv(&without_kv).await.unwrap();
    let expected = go_on(&session, greedy(8)).await;
    for (path, encoded) in [(&with_kv, 0), (&without_kv, 2)] {
        let runtime = start(GEMMA4, Device::Cpu).await;
        let session = runtime.load(path).await.unwrap();
        assert_eq!(session.messages()[0], showing("wide.png"));
        assert_eq!(go_on(&session, greedy(8)).await.pieces, expected.pieces);
        assert_eq!(until_quiet(&runtime).await.encoded_images, encoded);
    }

    let runtime = start(GEMMA4, Device::Cpu).await;
    let mut bytes = fs::read(&without_kv).unwrap();
    let pixels = bytes.windows(4).position(|name| name == b"IDAT").unwrap() + 20;
    bytes[pixels] ^= 1;
    fs::write(&without_kv, bytes).unwrap();
    let refusal = runtime.load(&without_kv).await.unwrap_err().to_string();
    assert!(refusal.contains("checksum"), "{refusal}");
}

#[tokio::test]
async fn the_state_folder_keeps_each_image_once_across_restarts() {
    let expected = converse(&start(GEMMA4, Device::Cpu).await, "wide.png", async |_| ()).await;
    let folder = tempfile::tempdir().unwrap();
    let messages = [
        showing("wide.png"),
        showing("small.png"),
        Message::user("And both?"),
    ];
    for (index, (message, expected)) in messages.into_iter().zip(expected).enumerate() {
        let runtime = open(GEMMA4, &folder).await.unwrap();
        let session = match index {
            0 => labelled(&runtime, "kept").await,
            _ => runtime.session("kept").await.unwrap(),
        };
        assert_eq!(turn(&session, message).await, expected);
        runtime.shutdown().await;
    }
    let stored = fs::read(folder.path().join("sessions.sqlite")).unwrap();
    assert_eq!(stored.windows(4).filter(|name| name == b"IHDR").count(), 2);
}

/// Both were written by `actorlm chat --image small.png --max-tokens 4 --save FILE --state-dir DIR`, on vision-idefics3.
#[tokio::test]
async fn snapshot_version_2_and_state_version_3_open_whole() {
    let folder = Altered::of("tests/fixtures/version-3-state");
    let runtime = open(IDEFICS3, &folder).await.unwrap();
    let stored = runtime.session("chat").await.unwrap();
    let saved = runtime
        .load("tests/fixtures/version-2.session")
        .await
        .unwrap();
    let fresh = runtime.spawn().await.unwrap();
    drop(fresh.chat(showing("small.png"), greedy(1)).await.unwrap());
    let history = stored.history().await.unwrap();
    fresh.append(&history[history.len() - 4..]).await.unwrap();
    let expected = go_on(&fresh, greedy(9)).await;
    for session in [stored, saved] {
        assert_eq!(
            (&session.messages()[0], session.messages().len()),
            (&showing("small.png"), 2)
        );
        assert_eq!(go_on(&session, greedy(9)).await, expected);
    }
}
