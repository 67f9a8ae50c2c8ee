//! The session actor. It owns the KV cache and the stream, and alone adds generated tokens to the log.

mod operation;
mod state;

use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::protocol::SessionMessage;
pub(crate) use state::SessionState;

pub(crate) struct SessionActor;

impl Actor for SessionActor {
    type Msg = SessionMessage;
    // Boxed, as ractor's futures would each hold a copy's worth of space.
    type State = Box<SessionState>;
    type Arguments = Box<SessionState>;

    async fn pre_start(
        &self,
        _: ActorRef<SessionMessage>,
        state: Self::State,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(state)
    }

    async fn handle(
        &self,
        myself: ActorRef<SessionMessage>,
        message: SessionMessage,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let record = state.record.clone();
        let _span = record.span.enter();
        let log = &mut *record.log.lock();
        match message {
            SessionMessage::Start(request, answer) => answer.send(state.start(*request, log)),
            SessionMessage::Edited => {}
            SessionMessage::Flush(answer) => answer.send(()),
            SessionMessage::Fork(request) => state.forks.push(*request),
            SessionMessage::Sampled {
                ticket,
                sampled,
                finish_reason,
            } => state.on_sampled(ticket, sampled, finish_reason, log),
            SessionMessage::EncodeImage(ticket, request) => state.encode_image(ticket, *request),
            SessionMessage::Failed(ticket, failure) => state.on_failed(ticket, failure),
            SessionMessage::Returned(returned) => state.on_ticket_returned(*returned),
            SessionMessage::Reclaim(reclaim) => state.reclaim(reclaim),
            SessionMessage::Cancel => state.cancel(),
            SessionMessage::Close => state.close(),
            // Unlike `panic!`, this leaves the report to the supervisor.
            SessionMessage::Crash => {
                std::panic::resume_unwind(Box::new("an admin asked for a crash"))
            }
        }
        state.proceed(&myself, log);
        Ok(())
    }
}
