//! Images over HTTP and gRPC.

use actorlm::serve::connect;
use actorlm::serve::proto::actorlm::content_part::Content;
use actorlm::serve::proto::actorlm::conversation_service_client::ConversationServiceClient;
use actorlm::serve::proto::actorlm::output::Payload;
use actorlm::serve::proto::actorlm::*;
use actorlm::{Device, Runtime};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::http::{CHAT, answer, ask, post};
use super::serve;
use crate::fixtures::{start, tiny, until_quiet};
use crate::images::{IDEFICS3, look, picture, showing};

const ROUTES: [&str; 3] = [CHAT, "v1/responses", "v1/messages"];

fn base64(name: &str) -> String {
    BASE64_STANDARD.encode(picture(name).bytes())
}

/// An image and a question, in a route's spelling. The media type is wrong.
fn content(route: &str, data: &str) -> Value {
    let url = format!("data:image/jpeg;base64,{data}");
    let (image, text_type) = match route {
        CHAT => (
            json!({ "type": "image_url", "image_url": { "url": url, "detail": "high" } }),
            "text",
        ),
        "v1/responses" => (
            json!({ "type": "input_image", "image_url": url }),
            "input_text",
        ),
        _ => (
            json!({ "type": "image", "source": { "type": "base64", "media_type": "image/jpeg", "data": data } }),
            "text",
        ),
    };
    json!([image, { "type": text_type, "text": "What is this?" }])
}

fn request(route: &str, messages: Value) -> Value {
    match route {
        "v1/responses" => json!({ "input": messages, "max_output_tokens": 16, "temperature": 0 }),
        _ => json!({ "messages": messages, "max_tokens": 16, "temperature": 0 }),
    }
}

/// The reply's text, or the status and message of a refusal.
async fn send(address: &str, route: &str, body: Value) -> Result<String, (u16, String)> {
    let (status, reply) = answer(post(address, route).json(&body)).await;
    let places = [
        "/choices/0/message/content",
        "/output/0/content/0/text",
        "/content/0/text",
    ];
    match places
        .iter()
        .find_map(|place| reply.pointer(place)?.as_str())
    {
        Some(text) => Ok(text.into()),
        None => Err((status, reply["error"]["message"].to_string())),
    }
}

async fn seeing() -> (Runtime, String, String) {
    let runtime = start(IDEFICS3, Device::Cpu).await;
    let (http, grpc) = serve(&runtime, |_| ()).await;
    (runtime, http, grpc)
}

#[tokio::test]
async fn every_dialect_gives_the_librarys_answer_and_encodes_an_image_once() {
    let (runtime, address, _) = seeing().await;
    let session = runtime.spawn().await.unwrap();
    let reply = session.chat(
        showing("wide.png"),
        actorlm::Sampling::greedy().max_tokens(16),
    );
    let expected = reply.await.unwrap().finish().await.unwrap().text;
    for route in ROUTES {
        let body = request(
            route,
            json!([{ "role": "user", "content": content(route, &base64("wide.png")) }]),
        );
        assert_eq!(
            send(&address, route, body).await.as_ref(),
            Ok(&expected),
            "{route}"
        );
    }
    assert_eq!(until_quiet(&runtime).await.encoded_images, 1);
}

#[tokio::test]
async fn a_tools_result_may_have_an_image_in_every_dialect() {
    let (_runtime, address, _) = seeing().await;
    let question = json!({ "role": "user", "content": "Take a screenshot." });
    let mut texts = Vec::new();
    for name in ["numbers/17.png", "numbers/264.png"] {
        for route in ROUTES {
            let result = content(route, &base64(name));
            let messages = match route {
                CHAT => json!([
                    question,
                    { "role": "assistant", "tool_calls": [{ "id": "a", "type": "function", "function": { "name": "shoot", "arguments": "{}" } }] },
                    { "role": "tool", "tool_call_id": "a", "content": result },
                ]),
                "v1/responses" => json!([
                    question,
                    { "type": "function_call", "call_id": "a", "name": "shoot", "arguments": "{}" },
                    { "type": "function_call_output", "call_id": "a", "output": result },
                ]),
                _ => json!([
                    question,
                    { "role": "assistant", "content": [{ "type": "tool_use", "id": "a", "name": "shoot", "input": {} }] },
                    { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "content": result }] },
                ]),
            };
            texts.push(
                send(&address, route, request(route, messages))
                    .await
                    .unwrap(),
            );
        }
    }
    texts.dedup();
    assert_eq!(texts.len(), 2, "{texts:?}");
}

#[tokio::test]
async fn a_chain_of_responses_keeps_its_image() {
    let (runtime, address, _) = seeing().await;
    let route = "v1/responses";
    let shown = json!({ "role": "user", "content": content(route, &base64("tall.png")) });
    let (_, first) = answer(post(&address, route).json(&request(route, json!([shown])))).await;
    let question = json!({ "role": "user", "content": "Go on." });
    let mut chained = request(route, json!([question]));
    chained["previous_response_id"] = first["id"].clone();
    let whole = request(route, json!([shown, first["output"][0], question]));
    assert_eq!(
        send(&address, route, chained).await.unwrap(),
        send(&address, route, whole).await.unwrap()
    );
    assert_eq!(until_quiet(&runtime).await.encoded_images, 1);
}

#[tokio::test]
async fn a_url_is_never_fetched_and_other_bad_images_get_a_400_that_names_the_cause() {
    let (_runtime, address, _) = seeing().await;
    let (text_only, _) = serve(&tiny().await, |_| ()).await;
    let good = base64("wide.png");
    let mut damaged = picture("wide.png").bytes().to_vec();
    damaged[200..300].fill(7);
    for route in ROUTES {
        for (address, data, cause) in [
            (&address, &good[..400], "cut short"),
            (&address, "%%%", "base64"),
            (&address, &BASE64_STANDARD.encode(&damaged), "damaged"),
            (&text_only, &good, "reads only text"),
        ] {
            let body = request(
                route,
                json!([{ "role": "user", "content": content(route, data) }]),
            );
            let (status, message) = send(address, route, body).await.unwrap_err();
            assert!(
                status == 400 && message.contains(cause),
                "{route}: {status} {message}"
            );
        }
    }

    let bait = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    bait.set_nonblocking(true).unwrap();
    for url in [
        format!("http://{}/a.png", bait.local_addr().unwrap()),
        "tests/fixtures/images/wide.png".into(),
    ] {
        let body = ask(
            json!({ "messages": [{ "role": "user", "content": [{ "type": "image_url", "image_url": { "url": url } }] }] }),
        );
        let (status, message) = send(&address, CHAT, body).await.unwrap_err();
        assert!(
            status == 400 && message.contains("never fetched"),
            "{message}"
        );
    }
    assert!(bait.accept().is_err());
}

#[tokio::test]
async fn grpc_takes_an_image_and_gives_it_back() {
    let (runtime, _, address) = seeing().await;
    let mut client = ConversationServiceClient::new(connect(&address, None).unwrap());
    let session_id = client
        .create(CreateConversationRequest::default())
        .await
        .unwrap()
        .into_inner()
        .session_id;
    let parts = [
        Content::Image(picture("wide.png").bytes().into()),
        Content::Text("What is this?".into()),
    ];
    let message = ContentMessage {
        role: "user".into(),
        parts: parts
            .map(|content| ContentPart {
                content: Some(content),
            })
            .into(),
        ..Default::default()
    };
    let sampling = Sampling {
        max_tokens: Some(8),
        temperature: Some(0.0),
        ignore_eos: true,
        ..Default::default()
    };
    let request = ContentChatRequest {
        session_id: session_id.clone(),
        messages: vec![message.clone()],
        sampling: Some(sampling),
    };
    let mut stream = client.chat(request).await.unwrap().into_inner();
    let mut digests = Vec::new();
    while let Some(output) = stream.message().await.unwrap() {
        if let Some(Payload::Piece(piece)) = output.payload {
            digests.push(piece.logits_digest);
        }
    }
    let expected = look(&runtime, showing("wide.png")).await;
    assert_eq!(
        digests,
        Vec::from_iter(expected.iter().map(|piece| piece.logits_digest))
    );
    let kept = client
        .get_messages(ConversationRequest { session_id })
        .await
        .unwrap();
    assert_eq!(kept.into_inner().messages[0], message);
}
