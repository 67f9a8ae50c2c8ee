//! A handle on a session, which reaches its current actor across restarts, and the claim that changes need.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use actorlm_backends::SampledToken;
use tokio::sync::OwnedRwLockWriteGuard;
use tokio::sync::mpsc::{self, Sender};

use super::reader::Event;
use super::{Edit, Reader};
use crate::protocol::*;
use crate::{
    AdminMessage, Error, Generation, ImageSpan, OutputProcessor, Policy, Prompt, SavedKv,
    SessionId, SessionInfo, Tenant,
};

/// A cheap handle on a session. Dropping the last one closes a session that has no label.
#[derive(Clone)]
pub struct SessionHandle(Arc<SessionRef>);

/// The right to change a session. It is free again when the last clone is dropped.
#[derive(Clone)]
pub struct Claim {
    session: SessionHandle,
    _guard: Arc<OwnedRwLockWriteGuard<()>>,
}

impl SessionHandle {
    pub(crate) fn new(session: SessionRef) -> Self {
        Self(Arc::new(session))
    }

    pub(super) fn record(&self) -> &SessionRecord {
        &self.0.record
    }

    pub(super) fn engine(&self) -> &EngineLink {
        &self.0.engine
    }

    /// The session's id.
    pub fn id(&self) -> SessionId {
        self.record().id
    }

    /// The session's label.
    pub fn label(&self) -> Option<&str> {
        self.record().label.as_deref()
    }

    /// The tenant that it belongs to.
    pub fn tenant(&self) -> &Arc<Tenant> {
        &self.record().tenant
    }

    /// A function that takes the session's size in the store, to charge its tenant. It does not keep the session open.
    pub fn stored_size_setter(&self) -> impl Fn(u64) + Send + use<> {
        let record = self.0.record.clone();
        move |bytes| record.set_stored_bytes(bytes)
    }

    /// Whether it may be closed to make room.
    pub fn is_evictable(&self) -> bool {
        self.record().is_evictable
    }

    /// What its [`SessionInit`] attached.
    pub fn attachment(&self) -> Attachment {
        self.record().attachment.clone()
    }

    /// The session's share and limits.
    pub fn policy(&self) -> Policy {
        self.record().policy()
    }

    /// The error for a call that the actor dropped without an answer.
    pub(super) fn unanswered_error(&self) -> Error {
        let ended = self.check_open().and(self.engine().check_running());
        ended.err().unwrap_or(Error::Restarted)
    }

    async fn ask<T>(&self, message: impl FnOnce(Answer<T>) -> SessionMessage) -> Result<T, Error> {
        let (answer, answered) = self.record().permits.call().await;
        self.record().deliver(message(answer)).await?;
        answered.await.map_err(|_| self.unanswered_error())
    }

    /// Fails if the session is closed or its runtime has shut down.
    pub fn check_open(&self) -> Result<(), Error> {
        self.record().check_open()
    }

    /// Reserves the session, or fails with [`Error::Busy`].
    pub fn claim(&self) -> Result<Claim, Error> {
        self.check_open()?;
        let guard = self
            .record()
            .claim
            .clone()
            .try_write_owned()
            .map_err(|_| Error::Busy)?;
        Ok(Claim {
            session: self.clone(),
            _guard: Arc::new(guard),
        })
    }

    /// Returns when nobody has the claim.
    pub async fn until_free(&self) {
        drop(self.record().claim.read().await);
    }

    /// Every token, counting those of an open edit.
    pub fn history(&self) -> Vec<u32> {
        self.record().log.lock().tokens().to_vec()
    }

    /// The images in that history.
    pub fn images(&self) -> Vec<ImageSpan> {
        self.record().log.lock().images().to_vec()
    }

    /// The length of [`history`](Self::history).
    pub fn history_len(&self) -> usize {
        self.record().log.lock().tokens().len()
    }

    /// The session's state, once its actor has caught up with earlier calls.
    pub async fn info(&self) -> Result<SessionInfo, Error> {
        match self.ask(SessionMessage::Flush).await {
            Ok(()) | Err(Error::Restarted) => Ok(self.record().info(&self.engine().shared.limits)),
            Err(failure) => Err(failure),
        }
    }

    /// Spawns a session with the same history, policy and pages, as [`Engine::spawn`](crate::Engine::spawn)
    /// does. `attach` runs while nothing can change this one. Several forks can run at once.
    pub async fn fork(
        &self,
        label: Option<String>,
        is_evictable: bool,
        attach: impl FnOnce() -> Attachment,
    ) -> Result<Claim, Error> {
        self.check_open()?;
        let _guard = self.record().claim.try_read().map_err(|_| Error::Busy)?;
        self.spawn_fork(label, is_evictable, attach()).await
    }

    async fn spawn_fork(
        &self,
        label: Option<String>,
        is_evictable: bool,
        attachment: Attachment,
    ) -> Result<Claim, Error> {
        let init = SessionInit {
            tenant: self.tenant().clone(),
            label,
            is_evictable,
            tokens: Vec::new(),
            images: Vec::new(),
            policy: self.policy(),
            cache_salt: self.record().cache_salt,
            attachment,
        };
        init.check(&self.engine().shared.limits)?;
        let engine = self.0.engine.clone();
        self.ask(|answer| {
            SessionMessage::Fork(Box::new(SpawnRequest {
                init,
                cache: None,
                engine,
                answer,
            }))
        })
        .await?
        .map(Claim::of_new_session)
    }

    /// Cancels any operation, frees the pages, and returns the length of the history.
    pub async fn close(&self) -> Result<usize, Error> {
        match self
            .engine()
            .admin(|reply| AdminMessage::Close(self.id().into(), reply))
            .await
        {
            Err(Error::UnknownSession(_)) => Err(Error::Closed),
            outcome => outcome,
        }
    }
}

impl Claim {
    pub(crate) fn of_new_session(new: NewSession) -> Self {
        Self {
            session: SessionHandle::new(new.session),
            _guard: Arc::new(new.claim),
        }
    }

    /// The session that is claimed.
    pub fn session(&self) -> &SessionHandle {
        &self.session
    }

    /// Ends the claim on a new session. From here on, one with a label outlives its handles.
    pub fn establish(self) -> SessionHandle {
        let SessionRef {
            record,
            closes_on_drop,
            ..
        } = &*self.session.0;
        closes_on_drop.store(record.label.is_none(), Ordering::Relaxed);
        self.session
    }

    /// The same as [`SessionHandle::fork`], for the holder of the claim, who must have no edit open.
    pub async fn fork(&self, attachment: Attachment) -> Result<Claim, Error> {
        self.session.spawn_fork(None, false, attachment).await
    }

    /// Adds tokens and computes their KV.
    pub async fn append(&self, tokens: Vec<u32>) -> Result<Edit, Error> {
        Ok(self.run(Work::Append(tokens)).await?.0)
    }

    /// The log-probabilities of `tokens` after the history, which is left as it was. The very first token of a history has none.
    pub async fn score(
        &self,
        tokens: Vec<u32>,
        top_logprobs: usize,
    ) -> Result<Vec<SampledToken>, Error> {
        let scores = Scores::default();
        drop(
            self.run(Work::Score(tokens, top_logprobs, scores.clone()))
                .await?,
        );
        Ok(std::mem::take(&mut scores.lock()))
    }

    /// Keeps the first `len` tokens.
    pub fn rewind(&self, len: usize) -> Result<Edit, Error> {
        let had = self.session.history_len();
        if len > had {
            return Err(Error::invalid(
                "the length to rewind to",
                len,
                format!("at most the history's {had}"),
            ));
        }
        // The token after a tile must stay, as generating computes the last token again.
        let images = self.session.images();
        if let Some(cut) = images
            .iter()
            .map(|span| &span.positions)
            .find(|cut| cut.start < len && len <= cut.end)
        {
            return Err(Error::invalid(
                "the length to rewind to",
                len,
                format!(
                    "at most {} or more than {}, as an image lies between",
                    cut.start, cut.end
                ),
            ));
        }
        let edit = Edit::new(self.clone());
        self.session.record().log.lock().open(edit.ticket, len, &[]);
        Ok(edit)
    }

    /// Applies `prompt` and starts generating. If the generation fails, the prompt is undone.
    pub async fn generate<T: Send + 'static>(
        &self,
        prompt: Prompt,
        generation: Generation,
        mut processor: OutputProcessor<T>,
    ) -> Result<Reader<T>, Error> {
        // The reader's credit keeps this channel from filling, and a reader that is gone has closed its edit.
        let (sender, events) = mpsc::channel(CREDIT_TOKENS + 1);
        let outputs = sender.clone();
        let on_token: OnToken = Box::new(move |history, sampled, finish_reason| {
            let event = match processor(history, sampled, finish_reason) {
                Ok(output) => Event::Output(output),
                Err(failure) => Event::End(OperationEnd::Failed(failure)),
            };
            let goes_on = matches!(&event, Event::Output(output) if output.finish_reason.is_none());
            let _ = outputs.try_send(event);
            goes_on
        });
        let (edit, prompt_tokens) = self
            .start(Work::Generate(prompt, generation, on_token), sender)
            .await?;
        Ok(Reader::new(edit, events, prompt_tokens))
    }

    /// The KV that the session has, if any.
    pub async fn export(&self) -> Result<Option<SavedKv>, Error> {
        Ok(self.run(Work::Export).await?.1)
    }

    /// Gives a new session the KV of its history. No other session will ever rely on it.
    pub async fn import(&self, saved: SavedKv) -> Result<(), Error> {
        self.run(Work::Import(saved)).await.map(drop)
    }

    /// Runs an operation that samples nothing.
    async fn run(&self, work: Work) -> Result<(Edit, Option<SavedKv>), Error> {
        let (sender, mut events) = mpsc::channel::<Event<()>>(1);
        let (edit, _) = self.start(work, sender).await?;
        match events.recv().await {
            Some(Event::End(OperationEnd::Done(saved))) => Ok((edit, saved)),
            Some(Event::End(OperationEnd::Failed(failure))) => Err(failure),
            Some(Event::End(OperationEnd::Cancelled)) => Err(Error::Cancelled),
            Some(Event::Output(_)) => unreachable!("only generations sample"),
            None => Err(self.session.unanswered_error()),
        }
    }

    /// Returns the operation's edit, and the length of the history once that has been opened.
    async fn start<T: Send + 'static>(
        &self,
        work: Work,
        events: Sender<Event<T>>,
    ) -> Result<(Edit, usize), Error> {
        // The edit comes first, so that a caller who gives up while waiting still closes it.
        let edit = Edit::new(self.clone());
        let request = OperationRequest {
            ticket: edit.ticket,
            control: edit.control.clone(),
            work,
            on_end: Arc::new(move |end| {
                let _ = events.try_send(Event::End(end));
            }),
        };
        let prompt_tokens = self
            .session
            .ask(|answer| SessionMessage::Start(Box::new(request), answer))
            .await??;
        Ok((edit, prompt_tokens))
    }
}
