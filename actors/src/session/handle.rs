//! The caller's side of a session. It reaches whichever incarnation is current.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{OwnedRwLockWriteGuard, mpsc};

use super::operation::{Event, Request, Work};
use super::{Message, Record};
use crate::engine::Shared;
use crate::mailbox::Answer;
use crate::supervisor::{self, Birth};
use crate::ticket::CREDIT_TOKENS;
use crate::{
    AdminMessage, Edit, Error, Generation, Policy, Prompt, Reader, SavedKv, Seed, SessionId,
    SessionInfo,
};

/// A cheap handle on a session. Dropping the last one closes a session that has no label.
#[derive(Clone)]
pub struct SessionHandle(Arc<Inner>);

struct Inner {
    record: Arc<Record>,
    engine: Arc<Shared>,
    closes_on_drop: AtomicBool,
}

impl Drop for Inner {
    fn drop(&mut self) {
        let id = self.record.id;
        let was_last = self.record.handles.fetch_sub(1, Ordering::AcqRel) == 1;
        if *self.closes_on_drop.get_mut() {
            self.engine.tell(supervisor::Message::Abandoned(id));
        } else if was_last {
            self.engine.tell(supervisor::Message::Released(id));
        }
    }
}

/// The right to change a session. It is free again when the last clone is dropped.
#[derive(Clone)]
pub struct Claim {
    session: SessionHandle,
    _turn: Arc<OwnedRwLockWriteGuard<()>>,
}

impl SessionHandle {
    pub(crate) fn new(record: Arc<Record>, engine: Arc<Shared>, closes_on_drop: bool) -> Self {
        record.handles.fetch_add(1, Ordering::AcqRel);
        Self(Arc::new(Inner {
            record,
            engine,
            closes_on_drop: closes_on_drop.into(),
        }))
    }

    pub(super) fn record(&self) -> &Record {
        &self.0.record
    }

    pub(super) fn engine(&self) -> &Shared {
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

    /// Whether it may be closed to make room.
    pub fn is_evictable(&self) -> bool {
        self.record().is_evictable
    }

    /// What its [`Seed`] attached.
    pub fn attachment(&self) -> Arc<dyn Any + Send + Sync> {
        self.record().attachment.clone()
    }

    /// The session's share and limits.
    pub fn policy(&self) -> Policy {
        self.record().policy()
    }

    /// Why the actor dropped a call.
    pub(super) fn silence(&self) -> Error {
        let ended = self.check_open().and(self.engine().check_running());
        ended.err().unwrap_or(Error::Restarted)
    }

    async fn ask<T>(&self, message: impl FnOnce(Answer<T>) -> Message) -> Result<T, Error> {
        let (answer, answered) = self.record().places.call().await;
        self.record().deliver(message(answer)).await?;
        answered.await.map_err(|_| self.silence())
    }

    /// Fails if the session is closed or its runtime has shut down.
    pub fn check_open(&self) -> Result<(), Error> {
        self.record().check_open()
    }

    /// Reserves the session, or fails with [`Error::Busy`].
    pub fn claim(&self) -> Result<Claim, Error> {
        self.check_open()?;
        let turn = self
            .record()
            .turn
            .clone()
            .try_write_owned()
            .map_err(|_| Error::Busy)?;
        Ok(Claim {
            session: self.clone(),
            _turn: Arc::new(turn),
        })
    }

    /// Every token, counting those of an open edit.
    pub fn history(&self) -> Vec<u32> {
        self.record().log.lock().tokens().to_vec()
    }

    /// The length of [`history`](Self::history).
    pub fn history_len(&self) -> usize {
        self.record().log.lock().tokens().len()
    }

    /// The session's state, once its actor has caught up with earlier calls.
    pub async fn info(&self) -> Result<SessionInfo, Error> {
        match self.ask(Message::Flush).await {
            Ok(()) | Err(Error::Restarted) => Ok(self.record().info(&self.engine().board.limits)),
            Err(failure) => Err(failure),
        }
    }

    /// Spawns a session with the same history, policy and pages, as [`Engine::spawn`](crate::Engine::spawn)
    /// does. `attach` runs while nothing can change this one. Several forks can run at once.
    pub async fn fork(
        &self,
        label: Option<String>,
        attach: impl FnOnce() -> Arc<dyn Any + Send + Sync>,
    ) -> Result<Claim, Error> {
        self.check_open()?;
        let _turn = self.record().turn.try_read().map_err(|_| Error::Busy)?;
        let seed = Seed {
            label,
            is_evictable: false,
            tokens: Vec::new(),
            policy: self.policy(),
            attachment: attach(),
        };
        seed.check(&self.engine().board.limits)?;
        let engine = self.0.engine.clone();
        self.ask(|answer| {
            Message::Fork(Box::new(Birth {
                seed,
                cache: None,
                engine,
                answer,
            }))
        })
        .await?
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
    /// The session that is claimed.
    pub fn session(&self) -> &SessionHandle {
        &self.session
    }

    /// Ends the claim on a new session. From here on, one with a label outlives its handles.
    pub fn establish(self) -> SessionHandle {
        let Inner {
            record,
            closes_on_drop,
            ..
        } = &*self.session.0;
        closes_on_drop.store(record.label.is_none(), Ordering::Relaxed);
        self.session
    }

    /// Adds tokens and computes their KV.
    pub async fn append(&self, tokens: Vec<u32>) -> Result<Edit, Error> {
        Ok(self.run(Work::Append(tokens)).await?.0)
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
        let edit = Edit::new(self.clone());
        self.session.record().log.lock().open(edit.ticket, len, &[]);
        Ok(edit)
    }

    /// Applies `prompt` and starts generating. If the generation fails, the prompt is undone.
    pub async fn generate(&self, prompt: Prompt, generation: Generation) -> Result<Reader, Error> {
        let (edit, events, prompt_tokens) = self.start(Work::Generate(prompt, generation)).await?;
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

    async fn run(&self, work: Work) -> Result<(Edit, Option<SavedKv>), Error> {
        let (edit, mut events, _) = self.start(work).await?;
        match events.recv().await {
            Some(Event::Done(saved)) => Ok((edit, saved)),
            Some(Event::Failed(failure)) => Err(failure),
            Some(Event::Cancelled) => Err(Error::Cancelled),
            Some(Event::Piece(_)) => unreachable!("only generations sample"),
            None => Err(self.session.silence()),
        }
    }

    async fn start(&self, work: Work) -> Result<(Edit, mpsc::Receiver<Event>, usize), Error> {
        // The edit comes first, so that a caller who gives up while waiting still closes it.
        let edit = Edit::new(self.clone());
        let (events, receiver) = mpsc::channel(CREDIT_TOKENS + 1);
        let request = Request {
            ticket: edit.ticket,
            control: edit.control.clone(),
            work,
            events,
        };
        let prompt_tokens = self
            .session
            .ask(|answer| Message::Start(Box::new(request), answer))
            .await??;
        Ok((edit, receiver, prompt_tokens))
    }
}
