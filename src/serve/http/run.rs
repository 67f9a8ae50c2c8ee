//! Finds sessions for a request's choices, and answers with what they give.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::header;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, future, stream};

use super::request::{Job, Prompt};
use super::response::Writer;
use crate::serve::intake::{RequestMemory, holding};
use crate::serve::relay::{Update, Updates};
use crate::serve::{Refusal, Shared};
use crate::{Error, Reply, Runtime, Sampling, Session, SessionOptions};

/// A key is shown to operators if it can be. No gRPC session id begins like either form.
fn label(key: &[u8]) -> String {
    match str::from_utf8(key) {
        Ok(key) if key.len() <= 200 && !key.contains(char::is_control) => format!("http:{key}"),
        _ => format!("http#{}", blake3::hash(key)),
    }
}

/// The session of a cache key.
struct Keyed {
    session: Session,
    is_new: bool,
}

async fn keyed(runtime: &Runtime, key: &[u8]) -> Result<Keyed, Error> {
    let (session, is_new) = match runtime.session(label(key)).await {
        // A damaged session has been set aside and logged, and the request has all that is needed.
        Err(Error::UnknownSession(_) | Error::Storage { .. }) => {
            let options = SessionOptions::default().label(label(key)).evictable(true);
            (runtime.spawn_with(options).await?, true)
        }
        found => (found?, false),
    };
    Ok(Keyed { session, is_new })
}

async fn start(session: &Session, prompt: &Prompt, sampling: &Sampling) -> Result<Reply, Error> {
    match prompt.clone() {
        Prompt::Chat(turn) => session.chat(turn, sampling.clone()).await,
        Prompt::Raw(input) => session.complete_whole(input, sampling.clone()).await,
    }
}

/// The key only saves work, so a request that finds its session taken runs in a fresh one.
fn unless_taken<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::Busy | Error::Closed | Error::LabelTaken(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Starts every choice, the first of them in the `keyed` session if that is free.
async fn start_choices(
    runtime: &Runtime,
    job: &Job,
    mut keyed: Option<&Session>,
) -> Result<Vec<Reply>, Error> {
    let mut replies = Vec::new();
    for prompt in &job.prompts {
        for choice in 0..job.n as u64 {
            let mut sampling = job.sampling.clone();
            if let Some(seed) = job.seed {
                sampling = sampling.seed(seed.wrapping_add(choice));
            }
            if let Some(session) = keyed.take()
                && let Some(reply) = unless_taken(start(session, prompt, &sampling).await)?
            {
                replies.push(reply);
            } else {
                replies.push(start(&runtime.spawn().await?, prompt, &sampling).await?);
            }
        }
    }
    Ok(replies)
}

async fn start_job(runtime: &Runtime, job: &Job) -> Result<Vec<Reply>, Refusal> {
    let keyed = match &job.key {
        Some(key) => unless_taken(keyed(runtime, key).await)?,
        None => None,
    };
    let failure =
        match start_choices(runtime, job, keyed.as_ref().map(|keyed| &keyed.session)).await {
            Ok(replies) => return Ok(replies),
            Err(failure) => failure,
        };
    // The first choice may have given it a history before a later one was refused.
    let choices = job.prompts.len() * job.n;
    if let Some(keyed) = keyed.filter(|keyed| keyed.is_new && choices > 1) {
        let _ = keyed.session.close().await;
    }
    Err(match failure {
        Error::TooManySessions { limit } if choices > limit => Refusal::invalid(format!(
            "the request has {choices} choices and the server holds {limit} sessions; lower n or raise --max-sessions"
        )),
        failure => failure.into(),
    })
}

pub(super) async fn run(
    shared: &Arc<Shared>,
    job: Job,
    mut memory: RequestMemory,
) -> Result<Response, Refusal> {
    let places = shared.enqueue(job.prompts.len() * job.n)?;
    let writer = Writer::new(shared.clone(), &job).await?;
    let updates = shared.relay(places, start_job(&shared.runtime, &job).await?);
    let is_streamed = job.wishes.stream;
    // The sessions have what they need of it.
    drop(job);
    memory.resize(0)?;
    match is_streamed {
        true => Ok(holding(streamed(writer, updates).await?, memory)),
        false => whole(shared, writer, updates, memory).await,
    }
}

async fn whole(
    shared: &Shared,
    mut writer: Writer,
    mut updates: Updates,
    mut memory: RequestMemory,
) -> Result<Response, Refusal> {
    let mut bytes = 0;
    while let Some((index, update)) = updates.next().await {
        bytes += writer.bytes_for(&update);
        memory.resize(bytes)?;
        writer.gather(index, update)?;
    }
    let json = shared.intake.run(bytes, || Ok(writer.whole())).await?;
    let response = ([(header::CONTENT_TYPE, "application/json")], json).into_response();
    Ok(holding(response, memory))
}

async fn streamed(mut writer: Writer, mut updates: Updates) -> Result<Response, Refusal> {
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
        future::ready(chunks.map(|chunks| {
            stream::iter(chunks.unwrap_or_else(|refusal| vec![refusal.body().to_string()]))
        }))
    });
    let lines = chunks.flatten().chain(stream::iter(["[DONE]".into()]));
    Ok(
        Sse::new(lines.map(|line| Ok::<_, Infallible>(Event::default().data(line))))
            .keep_alive(KeepAlive::default())
            .into_response(),
    )
}
