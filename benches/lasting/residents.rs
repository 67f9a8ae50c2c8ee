//! How many long sessions one KV budget holds while all of them decode.

use actorlm::{Error, Runtime};
use serde_json::{Value, json};

use crate::{all, greedy, prompted};

const PROMPT: usize = 2240;
const REPLY: usize = 64;

pub async fn count(runtime: &Runtime) -> Result<Value, Error> {
    let admin = runtime.admin();
    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let first = prompted(runtime, 1, PROMPT).await?.remove(0);
    let path = folder.path().join("session");
    first.save(&path).await?;
    first.generate(greedy(REPLY)).await?.finish().await?;
    let peak = first.info().await?.kv_peak_bytes;
    first.close().await?;

    // Loaded sessions share no page.
    let mut sessions = Vec::new();
    for _ in 0..admin.stats().await?.kv_budget_bytes / peak {
        sessions.push(runtime.load(&path).await?);
    }
    admin.pause_all().await?;
    let before = admin.stats().await?;
    let mut replies = Vec::new();
    for session in &sessions {
        replies.push(session.generate(greedy(REPLY)).await?);
    }
    admin.resume_all().await?;
    all(replies.into_iter().map(|reply| reply.finish())).await?;
    let after = admin.stats().await?;
    Ok(json!({
        "peak_bytes_per_session": peak,
        "sessions": sessions.len(),
        "steps": after.steps - before.steps,
        "recomputed_tokens": after.computed_tokens - before.computed_tokens - (sessions.len() * REPLY) as u64,
        "wakes": after.wakes,
    }))
}
