//! Conversations that outgrow the context.

use actorlm::{
    Device, Error, Message, Overflow, Role, Runtime, Session, SessionOptions, ToolCall, Turn,
};

use crate::fixtures::{TINY, builder, greedy, smollm2};

async fn short_context(model: &str, tokens: usize) -> Runtime {
    builder(model, Device::Cpu)
        .max_context(tokens)
        .start()
        .await
        .unwrap()
}

fn options(policy: Overflow) -> SessionOptions {
    SessionOptions::default().system("RULES").overflow(policy)
}

async fn shown(runtime: &Runtime, session: &Session) -> String {
    runtime
        .detokenize(&session.history().await.unwrap())
        .unwrap()
}

#[tokio::test]
async fn truncation_depends_on_the_conversation_alone_and_keeps_the_transcript() {
    let runtime = short_context(TINY, 512).await;
    let kept = runtime
        .spawn_with(options(Overflow::Truncate))
        .await
        .unwrap();
    let refusing = runtime.spawn_with(options(Overflow::Error)).await.unwrap();
    let mut has_refused = false;
    for turn in 0..60 {
        let question = Message::user(format!("Q{turn}."));
        let resent = [&kept.messages()[1..], std::slice::from_ref(&question)].concat();
        let reply = kept
            .chat(question.clone(), greedy(2))
            .await
            .unwrap()
            .finish()
            .await
            .unwrap();
        let fresh = runtime.spawn().await.unwrap();
        let again = fresh.chat(Turn::whole(options(Overflow::Truncate), resent), greedy(2));
        assert_eq!(again.await.unwrap().finish().await.unwrap(), reply);
        match refusing.chat(question, greedy(2)).await {
            Ok(reply) => drop(reply.finish().await.unwrap()),
            Err(failure) => has_refused = matches!(failure, Error::ContextOverflow { .. }),
        }
    }
    let text = shown(&runtime, &kept).await;
    assert!(
        has_refused && text.contains("RULES") && text.contains("Q57.") && !text.contains("Q1."),
        "{text}"
    );
    assert_eq!(kept.messages().len(), 121);

    let too_long = kept.chat("word ".repeat(600), greedy(2)).await;
    assert!(matches!(too_long, Err(Error::ContextOverflow { .. })));
    assert_eq!(kept.messages().len(), 121);
}

#[tokio::test]
async fn one_long_tool_loop_keeps_its_task_and_each_result_its_call() {
    let runtime = short_context(TINY, 512).await;
    let mut messages = vec![Message::user("TASK")];
    for step in 0..40 {
        let call = ToolCall::new(format!("c{step}"), format!("f{step}_"), Default::default());
        let mut calling = Message::assistant("");
        calling.tool_calls.push(call.clone());
        messages.extend([calling, Message::tool_result(&call, format!("R{step}."))]);
        let turn = Turn::whole(options(Overflow::Truncate), messages.clone());
        let prompt = runtime.tokenize_chat(turn).await.unwrap();
        let text = runtime.detokenize(&prompt).unwrap();
        assert!(
            prompt.len() <= 448 && text.contains("TASK") && text.contains(&format!("R{step}.")),
            "{text}"
        );
        for earlier in 0..step {
            assert_eq!(
                text.contains(&format!("\"f{earlier}_\"")),
                text.contains(&format!("R{earlier}.")),
                "{text}"
            );
        }
    }
}

#[tokio::test]
async fn compaction_shows_a_summary_which_snapshots_keep() {
    let runtime = short_context(TINY, 512).await;
    let session = runtime
        .spawn_with(options(Overflow::Compact))
        .await
        .unwrap();
    for turn in 0..40 {
        session
            .chat(format!("Q{turn}."), greedy(2))
            .await
            .unwrap()
            .finish()
            .await
            .unwrap();
    }
    let text = shown(&runtime, &session).await;
    assert!(
        text.contains("RULES") && text.contains("Summary of the") && !text.contains("Q1."),
        "{text}"
    );
    assert_eq!(session.messages().len(), 81);

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("compacted");
    session.save_without_kv(&path).await.unwrap();
    let loaded = runtime.load(&path).await.unwrap();
    for _ in 0..15 {
        let next = async |session: &Session| {
            session
                .chat("On.", greedy(2))
                .await
                .unwrap()
                .finish()
                .await
                .unwrap()
        };
        assert_eq!(next(&loaded).await, next(&session).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_summary_by_smollm2_carries_a_fact_past_the_cut() {
    let runtime = short_context(&smollm2(), 1024).await;
    let session = runtime.spawn().await.unwrap();
    session
        .chat("My dog is called Biscuit, and he is a beagle.", greedy(12))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    let compaction = session.compact().await.unwrap();
    assert!(
        compaction.messages == 2 && compaction.summary.contains("Biscuit"),
        "{compaction:?}"
    );
    session
        .chat("What is my dog called?", greedy(1))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    let text = shown(&runtime, &session).await;
    assert!(
        text.contains(&compaction.summary) && text.matches("user").count() == 2,
        "{text}"
    );
    assert_eq!(session.messages()[0].role, Role::User);
}

#[tokio::test]
async fn the_writer_of_a_summary_sees_the_ends_of_a_message_that_is_too_long() {
    let runtime = short_context(TINY, 2048).await;
    let read = async |content: String| {
        let session = runtime
            .spawn_with(options(Overflow::Truncate))
            .await
            .unwrap();
        session.add_messages(content).await.unwrap();
        session.compact().await.unwrap().prompt_tokens
    };
    let short = read("é".into()).await;
    assert!(read("é ".repeat(5000)).await > short + 500);
}

#[tokio::test]
async fn a_context_too_short_for_a_summary_is_truncated() {
    let runtime = short_context(TINY, 96).await;
    let session = runtime
        .spawn_with(options(Overflow::Compact))
        .await
        .unwrap();
    for turn in 0..10 {
        session
            .chat(format!("Q{turn}."), greedy(2))
            .await
            .unwrap()
            .finish()
            .await
            .unwrap();
    }
    let text = shown(&runtime, &session).await;
    assert!(text.contains("Q9.") && !text.contains("Q0."), "{text}");
}
