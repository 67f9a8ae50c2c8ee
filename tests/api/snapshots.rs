//! Saving and loading, and files that are not what they should be.

use std::fs;

use actorlm::{Device, Error, Message, Runtime, Session, SessionOptions};
use serde_json::json;

use crate::fixtures::{
    Altered, TINY, builder, complete, go_on, greedy, sized, start, tiny, tokens, until_quiet,
};

/// Written by `actorlm chat --system "Be brief." --max-tokens 4 --save`, on tiny-bf16.
const VERSION_1: &str = "tests/fixtures/version-1.session";

async fn a_restored_session_computes_only_new_tokens_and_gives_the_same_bits(device: Device) {
    let model = Altered::of(TINY).set("config.json", json!({ "max_position_embeddings": 4096 }));
    let runtime = start(&model, device).await;
    let path = model.file("long.session");
    let session = runtime.spawn().await.unwrap();
    let len = sized(device, 2000, 300);
    session.append(tokens(1, len)).await.unwrap();
    runtime.admin().park(session.id()).await.unwrap();
    session.save(&path).await.unwrap();
    session
        .save_without_kv(model.file("small.session"))
        .await
        .unwrap();
    let uninterrupted = go_on(&session, greedy(20)).await;
    runtime.shutdown().await;

    for (path, computed) in [(path, 20), (model.file("small.session"), len as u64 + 19)] {
        let runtime = start(&model, device).await;
        assert_eq!(
            go_on(&runtime.load(path).await.unwrap(), greedy(20)).await,
            uninterrupted
        );
        assert_eq!(until_quiet(&runtime).await.computed_tokens, computed);
        runtime.shutdown().await;
    }
}

async fn version_1_opens_whole_and_its_foreign_kv_is_recomputed(device: Device) {
    let runtime = start(TINY, device).await;
    let session = runtime.load_as(VERSION_1, "old").await.unwrap();
    let messages = session.messages();
    assert_eq!(
        (&messages[..2], messages.len()),
        (
            &[Message::system("Be brief."), Message::user("Hello there.")][..],
            3
        )
    );
    assert_eq!(session.info().await.unwrap().cached_tokens, 0);

    let fresh = runtime.spawn().await.unwrap();
    drop(fresh.chat(messages[..2].to_vec(), greedy(1)).await.unwrap());
    let history = session.history().await.unwrap();
    let prompt = fresh.history().await.unwrap();
    assert_eq!(
        (&history[..prompt.len()], history.len()),
        (&prompt[..], prompt.len() + 4)
    );
    fresh.append(&history[prompt.len()..]).await.unwrap();
    assert_eq!(
        go_on(&session, greedy(9)).await,
        go_on(&fresh, greedy(9)).await
    );
    session.rewind(prompt.len()).await.unwrap();
    assert_eq!(session.messages(), messages[..1]);
}

/// The model's fingerprint samples each tensor, and does not see this edit.
async fn saved_kv_is_not_used_once_a_single_weight_has_changed(device: Device) {
    let model = Altered::of(TINY);
    let snapshot = model.file("a.session");
    let weights = model.file("model.safetensors");
    let prompt = [&[20], &tokens(1, 40)[..]].concat();
    let runtime = start(&model, device).await;
    let session = runtime.spawn().await.unwrap();
    session.append(&prompt).await.unwrap();
    session.save(&snapshot).await.unwrap();
    let before = go_on(&session, greedy(3)).await;
    runtime.shutdown().await;

    let mut bytes = fs::read(&weights).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let embeddings = header.info("model.embed_tokens.weight").unwrap();
    let row_start = 8 + header_len + embeddings.data_offsets.0 + 20 * 2 * embeddings.shape[1];
    bytes[row_start + 1] ^= 0x80;
    fs::write(&weights, bytes).unwrap();

    let runtime = start(&model, device).await;
    let loaded = runtime.load(&snapshot).await.unwrap();
    assert_eq!(loaded.info().await.unwrap().cached_tokens, 0);
    let after = go_on(&loaded, greedy(3)).await;
    assert_eq!(after, complete(&runtime, prompt, greedy(3)).await);
    assert_ne!(after, before);
}

on_every_device!(
    saved_kv_is_not_used_once_a_single_weight_has_changed,
    a_restored_session_computes_only_new_tokens_and_gives_the_same_bits,
    version_1_opens_whole_and_its_foreign_kv_is_recomputed,
);

async fn chatted(runtime: &Runtime) -> Session {
    let options = SessionOptions::default().template_argument("mood", "calm");
    let session = runtime.spawn_with(options).await.unwrap();
    session
        .chat("Hi 🦀", greedy(2))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    session
}

#[tokio::test]
async fn a_bad_file_gets_an_error_that_names_the_cause_and_spawns_nothing() {
    let runtime = tiny().await;
    let folder = tempfile::tempdir().unwrap();
    let session = chatted(&runtime).await;
    let path = folder.path().join("a.session");
    session.save(&path).await.unwrap();
    let good = fs::read(&path).unwrap();
    let refusal = async |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        runtime.load(&path).await.unwrap_err().to_string()
    };
    for len in [0, 7, 100, good.len() / 2, good.len() - 1] {
        assert!(refusal(&good[..len]).await.contains("cut short"), "{len}");
    }
    let header_end = 8 + u64::from_le_bytes(good[..8].try_into().unwrap()) as usize;
    for at in (header_end..good.len()).step_by(61).chain([good.len() - 1]) {
        let mut flipped = good.clone();
        flipped[at] ^= 4;
        assert!(refusal(&flipped).await.contains("checksum"), "{at}");
    }
    let version = good
        .windows(12)
        .position(|text| text == br#""version":"1"#)
        .unwrap()
        + 11;
    let newer = [&good[..version], b"7", &good[version + 1..]].concat();
    assert!(
        refusal(&newer)
            .await
            .contains("version 7, and this actorlm reads up to 2; upgrade")
    );
    assert!(
        refusal(&[&good[..], b"\n"].concat())
            .await
            .contains("past its end")
    );
    for foreign in ["model.safetensors", "config.json"] {
        assert!(
            refusal(&fs::read(format!("{TINY}/{foreign}")).unwrap())
                .await
                .contains("not an actorlm session")
        );
    }
    assert!(
        runtime
            .load(folder.path().join("absent"))
            .await
            .unwrap_err()
            .to_string()
            .contains("absent")
    );
    assert_eq!(runtime.admin().stats().await.unwrap().sessions, 1);

    // No change to the header may give another session than the one that was saved.
    for at in 0..header_end {
        let mut flipped = good.clone();
        flipped[at] ^= 1;
        fs::write(&path, flipped).unwrap();
        if let Ok(loaded) = runtime.load(&path).await {
            assert_eq!(
                (loaded.messages(), loaded.history().await.unwrap()),
                (session.messages(), session.history().await.unwrap())
            );
        }
    }
}

#[tokio::test]
async fn another_model_or_too_small_a_context_is_refused_and_other_arithmetic_recomputes() {
    let rescaled = Altered::of(TINY).set("config.json", json!({ "rms_norm_eps": 0.001 }));
    let path = rescaled.file("a.session");
    chatted(&tiny().await).await.save(&path).await.unwrap();
    let other = start("tests/fixtures/tiny-f16", Device::Cpu)
        .await
        .load(&path)
        .await;
    assert!(other.unwrap_err().to_string().contains("another model"));
    let small = builder(TINY, Device::Cpu)
        .max_context(4)
        .start()
        .await
        .unwrap();
    assert!(matches!(
        small.load(&path).await,
        Err(Error::ContextOverflow { .. })
    ));
    let loaded = start(&rescaled, Device::Cpu)
        .await
        .load(&path)
        .await
        .unwrap();
    assert_eq!(loaded.info().await.unwrap().cached_tokens, 0);
}

#[tokio::test]
async fn an_empty_session_is_saved_and_a_bad_path_leaves_nothing_behind() {
    let runtime = tiny().await;
    let folder = tempfile::tempdir().unwrap();
    let session = runtime
        .spawn_with(SessionOptions::default().system("Be brief."))
        .await
        .unwrap();
    fs::create_dir(folder.path().join("taken")).unwrap();
    for path in ["taken", "absent/a.session"] {
        assert!(matches!(
            session.save(folder.path().join(path)).await,
            Err(Error::Storage { .. })
        ));
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    session.save(folder.path().join("a")).await.unwrap();
    assert_eq!(
        runtime
            .load(folder.path().join("a"))
            .await
            .unwrap()
            .messages(),
        session.messages()
    );
}
