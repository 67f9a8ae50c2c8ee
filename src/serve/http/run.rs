//! Runs a request, whatever its dialect: finds a session for each choice, starts the replies, and passes
//! their updates to the dialect's [`ResponseWriter`].

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::header;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use crate::serve::intake::{RequestMemory, holding};
use crate::serve::relay::{Update, Updates};
use crate::serve::{ApiError, ServerState};
use crate::{Error, Input, Reply, Runtime, Sampling, Session, SessionOptions, Turn};

#[derive(Clone)]
pub(super) enum Prompt {
    Chat(Turn),
    Raw(Input),
}

/// A request whose values are in range. It has `n` choices for each prompt.
pub(super) struct Job {
    pub prompts: Vec<Prompt>,
    pub n: usize,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    /// Names a long-lived session.
    pub cache_key: Option<Vec<u8>>,
}

/// Writes the updates of a request's choices in one dialect's format.
pub(super) trait ResponseWriter: Send + 'static {
    fn is_streamed(&self) -> bool;

    /// The memory that gathering this update and then writing it takes.
    fn bytes_for(&self, update: &Update) -> usize;

    /// Keeps an update for [`into_json`](Self::into_json).
    fn gather(&mut self, choice: usize, update: Update) -> Result<(), ApiError>;

    /// The body of a response that is not streamed.
    fn into_json(self) -> String;

    /// The server-sent events for one update. After an error, no further update is given.
    fn events(&mut self, choice: usize, update: Update) -> Result<Vec<Event>, ApiError>;

    /// Reports an error in a stream that has begun.
    fn error_event(&self, error: &ApiError) -> Event;

    /// Ends a stream, also after an error.
    fn closing_event(&self) -> Option<Event>;
}

/// The label of a cache key's session. It shows the key if that is printable. No gRPC session id begins like either form.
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

async fn start_job(runtime: &Runtime, job: &Job) -> Result<Vec<Reply>, ApiError> {
    let keyed = match &job.cache_key {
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
        Error::TooManySessions { limit } if choices > limit => ApiError::invalid(format!(
            "the request has {choices} choices and the server holds {limit} sessions; lower n or raise --max-sessions"
        )),
        failure => failure.into(),
    })
}

pub(super) async fn run(
    server: &Arc<ServerState>,
    job: Job,
    writer: impl ResponseWriter,
    mut memory: RequestMemory,
) -> Result<Response, ApiError> {
    let permits = server.enqueue(job.prompts.len() * job.n)?;
    let updates = server.relay(permits, start_job(&server.runtime, &job).await?);
    // The sessions hold the prompts now.
    drop(job);
    memory.resize(0)?;
    match writer.is_streamed() {
        true => Ok(holding(streamed(writer, updates).await?, memory)),
        false => whole(server, writer, updates, memory).await,
    }
}

async fn whole(
    server: &ServerState,
    mut writer: impl ResponseWriter,
    mut updates: Updates,
    mut memory: RequestMemory,
) -> Result<Response, ApiError> {
    let mut bytes = 0;
    while let Some((index, update)) = updates.next().await {
        bytes += writer.bytes_for(&update);
        memory.resize(bytes)?;
        writer.gather(index, update)?;
    }
    let json = server.intake.run(bytes, || Ok(writer.into_json())).await?;
    let response = ([(header::CONTENT_TYPE, "application/json")], json).into_response();
    Ok(holding(response, memory))
}

async fn streamed(writer: impl ResponseWriter, mut updates: Updates) -> Result<Response, ApiError> {
    // A failure before the first token can still be a status, which clients and gateways retry.
    let first = match updates.next().await {
        Some((_, Update::Failed(error))) => return Err(error),
        first => first,
    };
    let updates = Box::pin(stream::iter(first).chain(updates.into_stream()));
    // The state is `None` once the stream has been closed.
    let batches = stream::unfold(Some((writer, updates)), |state| async {
        let (mut writer, mut updates) = state?;
        let mut last_events = Vec::new();
        if let Some((choice, update)) = updates.next().await {
            match writer.events(choice, update) {
                Ok(events) => return Some((events, Some((writer, updates)))),
                Err(error) => last_events.push(writer.error_event(&error)),
            }
        }
        last_events.extend(writer.closing_event());
        Some((last_events, None))
    });
    let events = batches.flat_map(stream::iter).map(Ok::<_, Infallible>);
    Ok(Sse::new(events)
        .keep_alive(KeepAlive::default())
        .into_response())
}
