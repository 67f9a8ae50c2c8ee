//! Forks and shared prefixes.

use actorlm::{Error, Runtime};
use serde_json::{Value, json};

use crate::{all, prompt, prompted, quantile_ms, timed, turn};

pub async fn fork(runtime: &Runtime) -> Result<Value, Error> {
    const FORKS: usize = 200;
    let trunk = prompted(runtime, 1, 2048).await?.remove(0);
    // From a task, as a server would call it.
    let forking = async move {
        let mut forks = Vec::new();
        for _ in 0..FORKS {
            forks.push(timed(trunk.fork()).await?);
        }
        Ok((forks, trunk))
    };
    let (forks, _trunk) = all([forking].into_iter()).await?.remove(0);
    let (forks, mut times): (Vec<_>, Vec<_>) = forks.into_iter().unzip();
    let before = runtime.admin().stats().await?;
    all((0..)
        .zip(&forks)
        .map(|(token, fork)| turn(fork.clone(), vec![token], 1)))
    .await?;
    let after = runtime.admin().stats().await?;
    Ok(json!({
        "fork_us_median": quantile_ms(&mut times, 0.5) * 1e3,
        "fork_us_p99": quantile_ms(&mut times, 0.99) * 1e3,
        "pages_copied_by_forking": before.copied_pages,
        "pages_copied_by_each_first_write": after.copied_pages as f64 / FORKS as f64,
    }))
}

pub async fn prefix(runtime: &Runtime) -> Result<Value, Error> {
    const SESSIONS: usize = 256;
    const OWN_TOKENS: usize = 16;
    let system = prompt(runtime, 0, 2000);
    let mut sessions = Vec::new();
    for _ in 0..SESSIONS {
        sessions.push(runtime.spawn().await?);
    }
    let turns = (1..).zip(&sessions).map(|(seed, session)| {
        turn(
            session.clone(),
            [&system[..], &prompt(runtime, seed, OWN_TOKENS)].concat(),
            1,
        )
    });
    let (_, time) = timed(all(turns)).await?;
    let stats = runtime.admin().stats().await?;
    let one = sessions[0].info().await?;
    let token_bytes = one.kv_bytes / one.cached_tokens as u64;
    Ok(json!({
        "sessions": SESSIONS,
        "own_tokens": SESSIONS * OWN_TOKENS,
        "prefix_tokens": system.len(),
        "computed_tokens": stats.computed_tokens,
        "stored_tokens": stats.kv_bytes / token_bytes,
        "all_first_tokens_ms": time.as_secs_f64() * 1e3,
    }))
}
