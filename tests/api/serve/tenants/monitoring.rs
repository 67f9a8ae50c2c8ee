//! The log line, the metrics and the trace of a request.

use serde_json::json;

use super::*;
use crate::serve::http::ask;

const CHAT: &str = "/v1/chat/completions";

#[tokio::test]
async fn each_request_is_one_line_with_its_id_and_counts_and_none_of_its_text() {
    let mut server = Tenanted::start("", &[]);
    let body = ask(json!({ "prompt_cache_key": "hidden", "n": 2 }));
    let response = server
        .request("a", Method::POST, CHAT)
        .header("x-request-id", "mine\"-1")
        .json(&body)
        .send()
        .await
        .unwrap();
    assert_eq!(response.headers()["x-request-id"], "mine\"-1");
    let usage = response.json::<Value>().await.unwrap()["usage"].take();
    let line = server.served.await_log("request");
    for (key, value) in [
        ("request_id", json!("mine\"-1")),
        ("tenant", json!("a")),
        ("route", json!(CHAT)),
        ("status", json!(200)),
        ("session", json!(1)),
        ("prompt_tokens", usage["prompt_tokens"].clone()),
        ("generated_tokens", json!(40)),
    ] {
        assert_eq!(line[key], value, "{line}");
    }
    let times = ["queue_ms", "first_token_ms", "total_ms"].map(|key| line[key].as_f64().unwrap());
    assert!(times.is_sorted(), "{line}");
    assert!(
        !["Hello", "hidden", "a-key"]
            .iter()
            .any(|text| line.to_string().contains(text)),
        "{line}"
    );

    let forged = server
        .request("nobody", Method::GET, "/v1/responses/hidden")
        .header("x-request-id", "a status=200");
    let id = forged.send().await.unwrap().headers()["x-request-id"]
        .to_str()
        .unwrap()
        .to_owned();
    let line = server.served.await_log("request");
    assert!(
        id.starts_with("req_")
            && line["request_id"] == id
            && line["status"] == 401
            && !line.to_string().contains("hidden"),
        "{line}"
    );

    server
        .request("b", Method::GET, "/hidden")
        .send()
        .await
        .unwrap();
    assert_eq!(server.served.await_log("request")["route"], "unknown");
    server.grpc("b").start("0", 1).await.unwrap_err();
    assert_eq!(server.served.await_log("request")["error"], "not_found");

    let metrics = server.metrics().await;
    for labels in [
        r#"route="/v1/chat/completions",status="200",tenant="a""#,
        r#"route="/v1/responses/{id}",status="401",tenant="""#,
        r#"route="unknown",status="404",tenant="""#,
        r#"route="/kakeya.v1.RuntimeService/Generate",status="404",tenant="b""#,
    ] {
        assert!(
            metrics.contains(&format!("actorlm_requests_total{{{labels}}} 1\n")),
            "{labels} in {metrics}"
        );
    }
}

#[cfg(feature = "otel")]
#[tokio::test]
async fn a_trace_reaches_a_collector_under_its_callers_trace_id() {
    use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
    use prost::Message;

    let (sender, mut exports) = tokio::sync::mpsc::unbounded_channel();
    let collect = async move |body: axum::body::Bytes| {
        sender
            .send(ExportTraceServiceRequest::decode(body).unwrap())
            .unwrap()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("--otlp-endpoint=http://{}", listener.local_addr().unwrap());
    tokio::spawn(async {
        axum::serve(
            listener,
            axum::Router::new().route("/v1/traces", axum::routing::post(collect)),
        )
        .await
    });

    let mut server = Tenanted::start("", &[&endpoint]);
    let parent = format!("00-{}-{}-01", "ab".repeat(16), "cd".repeat(8));
    answer(
        server
            .request("a", Method::POST, CHAT)
            .header("traceparent", parent)
            .json(&ask(json!({}))),
    )
    .await;
    server.served.await_log("request");
    server.served.signal(rustix::process::Signal::TERM);

    let export = tokio::time::timeout(std::time::Duration::from_secs(120), exports.recv())
        .await
        .unwrap()
        .unwrap();
    let span = &export.resource_spans[0].scope_spans[0].spans[0];
    assert_eq!(
        (&span.trace_id[..], &span.parent_span_id[..]),
        (&[0xab; 16][..], &[0xcd; 8][..])
    );
    let value = |key: &str| {
        format!(
            "{:?}",
            span.attributes
                .iter()
                .find(|pair| pair.key == key)
                .unwrap()
                .value
        )
    };
    assert!(
        span.name.starts_with("chat ")
            && value("gen_ai.usage.output_tokens").contains("IntValue(20)")
            && value("actorlm.tenant").contains("\"a\"")
    );
    assert!(!format!("{export:?}").contains("Hello"));
}
