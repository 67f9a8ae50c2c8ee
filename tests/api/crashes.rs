//! A process that is killed or runs out of disk loses nothing that it had acknowledged.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};

use actorlm::Device;

use crate::command::{command, run};
use crate::fixtures::{Altered, TINY, builder};

/// Runs `actorlm chat` where no file may grow past `blocks` of 512 bytes. A write past that kills the
/// process, or if `survives`, fails as on a full disk.
fn chat_on_a_small_disk(blocks: usize, survives: bool, arguments: &[&str]) -> Output {
    let chat = command(TINY, &[&["chat", "--max-tokens", "4"], arguments].concat());
    let script = format!(
        "ulimit -c 0; ulimit -f {blocks}; trap {} XFSZ; exec \"$@\"",
        if survives { "''" } else { "-" }
    );
    Command::new("sh")
        .args(["-c", &script, "sh"])
        .arg(chat.get_program())
        .args(chat.get_args())
        .output()
        .unwrap()
}

#[test]
fn a_save_that_is_killed_or_meets_a_full_disk_leaves_the_previous_file_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.session");
    let path = path.to_str().unwrap();
    assert!(
        chat_on_a_small_disk(9999, true, &["One?", "--save", path])
            .status
            .success()
    );
    let previous = fs::read(path).unwrap();
    let again = ["Two?", "--load", path, "--save", path];

    let full = chat_on_a_small_disk(8, true, &again);
    assert_eq!(
        (full.status.code(), fs::read_dir(&folder).unwrap().count()),
        (Some(1), 1)
    );
    assert!(
        String::from_utf8(full.stderr)
            .unwrap()
            .contains("cannot save")
    );
    assert!(
        chat_on_a_small_disk(8, false, &again)
            .status
            .signal()
            .is_some()
    );
    assert!(fs::read(path).unwrap() == previous);
    assert!(chat_on_a_small_disk(9999, true, &again).status.success());
    assert!(fs::read(path).unwrap().len() > previous.len());
}

#[tokio::test]
async fn a_state_folder_has_every_finished_turn_after_a_kill_or_a_full_disk() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    // With one token to an answer, any output means that the turn has ended.
    let arguments = ["chat", "--max-tokens", "1", "--state-dir", path];
    let mut child = command(TINY, &arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap());
    writeln!(child.stdin.as_mut().unwrap(), "One?").unwrap();
    answers.read_until(b'\n', &mut Vec::new()).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(run(&mut command(TINY, &arguments), b"Two?\n").status, 0);

    let full = chat_on_a_small_disk(1, true, &["Lost?", "--state-dir", path]);
    assert_eq!(full.status.code(), Some(1));
    assert!(String::from_utf8(full.stderr).unwrap().contains("has room"));

    let runtime = builder(TINY, Device::Cpu)
        .state_dir(path)
        .start()
        .await
        .unwrap();
    let messages = runtime.session("chat").await.unwrap().messages();
    assert_eq!(
        messages
            .iter()
            .step_by(2)
            .map(|message| &message.content)
            .collect::<Vec<_>>(),
        ["One?", "Two?"]
    );
}

#[tokio::test]
async fn a_migration_that_is_killed_at_any_point_loses_nothing() {
    const SESSIONS: usize = 3000;
    let folder = Altered::of("tests/fixtures/version-1-state");
    let database = rusqlite::Connection::open(folder.file("sessions.sqlite")).unwrap();
    let copy = "WITH RECURSIVE counter (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM counter WHERE n < ?1)
        INSERT INTO sessions SELECT 'copy' || n, policy, conversation, tokens FROM counter, sessions";
    database.execute(copy, [SESSIONS as i64]).unwrap();
    drop(database);

    let draft = folder.file("sessions.sqlite.partial");
    let path = folder.as_ref();
    let mut killed_half_way = 0;
    // The last size is never reached, so that kill comes just as the draft replaces the database.
    for draft_bytes in [0, 1 << 20, 2 << 20, u64::MAX] {
        let _ = fs::remove_file(&draft);
        let mut chat = command(TINY, &["chat", "--state-dir", path.to_str().unwrap()]);
        let mut child = chat.stdin(Stdio::null()).spawn().unwrap();
        let mut has_begun = false;
        while child.try_wait().unwrap().is_none() {
            match draft.metadata() {
                Ok(file) if file.len() < draft_bytes => has_begun = true,
                Err(_) if !has_begun => {}
                _ => break,
            }
        }
        child.kill().unwrap();
        child.wait().unwrap();
        killed_half_way += usize::from(draft.exists());
    }
    assert!(killed_half_way > 0);

    let runtime = builder(TINY, Device::Cpu)
        .state_dir(path)
        .start()
        .await
        .unwrap();
    let saved = runtime
        .load("tests/fixtures/version-1.session")
        .await
        .unwrap();
    let labels = (2..=SESSIONS).map(|index| format!("copy{index}"));
    for label in labels.chain(["chat".into()]) {
        let session = runtime.session(label).await.unwrap();
        assert_eq!(session.messages(), saved.messages());
        assert_eq!(
            session.history().await.unwrap(),
            saved.history().await.unwrap()
        );
    }
}
