//! Finds sessions for a request's choices, and answers with what they give.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, future, stream};

use super::request::{Job, Prompt};
use super::response::Writer;
use crate::serve::relay::Update;
use crate::serve::{Refusal, Shared};
use crate::{Error, Reply, Runtime, Sampling, Session, SessionOptions};

/// A key is shown to operators if it can be. No gRPC session id begins like either form.
fn label(key: &[u8]) -> String {
    match str::from_utf8(key) {
        Ok(key) if key.len() <= 200 && !key.contains(char::is_control) => format!("http:{key}"),
        _ => format!("http#{}", blake3::hash(key)),
    }
}

async fn keyed(runtime: &Runtime, label: String) -> Result<Session, Error> {
    match runtime.session(&label).await {
        Err(Error::UnknownSession(_)) => {
            runtime
                .spawn_with(SessionOptions::default().label(label))
                .await
        }
        found => found,
    }
}

async fn start(
    runtime: &Runtime,
    key: Option<&[u8]>,
    prompt: &Prompt,
    sampling: Sampling,
) -> Result<Reply, Error> {
    let begin = async |session: Result<Session, Error>| match prompt.clone() {
        Prompt::Chat(turn) => session?.chat(turn, sampling.clone()).await,
        Prompt::Raw(input) => session?.complete_whole(input, sampling.clone()).await,
    };
    if let Some(key) = key {
        // The key only saves work, so a request that finds its session taken runs in a fresh one.
        match begin(keyed(runtime, label(key)).await).await {
            Err(Error::Busy | Error::Closed | Error::LabelTaken(_)) => {}
            outcome => return outcome,
        }
    }
    begin(runtime.spawn().await).await
}

pub(super) async fn run(shared: &Arc<Shared>, job: Job) -> Result<Response, Refusal> {
    let places = shared.enqueue(job.prompts.len() * job.n)?;
    let mut writer = Writer::new(shared.clone(), &job)?;
    let mut replies = Vec::new();
    for prompt in &job.prompts {
        for choice in 0..job.n as u64 {
            let seed = job.seed.map(|seed| seed.wrapping_add(choice));
            let sampling = seed.into_iter().fold(job.sampling.clone(), Sampling::seed);
            let key = job.key.as_deref().filter(|_| replies.is_empty());
            replies.push(start(&shared.runtime, key, prompt, sampling).await?);
        }
    }
    let mut updates = shared.relay(places, replies);
    if !job.wishes.stream {
        while let Some((index, update)) = updates.next().await {
            writer.gather(index, update)?;
        }
        return Ok(Json(writer.whole()).into_response());
    }
    // A failure before the first token can still be a status, which clients and gateways retry.
    let first = match updates.next().await {
        Some((_, Update::Failed(refusal))) => return Err(refusal),
        first => first,
    };
    let updates = stream::iter(first).chain(updates.into_stream());
    let chunks = updates.scan(false, move |has_failed, (index, update)| {
        let chunks = (!*has_failed).then(|| {
            writer
                .chunks(index, update)
                .inspect_err(|_| *has_failed = true)
        });
        future::ready(
            chunks
                .map(|chunks| stream::iter(chunks.unwrap_or_else(|refusal| vec![refusal.body()]))),
        )
    });
    let lines = chunks
        .flatten()
        .map(|chunk| chunk.to_string())
        .chain(stream::iter(["[DONE]".into()]));
    Ok(
        Sse::new(lines.map(|line| Ok::<_, Infallible>(Event::default().data(line))))
            .keep_alive(KeepAlive::default())
            .into_response(),
    )
}
