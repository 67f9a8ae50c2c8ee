//! A tenant's limits, and the file that sets them.

use actorlm::serve::proto::actorlm::SaveRequest;
use rustix::process::Signal;
use serde_json::json;
use tonic::Code;

use super::*;
use crate::fixtures::tokens;
use crate::serve::http::ask;

const CHAT: &str = "/v1/chat/completions";

/// The request must get a 429 that names `limit`. Returns its `Retry-After`.
async fn refused(server: &Tenanted, path: &str, body: Value, limit: &str) -> u64 {
    let response = server
        .request("a", Method::POST, path)
        .json(&body)
        .send()
        .await
        .unwrap();
    assert_eq!(response.status(), 429);
    let seconds = response.headers()["retry-after"]
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(response.text().await.unwrap().contains(limit));
    server.ok("b", path, body).await;
    seconds
}

#[tokio::test]
async fn a_request_larger_than_the_rate_is_taken_whole_and_the_next_learns_how_long_to_wait() {
    let server = Tenanted::start("tokens_per_minute = 10", &[]);
    server
        .ok(
            "a",
            "/v1/completions",
            json!({ "prompt": tokens(1, 45), "n": 2, "max_tokens": 10, "ignore_eos": true }),
        )
        .await;
    assert!(
        (400..=606).contains(&refused(&server, CHAT, ask(json!({})), "tokens_per_minute").await)
    );

    let status = server
        .grpc("a")
        .open(vec![5], Vec::new())
        .await
        .unwrap_err();
    assert!(
        status.code() == Code::ResourceExhausted && status.metadata().contains_key("retry-after")
    );
    assert_eq!(server.tenant("a")["refusals"], 2);
}

#[tokio::test]
async fn requests_in_progress_and_sessions_are_limited() {
    let server = Tenanted::start("max_requests = 1\nmax_sessions = 2", &[]);
    for key in ["1", "2", "3"] {
        server
            .ok("a", CHAT, ask(json!({ "prompt_cache_key": key })))
            .await;
    }
    assert_eq!(server.tenant("a")["sessions"], 2);
    assert_eq!(server.post("a", CHAT, ask(json!({ "n": 2 }))).await.0, 400);

    let mut client = server.grpc("a");
    let session = client.open(vec![5], Vec::new()).await.unwrap();
    server.admin("pause-tenant a");
    let waiting = client.start(&session, 3).await.unwrap();
    refused(&server, CHAT, ask(json!({})), "max_requests").await;
    server.admin("resume-tenant a");
    crate::serve::read(waiting).await.unwrap();

    client.open(vec![5], Vec::new()).await.unwrap();
    refused(&server, CHAT, ask(json!({})), "max_sessions").await;
    server.admin(&format!("close {session} --tenant a"));
    server.ok("a", CHAT, ask(json!({}))).await;

    server.admin("drain-tenant a");
    assert_eq!(server.post("a", CHAT, ask(json!({}))).await.0, 503);
    assert_eq!(
        answer(server.request("a", Method::GET, "/health")).await.0,
        200
    );
}

#[tokio::test]
async fn storage_is_limited_and_cached_sessions_give_way() {
    let server = Tenanted::start("max_stored = '8KB'", &[]);
    for key in 0..30 {
        server
            .ok(
                "a",
                CHAT,
                ask(json!({ "prompt_cache_key": key.to_string() })),
            )
            .await;
    }
    let tenant = server.tenant("a");
    assert!(
        (6000..=8000).contains(&tenant["stored_bytes"].as_u64().unwrap()),
        "{tenant}"
    );

    let items = json!({ "items": "word ".repeat(1200) });
    let conversation = server.ok("a", "/v1/conversations", items.clone()).await;
    refused(&server, "/v1/conversations", items.clone(), "max_stored").await;
    refused(
        &server,
        "/v1/responses",
        json!({ "input": "Hi", "max_output_tokens": 2 }),
        "max_stored",
    )
    .await;
    server
        .ok(
            "a",
            "/v1/responses",
            json!({ "input": "Hi", "max_output_tokens": 2, "store": false }),
        )
        .await;
    let session_id = server
        .grpc("a")
        .open(tokens(1, 40), Vec::new())
        .await
        .unwrap();
    let saved = server
        .grpc("a")
        .sessions
        .save(SaveRequest {
            session_id,
            name: "s".into(),
            without_kv: false,
        })
        .await;
    assert!(saved.unwrap_err().message().contains("max_stored"));

    let path = format!("/v1/conversations/{}", conversation["id"].as_str().unwrap());
    assert_eq!(
        answer(server.request("a", Method::DELETE, &path)).await.0,
        200
    );
    server.ok("a", "/v1/conversations", items).await;
}

#[tokio::test]
async fn sighup_reads_the_file_again_and_a_bad_one_changes_nothing() {
    let mut server = Tenanted::start("weight = 2", &["--api-key=default-key"]);
    let statuses = async |server: &Tenanted| {
        let mut statuses = Vec::new();
        for tenant in ["default", "a", "c"] {
            statuses.push(
                answer(server.request(tenant, Method::GET, "/v1/models"))
                    .await
                    .0,
            );
        }
        statuses
    };

    std::fs::write(server.file(), entry("c", "") + "[tenants.a").unwrap();
    server.served.signal(Signal::HUP);
    assert!(
        server.served.await_log("stays in force")["cause"]
            .as_str()
            .unwrap()
            .contains("line 4")
    );
    server
        .served
        .admin("reload-tenants --admin-key admin-key")
        .fails(1, &["tenants.toml: line 4"]);
    assert_eq!(statuses(&server).await, [200, 200, 401]);
    assert!(
        server
            .metrics()
            .await
            .contains("actorlm_tenants_file_failing 1")
    );

    std::fs::write(server.file(), entry("c", "weight = 7")).unwrap();
    server.served.signal(Signal::HUP);
    server.served.await_log("was read again");
    assert_eq!(statuses(&server).await, [200, 401, 200]);
    assert_eq!(server.tenant("c")["policy"]["weight"], 7);
}

#[tokio::test]
async fn without_an_admin_key_no_tenant_is_an_admin() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, entry("a", "")).unwrap();
    let served = Served::start(&[
        "--tenants",
        file.path().to_str().unwrap(),
        "--open-load-metrics",
    ]);
    served.admin("tenants").fails(1, &["--admin-key"]);
    served
        .admin("stats --admin-key a-key")
        .fails(1, &["--admin-key"]);
    assert_eq!(
        crate::serve::http::get(&served.http, "metrics")
            .await
            .status(),
        403
    );

    let load = crate::serve::http::get(&served.http, "metrics/load")
        .await
        .text()
        .await
        .unwrap();
    assert!(
        load.contains("\nvllm:kv_cache_usage_perc 0") && !load.contains("tenant"),
        "{load}"
    );
}
