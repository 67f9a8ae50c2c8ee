//! Waking a session, and what parking and waking cost the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use actorlm::{Error, Runtime, Session};
use serde_json::{Value, json};

use crate::{all, greedy, prompt, prompted, quantile_ms, timed, turn};

const PARKED_TOKENS: usize = 2048;

/// Gives one token, and takes it back.
async fn touch(session: &Session) -> Result<Duration, Error> {
    let (_, time) = timed(turn(session.clone(), Vec::new(), 1)).await?;
    session.rewind(PARKED_TOKENS).await.map(|()| time)
}

pub async fn wake(runtime: &Runtime) -> Result<Value, Error> {
    let [mut prefills, mut residents, mut parks, mut wakes] = [const { Vec::new() }; 4];
    for seed in 0..11 {
        let session = runtime.spawn().await?;
        prefills.push(
            timed(turn(
                session.clone(),
                prompt(runtime, seed, PARKED_TOKENS),
                1,
            ))
            .await?
            .1,
        );
        session.rewind(PARKED_TOKENS).await?;
        residents.push(touch(&session).await?);
        parks.push(timed(runtime.admin().park(session.id())).await?.1);
        let info = session.info().await?;
        assert!(
            info.kv_bytes == 0 && info.host_bytes > 0,
            "the host budget is too small"
        );
        wakes.push(touch(&session).await?);
        session.close().await?;
    }
    Ok(json!({
        "first_token_ms_parked": quantile_ms(&mut wakes, 0.5),
        "first_token_ms_parked_worst": quantile_ms(&mut wakes, 1.0),
        "first_token_ms_resident": quantile_ms(&mut residents, 0.5),
        "first_token_ms_prefilled": quantile_ms(&mut prefills, 0.5),
        "park_ms": quantile_ms(&mut parks, 0.5),
    }))
}

/// The mean time between tokens while `sessions` all decode, from the same lengths each time.
async fn step_time(sessions: &[Session]) -> Result<Duration, Error> {
    const EDGE: u32 = 8;
    const STEPS: u32 = 128;
    let decode = |session: Session| async move {
        let mut reply = session
            .generate(greedy((STEPS + 2 * EDGE) as usize))
            .await?;
        let mut arrivals = Vec::new();
        while reply.next().await.transpose()?.is_some() {
            arrivals.push(Instant::now());
        }
        session.rewind(reply.prompt_tokens()).await?;
        Ok((arrivals[(EDGE + STEPS) as usize] - arrivals[EDGE as usize]) / STEPS)
    };
    Ok(all(sessions.iter().cloned().map(decode))
        .await?
        .into_iter()
        .sum::<Duration>()
        / sessions.len() as u32)
}

pub async fn overlap(runtime: &Runtime) -> Result<Value, Error> {
    // With the movers' rows a step stays within one graph's size, so only the copies differ.
    let decoders = prompted(runtime, 60, 512).await?;
    let movers = prompted(runtime, 4, PARKED_TOKENS).await?;
    let [mut calm, mut busy] = [const { Vec::new() }; 2];
    let mut moving_time = Duration::ZERO;
    let kv_bytes = movers[0].info().await?.kv_bytes;
    for _ in 0..5 {
        calm.push(step_time(&decoders).await?);
        let goes_on = Arc::new(AtomicBool::new(true));
        let shuttles = movers.iter().cloned().map(|session| {
            let admin = runtime.admin();
            let goes_on = goes_on.clone();
            async move {
                while goes_on.load(Ordering::Relaxed) {
                    admin.park(session.id()).await?;
                    touch(&session).await?;
                }
                Ok(())
            }
        });
        let measured = async {
            let time = step_time(&decoders).await;
            goes_on.store(false, Ordering::Relaxed);
            time
        };
        let ((_, time), step) = tokio::try_join!(timed(all(shuttles)), measured)?;
        busy.push(step);
        moving_time += time;
    }
    let calm = quantile_ms(&mut calm, 0.5);
    let busy = quantile_ms(&mut busy, 0.5);
    let stats = runtime.admin().stats().await?;
    Ok(json!({
        "step_ms": calm,
        "step_ms_while_moving": busy,
        "ratio": busy / calm,
        "moves_a_second": (stats.parks + stats.wakes) as f64 / moving_time.as_secs_f64(),
        "moved_gb_a_second": ((stats.parks + stats.wakes) * kv_bytes) as f64 / moving_time.as_secs_f64() / 1e9,
    }))
}
