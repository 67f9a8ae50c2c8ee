//! Sessions that outlive their model, and the `state` command.

use std::path::Path;
use std::process::Command;

use actorlm::{Completion, Device, Runtime, Session, SessionOptions, StateReader, Turn};
use serde_json::{Value, json};

use crate::command::{Ran, run};
use crate::fixtures::{Altered, TINY, builder, greedy, labelled, read_json, start};

const OTHER: &str = "tests/fixtures/tiny-f16";

/// Another model, whose tokenizer has swapped two ids.
fn with_other_ids() -> Altered {
    let mut tokenizer = read_json(format!("{OTHER}/tokenizer.json"));
    let vocab = &mut tokenizer["model"]["vocab"];
    let of_a = vocab["a"].take();
    vocab["a"] = std::mem::replace(&mut vocab["e"], of_a);
    Altered::of(OTHER).set("tokenizer.json", tokenizer)
}

async fn say(session: &Session, turn: impl Into<Turn>) -> Completion {
    session
        .chat(turn, greedy(5))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap()
}

async fn fill(folder: &Path) -> Runtime {
    let runtime = builder(TINY, Device::Cpu)
        .state_dir(folder)
        .start()
        .await
        .unwrap();
    let chat = labelled(&runtime, "chat").await;
    say(&chat, "We leave at eleven.").await;
    say(&chat, "And return at seven.").await;
    runtime.admin().set_priority("chat", 7).await.unwrap();
    labelled(&runtime, "../raw")
        .await
        .append("A raw tale.")
        .await
        .unwrap();
    runtime
}

/// The session must go on as one that had all of its messages sent to this model.
async fn assert_is_at_home(runtime: &Runtime, session: &Session) {
    let messages = session.messages();
    assert_eq!(messages.len(), 4);
    let whole =
        Turn::whole(SessionOptions::default(), messages.clone()).without_generation_prompt();
    assert_eq!(
        session.history().await.unwrap(),
        runtime.tokenize_chat(whole).await.unwrap()
    );
    let fresh = runtime.spawn().await.unwrap();
    fresh.add_messages(messages).await.unwrap();
    assert_eq!(say(session, "Next.").await, say(&fresh, "Next.").await);
}

#[tokio::test]
async fn a_state_folder_moves_on_request_and_keeps_what_cannot() {
    let other_ids = with_other_ids();
    for (model, raw_moves) in [(Path::new(OTHER), true), (other_ids.as_ref(), false)] {
        let folder = tempfile::tempdir().unwrap();
        let old = fill(folder.path()).await;
        let raw = old
            .session("../raw")
            .await
            .unwrap()
            .history()
            .await
            .unwrap();
        old.shutdown().await;
        let settings = builder(model, Device::Cpu).state_dir(folder.path());
        assert!(
            settings
                .clone()
                .start()
                .await
                .unwrap_err()
                .to_string()
                .contains("--migrate")
        );

        let runtime = settings.clone().migrate_state(true).start().await.unwrap();
        let chat = runtime.session("chat").await.unwrap();
        assert_eq!(chat.info().await.unwrap().policy.priority, 7);
        assert_is_at_home(&runtime, &chat).await;
        let holder = match runtime.session("../raw").await {
            Ok(moved) if raw_moves => moved,
            Err(_) if !raw_moves => {
                let kept = std::fs::read_dir(folder.path().join("kept"))
                    .unwrap()
                    .next()
                    .unwrap()
                    .unwrap()
                    .path();
                assert!(
                    runtime
                        .load_migrating(&kept, None)
                        .await
                        .unwrap_err()
                        .to_string()
                        .contains("raw tokens")
                );
                start(TINY, Device::Cpu).await.load(kept).await.unwrap()
            }
            other => panic!("{other:?}"),
        };
        assert_eq!(holder.history().await.unwrap(), raw);
        runtime.shutdown().await;
        settings
            .start()
            .await
            .unwrap()
            .session("chat")
            .await
            .unwrap();
    }
}

fn state(folder: &Path, words: &[&str]) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_actorlm"));
    run(
        command
            .arg("state")
            .args(words)
            .arg("--state-dir")
            .arg(folder),
        b"",
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_backs_up_an_open_folder_and_carries_a_session_to_another_model() {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    let text = |name: &str| path(name).to_str().unwrap().to_owned();
    let runtime = fill(&path("live")).await;
    let busy = labelled(&runtime, "busy").await;
    let writing = tokio::spawn(async move {
        loop {
            busy.append([5, 6, 7]).await.unwrap();
            busy.rewind(1).await.unwrap();
        }
    });
    state(&path("live"), &["backup", &text("copy")]).stdout();
    assert!(!writing.is_finished());
    writing.abort();
    state(&path("live"), &["backup", &text("copy")]).fails(1, &["exists already"]);
    assert!(
        state(&path("copy"), &["check"])
            .stdout()
            .contains("sessions: 3")
    );
    let listed = state(&path("copy"), &["list", "--json"]).stdout();
    let labels = listed
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["label"].clone());
    assert_eq!(Value::from_iter(labels), json!(["chat", "../raw", "busy"]));

    state(
        &path("copy"),
        &["export", "chat", &text("copy/sessions.sqlite")],
    )
    .fails(1, &["a file of the state folder"]);
    state(&path("copy"), &["export", "chat", &text("file")]).stdout();
    let import = [
        "import",
        &text("file"),
        "moved",
        "--device",
        "cpu",
        "--model",
        OTHER,
        "--migrate",
    ];
    state(&path("new"), &import[..7]).fails(1, &["another model"]);
    state(&path("new"), &import).stdout();
    let new = builder(OTHER, Device::Cpu)
        .state_dir(path("new"))
        .start()
        .await
        .unwrap();
    assert_is_at_home(&new, &new.session("moved").await.unwrap()).await;

    let database = path("copy").join("sessions.sqlite");
    let mut bytes = std::fs::read(&database).unwrap();
    let at = bytes
        .windows(6)
        .position(|window| window == b"eleven")
        .unwrap();
    bytes[at] ^= 1;
    std::fs::write(&database, bytes).unwrap();
    let faults = StateReader::open(path("copy")).unwrap().check().unwrap();
    assert!(
        faults.len() == 1 && faults[0].contains("\"chat\""),
        "{faults:?}"
    );
    state(&path("copy"), &["check"]).fails(1, &["faults found: 1"]);
    state(&path("none"), &["list"]).fails(1, &["no state folder"]);
}
