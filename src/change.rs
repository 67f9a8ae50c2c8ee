//! One operation's hold on a session. It keeps the state folder and the history budget in step
//! with the session, however the operation ends.

use actorlm_actors::{Claim, Edit};

use crate::conversation::Conversation;
use crate::storage::Receipt;
use crate::{Error, Session};

pub(crate) struct Change {
    pub session: Session,
    pub claim: Claim,
    /// Whether the folder and the session may differ if this is dropped now.
    pub may_differ: bool,
}

impl Change {
    pub fn new(session: Session, claim: Claim) -> Self {
        Self {
            session,
            claim,
            may_differ: false,
        }
    }

    /// Queues the history as it is now, with what `edit` makes of the conversation. `None` if the
    /// session is not one that is stored.
    pub fn store(&mut self, edit: impl FnOnce(&mut Conversation)) -> Option<Receipt> {
        let Session {
            runtime,
            handle,
            data,
        } = &self.session;
        let state = runtime
            .state
            .as_ref()
            .filter(|_| handle.label().is_some())?;
        let mut conversation = data.conversation.lock().clone();
        edit(&mut conversation);
        self.may_differ = true;
        Some(state.put(handle, conversation, data.stored.clone()))
    }

    /// Stores an open edit of the history, and one of the conversation, and then makes both final.
    pub async fn commit(
        &mut self,
        history: Option<Edit>,
        edit: impl Fn(&mut Conversation),
    ) -> Result<(), Error> {
        if let Some(receipt) = self.store(&edit) {
            receipt.await?;
        }
        history.into_iter().for_each(Edit::keep);
        edit(&mut self.session.data.conversation.lock());
        self.may_differ = false;
        Ok(())
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        if self.may_differ {
            self.store(|_| ());
        }
        let Session { data, handle, .. } = &self.session;
        data.recount(handle.history_len());
    }
}
