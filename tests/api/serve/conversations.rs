//! `actorlm.v1.ConversationService`.

use actorlm::serve::connect;
use actorlm::serve::proto::actorlm::conversation_service_client::ConversationServiceClient;
use actorlm::serve::proto::actorlm::output::Payload;
use actorlm::serve::proto::actorlm::*;
use actorlm::{Device, Runtime};
use tonic::{Code, Status};

use super::{Client, serve};
use crate::fixtures::{TINY, builder, complete, greedy, tiny};

type Conversations = ConversationServiceClient<actorlm::serve::Connection>;

async fn clients(
    runtime: &Runtime,
    change: impl FnOnce(&mut actorlm::serve::Settings),
) -> (Client, Conversations) {
    let (_, address) = serve(runtime, change).await;
    (
        Client::new(&address, None),
        Conversations::new(connect(&address, None).unwrap()),
    )
}

async fn create(conversations: &mut Conversations, overflow: &str) -> Result<String, Status> {
    let mut request = CreateConversationRequest::default();
    request.overflow = Some(overflow.into());
    Ok(conversations.create(request).await?.into_inner().session_id)
}

fn user(content: &str) -> Vec<ChatMessage> {
    vec![ChatMessage {
        role: "user".into(),
        content: content.into(),
        ..Default::default()
    }]
}

/// Returns the length of the prompt.
async fn chat(client: &mut Client, session_id: &str, content: &str) -> Result<u64, Status> {
    let sampling = Some(Sampling {
        max_tokens: Some(3),
        ..Default::default()
    });
    let request = ChatRequest {
        session_id: session_id.into(),
        messages: user(content),
        sampling,
    };
    let mut stream = client.sessions.chat(request).await?.into_inner();
    loop {
        if let Some(Payload::Done(done)) = stream.message().await?.unwrap().payload {
            return Ok(done.prompt_tokens);
        }
    }
}

#[tokio::test]
async fn a_conversation_is_edited_and_a_bad_edit_changes_nothing() {
    let (_, mut conversations) = clients(&tiny().await, |_| {}).await;
    assert_eq!(
        create(&mut conversations, "drop").await.unwrap_err().code(),
        Code::InvalidArgument
    );
    let session_id = create(&mut conversations, "compact").await.unwrap();
    let named = || ConversationRequest {
        session_id: session_id.clone(),
    };
    let with_tool = |name: &str| SetToolsRequest {
        session_id: session_id.clone(),
        tools: vec![Tool {
            name: name.into(),
            parameters_json: Some(r#"{"type":"object"}"#.into()),
            ..Default::default()
        }],
    };
    let system = Some("Be brief.".to_string());
    conversations
        .set_system(SetSystemRequest {
            session_id: session_id.clone(),
            system: system.clone(),
        })
        .await
        .unwrap();
    conversations.set_tools(with_tool("clock")).await.unwrap();
    assert_eq!(
        conversations
            .set_tools(with_tool("no spaces"))
            .await
            .unwrap_err()
            .code(),
        Code::InvalidArgument
    );
    let setup = conversations.get_setup(named()).await.unwrap().into_inner();
    assert_eq!(
        (setup.system, setup.tools, &*setup.overflow),
        (system, with_tool("clock").tools, "compact")
    );

    let hello = vec![ContentMessage {
        role: "user".into(),
        content: "Hello".into(),
        ..Default::default()
    }];
    conversations
        .add_messages(AddMessagesRequest {
            session_id: session_id.clone(),
            messages: hello.clone(),
        })
        .await
        .unwrap();
    for undone in [hello, Vec::new()] {
        assert_eq!(
            conversations
                .undo(named())
                .await
                .unwrap()
                .into_inner()
                .messages,
            undone
        );
    }
    let unknown = ConversationRequest {
        session_id: "http:key".into(),
    };
    assert_eq!(
        conversations.undo(unknown).await.unwrap_err().code(),
        Code::NotFound
    );
}

#[tokio::test]
async fn a_full_conversation_goes_on_once_its_policy_allows_it() {
    let runtime = builder(TINY, Device::Cpu)
        .max_context(512)
        .start()
        .await
        .unwrap();
    let (mut client, mut conversations) = clients(&runtime, |_| {}).await;
    let session_id = create(&mut conversations, "error").await.unwrap();
    let turn = "The keeper counted the ships that passed the light.";
    let mut longest = 0;
    let refusal = loop {
        match chat(&mut client, &session_id, turn).await {
            Ok(prompt_tokens) => longest = prompt_tokens,
            Err(refusal) => break refusal,
        }
    };
    assert!(
        refusal.message().contains("maximum context length"),
        "{refusal}"
    );
    conversations
        .set_overflow(SetOverflowRequest {
            session_id: session_id.clone(),
            overflow: "truncate".into(),
        })
        .await
        .unwrap();
    assert!(chat(&mut client, &session_id, turn).await.unwrap() < longest);
    let compaction = conversations
        .compact(ConversationRequest { session_id })
        .await
        .unwrap()
        .into_inner();
    assert!(
        compaction.messages > 0 && compaction.generated_tokens > 0,
        "{compaction:?}"
    );
}

#[tokio::test]
async fn scores_have_the_bits_of_generation() {
    let runtime = tiny().await;
    let (_, mut conversations) = clients(&runtime, |_| {}).await;
    let generated = complete(&runtime, [5], greedy(20)).await;
    let request = ScoreRequest {
        session_id: create(&mut conversations, "error").await.unwrap(),
        input: Some(Input {
            text: String::new(),
            token_ids: [vec![5], generated.tokens()].concat(),
        }),
        top_logprobs: 2,
    };
    let scores = conversations
        .score(request)
        .await
        .unwrap()
        .into_inner()
        .tokens;
    assert_eq!((scores.len(), scores[0].logprob), (21, None));
    for (score, piece) in scores[1..].iter().zip(&generated.pieces) {
        assert_eq!(
            (score.logprob, score.logits_digest, score.top_logprobs.len()),
            (Some(piece.logprob), piece.logits_digest, 2)
        );
    }
}

#[tokio::test]
async fn a_snapshot_of_another_model_loads_only_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let other = builder("tests/fixtures/tiny-f16", Device::Cpu)
        .start()
        .await
        .unwrap();
    let session = other.spawn().await.unwrap();
    session
        .chat("Hello", greedy(3))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    session
        .save(folder.path().join("old.session"))
        .await
        .unwrap();
    let (mut client, mut conversations) = clients(&tiny().await, |settings| {
        settings.snapshot_dir = Some(folder.path().into())
    })
    .await;
    let request = LoadRequest {
        name: "old".into(),
        ..Default::default()
    };
    assert_eq!(
        client
            .sessions
            .load(request.clone())
            .await
            .unwrap_err()
            .code(),
        Code::FailedPrecondition
    );
    let session_id = conversations
        .load_migrating(request)
        .await
        .unwrap()
        .into_inner()
        .session_id;
    let history = client
        .sessions
        .get_history(GetHistoryRequest { session_id })
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        (history.messages.len(), &history.messages[..1]),
        (2, &user("Hello")[..])
    );
}
