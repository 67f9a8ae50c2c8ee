//! The session actor. It owns the KV cache and the stream, and alone adds generated tokens to the log.

mod handle;
mod limits;
mod log;
mod operation;
mod policy;
mod reader;
mod record;
mod state;

use std::fmt;

use actorlm_backends::Sampled;
use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::mailbox::Answer;
use crate::supervisor::{Birth, Reclaim};
use crate::ticket::{Ended, TicketId};
use crate::{Error, FinishReason};
pub use handle::{Claim, SessionHandle};
pub(crate) use limits::Limits;
use operation::Request;
pub use policy::{LengthLimits, Policy};
pub use reader::{Edit, Reader};
pub(crate) use record::Record;
pub use record::Seed;
pub(crate) use state::SessionState;

/// Names a session within its runtime. No id is used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct SessionId(pub(crate) u64);

impl From<u64> for SessionId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl From<SessionId> for u64 {
    fn from(id: SessionId) -> Self {
        id.0
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub(crate) enum Message {
    /// Answered with the length of the prompt.
    Start(Box<Request>, Answer<Result<usize, Error>>),
    /// An edit has ended, so the cache may need trimming.
    Edited,
    /// Answered once all earlier messages have had their effect.
    Flush(Answer<()>),
    Fork(Box<Birth>),
    Sampled {
        ticket: TicketId,
        sampled: Sampled,
        finish_reason: Option<FinishReason>,
    },
    Returned(Box<Ended>),
    Reclaim(Reclaim),
    Cancel,
    /// The actor stops once its pages are free.
    Close,
    Crash,
}

pub(crate) struct SessionActor;

impl Actor for SessionActor {
    type Msg = Message;
    // Boxed, as ractor's futures would each hold a copy's worth of space.
    type State = Box<SessionState>;
    type Arguments = Box<SessionState>;

    async fn pre_start(
        &self,
        _: ActorRef<Message>,
        state: Self::State,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(state)
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let record = state.record.clone();
        let _span = record.span.enter();
        let log = &mut *record.log.lock();
        match message {
            Message::Start(request, answer) => answer.send(state.start(*request, log)),
            Message::Edited => {}
            Message::Flush(answer) => answer.send(()),
            Message::Fork(birth) => state.forks.push(*birth),
            Message::Sampled {
                ticket,
                sampled,
                finish_reason,
            } => state.commit(ticket, sampled, finish_reason, log),
            Message::Returned(ended) => state.take_back(*ended),
            Message::Reclaim(reclaim) => state.give_up(reclaim),
            Message::Cancel => state.cancel(),
            Message::Close => state.close(),
            // Unlike `panic!`, this leaves the report to the supervisor.
            Message::Crash => std::panic::resume_unwind(Box::new("an admin asked for a crash")),
        }
        state.proceed(&myself, log);
        Ok(())
    }
}
