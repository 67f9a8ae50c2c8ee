//! `actorlm serve` and `actorlm admin` as processes.

use actorlm::serve::proto::actorlm::{Nothing, SetTokenRateRequest};
use serde_json::Value;
use tonic::Code;

use super::process::Served;
use super::{Client, read};
use crate::command::{Ran, command, run};
use crate::fixtures::{TINY, complete, greedy, tiny, tokens};

#[tokio::test(flavor = "multi_thread")]
async fn sessions_come_back_under_their_ids_after_sigkill() {
    let folder = tempfile::tempdir().unwrap();
    let expected = complete(&tiny().await, tokens(3, 20), greedy(12))
        .await
        .tokens();
    let flags = ["--state-dir", folder.path().to_str().unwrap()];
    let end = (4..12)
        .find(|&at| !expected[..at].contains(&expected[at]))
        .unwrap();
    let served = Served::start(&flags);
    let mut client = Client::new(&served.grpc, None);
    let session = client
        .open(tokens(3, 20), vec![expected[end]])
        .await
        .unwrap();
    assert_eq!(
        client.generate(&session, 3).await.unwrap(),
        (expected[..3].into(), 1)
    );
    drop(served);

    let served = Served::start(&flags);
    assert_eq!(
        Client::new(&served.grpc, None)
            .generate(&session, 99)
            .await
            .unwrap(),
        (expected[3..=end].into(), 2)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_lets_work_finish_and_cancels_what_outlasts_the_drain() {
    let mut served = Served::start(&["--drain-timeout", "4s"]);
    let mut client = Client::new(&served.grpc, None);
    let mut streams = Vec::new();
    for rate in [10.0, 0.01] {
        let session = client.open(vec![5], vec![]).await.unwrap();
        client
            .admin
            .set_token_rate(SetTokenRateRequest {
                session: session.clone(),
                token_rate: Some(rate),
            })
            .await
            .unwrap();
        streams.push(client.start(&session, 10).await.unwrap());
    }
    let mut events = client
        .admin
        .subscribe(Nothing {})
        .await
        .unwrap()
        .into_inner();
    served.signal(rustix::process::Signal::TERM);
    while events.message().await.unwrap().unwrap().event != "draining" {}
    assert_eq!(
        client.open(vec![5], vec![]).await.unwrap_err().code(),
        Code::Unavailable
    );
    for (stream, expected) in streams.into_iter().zip([(10, 1), (1, 3)]) {
        assert_eq!(
            read(stream)
                .await
                .map(|(tokens, reason)| (tokens.len(), reason))
                .unwrap(),
            expected
        );
    }
    assert!(served.child.wait().unwrap().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_session_expires() {
    let served = Served::start(&["--expire-after", "500ms"]);
    let mut client = Client::new(&served.grpc, None);
    let mut events = client
        .admin
        .subscribe(Nothing {})
        .await
        .unwrap()
        .into_inner();
    let session = client
        .sessions
        .create(actorlm::serve::proto::actorlm::CreateRequest::default())
        .await
        .unwrap()
        .into_inner()
        .session_id;
    while events.message().await.unwrap().unwrap().expired != Some(true) {}
    assert_eq!(
        client.generate(&session, 1).await.unwrap_err().code(),
        Code::NotFound
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn admin_sends_every_verb_and_prints_tables_or_json() {
    let mut served = Served::start(&["--allow-faults"]);
    let session = Client::new(&served.grpc, None)
        .open(tokens(1, 30), vec![])
        .await
        .unwrap();
    let verbs = [
        "set-priority ID 30",
        "set-token-rate ID 5",
        "set-length-limits ID --max-tokens 7",
        "pause ID",
        "resume ID",
        "cancel ID",
        "restart ID",
        "crash ID",
        "park ID",
        "set-dispatch serial",
        "pause-all",
        "drain --deadline 1s",
        "resume-all",
        "audit",
        "inject failed-row",
    ];
    for verb in verbs {
        let ran = served.admin(&verb.replace("ID", &session));
        assert_eq!((ran.status, &*ran.err), (0, ""), "{verb}");
    }
    let listed: Value =
        serde_json::from_str(&served.admin("list --json --sort kv-bytes").out).unwrap();
    assert_eq!(
        listed[0]["policy"],
        serde_json::json!({ "priority": 30, "token_rate": 5.0, "length_limits": { "max_tokens": 7, "max_history": null } })
    );
    let words = |ran: Ran| ran.out.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words(served.admin("stats")).contains("dispatch serial")
            && words(served.admin("list")).ends_with("-a_test")
    );
    assert!(
        words(served.admin(&format!("inspect {}", listed[0]["id"]))).contains("history_tokens 30")
    );
    assert_eq!(
        words(served.admin(&format!("close {session}"))),
        "history_tokens 30"
    );
    assert_eq!(served.admin(&format!("close {session}")).status, 1);

    let benched = run(
        &mut command(
            TINY,
            &[
                "bench",
                "--grpc",
                &served.grpc,
                "--sessions",
                "1",
                "--prompt",
                "9",
                "--generate",
                "9",
                "--json",
            ],
        ),
        b"",
    );
    assert!(
        benched.status == 1 && benched.err.contains("not finite"),
        "{}",
        benched.err
    );
    let benched = run(
        &mut command(
            TINY,
            &[
                "bench",
                "--grpc",
                &served.grpc,
                "--sessions",
                "1",
                "--prompt",
                "9",
                "--generate",
                "9",
                "--json",
            ],
        ),
        b"",
    );
    assert!(serde_json::from_str::<Value>(&benched.out).unwrap()["decode_tok_s"].is_number());
    assert_eq!(served.admin("shutdown").status, 0);
    assert!(served.child.wait().unwrap().success());
}

#[test]
fn an_open_address_needs_a_key_before_anything_is_bound_or_loaded() {
    let ran = run(
        &mut command("no-such-model", &["serve", "--http", "0.0.0.0:0"]),
        b"",
    );
    assert!(
        ran.status == 2 && ran.err.contains("--api-key"),
        "{}",
        ran.err
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_closed_standard_error_costs_only_the_log_lines() {
    let mut served = Served::start(&[]);
    served.logs = None;
    let mut client = served.client();
    let session = client.open(vec![5], vec![]).await.unwrap();
    // A crash is logged, and so is the drain.
    assert_eq!(served.admin(&format!("crash {session}")).status, 0);
    assert_eq!(
        served.admin(&format!("set-token-rate {session} 20")).status,
        0
    );
    let stream = client.start(&session, 20).await.unwrap();
    served.signal(rustix::process::Signal::TERM);
    assert_eq!(read(stream).await.unwrap().0.len(), 20);
    assert!(served.child.wait().unwrap().success());
}
