//! The session actor. It owns the token log, the KV cache and the stream, and alone commits tokens.

mod handle;
mod limits;
mod reader;
mod state;

use std::fmt;

use actorlm_backends::Sampled;
use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::engine::Answer;
use crate::supervisor::Reclaim;
use crate::ticket::{Ticket, TicketId};
use crate::{Error, FinishReason, Piece};
pub use handle::{Claim, SessionHandle};
pub(crate) use limits::Limits;
pub use reader::Reader;
use state::Request;
pub(crate) use state::SessionState;

/// Names a session within its runtime. No id is used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub(crate) u64);

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The state of one session.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Tokens in the history.
    pub history_tokens: usize,
    /// Tokens of the history that have KV. The rest are computed when they are needed.
    pub cached_tokens: usize,
    /// Bytes of the KV pages that the session holds.
    pub kv_bytes: u64,
    /// Whether an operation is running.
    pub busy: bool,
    /// The time since the last operation ended; zero while one runs.
    pub idle: std::time::Duration,
}

pub(crate) enum Message {
    /// Answered with the length of the prompt.
    Start(Box<Request>, Answer<Result<usize, Error>>),
    /// The caller is done with an operation, having seen this many tokens. `None` undoes it.
    Release {
        ticket: TicketId,
        kept: Option<usize>,
    },
    History(Answer<Vec<u32>>),
    Info(Answer<SessionInfo>),
    /// Answered with the final length, once the pages are free.
    Close(Option<Answer<usize>>),
    Sampled {
        ticket: TicketId,
        sampled: Sampled,
        finish_reason: Option<FinishReason>,
    },
    Returned(Box<Ticket>),
    Reclaim(Reclaim),
}

/// What an operation's caller is told: a piece, the end of an append, or a failure.
type Event = Result<Option<Piece>, Error>;

pub(crate) struct SessionActor;

impl Actor for SessionActor {
    type Msg = Message;
    type State = SessionState;
    type Arguments = SessionState;

    async fn pre_start(
        &self,
        _: ActorRef<Message>,
        state: SessionState,
    ) -> Result<SessionState, ActorProcessingErr> {
        Ok(state)
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut SessionState,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Start(request, answer) => answer.send(state.start(*request)),
            Message::Release { ticket, kept } => state.release(ticket, kept),
            Message::History(answer) => answer.send(state.history()),
            Message::Info(answer) => answer.send(state.info()),
            Message::Close(answer) => state.close(answer),
            Message::Sampled {
                ticket,
                sampled,
                finish_reason,
            } => state.commit(ticket, sampled, finish_reason),
            Message::Returned(ticket) => state.take_back(*ticket),
            Message::Reclaim(reclaim) => state.give_up(reclaim),
        }
        state.proceed(&myself);
        Ok(())
    }
}
