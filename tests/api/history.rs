//! What sessions hold beside their KV: its budget, and where its turns end.

use actorlm::{Device, Error, Runtime, SessionOptions};
use serde_json::json;

use crate::fixtures::{Altered, TINY, builder, greedy, start, tiny, until};

const PROMPT_BYTES: u64 = 60_000;

fn large() -> SessionOptions {
    let half = "x".repeat(PROMPT_BYTES as usize / 2);
    SessionOptions::default()
        .system(&half)
        .template_argument("notes", half)
}

async fn history_bytes(runtime: &Runtime) -> u64 {
    runtime.admin().stats().await.unwrap().history_bytes
}

#[tokio::test]
async fn a_conversation_is_counted_once_for_all_forks_and_until_the_last_is_closed() {
    let runtime = tiny().await;
    let trunk = runtime.spawn_with(large()).await.unwrap();
    let alone = history_bytes(&runtime).await;
    let mut forks = Vec::new();
    for _ in 0..50 {
        forks.push(trunk.fork().await.unwrap());
    }
    assert!(alone > PROMPT_BYTES && history_bytes(&runtime).await < alone + 50 * 100);
    trunk.close().await.unwrap();
    drop(trunk);
    assert!(history_bytes(&runtime).await > PROMPT_BYTES);
    drop(forks);
    until(&runtime, |stats| stats.history_bytes == 0).await;
}

#[tokio::test]
async fn past_the_budget_a_cache_entry_gives_way_and_then_sessions_are_refused() {
    let settings = builder(TINY, Device::Cpu).history_budget(PROMPT_BYTES * 5 / 2);
    let runtime = settings.start().await.unwrap();
    let cached = runtime.spawn_with(large().label("cached").evictable(true));
    cached.await.unwrap().append([5]).await.unwrap();
    for label in ["a", "b"] {
        runtime.spawn_with(large().label(label)).await.unwrap();
    }
    assert!(matches!(
        runtime.session("cached").await,
        Err(Error::UnknownSession(_))
    ));
    assert!(matches!(
        runtime.spawn_with(large()).await,
        Err(Error::HistoryBudget { .. })
    ));
    runtime
        .session("a")
        .await
        .unwrap()
        .append([5])
        .await
        .unwrap();
}

#[tokio::test]
async fn a_rewind_drops_only_the_last_turn_when_the_template_has_shortened_earlier_ones() {
    // Like templates that drop earlier reasoning, this shows a message whole only while it is the last.
    let template = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
        {{ message.content if loop.last else message.content[:20] }}<|im_end|>\n\
        {% endfor %}<|im_start|>assistant\n";
    let model = Altered::of(TINY).set(
        "tokenizer_config.json",
        json!({ "chat_template": template }),
    );
    let session = start(&model, Device::Cpu).await.spawn().await.unwrap();
    let mut ends = Vec::new();
    for len in [980, 250] {
        let reply = session.chat("9".repeat(len), greedy(3)).await.unwrap();
        reply.finish().await.unwrap();
        ends.push(session.history().await.unwrap().len());
    }
    assert!(ends[1] < ends[0] / 2);
    session.rewind(ends[1] - 1).await.unwrap();
    assert_eq!(session.messages().len(), 2);
}
