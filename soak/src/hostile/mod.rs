//! The `hostile` scenario's own parts: clients that send costly input, well-behaved HTTP clients beside
//! them, and the check of the server's peak memory.

mod agent;
mod attacks;
mod client;
mod inputs;

use std::time::{Duration, Instant};

use actorlm::serve::proto::actorlm::Target;
use futures_util::future::join_all;
use serde::Serialize;
use serde_json::json;

use crate::Failure;
use crate::monitor::Process;
use crate::results::{Check, mib};
use crate::run::Run;
use attacks::{Attack, Attacker};
pub use client::Endpoints;

const ATTACKERS: u64 = 4;
/// The most sessions that the attackers have in use at once.
pub const ATTACKERS_SESSIONS: usize = 128;
/// The start of every cache key that this scenario uses.
const KEY_PREFIX: &str = "soak-hostile-";
/// What follows [`KEY_PREFIX`] in the keys of requests that the server must refuse.
const REFUSED: &str = "refused-";
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Serialize)]
pub struct HostileFindings {
    /// Of the well-behaved HTTP client.
    pub requests: u64,
    pub longest_wait_ms: f64,
    /// How often the agent's chain of responses and its scores were compared.
    pub response_chains: u64,
    pub peak_process_mib: Option<f64>,
}

/// Returns when the load has ended.
pub async fn execute(run: &Run, endpoints: &Endpoints) -> Result<HostileFindings, Failure> {
    let expected = chat(endpoints).await?;
    let transcript = agent::work(endpoints, run.context).await?;
    let attackers = (0..ATTACKERS).map(|index| attack(run, endpoints, index));
    let (_, (requests, longest_wait), response_chains, peak_bytes) = tokio::join!(
        join_all(attackers),
        behave_well(run, endpoints, &expected),
        repeat_agent(run, endpoints, &transcript),
        watch_memory(run)
    );
    // A server that has died has been reported already.
    let mut labels = run.target.list().await.unwrap_or_default();
    labels.retain(|label| label.starts_with(&format!("http:{KEY_PREFIX}")));
    check_cache_keys(run, &labels, endpoints.max_sessions);
    for label in labels {
        let _ = endpoints.admin()?.close(Target { session: label }).await;
    }
    Ok(HostileFindings {
        requests,
        longest_wait_ms: longest_wait.as_secs_f64() * 1e3,
        response_chains,
        peak_process_mib: peak_bytes.map(mib),
    })
}

/// Checks the sessions that cache keys have left. With a state folder, keys that never gave way would
/// lock no client out, but they would fill the disk.
fn check_cache_keys(run: &Run, labels: &[String], max_sessions: usize) {
    if labels.len() > max_sessions {
        let what = format!(
            "cache keys hold {} sessions, though --max-sessions is {max_sessions}",
            labels.len()
        );
        run.violation(Check::Growth, what);
    }
    let refused_prefix = format!("http:{KEY_PREFIX}{REFUSED}");
    if let Some(label) = labels
        .iter()
        .find(|label| label.starts_with(&refused_prefix))
    {
        let what = format!("a refused request left the session {label} behind");
        run.violation(Check::Growth, what);
    }
}

/// Goes through all attacks again and again, each time in another order.
async fn attack(run: &Run, endpoints: &Endpoints, index: u64) {
    let mut attacker = Attacker {
        endpoints,
        context: run.context,
        random: fastrand::Rng::with_seed(run.seed.wrapping_mul(ATTACKERS).wrapping_add(index)),
    };
    let mut remaining = Vec::new();
    while run.is_running() {
        let Some(attack) = remaining.pop() else {
            remaining = Attack::ALL.to_vec();
            attacker.random.shuffle(&mut remaining);
            continue;
        };
        let name = attack.name();
        run.results.lock().fault(name);
        // Costly work may wait behind other costly work, but not for ever.
        match tokio::time::timeout(10 * run.max_wait, attacker.perform(attack)).await {
            Ok(Ok(())) => {}
            Ok(Err(failure)) => run.violation(Check::Isolation, format!("{name}: {failure}")),
            Err(_) => run.violation(Check::Wait, format!("{name} got no answer")),
        }
    }
}

/// A health check and a short chat, whose text it returns.
async fn chat(endpoints: &Endpoints) -> Result<String, Failure> {
    endpoints.get("/health").await?.expect(&[200])?;
    let body =
        inputs::chat(json!({ "prompt_cache_key": format!("{KEY_PREFIX}polite"), "max_tokens": 4 }));
    let reply = endpoints
        .post_chat(body.to_string())
        .await?
        .expect(&[200])?;
    let reply: serde_json::Value = serde_json::from_slice(&reply)?;
    Ok(reply["choices"][0]["message"].to_string())
}

/// Returns how many chats it had, and its longest wait for one.
async fn behave_well(run: &Run, endpoints: &Endpoints, expected: &str) -> (u64, Duration) {
    let mut requests = 0;
    let mut longest_wait = Duration::ZERO;
    while run.is_running() {
        let started = Instant::now();
        match tokio::time::timeout(run.max_wait, chat(endpoints)).await {
            Ok(Ok(text)) if text == expected => {}
            Ok(Ok(_)) => run.violation(
                Check::Bits,
                "a chat over HTTP got another reply than on the idle server",
            ),
            Ok(Err(failure)) => run.violation(
                Check::Isolation,
                format!("a well-behaved HTTP client failed: {failure}"),
            ),
            Err(_) => run.violation(
                Check::Wait,
                format!(
                    "a well-behaved HTTP client waited longer than {:?}",
                    run.max_wait
                ),
            ),
        }
        requests += 1;
        longest_wait = longest_wait.max(started.elapsed());
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
    (requests, longest_wait)
}

/// Returns how many of the agent's transcripts it compared with that of the idle server.
async fn repeat_agent(run: &Run, endpoints: &Endpoints, expected: &agent::Transcript) -> u64 {
    let mut compared = 0;
    while run.is_running() {
        // A transcript takes a dozen requests or so.
        match tokio::time::timeout(10 * run.max_wait, agent::work(endpoints, run.context)).await {
            Ok(Ok(transcript)) if transcript == *expected => compared += 1,
            Ok(Ok(_)) => run.violation(
                Check::Bits,
                "a chain of responses or a score differs from that of the idle server",
            ),
            Ok(Err(failure)) => run.violation(
                Check::Isolation,
                format!("an agent over HTTP failed: {failure}"),
            ),
            Err(_) => run.violation(Check::Wait, "a chain of responses did not end"),
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
    compared
}

/// Returns the peak, if the server's process can be seen.
async fn watch_memory(run: &Run) -> Option<u64> {
    let pid = run.target.pid()?;
    let at_start = Process::peak_bytes(pid)?;
    let stats = run.target.stats().await.ok()?;
    let allowed = at_start + stats.kv_budget_bytes + stats.host_budget_bytes + run.max_memory_gain;
    let mut peak = at_start;
    while run.is_running() {
        tokio::time::sleep(CHECK_INTERVAL).await;
        peak = peak.max(Process::peak_bytes(pid).unwrap_or(0));
        if peak > allowed {
            let what = format!(
                "the server took {:.0} MiB, where {:.0} are allowed",
                mib(peak),
                mib(allowed)
            );
            run.violation(Check::Memory, what);
            run.end();
        }
    }
    Some(peak)
}
