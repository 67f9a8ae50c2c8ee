//! Far more sessions than fit on the device.

use actorlm::{Error, Runtime, RuntimeBuilder};
use serde_json::{Value, json};

use crate::{all, prompt, timed, turn};

const PROMPT_TOKENS: [usize; 2] = [256, 16];
const REPLY_TOKENS: usize = 16;
const COMPARED: usize = 200;

/// Counts the bytes that the process has allocated and not freed. KV is not among those that change.
#[global_allocator]
static HEAP: cap::Cap<std::alloc::System> = cap::Cap::new(std::alloc::System, usize::MAX);

pub async fn two_turns(
    runtime: &Runtime,
    builder: RuntimeBuilder,
    count: usize,
) -> Result<Value, Error> {
    let input = |index, round: usize| prompt(runtime, 2 * index + round, PROMPT_TOKENS[round]);
    let heap_before = HEAP.allocated();
    let mut sessions = Vec::new();
    for _ in 0..count {
        sessions.push(runtime.spawn().await?);
    }
    let stride = count.div_ceil(COMPARED);
    let mut sampled = Vec::new();
    let mut seconds = Vec::new();
    for round in 0..2 {
        // The second round starts with the latest, so that it meets resident, parked and dropped KV.
        let order: Vec<_> = (0..count)
            .map(|index| if round == 0 { index } else { count - 1 - index })
            .collect();
        let turns = order
            .iter()
            .map(|&index| turn(sessions[index].clone(), input(index, round), REPLY_TOKENS));
        let (replies, time) = timed(all(turns)).await?;
        assert!(
            replies
                .iter()
                .all(|reply| reply.pieces.len() == REPLY_TOKENS)
        );
        sampled.extend(
            order
                .into_iter()
                .zip(replies)
                .filter(|(index, _)| index % stride == 0),
        );
        seconds.push(time.as_secs_f64());
    }
    let stats = runtime.admin().stats().await?;
    let audit = runtime.admin().audit().await?;
    let heap = HEAP.allocated().saturating_sub(heap_before) / count;
    let tokens = size_of::<u32>() * sessions[0].history().await?.len();
    runtime.shutdown().await;

    let lone = builder.prefix_sharing(false).start().await?;
    let mut equal = 0;
    sampled.sort_by_key(|(index, _)| *index);
    for [(index, first), (_, second)] in sampled.as_chunks().0 {
        let session = lone.spawn().await?;
        let is_first_equal = turn(session.clone(), input(*index, 0), REPLY_TOKENS).await? == *first;
        equal += usize::from(
            is_first_equal && turn(session, input(*index, 1), REPLY_TOKENS).await? == *second,
        );
    }
    lone.shutdown().await;
    Ok(json!({
        "sessions": stats.sessions,
        "turn_seconds": seconds,
        "compared": sampled.len() / 2,
        "equal": equal,
        "heap_bytes_each_beside_tokens": heap.saturating_sub(tokens),
        "parks": stats.parks,
        "wakes": stats.wakes,
        "evictions": stats.evictions,
        "audit_problems": audit.problems,
    }))
}
