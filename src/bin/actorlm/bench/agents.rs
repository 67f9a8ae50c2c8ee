//! `actorlm bench --agents`: long conversations with pauses, behind one system prompt.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use actorlm::{Error, Runtime, Sampling, Session};

use super::{quantile_ms, random_numbers, random_prompt};
use crate::{Failure, all, print_json};

const SYSTEM_TOKENS: usize = 2000;
const TURN_TOKENS: usize = 200;
const REPLY_TOKENS: usize = 64;
const PAUSE_MILLIS: (u64, u64) = (1000, 5000);

#[derive(serde::Serialize)]
struct Report {
    agents: usize,
    turns: usize,
    turns_per_second: f64,
    ttft_ms: Option<f64>,
    ttft_p99_ms: Option<f64>,
    computed_tokens: u64,
    parks: u64,
    evictions: u64,
}

/// The time to the first token of each turn. A pause comes before the first turn too, so that not all begin at once.
async fn converse(
    session: Session,
    vocab_size: usize,
    turns: usize,
    sampling: Sampling,
) -> Result<Vec<Duration>, Error> {
    let id = u64::from(session.id());
    let mut waits = Vec::new();
    let mut input = random_prompt("system", SYSTEM_TOKENS, vocab_size);
    for (turn, random) in (0..turns).zip(random_numbers(id)) {
        tokio::time::sleep(Duration::from_millis(
            PAUSE_MILLIS.0 + random % (PAUSE_MILLIS.1 - PAUSE_MILLIS.0),
        ))
        .await;
        input.extend(random_prompt((id, turn), TURN_TOKENS, vocab_size));
        let started = Instant::now();
        let mut reply = session
            .complete(
                std::mem::take(&mut input),
                sampling.clone().max_tokens(REPLY_TOKENS),
            )
            .await?;
        reply.next().await.transpose()?;
        waits.push(started.elapsed());
        reply.finish().await?;
    }
    Ok(waits)
}

pub async fn run(
    runtime: &Runtime,
    agents: usize,
    turns: usize,
    sampling: &Sampling,
    as_json: bool,
) -> Result<(), Failure> {
    let got = SYSTEM_TOKENS + turns * (TURN_TOKENS + REPLY_TOKENS);
    let limit = runtime.max_context();
    if got > limit {
        return Err(Error::ContextOverflow { got, limit }.into());
    }
    let mut sessions = Vec::new();
    for _ in 0..agents {
        sessions.push(runtime.spawn().await?);
    }
    let started = Instant::now();
    let mut waits = all(sessions.iter().map(|session| {
        converse(
            session.clone(),
            runtime.vocab_size(),
            turns,
            sampling.clone(),
        )
    }))
    .await?
    .concat();
    let seconds = started.elapsed().as_secs_f64();
    let stats = runtime.admin().stats().await?;
    let report = Report {
        agents,
        turns,
        turns_per_second: waits.len() as f64 / seconds,
        ttft_ms: quantile_ms(&mut waits, 0.5),
        ttft_p99_ms: quantile_ms(&mut waits, 0.99),
        computed_tokens: stats.computed_tokens,
        parks: stats.parks,
        evictions: stats.evictions,
    };
    if as_json {
        return print_json(&report);
    }
    let Report {
        turns_per_second,
        computed_tokens,
        parks,
        evictions,
        ..
    } = report;
    let [median, p99] = [report.ttft_ms, report.ttft_p99_ms].map(Option::unwrap_or_default);
    Ok(writeln!(
        io::stdout(),
        "{turns_per_second:.1} turns a second; first token in {median:.1} ms, p99 {p99:.1} ms; {computed_tokens} tokens computed, {parks} parks, {evictions} evictions"
    )?)
}
