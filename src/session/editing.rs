//! Changes to a conversation that generate nothing.

use std::time::Duration;

use crate::chat::conversation::{Conversation, TurnMark};
use crate::chat::counted::Counted;
use crate::chat::json::JsonSize;
use crate::{Error, Message, Overflow, Role, Session, Tool, Turn};

/// A call that is still preparing its prompt has nothing to cancel yet, so cancelling is repeated this often.
const CANCEL_INTERVAL: Duration = Duration::from_millis(10);

impl Conversation {
    fn has_system(&self) -> bool {
        self.messages
            .first()
            .is_some_and(|first| first.role == Role::System)
    }

    fn set_system(&mut self, prompt: Option<String>) {
        let removed = usize::from(self.has_system());
        let added = usize::from(prompt.is_some());
        self.messages.splice(
            ..removed,
            prompt.map(|prompt| Counted::new(Message::system(prompt))),
        );
        let starts = self.turns.iter_mut().map(|turn| &mut turn.first_message);
        for index in starts.chain(self.summary.as_mut().map(|summary| &mut summary.cut)) {
            *index = index.saturating_sub(removed) + added;
        }
    }
}

impl Session {
    /// Checks and stores a change. The history follows it at the next chat turn.
    async fn edit(&self, change: impl FnOnce(&mut Conversation)) -> Result<(), Error> {
        let mut transaction = self.begin()?;
        let mut edited = self.data.conversation.lock().clone();
        change(&mut edited);
        self.runtime.check_conversation(&edited)?;
        let bytes = |size: JsonSize| size.text_bytes + size.image_bytes;
        if bytes(edited.size()) > bytes(self.data.conversation.lock().size()) {
            self.check_storage()?;
        }
        self.runtime
            .reserve_growth(&self.data, &edited, self.handle.history_len())
            .await?;
        transaction
            .commit(None, |conversation| *conversation = edited.clone())
            .await
    }

    /// Adds messages to the conversation, as a turn with no reply. The model reads them with the next [`chat`](Self::chat).
    ///
    /// ```
    /// use actorlm::Message;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// let session = runtime.spawn().await?;
    /// session.add_messages(vec![Message::user("2 + 2?"), Message::assistant("4")]).await?;
    /// assert_eq!(session.undo().await?.len(), 2);
    /// # Ok(()) }
    /// ```
    pub async fn add_messages(&self, turn: impl Into<Turn>) -> Result<(), Error> {
        let turn = turn.into();
        if turn.messages.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.edit(|conversation| {
            let turn = turn.open(conversation);
            *conversation = turn.conversation;
            conversation.turns.push(TurnMark {
                first_message: turn.first_message,
                history_tokens: self.handle.history_len(),
            });
        })
        .await
    }

    /// Takes back the last turn, with its reply, and returns its messages. There are none if the conversation has no turn.
    pub async fn undo(&self) -> Result<Vec<Message>, Error> {
        let mut transaction = self.begin()?;
        let mut conversation = self.data.conversation.lock().clone();
        let Some(last) = conversation.turns.last() else {
            return Ok(Vec::new());
        };
        let undone = conversation
            .messages
            .get(last.first_message..)
            .unwrap_or_default();
        let undone = undone
            .iter()
            .map(|message| Message::clone(message))
            .collect();
        conversation.pop_turn();
        let len = conversation
            .turns
            .last()
            .map_or(0, |turn| turn.history_tokens);
        let edit = transaction
            .claim
            .rewind(len.min(self.handle.history_len()))?;
        transaction
            .commit(Some(edit), Conversation::pop_turn)
            .await?;
        Ok(undone)
    }

    /// Empties the history and the conversation, but for the system prompt and the tools.
    pub async fn clear(&self) -> Result<(), Error> {
        let mut transaction = self.begin()?;
        let edit = transaction.claim.rewind(0)?;
        let clear = |conversation: &mut Conversation| {
            conversation
                .messages
                .truncate(usize::from(conversation.has_system()));
            conversation.turns.clear();
            conversation.summary = None;
        };
        transaction.commit(Some(edit), clear).await
    }

    /// The system prompt, which is the first message if that has the role.
    pub fn system(&self) -> Option<String> {
        let conversation = self.data.conversation.lock();
        conversation
            .has_system()
            .then(|| conversation.messages[0].content.clone())
    }

    /// Replaces the system prompt, or with `None` removes it. The next turn computes the whole conversation again.
    pub async fn set_system(&self, prompt: Option<&str>) -> Result<(), Error> {
        self.edit(|conversation| conversation.set_system(prompt.map(String::from)))
            .await
    }

    /// The tools that the model is offered.
    pub fn tools(&self) -> Vec<Tool> {
        self.data.conversation.lock().tools.to_vec()
    }

    /// Replaces them. With most templates, the next turn then computes the whole conversation again.
    pub async fn set_tools(&self, tools: Vec<Tool>) -> Result<(), Error> {
        self.edit(|conversation| conversation.tools = Counted::new(tools))
            .await
    }

    /// What a turn does when the conversation has outgrown the context.
    pub fn overflow(&self) -> Overflow {
        self.data.conversation.lock().overflow
    }

    /// Changes that, also for a conversation that is already too long.
    pub async fn set_overflow(&self, policy: Overflow) -> Result<(), Error> {
        self.edit(|conversation| conversation.overflow = policy)
            .await
    }

    /// Ends the operation in progress, if there is one, and returns when the session is free, so that the next call does not meet
    /// [`Error::Busy`]. A reply keeps the pieces that it had. It ends when its holder has read those, or has dropped it.
    pub async fn cancel(&self) -> Result<(), Error> {
        loop {
            self.handle.check_open()?;
            self.runtime.admin().cancel(self.id()).await?;
            if tokio::time::timeout(CANCEL_INTERVAL, self.handle.until_free())
                .await
                .is_ok()
            {
                return Ok(());
            }
        }
    }
}
