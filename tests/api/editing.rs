//! Changing a conversation, ending a turn early, and typed replies and tools.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use actorlm::{
    Completion, Error, Message, Role, Sampling, Session, SessionOptions, Tool, ToolChoice, Toolbox,
};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::fixtures::{greedy, tiny, tokens};

async fn say(session: &Session, text: &str) -> Completion {
    session
        .chat(text, greedy(6))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap()
}

#[tokio::test]
async fn an_edited_session_goes_on_as_one_that_was_made_so() {
    let runtime = tiny().await;
    let tool = Tool::new("time", "Tells it.", serde_json::Value::Null);
    let examples = vec![Message::user("2 + 2?"), Message::assistant("4")];
    let edited = runtime.spawn().await.unwrap();
    edited.add_messages(examples.clone()).await.unwrap();
    say(&edited, "A mistake.").await;
    edited.set_system(Some("Old.")).await.unwrap();
    edited.set_system(Some("New.")).await.unwrap();
    edited.set_tools(vec![tool.clone()]).await.unwrap();
    assert_eq!(edited.undo().await.unwrap()[0].content, "A mistake.");
    assert_eq!(
        (edited.system(), edited.tools()),
        (Some("New.".into()), vec![tool.clone()])
    );

    let made = runtime
        .spawn_with(SessionOptions::default().system("New.").tool(tool.clone()))
        .await
        .unwrap();
    let turn = [examples, vec![Message::user("3 + 3?")]].concat();
    let expected = made
        .chat(turn, greedy(6))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    assert_eq!(say(&edited, "3 + 3?").await, expected);

    let before = edited.history().await.unwrap();
    say(&edited, "More.").await;
    edited.undo().await.unwrap();
    assert_eq!(edited.messages(), made.messages());
    assert!(edited.history().await.unwrap().len().abs_diff(before.len()) < 20);
    assert!(edited.set_tools(vec![tool.clone(), tool]).await.is_err());
    edited.clear().await.unwrap();
    assert_eq!(edited.messages(), [Message::system("New.")]);
    assert!(edited.undo().await.unwrap().is_empty() && edited.history().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_timeout_leaves_no_half_turn() {
    let runtime = tiny().await;
    let session = runtime.spawn().await.unwrap();
    say(&session, "First.").await;
    let before = (session.messages(), session.history().await.unwrap());
    runtime
        .admin()
        .set_token_rate(session.id(), Some(50.0))
        .await
        .unwrap();
    for timeout in [Duration::ZERO, Duration::from_millis(200)] {
        let turn = async {
            session
                .chat("Second.", greedy(1000).timeout(timeout))
                .await?
                .finish()
                .await
        };
        assert!(matches!(turn.await, Err(Error::TimedOut)));
        assert_eq!(
            (session.messages(), session.history().await.unwrap()),
            before
        );
    }
    let patient = session
        .chat("Third.", greedy(2).timeout(Duration::MAX))
        .await
        .unwrap();
    assert_eq!(patient.finish().await.unwrap().pieces.len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_an_awaited_cancel_the_session_is_free() {
    let runtime = tiny().await;
    let session = runtime.spawn().await.unwrap();
    runtime.admin().pause(session.id()).await.unwrap();
    for round in 0..30 {
        let reply = session
            .complete(tokens(round, 3), greedy(100))
            .await
            .unwrap();
        let reader = tokio::spawn(reply.finish());
        if round % 2 == 0 {
            reader.abort();
        }
        session.cancel().await.unwrap();
        session.rewind(0).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_ask_for_one_label_at_once_get_one_session() {
    let runtime = tiny().await;
    let ask = || runtime.session_or_spawn("scout", SessionOptions::default().system("Hi."));
    let (first, second, third) = tokio::join!(ask(), ask(), ask());
    let ids = [first, second, third].map(|session| session.unwrap().id());
    assert_eq!(ids, [ask().await.unwrap().id(); 3]);
}

#[tokio::test]
async fn only_sessions_with_one_salt_share_a_prefix() {
    let runtime = tiny().await;
    let mut cached = Vec::new();
    for salt in [None, Some("a"), Some("b"), Some("a"), None] {
        let options = salt
            .into_iter()
            .fold(SessionOptions::default(), SessionOptions::cache_salt);
        let session = runtime
            .spawn_with(options)
            .await
            .unwrap()
            .fork()
            .await
            .unwrap();
        let mut reply = session.complete(tokens(1, 70), greedy(1)).await.unwrap();
        reply.next().await.unwrap().unwrap();
        cached.push(reply.cached_tokens());
    }
    assert_eq!(cached, [0, 0, 0, 64, 64]);
}

#[derive(Debug, Deserialize, JsonSchema)]
enum Size {
    Small,
    Large { by: u8 },
}

#[derive(Debug, Deserialize, JsonSchema)]
struct Order {
    size: Size,
    count: u8,
    gift: Option<bool>,
}

#[tokio::test]
async fn a_random_model_gives_typed_replies_and_typed_calls() {
    let runtime = tiny().await;
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let toolbox = Toolbox::default().tool("order", "Orders.", move |order: Order| {
        counter.fetch_add(1, Ordering::Relaxed);
        async move {
            match order.size {
                Size::Large { by } if by % 2 == 0 => Ok((by, order.count, order.gift)),
                Size::Small | Size::Large { .. } => Err("sold out"),
            }
        }
    });
    let mut results = Vec::new();
    for seed in 0..8 {
        let sampling = Sampling::with_temperature(2.0).seed(seed).max_tokens(400);
        let session = runtime.spawn().await.unwrap();
        session
            .chat_as::<Order>("Order.", sampling.clone())
            .await
            .unwrap();
        session.clear().await.unwrap();
        let forced = sampling.tool_choice(ToolChoice::Named("order".into()));
        session
            .chat_with_tools("Order.", &toolbox, forced)
            .await
            .unwrap();
        results.extend(
            session
                .messages()
                .into_iter()
                .filter(|message| message.role == Role::Tool)
                .map(|message| message.content),
        );
    }
    assert_eq!((calls.load(Ordering::Relaxed), results.len()), (8, 8));
    assert!(
        results.contains(&"Error: sold out".into())
            && results.iter().any(|result| result.starts_with('[')),
        "{results:?}"
    );

    let session = runtime.spawn().await.unwrap();
    let cut_short = session
        .chat_as::<Order>("Order.", Sampling::greedy().max_tokens(3))
        .await;
    assert!(cut_short.unwrap_err().to_string().contains("cut short"));
    let forced = Sampling::greedy().tool_choice(ToolChoice::Named("order".into()));
    let endless = session
        .chat_with_tools("Order.", &toolbox.max_rounds(0), forced)
        .await;
    assert!(matches!(endless, Err(Error::TooManyRounds { limit: 0 })));
}
