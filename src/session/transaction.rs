//! The library's side of one operation on a session. It keeps the state folder and the history budget
//! consistent with the session, however the operation ends.

use actorlm_actors::{Claim, Edit};

use crate::chat::conversation::Conversation;
use crate::storage::Receipt;
use crate::{Error, Session};

/// Holds the claim on a session until the operation has been stored.
pub(crate) struct Transaction {
    pub session: Session,
    pub claim: Claim,
    /// Whether the state folder may differ from the session. If so, dropping this stores the session again.
    pub is_dirty: bool,
}

impl Transaction {
    pub fn new(session: Session, claim: Claim) -> Self {
        Self {
            session,
            claim,
            is_dirty: false,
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
        self.is_dirty = true;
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
        if let Some(history) = history {
            history.keep();
        }
        edit(&mut self.session.data.conversation.lock());
        self.is_dirty = false;
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if self.is_dirty {
            self.store(|_| ());
        }
        let Session { data, handle, .. } = &self.session;
        data.recount(handle.history_len(), &handle.images());
    }
}
