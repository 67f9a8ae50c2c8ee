//! A response's place in the store, from before its first token until it has ended.

use serde_json::Value;

use super::request::History;
use super::store::{Commit, InProgress, TenantResponses};
use super::tables::{NewResponse, Tables};
use crate::Message;
use crate::chat::json::MAX_JSON_VALUES;
use crate::serve::http::body::Held;
use crate::serve::http::sessions::SessionChoice;
use crate::serve::{ApiError, Caller, ErrorKind};
use crate::wire::items::{Item, Transcript};

/// Stored items are read, and then become messages.
const COPIES_OF_HISTORY: usize = 2;

/// Replaces references by the items that they name.
pub(super) fn resolve(
    tables: &Tables<'_>,
    items: &mut [Item],
    held: &mut Held,
) -> Result<(), ApiError> {
    for item in items {
        if let Some(id) = item.referred_id() {
            let json = tables.item(id, None)?;
            held.reserve_json(&json)?;
            *item = parse(&json)?;
        }
    }
    Ok(())
}

fn parse(json: &str) -> Result<Item, ApiError> {
    let damaged = |cause| {
        ApiError::new(
            ErrorKind::FailedPrecondition,
            format!("a stored item is damaged: {cause}"),
        )
    };
    serde_json::from_str(json).map(Item).map_err(damaged)
}

/// All that a response follows.
pub(super) struct Context {
    pub messages: Vec<Message>,
    /// The request's own items, with no references.
    pub input: Vec<Item>,
}

/// Reads what comes before `input`, and has `sessions` choose the session that holds its KV.
pub(super) async fn read_context(
    caller: &Caller,
    id: &str,
    history: &History,
    mut input: Vec<Item>,
    sessions: &mut SessionChoice,
    mut held: Held,
) -> Result<(Context, Held), ApiError> {
    let mut earlier = Vec::new();
    if !matches!(history, History::None) || input.iter().any(|item| item.referred_id().is_some()) {
        let history = history.clone();
        let read = caller.responses.transact(Commit::Lazy, move |tables| {
            resolve(tables, &mut input, &mut held)?;
            let reserve = |bytes| {
                held.memory
                    .resize(held.memory.bytes() + COPIES_OF_HISTORY * bytes)
            };
            let mut parent = None;
            let earlier = match &history {
                History::None => Vec::new(),
                History::Conversation(id) => tables
                    .conversation(id)
                    .and_then(|_| tables.history(id, reserve))?,
                History::Response(id) => {
                    let stored = parent.insert(tables.response(id)?);
                    if stored.is_running {
                        return Err(ApiError::new(
                            ErrorKind::Busy,
                            "the previous response is still in progress; wait for it to end",
                        ));
                    } else if serde_json::from_str::<Value>(&stored.object)
                        .is_ok_and(|object| object.get("conversation").is_some())
                    {
                        return Err(ApiError::invalid(
                            "the previous response is part of a conversation; give that instead",
                        ));
                    }
                    tables.history(id, reserve)?
                }
            };
            Ok((earlier, parent, input, held))
        });
        let parent;
        (earlier, parent, input, held) = read.await?;
        match parent {
            // The first child goes on in its parent's session, and each later one in a fork.
            Some(parent) if parent.has_children => {
                sessions.key = Some(id.into());
                sessions.parent_key = Some(parent.session_key);
            }
            Some(parent) => sessions.key = Some(parent.session_key),
            None => {}
        }
    }
    if let History::Conversation(id) = history {
        sessions.key = Some(id.as_bytes().into());
    }
    let bytes = held.memory.bytes();
    let convert = move || {
        let mut transcript = Transcript::default();
        for json in earlier {
            transcript.push(&parse(&json)?).map_err(ApiError::invalid)?;
            if transcript.size.values > MAX_JSON_VALUES {
                return Err(ApiError::invalid(format!(
                    "the items before this response have more than {MAX_JSON_VALUES} values; begin anew, from a summary"
                )));
            }
            held.memory.resize(bytes + transcript.size.heap_bytes())?;
        }
        for item in &input {
            transcript.push(item).map_err(ApiError::invalid)?;
        }
        Ok((
            Context {
                messages: transcript.messages,
                input,
            },
            held,
        ))
    };
    caller.server.intake.run(bytes, convert).await
}

/// Dropping it before it has [ended](Self::end) takes the response out of the store again.
pub(super) struct Pending {
    store: TenantResponses,
    id: String,
    is_stored: bool,
    /// It is known once the response's row has been written.
    thread: Option<String>,
    /// A conversation, and the input that joins it if the response succeeds.
    conversation: Option<(String, Vec<Item>)>,
    in_progress: Option<InProgress>,
}

impl Pending {
    pub fn new(
        store: TenantResponses,
        id: String,
        is_stored: bool,
        in_progress: InProgress,
    ) -> Self {
        Self {
            store,
            id,
            is_stored,
            thread: None,
            conversation: None,
            in_progress: Some(in_progress),
        }
    }

    /// Makes room, and stores the response as one that is in progress. That keeps its ancestors from being evicted.
    pub async fn begin(
        &mut self,
        history: History,
        input: Vec<Item>,
        sessions: &SessionChoice,
        object: String,
    ) -> Result<(), ApiError> {
        if let History::Conversation(id) = &history {
            self.conversation = Some((id.clone(), input.clone()));
        } else if !self.is_stored {
            return Ok(());
        }
        let session_key = sessions.key.clone().unwrap_or_default();
        let mut response = NewResponse {
            id: self.id.clone(),
            thread: self.id.clone(),
            parent: None,
            session_label: sessions.label_of(&session_key),
            session_key,
            object,
        };
        let is_stored = self.is_stored;
        let write = self.store.transact(Commit::Lazy, move |tables| {
            match history {
                History::None => {}
                History::Conversation(id) => {
                    tables.conversation(&id)?;
                    tables.check_conversations_fit()?;
                    tables.touch(&id)?;
                }
                History::Response(parent) => {
                    response.thread = tables.response(&parent)?.thread;
                    response.parent = Some(parent);
                }
            }
            if !is_stored {
                return Ok(None);
            } else if !tables.make_room(&response.thread)? && response.parent.is_some() {
                let cause = "this chain of responses has outgrown --response-quota; begin anew from a summary, or raise it";
                return Err(ApiError::new(ErrorKind::Exhausted, cause));
            }
            tables.begin_response(&response, &input)?;

            tables.check_tenant_fits()?;
            Ok(Some(response.thread))
        });
        self.thread = write.await?;
        Ok(())
    }

    /// Returns when the response is on the disk. One that has failed adds nothing to its conversation.
    pub async fn end(
        &mut self,
        object: String,
        output: Vec<Item>,
        has_failed: bool,
    ) -> Result<(), ApiError> {
        let conversation = self.conversation.take().filter(|_| !has_failed);
        if self.thread.is_some() || conversation.is_some() {
            let id = self.id.clone();
            let thread = self.thread.clone();
            let write = self.store.transact(Commit::Durable, move |tables| {
                if let Some(thread) = thread {
                    tables.end_response(&id, &thread, &object, &output)?;
                }
                // It may have been deleted meanwhile.
                if let Some((id, input)) =
                    conversation.filter(|(id, _)| tables.conversation(id).is_ok())
                {
                    tables.add_items(&id, &id, &[input, output].concat(), true)?;
                }
                Ok(())
            });
            write.await?;
        }
        self.in_progress = None;
        Ok(())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let in_progress = self.in_progress.take().filter(|_| self.is_stored);
        let Some((in_progress, tokio)) =
            in_progress.zip(tokio::runtime::Handle::try_current().ok())
        else {
            return;
        };
        let store = self.store.clone();
        let id = self.id.clone();
        tokio.spawn(async move {
            let _ = store
                .transact(Commit::Lazy, move |tables| Ok(tables.delete_response(&id)?))
                .await;
            drop(in_progress);
        });
    }
}
