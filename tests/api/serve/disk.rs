//! A server whose disk fills up.

use actorlm::serve::proto::actorlm::{LoadRequest, SaveRequest};
use serde_json::Value;
use tonic::Code;

use super::process::Served;
use crate::fixtures::tokens;

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_fails_is_never_acknowledged_and_shows_in_the_health_check() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    use super::http::get;

    let folder = tempfile::tempdir().unwrap();
    let flags = ["--state-dir", folder.path().to_str().unwrap()];
    let served = Served::start(&flags);
    let mut client = served.client();
    let session = client.open(tokens(1, 30), vec![]).await.unwrap();
    let limit_files_to = |current| {
        let pid = Some(Pid::from_child(&served.child));
        prlimit(
            pid,
            Resource::Fsize,
            Rlimit {
                current,
                maximum: None,
            },
        )
        .unwrap();
    };
    let inspect = |served: &Served| -> Value {
        let info: Value =
            serde_json::from_str(&served.admin(&format!("inspect {session} --json")).out).unwrap();
        [&info["history_tokens"], &info["policy"]]
            .map(Value::clone)
            .into()
    };
    let before = inspect(&served);

    limit_files_to(Some(0));
    for verb in ["close ID", "set-token-rate ID 5", "set-priority ID 3"] {
        let ran = served.admin(&verb.replace("ID", &session));
        assert!(
            ran.status == 1 && ran.err.contains("has room"),
            "{verb}: {}",
            ran.err
        );
    }
    let close = actorlm::serve::proto::kakeya::CloseSessionRequest {
        session_id: session.clone(),
    };
    assert_eq!(
        client
            .runtime
            .close_session(close)
            .await
            .unwrap_err()
            .code(),
        Code::FailedPrecondition
    );
    assert_eq!(
        client.generate(&session, 3).await.unwrap_err().code(),
        Code::FailedPrecondition
    );
    assert_eq!(get(&served.http, "health").await.status(), 503);
    assert_eq!(inspect(&served), before);

    limit_files_to(None);
    while get(&served.http, "health").await.status() != 200 {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    drop(served);
    assert_eq!(inspect(&Served::start(&flags)), before);
}

#[tokio::test(flavor = "multi_thread")]
async fn snapshots_have_a_quota_and_can_be_listed_and_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let state_dir = folder.path().to_str().unwrap();
    let served = Served::start(&["--state-dir", state_dir, "--snapshot-quota", "150KB"]);
    let mut client = served.client();
    let session = client.open(tokens(1, 100), vec![]).await.unwrap();
    let mut sessions = client.sessions.clone();
    let mut save = async |name: &str| {
        let request = SaveRequest {
            session_id: session.clone(),
            name: name.into(),
            without_kv: false,
        };
        sessions
            .save(request)
            .await
            .map(drop)
            .map_err(|status| status.code())
    };
    // Each takes 58 KB, and one that replaces another needs no more room.
    for name in ["a", "b", "a"] {
        assert_eq!(save(name).await, Ok(()));
    }
    assert_eq!(save("c").await, Err(Code::ResourceExhausted));
    assert_eq!(
        std::fs::read_dir(folder.path().join("snapshots"))
            .unwrap()
            .count(),
        2
    );
    client.generate(&session, 3).await.unwrap();

    let listing: Value = serde_json::from_str(&served.admin("snapshots --json").out).unwrap();
    let snapshots = listing["snapshots"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(snapshots.iter().map(|snapshot| &snapshot["name"])),
        ["a", "b"]
    );
    assert_eq!(listing["quota_bytes"], 150_000);
    assert_eq!(served.admin("delete-snapshot a").status, 0);
    assert!(
        served
            .admin("delete-snapshot a")
            .err
            .contains("no snapshot named a")
    );
    assert_eq!(save("c").await, Ok(()));
    assert_eq!(served.admin("snapshots").out.lines().count(), 4);
    let load = LoadRequest {
        name: "c".into(),
        ..Default::default()
    };
    client.sessions.load(load).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stored_session_that_is_too_large_to_load_can_be_closed() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().to_str().unwrap();
    let served = Served::start(&["--state-dir", folder]);
    let session_id = served.client().open(tokens(1, 300), vec![]).await.unwrap();
    drop(served);

    let served = Served::start(&["--state-dir", folder, "--history-budget", "1KiB"]);
    let close = actorlm::serve::proto::kakeya::CloseSessionRequest { session_id };
    let closed = served.client().runtime.close_session(close).await.unwrap();
    assert_eq!(closed.get_ref().final_history_length, 300);
}
