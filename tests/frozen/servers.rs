//! Every HTTP route and every RPC of the release.

use actorlm::serve::proto::actorlm::admin_service_client::AdminServiceClient;
use actorlm::serve::proto::actorlm::session_service_client::SessionServiceClient;
use actorlm::serve::proto::kakeya::runtime_service_client::RuntimeServiceClient;
use actorlm::serve::proto::{actorlm as v1, kakeya};
use actorlm::serve::{Server, Settings};
use actorlm::{Device, Runtime};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{MODEL, assert_keys};

type Failure = Box<dyn std::error::Error>;

struct Served {
    http: String,
    grpc: String,
    _snapshots: TempDir,
}

async fn serve() -> Result<Served, Failure> {
    let runtime = Runtime::builder(MODEL)
        .device(Device::Cpu)
        .kv_budget(16 << 20)
        .allow_faults(true)
        .start()
        .await?;
    let snapshots = tempfile::tempdir()?;
    let mut settings = Settings::default();
    settings.http.set_port(0);
    settings.grpc.set_port(0);
    settings.snapshot_dir = Some(snapshots.path().into());
    let server = Server::bind(settings).await?;
    let served = Served {
        http: format!("http://{}", server.http_addr()),
        grpc: format!("http://{}", server.grpc_addr()),
        _snapshots: snapshots,
    };
    tokio::spawn(server.run(runtime, std::future::pending()));
    Ok(served)
}

/// A new field would break the struct literals of programs that use the generated types, so a released
/// message stays exactly as it is.
#[test]
fn every_message_and_rpc_is_declared_as_it_was() {
    let mut current = String::new();
    for line in include_str!("protos.txt").lines() {
        if let Some(file) = line.strip_prefix("# ") {
            let text = std::fs::read_to_string(format!("proto/{file}")).unwrap();
            let code = text.lines().filter_map(|line| line.split("//").next());
            current = Vec::from_iter(code.flat_map(str::split_whitespace)).join(" ");
        } else {
            assert!(current.contains(line), "this has changed: {line}");
        }
    }
}

#[tokio::test]
async fn every_http_route() -> Result<(), Failure> {
    let served = serve().await?;
    let client = reqwest::Client::builder().no_proxy().build()?;
    let get = async |route: &str| client.get(format!("{}{route}", served.http)).send().await;
    for route in ["/health", "/v1/models", "/v1/models/actorlm", "/v1/missing"] {
        assert_keys(route, &get(route).await?.json().await?);
    }
    let common = json!({
        "model": "any", "n": 2, "max_tokens": 60, "temperature": 0.5, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "seed": 1,
        "repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logit_bias": { "9": 1 },
        "stop": ["never"], "ignore_eos": false, "prompt_cache_key": "key",
    });
    let chat = json!({
        "messages": [{ "role": "user", "content": "Ping." }], "max_completion_tokens": 200, "logprobs": true, "top_logprobs": 1,
        "tools": [{ "type": "function", "function": { "name": "ping" } }], "tool_choice": "required", "parallel_tool_calls": false,
        "chat_template_kwargs": { "date": "today" },
    });
    let completion = json!({ "prompt": "a", "logprobs": 0, "response_format": { "type": "regex", "regex": "[0-9]{2}" } });
    for (route, mut body) in [
        ("/v1/chat/completions", chat),
        ("/v1/completions", completion),
    ] {
        body.as_object_mut()
            .unwrap()
            .extend(common.as_object().unwrap().clone());
        let post = || {
            client
                .post(format!("{}{route}", served.http))
                .header("x-session-id", "session")
        };
        assert_keys(route, &post().json(&body).send().await?.json().await?);
        body["stream"] = true.into();
        body["stream_options"] = json!({ "include_usage": true });
        let stream = post().json(&body).send().await?.text().await?;
        let mut lines = Vec::from_iter(
            stream
                .lines()
                .filter_map(|line| line.strip_prefix("data: ")),
        );
        assert_eq!(lines.pop(), Some("[DONE]"));
        let chunks: Result<Value, _> = lines
            .into_iter()
            .map(serde_json::from_str::<Value>)
            .collect();
        assert_keys(&format!("{route} streamed"), &chunks?);
    }
    let metrics = get("/metrics").await?.text().await?;
    let families = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    assert_keys("/metrics", &Value::from_iter(families));
    Ok(())
}

#[tokio::test]
async fn every_rpc_of_the_runtime_service() -> Result<(), Failure> {
    let served = serve().await?;
    let mut client = RuntimeServiceClient::connect(served.grpc).await?;
    let created = client
        .create_session(kakeya::CreateSessionRequest::default())
        .await?
        .into_inner();
    let id = || created.session_id.clone();
    client
        .append_tokens(kakeya::AppendTokensRequest {
            session_id: id(),
            token_ids: vec![5, 6],
        })
        .await?;
    let mut stream = client
        .generate(kakeya::GenerateRequest {
            session_id: id(),
            max_tokens: 1,
            ..Default::default()
        })
        .await?
        .into_inner();
    while stream.message().await?.is_some() {}
    let info = client
        .get_session_info(kakeya::GetSessionInfoRequest { session_id: id() })
        .await?;
    assert_eq!(info.into_inner().history_length, 3);
    let closed = client
        .close_session(kakeya::CloseSessionRequest { session_id: id() })
        .await?;
    assert_eq!(closed.into_inner().final_history_length, 3);
    Ok(())
}

#[tokio::test]
async fn every_rpc_of_the_session_service() -> Result<(), Failure> {
    let served = serve().await?;
    let mut client = SessionServiceClient::connect(served.grpc.clone()).await?;
    assert_eq!(
        client
            .get_model(v1::GetModelRequest {})
            .await?
            .into_inner()
            .vocab_size,
        333
    );
    let token_ids = client
        .tokenize(v1::TokenizeRequest {
            text: "the river".into(),
        })
        .await?
        .into_inner()
        .token_ids;
    assert_eq!(
        client
            .detokenize(v1::DetokenizeRequest { token_ids })
            .await?
            .into_inner()
            .text,
        "the river"
    );

    let created = client
        .create(v1::CreateRequest::default())
        .await?
        .into_inner();
    let id = || created.session_id.clone();
    let input = || {
        Some(v1::Input {
            text: String::new(),
            token_ids: vec![5, 6],
        })
    };
    let sampling = || {
        Some(v1::Sampling {
            max_tokens: Some(1),
            ..Default::default()
        })
    };
    client
        .append(v1::AppendRequest {
            session_id: id(),
            input: input(),
        })
        .await?;
    let mut stream = client
        .complete(v1::CompleteRequest {
            session_id: id(),
            input: input(),
            sampling: sampling(),
        })
        .await?
        .into_inner();
    while stream.message().await?.is_some() {}
    client
        .rewind(v1::RewindRequest {
            session_id: id(),
            length: 3,
        })
        .await?;
    client
        .save(v1::SaveRequest {
            session_id: id(),
            name: "kept".into(),
            without_kv: false,
        })
        .await?;
    let forked = client
        .fork(v1::ForkRequest {
            session_id: id(),
            client_label: String::new(),
        })
        .await?;
    let loaded = client
        .load(v1::LoadRequest {
            name: "kept".into(),
            client_label: String::new(),
        })
        .await?;
    client
        .delete_snapshot(v1::DeleteSnapshotRequest {
            name: "kept".into(),
        })
        .await?;
    for v1::Opened { session_id } in [forked.into_inner(), loaded.into_inner()] {
        let history = client
            .get_history(v1::GetHistoryRequest { session_id })
            .await?;
        assert_eq!(history.into_inner().token_ids, [5, 6, 5]);
    }
    let messages = vec![v1::ChatMessage {
        role: "user".into(),
        content: "Hi.".into(),
        ..Default::default()
    }];
    let mut stream = client
        .chat(v1::ChatRequest {
            session_id: id(),
            messages,
            sampling: sampling(),
        })
        .await?
        .into_inner();
    assert!(matches!(
        stream.message().await?.unwrap().payload,
        Some(v1::output::Payload::Piece(_))
    ));
    Ok(())
}

#[tokio::test]
async fn every_rpc_of_the_admin_service() -> Result<(), Failure> {
    let served = serve().await?;
    let mut admin = AdminServiceClient::connect(served.grpc.clone()).await?;
    let mut events = admin.subscribe(v1::Nothing {}).await?.into_inner();
    let mut sessions = SessionServiceClient::connect(served.grpc).await?;
    let created = sessions
        .create(v1::CreateRequest::default())
        .await?
        .into_inner();
    assert_eq!(events.message().await?.unwrap().event, "spawned");
    let id = || created.session_id.clone();
    let target = || v1::Target { session: id() };
    admin.cancel(target()).await?;
    admin.pause(target()).await?;
    admin.resume(target()).await?;
    admin.pause_all(v1::Nothing {}).await?;
    admin.resume_all(v1::Nothing {}).await?;
    admin
        .set_priority(v1::SetPriorityRequest {
            session: id(),
            priority: 20,
        })
        .await?;
    admin
        .set_token_rate(v1::SetTokenRateRequest {
            session: id(),
            token_rate: Some(5.0),
        })
        .await?;
    admin
        .set_length_limits(v1::SetLengthLimitsRequest {
            session: id(),
            length_limits: Some(v1::LengthLimits::default()),
        })
        .await?;
    admin
        .set_dispatch(v1::SetDispatchRequest {
            dispatch: "serial".into(),
        })
        .await?;
    admin.park(target()).await?;
    admin.restart(target()).await?;
    admin.crash(target()).await?;
    admin
        .inject(v1::InjectRequest {
            fault: "failed_row".into(),
        })
        .await?;
    assert_eq!(
        admin
            .inspect(target())
            .await?
            .into_inner()
            .policy
            .unwrap()
            .priority,
        20
    );
    let mut listed = admin
        .list(v1::ListRequest {
            sort_by: "id".into(),
        })
        .await?
        .into_inner();
    assert_eq!(listed.message().await?.unwrap().label, Some(id()));
    assert_eq!(
        admin.get_stats(v1::Nothing {}).await?.into_inner().sessions,
        1
    );
    assert!(
        admin
            .run_audit(v1::Nothing {})
            .await?
            .into_inner()
            .problems
            .is_empty()
    );
    admin.close(target()).await?;
    assert_eq!(
        admin
            .drain(v1::DrainRequest {
                deadline_seconds: 1.0
            })
            .await?
            .into_inner()
            .cancelled,
        0
    );
    admin.shut_down(v1::Nothing {}).await?;
    Ok(())
}
