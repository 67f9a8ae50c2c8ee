//! Every route and every RPC, called by `b` with the ids and keys of `a`. One that has no row here fails the test.

use std::collections::BTreeSet;

use actorlm::serve::proto::actorlm::conversation_service_client::ConversationServiceClient;
use actorlm::serve::proto::actorlm::*;
use actorlm::serve::proto::kakeya;
use actorlm::serve::{connect, http_routes};
use serde_json::json;
use tonic::{Code, Status};

use super::*;
use crate::fixtures::tokens;

const SECRET: &str = "The code for the vault is four seven one one, and the key lies under the third stone by the old mill.";

/// What a call must give.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    /// 404 for `b`, in the words that an id which never existed gets. It succeeds for `a`.
    NotFound,
    /// It succeeds with no cached token for `b`, and with some for `a`. This is the place of the count.
    Uncached(&'static str),
    /// It names nothing of anyone's.
    Stateless,
    Refused,
}

/// `{id}` is a's response or conversation, and `{item}` an item of that. Rows that delete come last.
fn http_rows() -> Vec<(&'static str, Value, Expect)> {
    use Expect::*;
    let messages = json!([{ "role": "user", "content": SECRET }]);
    let chat = json!({ "messages": messages, "max_tokens": 2, "prompt_cache_key": "k" });
    let of_openai = Uncached("/usage/prompt_tokens_details/cached_tokens");
    let reference = json!([{ "type": "item_reference", "id": "{item}" }]);
    let mut rows = vec![
        ("POST /v1/chat/completions", chat.clone(), of_openai),
        (
            "POST /v1/completions",
            json!({ "prompt": tokens(1, 50), "max_tokens": 2, "cache_salt": "s" }),
            of_openai,
        ),
        (
            "POST /v1/messages",
            json!({ "messages": messages, "system": SECRET, "max_tokens": 2 }),
            Uncached("/usage/cache_read_input_tokens"),
        ),
        (
            "POST /v1/responses",
            json!({ "instructions": format!("So: {SECRET}"), "input": "Hi", "max_output_tokens": 2 }),
            Uncached("/usage/input_tokens_details/cached_tokens"),
        ),
        ("POST /v1/messages/count_tokens", chat.clone(), Stateless),
        ("POST /tokenize", chat, Stateless),
        ("POST /detokenize", json!({ "tokens": [5] }), Stateless),
        ("GET /v1/models", Value::Null, Stateless),
        ("GET /v1/models/{*name}", Value::Null, Stateless),
        ("GET /health", Value::Null, Stateless),
        ("GET /metrics", Value::Null, Refused),
        ("GET /metrics/load", Value::Null, Refused),
    ];
    for route in [
        "POST /v1/responses",
        "POST /v1/responses/compact",
        "POST /v1/responses/input_tokens",
    ] {
        for mut body in [
            json!({ "previous_response_id": "{response}", "input": "Hi" }),
            json!({ "conversation": "{conversation}", "input": "Hi" }),
            json!({ "input": reference }),
        ] {
            body["max_output_tokens"] = 2.into();
            rows.push((route, body, NotFound));
        }
    }
    rows.extend([
        (
            "POST /v1/conversations",
            json!({ "items": reference }),
            NotFound,
        ),
        ("GET /v1/responses/{id}", Value::Null, NotFound),
        ("POST /v1/responses/{id}/cancel", Value::Null, NotFound),
        ("GET /v1/responses/{id}/input_items", Value::Null, NotFound),
        ("GET /v1/conversations/{id}", Value::Null, NotFound),
        (
            "POST /v1/conversations/{id}",
            json!({ "metadata": {} }),
            NotFound,
        ),
        ("GET /v1/conversations/{id}/items", Value::Null, NotFound),
        (
            "POST /v1/conversations/{id}/items",
            json!({ "items": "Hi" }),
            NotFound,
        ),
        (
            "GET /v1/conversations/{id}/items/{item}",
            Value::Null,
            NotFound,
        ),
        (
            "DELETE /v1/conversations/{id}/items/{item}",
            Value::Null,
            NotFound,
        ),
        ("DELETE /v1/conversations/{id}", Value::Null, NotFound),
        ("DELETE /v1/responses/{id}", Value::Null, NotFound),
    ]);
    rows
}

#[tokio::test]
async fn no_http_route_finds_another_tenants_data() {
    let server = Tenanted::start("", &[]);
    let mut served = BTreeSet::new();
    for route in http_routes() {
        let refusal = server
            .request("b", Method::PATCH, route)
            .send()
            .await
            .unwrap();
        let methods = refusal.headers()["allow"].to_str().unwrap().split(',');
        served.extend(
            methods
                .filter(|method| *method != "HEAD")
                .map(|method| format!("{method} {route}")),
        );
    }
    assert_eq!(
        served,
        http_rows()
            .iter()
            .map(|(route, ..)| route.to_string())
            .collect()
    );

    let response = server
        .ok(
            "a",
            "/v1/responses",
            json!({ "input": "Mine", "max_output_tokens": 2 }),
        )
        .await;
    let conversation = server
        .ok(
            "a",
            "/v1/conversations",
            json!({ "items": [{ "role": "user", "content": "Mine", "id": "msg_mine" }] }),
        )
        .await;
    let real = [&response["id"], &conversation["id"], &"msg_mine".into()]
        .map(|id| id.as_str().unwrap().to_owned());
    let invented = real.clone().map(|id| format!("{id}0"));
    for (route, body, expect) in http_rows() {
        let call = async |tenant: &str, [response, conversation, item]: &[String; 3]| {
            let id = if route.contains("/responses/") {
                response
            } else {
                conversation
            };
            let fill = |text: &str| {
                text.replace("{id}", id)
                    .replace("{item}", item)
                    .replace("{response}", response)
                    .replace("{conversation}", conversation)
            };
            let (method, path) = route.split_once(' ').unwrap();
            answer(
                server
                    .request(tenant, method.parse().unwrap(), &fill(path))
                    .body(fill(&body.to_string())),
            )
            .await
        };
        match expect {
            Expect::NotFound => {
                let (status, mut refusal) = call("b", &real).await;
                let text = invented
                    .iter()
                    .zip(&real)
                    .fold(refusal.take().to_string(), |text, (invented, real)| {
                        text.replace(real, invented)
                    });
                assert_eq!(
                    (status, text),
                    (404, call("b", &invented).await.1.to_string()),
                    "{route}"
                );
                assert_eq!(call("a", &real).await.0, 200, "{route}");
            }
            Expect::Uncached(place) => {
                call("a", &real).await;
                let cached = async |tenant| {
                    call(tenant, &real)
                        .await
                        .1
                        .pointer(place)
                        .unwrap()
                        .as_u64()
                        .unwrap()
                };
                assert!(cached("b").await == 0 && cached("a").await > 16, "{route}");
            }
            Expect::Stateless => {
                assert_eq!(call("b", &real).await, call("a", &real).await, "{route}")
            }
            Expect::Refused => assert_eq!(call("b", &real).await.0, 401, "{route}"),
        }
        if route != "GET /health" {
            assert_eq!(call("nobody", &real).await.0, 401, "{route}");
        }
    }
}

/// The path of every RPC in `proto/`.
fn declared_rpcs() -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    for package in std::fs::read_dir("proto").unwrap() {
        for file in std::fs::read_dir(package.unwrap().path().join("v1")).unwrap() {
            let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
            let mut package = "";
            let mut service = "";
            for line in text.lines() {
                match line.trim().split([' ', '(', ';']).collect::<Vec<_>>()[..] {
                    ["package", name, ..] => package = name,
                    ["service", name, ..] => service = name,
                    ["rpc", name, ..] => _ = paths.insert(format!("/{package}.{service}/{name}")),
                    _ => {}
                }
            }
        }
    }
    paths
}

/// The outcome of each client RPC for this session and the snapshot `mine`, and whether the RPC names either.
async fn call_client_rpcs(
    server: &Tenanted,
    tenant: &str,
    id: &str,
) -> Vec<(String, bool, Result<(), Status>)> {
    let Client {
        mut runtime,
        mut sessions,
        ..
    } = server.grpc(tenant);
    let mut conversations = ConversationServiceClient::new(
        connect(&server.served.grpc, Some(&format!("{tenant}-key"))).unwrap(),
    );
    let input = Some(Input {
        token_ids: vec![5],
        text: String::new(),
    });
    let sampling = Some(Sampling {
        max_tokens: Some(1),
        ..Default::default()
    });
    let messages = vec![ChatMessage {
        role: "user".into(),
        content: "Hi".into(),
        ..Default::default()
    }];
    let load = LoadRequest {
        name: "mine".into(),
        client_label: String::new(),
    };
    let mut outcomes = Vec::new();
    macro_rules! row {
        ($path:literal, $names_data:literal, $call:expr) => {
            outcomes.push(($path.to_owned(), $names_data, $call.await.map(drop)))
        };
    }
    macro_rules! of_session {
        ($($message:ident)::+ $(, $field:ident: $value:expr)*) => {{
            let mut message = $($message)::+::default();
            message.session_id = id.into();
            $(message.$field = $value;)*
            message
        }};
    }
    async fn to_end<T>(
        call: impl Future<Output = Result<tonic::Response<tonic::Streaming<T>>, Status>>,
    ) -> Result<(), Status> {
        let mut stream = call.await?.into_inner();
        while stream.message().await?.is_some() {}
        Ok(())
    }

    row!(
        "SessionService/GetModel",
        false,
        sessions.get_model(GetModelRequest {})
    );
    row!(
        "SessionService/Tokenize",
        false,
        sessions.tokenize(TokenizeRequest { text: "a".into() })
    );
    row!(
        "SessionService/Detokenize",
        false,
        sessions.detokenize(DetokenizeRequest { token_ids: vec![5] })
    );
    row!(
        "SessionService/Create",
        false,
        sessions.create(CreateRequest::default())
    );
    row!(
        "SessionService/Append",
        true,
        sessions.append(of_session!(AppendRequest, input: input.clone()))
    );
    row!(
        "SessionService/Complete",
        true,
        to_end(sessions.complete(of_session!(CompleteRequest, sampling: sampling.clone())))
    );
    row!(
        "SessionService/Chat",
        true,
        to_end(sessions.chat(
            of_session!(ChatRequest, messages: messages.clone(), sampling: sampling.clone())
        ))
    );
    row!(
        "SessionService/GetHistory",
        true,
        sessions.get_history(of_session!(GetHistoryRequest))
    );
    row!(
        "SessionService/Fork",
        true,
        sessions.fork(of_session!(ForkRequest))
    );
    row!(
        "SessionService/Rewind",
        true,
        sessions.rewind(of_session!(RewindRequest, length: 3))
    );
    row!(
        "SessionService/Save",
        true,
        sessions.save(of_session!(SaveRequest, name: "mine".into()))
    );
    row!("SessionService/Load", true, sessions.load(load.clone()));
    row!(
        "ConversationService/Create",
        false,
        conversations.create(CreateConversationRequest::default())
    );
    row!(
        "ConversationService/GetSetup",
        true,
        conversations.get_setup(of_session!(ConversationRequest))
    );
    row!(
        "ConversationService/SetSystem",
        true,
        conversations.set_system(of_session!(SetSystemRequest))
    );
    row!(
        "ConversationService/SetTools",
        true,
        conversations.set_tools(of_session!(SetToolsRequest))
    );
    row!(
        "ConversationService/SetOverflow",
        true,
        conversations.set_overflow(of_session!(SetOverflowRequest, overflow: "truncate".into()))
    );
    let messages = vec![ContentMessage {
        role: "user".into(),
        content: SECRET.into(),
        ..Default::default()
    }];
    row!(
        "ConversationService/Chat",
        true,
        to_end(conversations.chat(
            of_session!(ContentChatRequest, messages: messages.clone(), sampling: sampling.clone())
        ))
    );
    row!(
        "ConversationService/GetMessages",
        true,
        conversations.get_messages(of_session!(ConversationRequest))
    );
    row!(
        "ConversationService/AddMessages",
        true,
        conversations.add_messages(of_session!(AddMessagesRequest, messages: messages))
    );
    row!(
        "ConversationService/Compact",
        true,
        conversations.compact(of_session!(ConversationRequest))
    );
    row!(
        "ConversationService/Undo",
        true,
        conversations.undo(of_session!(ConversationRequest))
    );
    row!(
        "ConversationService/Score",
        true,
        conversations.score(of_session!(ScoreRequest, input: input))
    );
    row!(
        "ConversationService/LoadMigrating",
        true,
        conversations.load_migrating(load)
    );
    row!(
        "SessionService/DeleteSnapshot",
        true,
        sessions.delete_snapshot(DeleteSnapshotRequest {
            name: "mine".into()
        })
    );
    row!(
        "RuntimeService/CreateSession",
        false,
        runtime.create_session(kakeya::CreateSessionRequest::default())
    );
    row!(
        "RuntimeService/AppendTokens",
        true,
        runtime.append_tokens(of_session!(kakeya::AppendTokensRequest, token_ids: vec![5]))
    );
    row!(
        "RuntimeService/Generate",
        true,
        to_end(runtime.generate(of_session!(kakeya::GenerateRequest, max_tokens: 1)))
    );
    row!(
        "RuntimeService/GetSessionInfo",
        true,
        runtime.get_session_info(of_session!(kakeya::GetSessionInfoRequest))
    );
    row!(
        "RuntimeService/CloseSession",
        true,
        runtime.close_session(of_session!(kakeya::CloseSessionRequest))
    );
    outcomes
}

#[tokio::test]
async fn no_rpc_finds_another_tenants_data() {
    let server = Tenanted::start("", &[]);
    let id = server
        .grpc("a")
        .open(tokens(1, 40), Vec::new())
        .await
        .unwrap();
    let save = SaveRequest {
        session_id: id.clone(),
        name: "mine".into(),
        without_kv: false,
    };
    server.grpc("a").sessions.save(save).await.unwrap();

    let mut untested = declared_rpcs();
    for (path, names_data, outcome) in call_client_rpcs(&server, "b", &id).await {
        assert_eq!(
            outcome.err().map(|status| status.code()),
            names_data.then_some(Code::NotFound),
            "{path}"
        );
        untested.retain(|declared| !declared.ends_with(&format!(".{path}")));
    }
    for (path, _, outcome) in call_client_rpcs(&server, "a", &id).await {
        assert!(outcome.is_ok(), "{path}: {outcome:?}");
    }

    // What is left must be an admin's call, which no tenant's key opens.
    for path in untested {
        let mut client =
            tonic::client::Grpc::new(connect(&server.served.grpc, Some("b-key")).unwrap());
        client.ready().await.unwrap();
        let call = client.unary(
            tonic::Request::new(Nothing {}),
            path.parse().unwrap(),
            tonic_prost::ProstCodec::<_, Nothing>::default(),
        );
        assert_eq!(
            call.await.err().map(|status| status.code()),
            Some(Code::Unauthenticated),
            "{path} has no row"
        );
    }
}

#[tokio::test]
async fn an_erased_tenant_leaves_nothing_behind_and_others_lose_nothing() {
    let mut server = Tenanted::start("", &[]);
    let mut responses = Vec::new();
    for (tenant, text) in [("a", SECRET), ("b", "Nothing much")] {
        let body = json!({ "input": text, "max_output_tokens": 2 });
        responses.push(format!(
            "/v1/responses/{}",
            server.ok(tenant, "/v1/responses", body).await["id"]
                .as_str()
                .unwrap()
        ));
        server
            .ok(tenant, "/v1/conversations", json!({ "items": text }))
            .await;
        let mut sessions = server.grpc(tenant).sessions;
        let opened = sessions
            .create(CreateRequest {
                system: Some(text.into()),
                ..Default::default()
            })
            .await;
        let session_id = opened.unwrap().into_inner().session_id;
        sessions
            .save(SaveRequest {
                session_id,
                name: "same".into(),
                without_kv: false,
            })
            .await
            .unwrap();
    }
    let stored = server.tenant("b")["stored_bytes"].clone();
    let backup = server.folder.path().join("backup");
    actorlm::StateReader::open(server.folder.path().join("state"))
        .unwrap()
        .backup(&backup)
        .unwrap();
    assert!(backup.join("snapshots/a/same.session").exists());

    assert_eq!(server.admin("erase-tenant a")["generated_tokens"], 2);
    let grep = std::process::Command::new("grep")
        .args(["-rl", "the vault"])
        .arg(server.folder.path().join("state"))
        .output();
    assert_eq!(String::from_utf8(grep.unwrap().stdout).unwrap(), "");
    server.kill_and_restart();
    let erased = server.tenant("a");
    assert_eq!(
        [
            &erased["sessions"],
            &erased["stored_bytes"],
            &erased["usage"]["prompt_tokens"]
        ],
        [0, 0, 0]
    );
    assert_eq!(server.tenant("b")["stored_bytes"], stored);
    for (tenant, path, status) in [("a", &responses[0], 404), ("b", &responses[1], 200)] {
        assert_eq!(
            answer(server.request(tenant, Method::GET, path)).await.0,
            status
        );
    }
    assert_eq!(
        server.admin("snapshots --tenant b")["snapshots"][0]["name"],
        "same"
    );
}
