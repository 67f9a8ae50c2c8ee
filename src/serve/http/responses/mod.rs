//! OpenAI's Responses API, with stored responses and conversations.

pub(super) mod conversations;
mod pending;
mod request;
mod schema;
mod store;
mod tables;
mod writer;

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use axum::response::Response;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::body::Incoming;
use super::run::{self, Job, ResponseWriter};
use crate::chat::overflow::kept_from;
use crate::serve::{ApiError, ErrorKind, random_id};
use crate::wire::items::{Item, items_of};
use crate::{Overflow, Role, Turn};
use pending::{Pending, read_context};
use request::History;
pub(super) use request::parse;
use store::Commit;
pub(in crate::serve) use store::{ResponseStore, TenantResponses};
use tables::{Page, Tables};
use writer::Writer;

const DEFAULT_PAGE_ITEMS: usize = 20;
const MAX_PAGE_ITEMS: usize = 100;

/// The ids in a route, and its query.
pub(super) struct Located<T> {
    ids: T,
    query: ListQuery,
}

#[derive(Deserialize)]
struct ListQuery {
    after: Option<String>,
    limit: Option<usize>,
    order: Option<String>,
    stream: Option<bool>,
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Located<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let Path(ids) = Path::from_request_parts(parts, state)
            .await
            .map_err(ApiError::invalid)?;
        let Query(query) = Query::try_from_uri(&parts.uri).map_err(ApiError::invalid)?;
        Ok(Self { ids, query })
    }
}

impl ListQuery {
    fn into_page(self) -> Result<Page, ApiError> {
        let limit = self.limit.unwrap_or(DEFAULT_PAGE_ITEMS);
        if !(1..=MAX_PAGE_ITEMS).contains(&limit) {
            return Err(ApiError::invalid(format!(
                "limit must be from 1 to {MAX_PAGE_ITEMS}"
            )));
        }
        let is_ascending = match self.order.as_deref() {
            None | Some("desc") => false,
            Some("asc") => true,
            Some(_) => return Err(ApiError::invalid("order must be asc or desc")),
        };
        Ok(Page {
            after: self.after,
            limit,
            is_ascending,
        })
    }
}

pub(super) async fn create(mut incoming: Incoming) -> Result<Response, ApiError> {
    let caller = incoming.caller.clone();
    let headers = std::mem::take(&mut incoming.headers);
    let (mut request, held) = incoming.parse(parse).await?;
    let unique = random_id()?;
    let id = format!("resp_{unique}");
    let sessions = &mut request.sessions;
    sessions.take_key_from(&headers);
    if request.is_stored {
        sessions.key.get_or_insert_with(|| id.clone().into());
    }
    let conversation = match &request.history {
        History::Conversation(id) => Some(id.as_str()),
        _ => None,
    };
    let in_progress = caller.responses.start(&id, conversation)?;
    let cancel = in_progress.cancellation();
    let (context, held) = read_context(
        &caller,
        &id,
        &request.history,
        request.input,
        sessions,
        held,
    )
    .await?;

    let mut fields = request.repeated;
    fields.insert("id".into(), id.clone().into());
    fields.insert(
        "model".into(),
        caller.server.settings.model_name.clone().into(),
    );
    let pending = Pending::new(caller.responses.clone(), id, request.is_stored, in_progress);
    // An item's id must not give away its response's.
    let mut writer = Writer::new(
        fields,
        random_id()?,
        request.tools,
        request.is_streamed,
        cancel.clone(),
        pending,
    );
    let in_progress_json = writer.json();
    writer
        .pending
        .begin(
            request.history,
            context.input,
            sessions,
            in_progress_json.clone(),
        )
        .await?;

    let turn = Turn::whole(request.options, context.messages);
    let job = Job {
        cancel,
        ..Job::chat(turn, request.sampling, request.sessions)
    };
    match run::start(&caller, job, &mut writer, held).await {
        Ok(started) if request.is_background => started.detach(writer, in_progress_json),
        Ok(started) => started.respond(&caller, writer).await,
        // Codex and others compact their history only if they learn of this from an event.
        Err(error) if error.kind == ErrorKind::TooLong && request.is_streamed => {
            Ok(run::event_stream(futures_util::stream::iter(
                writer.closing_events(Some(error)).await,
            )))
        }
        Err(error) => Err(error),
    }
}

pub(super) async fn get(
    Located { ids: id, query }: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    if query.stream == Some(true) {
        return Err(ApiError::invalid(
            "a stream cannot be resumed; leave stream out to get the response whole",
        ));
    }
    let read = incoming
        .caller
        .responses
        .transact(Commit::Lazy, move |tables| tables.response(&id));
    let stored = read.await?;
    incoming.into_held().respond(stored.object)
}

pub(super) async fn cancel(
    located: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    incoming.caller.responses.cancel(&located.ids).await;
    get(located, incoming).await
}

pub(super) async fn delete(
    Located { ids: id, .. }: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    let caller = &incoming.caller;
    caller.responses.cancel(&id).await;
    let deleted = json!({ "id": id, "object": "response", "deleted": true });
    let delete = caller.responses.transact(Commit::Erasing, move |tables| {
        let stored = tables.response(&id)?;
        tables.delete_response(&id)?;
        Ok(stored.session_label)
    });
    incoming.close_cache(delete.await?).await;
    incoming.into_held().respond(deleted.to_string())
}

impl Incoming {
    /// Erases the copy that a session has of deleted items, unless a reply is running in it.
    async fn close_cache(&self, label: String) {
        let admin = self.caller.runtime.admin();
        if admin
            .inspect(label.as_str())
            .await
            .is_ok_and(|session| !session.busy)
        {
            let _ = admin.close(label).await;
        }
    }
}

/// Answers with the JSON that one transaction gives.
async fn answer(
    incoming: Incoming,
    commit: Commit,
    work: impl FnOnce(&Tables<'_>) -> Result<String, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let json = incoming.caller.responses.transact(commit, work).await?;
    incoming.into_held().respond(json)
}

pub(super) async fn input_items(
    Located { ids: id, query }: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    let page = query.into_page()?;
    answer(incoming, Commit::Lazy, move |tables| {
        tables.response(&id)?;
        tables.list_items(&id, &page)
    })
    .await
}

pub(super) async fn count_tokens(incoming: Incoming) -> Result<Response, ApiError> {
    let caller = incoming.caller.clone();
    let (mut request, held) = incoming.parse(parse).await?;
    let _permit = caller.enqueue(1)?;
    let (context, held) = read_context(
        &caller,
        "",
        &request.history,
        request.input,
        &mut request.sessions,
        held,
    )
    .await?;
    let tokens = caller
        .runtime
        .tokenize_chat(Turn::whole(request.options, context.messages))
        .await?;
    held.respond(
        json!({ "object": "response.input_tokens", "input_tokens": tokens.len() }).to_string(),
    )
}

/// Answers with the items that take the place of the input: those that no summary covers, around a `compaction` item.
pub(super) async fn compact(incoming: Incoming) -> Result<Response, ApiError> {
    let caller = incoming.caller.clone();
    let (mut request, held) = incoming.parse(parse).await?;
    let _permit = caller.enqueue(1)?;
    let (context, held) = read_context(
        &caller,
        "",
        &request.history,
        request.input,
        &mut request.sessions,
        held,
    )
    .await?;
    let messages = context.messages.clone();
    let session = request.sessions.spawn(&caller.runtime).await?;
    session
        .add_messages(Turn::whole(
            request.options.overflow(Overflow::Truncate),
            context.messages,
        ))
        .await?;
    let compaction = session.compact().await?;
    caller.record.add_tokens(
        compaction.prompt_tokens,
        compaction.cached_tokens,
        compaction.generated_tokens,
    );
    // The instructions come before the items' messages.
    let summarised = compaction
        .messages
        .saturating_sub(session.messages().len() - messages.len());

    let unique = random_id()?;
    let system = messages
        .iter()
        .take_while(|message| message.role == Role::System);
    let mut output = Vec::from_iter(system.flat_map(items_of));
    if !compaction.summary.is_empty() {
        output.push(json!({ "type": "compaction", "encrypted_content": compaction.summary }));
    }
    output.extend(kept_from(&messages, summarised, |message| message.role).flat_map(items_of));
    let complete =
        |(index, item)| Item::new(item, &format!("{unique}{index:x}")).map(|Item(item)| item);
    let output: Result<Vec<_>, _> = output.into_iter().enumerate().map(complete).collect();
    let compacted = json!({
        "id": format!("resp_{}", random_id()?),
        "object": "response.compaction",
        "created_at": chrono::Utc::now().timestamp(),
        "output": output.map_err(ApiError::invalid)?,
        "usage": writer::usage(compaction.prompt_tokens, compaction.cached_tokens, compaction.generated_tokens, 0),
    });
    held.respond(compacted.to_string())
}
