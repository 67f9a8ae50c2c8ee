//! The messages of the supervisor and of a session's actor.

use std::sync::Arc;

use actorlm_backends::SampledToken;
use tokio::sync::OwnedSemaphorePermit;

use super::*;
use crate::ids::TicketId;
use crate::memory::{CacheSalt, KvCache};
use crate::{
    AdminMessage, Error, FinishReason, Generation, ImageSpan, PolicyChange, Prompt, ReplyTo,
    SavedKv, SessionId, StoredName, Tenant, Usage,
};

pub(crate) enum SupervisorMessage {
    /// It has a mailbox permit, unless it came straight from a user's actor.
    Admin(AdminMessage, Option<OwnedSemaphorePermit>),
    Spawn(Box<SpawnRequest>),
    Find(StoredName, Arc<EngineLink>, Answer<Result<Lookup, Error>>),
    Load(Box<LoadRequest>),
    /// Asks that one idle session leave memory.
    FreeMemory(Answer<bool>),
    /// The store has written an admin's change, or has failed to.
    Written(SessionId, PendingChange, Result<(), Error>),
    /// The sessions of a tenant that is being erased have been closed, or one could not be.
    Erased(Arc<Tenant>, Result<(), Error>, ReplyTo<Usage>),
    /// The last handle on a session that closes with its handles is gone.
    Abandoned(SessionId),
    /// The last handle on a labelled session is gone.
    Released(SessionId),
    /// The back-off has passed for a session whose actor died of this cause.
    RestartActor(SessionId, String),
    /// A session has work for the device.
    Submit(Box<Ticket>),
    /// A ticket has left the step thread.
    Returned(Box<Ticket>),
    /// A running ticket has put its pages up to this position in the prefix cache.
    Computed(TicketId, usize),
    /// A ticket was cancelled, or may no longer be blocked.
    Review(TicketId),
    /// Pages or streams were freed after an allocation had failed.
    Freed,
    /// A [`Reclaim`] for this much has ended.
    Reclaimed(Resource, usize),
    /// A parked session has dropped its KV.
    Evicted(SessionId),
    DeviceLost,
    /// A time limit may have passed.
    Tick,
}

impl From<AdminMessage> for SupervisorMessage {
    fn from(message: AdminMessage) -> Self {
        Self::Admin(message, None)
    }
}

impl TryFrom<SupervisorMessage> for AdminMessage {
    type Error = ();

    fn try_from(message: SupervisorMessage) -> Result<Self, ()> {
        match message {
            SupervisorMessage::Admin(message, _) => Ok(message),
            _ => Err(()),
        }
    }
}

pub(crate) struct SpawnRequest {
    pub init: SessionInit,
    /// A fork's references to its parent's pages.
    pub cache: Option<KvCache>,
    pub engine: Arc<EngineLink>,
    pub answer: Answer<Result<NewSession, Error>>,
}

/// The history of a stored session, read so that it can have an actor again.
pub(crate) struct LoadRequest {
    pub id: SessionId,
    pub tokens: Vec<u32>,
    pub images: Vec<ImageSpan>,
    pub cache_salt: CacheSalt,
    pub attachment: Attachment,
    pub engine: Arc<EngineLink>,
    pub answer: Answer<Result<SessionRef, Error>>,
}

/// The session that has a label.
pub(crate) enum Lookup {
    Loaded(SessionRef),
    Stored(SessionId),
}

/// An admin's change to a session, which is made and answered once the store has written it.
pub(crate) enum PendingChange {
    Close(ReplyTo<usize>),
    Policy(PolicyChange, ReplyTo<()>),
}

pub(crate) enum SessionMessage {
    /// Starts an operation, and is answered with the length of the history by then.
    Start(Box<OperationRequest>, Answer<Result<usize, Error>>),
    /// An edit of the log has ended, so the KV cache may need trimming.
    Edited,
    /// Is answered once all earlier messages have had their effect.
    Flush(Answer<()>),
    Fork(Box<SpawnRequest>),
    Sampled {
        ticket: TicketId,
        sampled: SampledToken,
        finish_reason: Option<FinishReason>,
    },
    /// A ticket has come to an image that has no KV.
    EncodeImage(TicketId, Box<ImageRequest>),
    /// A ticket's grammar cannot go on, or its image cannot be encoded.
    Failed(TicketId, Error),
    Returned(Box<ReturnedTicket>),
    Reclaim(Reclaim),
    Cancel,
    /// Stops the actor once its pages are free.
    Close,
    /// Makes the actor panic, to test supervision.
    Crash,
}

pub(crate) struct OperationRequest {
    pub ticket: TicketId,
    pub control: Arc<TicketControl>,
    pub work: Work,
    pub on_end: OnEnd,
}

pub(crate) enum Work {
    Append(Vec<u32>),
    Generate(Prompt, Generation, OnToken),
    /// Appends the tokens, and scores them with so many alternatives.
    Score(Vec<u32>, usize, Scores),
    Export,
    Import(SavedKv),
}

/// Hands a sampled token to the caller, with the history that ends in it. Returns whether the generation goes on.
pub(crate) type OnToken = Box<dyn FnMut(&[u32], SampledToken, Option<FinishReason>) -> bool + Send>;

/// Tells the caller how an operation ended, unless a generation's last token has.
pub(crate) type OnEnd = Arc<dyn Fn(OperationEnd) + Send + Sync>;

pub(crate) enum OperationEnd {
    /// An export has its result here.
    Done(Option<SavedKv>),
    Cancelled,
    Failed(Error),
}
