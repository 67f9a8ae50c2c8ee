//! Admin messages under load.

use std::time::{Duration, Instant};

use actorlm::{Error, Runtime, Session, SortBy};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::{prompted, quantile_ms, timed, turn};

const SESSIONS: usize = 256;
const PROMPT_TOKENS: usize = 128;

/// Takes turns of `tokens` for ever, with a `pause` after each.
async fn work(session: Session, tokens: usize, pause: Duration) -> Result<(), Error> {
    loop {
        turn(session.clone(), Vec::new(), tokens).await?;
        session.rewind(PROMPT_TOKENS).await?;
        sleep(pause).await;
    }
}

pub async fn stats(runtime: &Runtime) -> Result<Value, Error> {
    let sessions = prompted(runtime, SESSIONS, PROMPT_TOKENS).await?;
    let _load: JoinSet<_> = sessions
        .into_iter()
        .map(|session| work(session, 1500, Duration::ZERO))
        .collect();
    let mut times = Vec::new();
    let mut lists = Vec::new();
    while times.len() < 1000 {
        let (stats, time) = timed(runtime.admin().stats()).await?;
        times.extend((stats.running == SESSIONS).then_some(time));
        lists.push(
            timed(runtime.admin().list(SortBy::TokensPerSecond))
                .await?
                .1,
        );
        sleep(Duration::from_millis(1)).await;
    }
    Ok(json!({
        "stats_ms_median": quantile_ms(&mut times, 0.5),
        "stats_ms_p99": quantile_ms(&mut times, 0.99),
        "list_ms_p99": quantile_ms(&mut lists, 0.99),
    }))
}

pub async fn runaway(runtime: &Runtime) -> Result<Value, Error> {
    const HELD_FOR: Duration = Duration::from_secs(4);
    let admin = runtime.admin();
    let mut sessions = prompted(runtime, SESSIONS, PROMPT_TOKENS).await?;
    let runaway = sessions.remove(SESSIONS / 3);
    // The others take short turns with pauses, as agents do. The runaway never stops.
    let mut load: JoinSet<_> = sessions
        .into_iter()
        .map(|session| work(session, 16, Duration::from_secs(1)))
        .collect();
    load.spawn(work(runaway.clone(), runtime.max_context(), Duration::ZERO));
    sleep(Duration::from_secs(2)).await;

    let listed = admin.list(SortBy::TokensPerSecond).await?;
    admin.set_token_rate(listed[0].id, Some(5.0)).await?;
    sleep(Duration::from_millis(100)).await;
    let started = Instant::now();
    let before = runaway.history().await?.len();
    sleep(HELD_FOR).await;
    let gained = runaway.history().await?.len() - before;
    Ok(json!({
        "found": listed[0].id == runaway.id(),
        "its_tok_s": listed[0].tokens_per_second,
        "next_tok_s": listed[1].tokens_per_second,
        "held_tok_s": gained as f64 / started.elapsed().as_secs_f64(),
    }))
}
