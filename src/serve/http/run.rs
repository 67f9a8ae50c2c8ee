//! Runs a request, whatever its dialect: starts a reply for each choice, and passes their updates to the dialect's [`ResponseWriter`].

use std::convert::Infallible;
use std::sync::Arc;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::body::Held;
use super::sessions::{SessionChoice, unless_taken};
use crate::serve::intake::{RequestMemory, holding};
use crate::serve::relay::{Update, Updates};
use crate::serve::{ApiError, Caller};
use crate::{Error, Input, Reply, Runtime, Sampling, ScoredToken, Session, TenantLimit, Turn};

/// About what one log-probability takes, as a value and as JSON.
pub(super) const BYTES_PER_LOGPROB: usize = 96;
const BYTES_PER_TOKEN_ID: usize = 12;

#[derive(Clone)]
pub(super) enum Prompt {
    Chat(Turn),
    Raw(Input),
}

/// A request whose values are in range. It has `n` choices for each prompt.
pub(super) struct Job {
    pub prompts: Vec<Prompt>,
    pub n: usize,
    /// `None` if nothing is to be generated.
    pub sampling: Option<Sampling>,
    pub seed: Option<u64>,
    pub sessions: SessionChoice,
    /// Whether the response needs the prompts' tokens.
    pub reports_tokens: bool,
    /// If they are to be scored too, with how many alternatives.
    pub score_top: Option<usize>,
    pub cancel: CancellationToken,
}

impl Job {
    /// One reply to one conversation.
    pub fn chat(turn: Turn, sampling: Sampling, sessions: SessionChoice) -> Self {
        Self {
            prompts: vec![Prompt::Chat(turn)],
            n: 1,
            sampling: Some(sampling),
            seed: None,
            sessions,
            reports_tokens: false,
            score_top: None,
            cancel: CancellationToken::new(),
        }
    }
}

/// What is known of a prompt before its first token. The lists are empty unless the job asks for them.
#[derive(Default)]
pub(super) struct PromptReport {
    pub len: usize,
    pub tokens: Vec<u32>,
    pub scores: Vec<ScoredToken>,
}

/// Writes the updates of a request's choices in one dialect's format.
pub(super) trait ResponseWriter: Send + 'static {
    fn is_streamed(&self) -> bool;

    /// Takes a report for each prompt, before any update.
    fn begin(&mut self, prompts: Vec<PromptReport>);

    /// The memory that gathering this update and then writing it takes.
    fn bytes_for(&self, update: &Update) -> usize;

    /// Keeps an update for [`into_json`](Self::into_json).
    fn gather(
        &mut self,
        choice: usize,
        update: Update,
    ) -> impl Future<Output = Result<(), ApiError>> + Send;

    /// The body of a response that is not streamed.
    fn into_json(self) -> String;

    /// The server-sent events for one update. After an error, no further update is given.
    fn events(
        &mut self,
        choice: usize,
        update: Update,
    ) -> impl Future<Output = Result<Vec<Event>, ApiError>> + Send;

    /// Ends a stream, and reports the error that has ended it early.
    fn closing_events(
        &mut self,
        error: Option<ApiError>,
    ) -> impl Future<Output = Vec<Event>> + Send;
}

async fn start_reply(
    session: &Session,
    prompt: &Prompt,
    sampling: &Sampling,
) -> Result<Reply, Error> {
    match prompt.clone() {
        Prompt::Chat(turn) => session.chat(turn, sampling.clone()).await,
        Prompt::Raw(input) => session.complete_whole(input, sampling.clone()).await,
    }
}

/// Starts every choice, the first of them in the `keyed` session if that is free.
async fn start_choices(
    runtime: &Runtime,
    job: &Job,
    sampling: &Sampling,
    mut keyed: Option<&Session>,
) -> Result<Vec<Reply>, Error> {
    let mut replies = Vec::new();
    for prompt in &job.prompts {
        for choice in 0..job.n as u64 {
            let mut sampling = sampling.clone();
            if let Some(seed) = job.seed {
                sampling = sampling.seed(seed.wrapping_add(choice));
            }
            if let Some(session) = keyed.take()
                && let Some(reply) = unless_taken(start_reply(session, prompt, &sampling).await)?
            {
                replies.push(reply);
            } else {
                replies.push(
                    start_reply(&job.sessions.spawn(runtime).await?, prompt, &sampling).await?,
                );
            }
        }
    }
    Ok(replies)
}

async fn start_replies(
    runtime: &Runtime,
    job: &Job,
    sampling: &Sampling,
) -> Result<Vec<Reply>, ApiError> {
    let keyed = job.sessions.keyed(runtime).await?;
    let failure = match start_choices(
        runtime,
        job,
        sampling,
        keyed.as_ref().map(|keyed| &keyed.session),
    )
    .await
    {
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
        Error::TenantLimit {
            limit: TenantLimit::Sessions,
            value,
            ..
        } if choices as u64 > value => ApiError::invalid(format!(
            "the request has {choices} choices and the tenant's max_sessions is {value}; lower n"
        )),
        failure => failure.into(),
    })
}

/// Tokenises and scores the prompts, as far as the job asks for that. Also gives the memory that this has reserved.
async fn report_prompts(
    runtime: &Runtime,
    job: &Job,
    memory: &mut RequestMemory,
) -> Result<(Vec<PromptReport>, usize), ApiError> {
    let mut reports = Vec::from_iter(job.prompts.iter().map(|_| PromptReport::default()));
    if !job.reports_tokens {
        return Ok((reports, 0));
    }
    let request_bytes = memory.bytes();
    let bytes_per_token =
        BYTES_PER_TOKEN_ID + job.score_top.map_or(0, |top| (top + 2) * BYTES_PER_LOGPROB);
    let mut bytes = 0;
    for (prompt, report) in job.prompts.iter().zip(&mut reports) {
        report.tokens = match prompt.clone() {
            Prompt::Chat(turn) if turn.has_images() && job.score_top.is_some() => {
                return Err(ApiError::invalid(
                    "a prompt with images cannot be scored; leave out prompt_logprobs, and echo with logprobs",
                ));
            }
            Prompt::Chat(turn) => runtime.tokenize_chat(turn).await?,
            Prompt::Raw(Input::Text(text)) => runtime.tokenize_prompt(text).await?,
            Prompt::Raw(Input::Tokens(tokens)) => tokens,
        };
        report.len = report.tokens.len();
        let limit = runtime.max_context();
        if report.len > limit {
            return Err(Error::ContextOverflow {
                got: report.len,
                limit,
            }
            .into());
        }
        bytes += job.n * report.len * bytes_per_token;
        memory.resize(request_bytes + bytes)?;
    }
    if let Some(top) = job.score_top {
        let score = async |report: &mut PromptReport| {
            let session = job.sessions.spawn(runtime).await?;
            report.scores = session.score_with_top(&report.tokens, top).await?;
            Ok::<_, Error>(())
        };
        try_join_all(Vec::from_iter(reports.iter_mut().map(score))).await?;
    }
    Ok((reports, bytes))
}

/// A job whose replies have begun.
pub(super) struct Started {
    updates: Updates,
    held: Held,
    /// What the prompts' reports take of its memory.
    report_bytes: usize,
}

pub(super) async fn start(
    caller: &Arc<Caller>,
    job: Job,
    writer: &mut impl ResponseWriter,
    mut held: Held,
) -> Result<Started, ApiError> {
    let permits = caller.enqueue(job.prompts.len() * job.n)?;
    caller.runtime.tenant.check_token_rate()?;
    let runtime = Runtime {
        is_admitted: true,
        ..caller.runtime.clone()
    };
    let (mut reports, report_bytes) = report_prompts(&runtime, &job, &mut held.memory).await?;
    let updates = match &job.sampling {
        Some(sampling) => {
            let replies = start_replies(&runtime, &job, sampling).await?;
            for (report, reply) in reports.iter_mut().zip(replies.iter().step_by(job.n)) {
                report.len = reply.prompt_tokens();
            }
            caller.relay_choices(permits, replies, job.n, &job.cancel)
        }
        None => {
            let prompt_tokens = reports.iter().map(|report| report.len).sum();
            runtime.count_prompt(prompt_tokens).await?;
            caller.record.add_tokens(prompt_tokens, 0, 0);
            Updates::without_tokens(
                reports
                    .iter()
                    .flat_map(|report| vec![report.len; job.n])
                    .collect(),
            )
        }
    };
    writer.begin(reports);
    // The sessions hold the prompts now.
    drop(job);
    held.memory.resize(report_bytes)?;
    Ok(Started {
        updates,
        held,
        report_bytes,
    })
}

pub(super) async fn run(
    caller: &Arc<Caller>,
    job: Job,
    mut writer: impl ResponseWriter,
    held: Held,
) -> Result<Response, ApiError> {
    start(caller, job, &mut writer, held)
        .await?
        .respond(caller, writer)
        .await
}

impl Started {
    pub async fn respond(
        mut self,
        caller: &Caller,
        mut writer: impl ResponseWriter,
    ) -> Result<Response, ApiError> {
        if writer.is_streamed() {
            // A failure before the first token can still be a status, which clients and gateways retry.
            let first = match self.updates.next().await {
                Some((_, Update::Failed(error))) => return Err(error),
                first => first,
            };
            let updates = stream::iter(first).chain(self.updates.into_stream());
            return Ok(holding(event_stream(events(writer, updates)), self.held));
        }
        let mut bytes = self.report_bytes;
        while let Some((index, update)) = self.updates.next().await {
            bytes += writer.bytes_for(&update);
            self.held.memory.resize(bytes)?;
            writer.gather(index, update).await?;
        }
        let json = caller
            .server
            .intake
            .run(bytes, || Ok(writer.into_json()))
            .await?;
        self.held.respond(json)
    }

    /// Lets the reply go on to its end, whatever becomes of the request. Unless it is streamed, `json` is the answer at once.
    pub fn detach(self, writer: impl ResponseWriter, json: String) -> Result<Response, ApiError> {
        let is_streamed = writer.is_streamed();
        let (sender, mut receiver) = mpsc::channel(1);
        let mut events = Box::pin(events(writer, self.updates.into_stream()));
        tokio::spawn(async move {
            while let Some(event) = events.next().await {
                let _ = sender.send(event).await;
            }
        });
        match is_streamed {
            true => Ok(holding(
                event_stream(stream::poll_fn(move |context| receiver.poll_recv(context))),
                self.held,
            )),
            false => self.held.respond(json),
        }
    }
}

fn events(
    writer: impl ResponseWriter,
    updates: impl Stream<Item = (usize, Update)> + Send,
) -> impl Stream<Item = Event> + Send {
    // The state is `None` once the stream has been closed.
    let batches = stream::unfold(Some((writer, Box::pin(updates))), |state| async {
        let (mut writer, mut updates) = state?;
        let mut failure = None;
        if let Some((choice, update)) = updates.next().await {
            match writer.events(choice, update).await {
                Ok(events) => return Some((events, Some((writer, updates)))),
                Err(error) => failure = Some(error),
            }
        }
        Some((writer.closing_events(failure).await, None))
    });
    batches.flat_map(stream::iter)
}

pub(super) fn event_stream(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>))
        .keep_alive(KeepAlive::default())
        .into_response()
}
