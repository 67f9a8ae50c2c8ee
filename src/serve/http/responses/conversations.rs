//! OpenAI's Conversations: lists of items under an id, which responses read and add to.

use axum::response::Response;
use serde_json::{Value, json};

use super::pending::resolve;
use super::request::{take_items, take_metadata};
use super::store::Commit;
use super::tables::{Tables, item_list};
use super::{Located, answer};
use crate::serve::http::body::{Held, Incoming};
use crate::serve::http::sessions::SessionChoice;
use crate::serve::{ApiError, random_id};
use crate::wire::items::Item;

fn add(tables: &Tables<'_>, id: &str, items: &mut [Item], held: &mut Held) -> Result<(), ApiError> {
    resolve(tables, items, held)?;
    tables.add_items(id, id, items, true)?;
    tables.check_conversations_fit()
}

pub(in crate::serve::http) async fn create(incoming: Incoming) -> Result<Response, ApiError> {
    let caller = incoming.caller.clone();
    let parsing = incoming
        .or_empty_object()
        .parse(|fields, _| Ok((take_items(fields, "items")?, take_metadata(fields)?)));
    let ((mut items, metadata), mut held) = parsing.await?;
    let id = format!("conv_{}", random_id()?);
    let object = json!({ "id": id, "object": "conversation", "created_at": chrono::Utc::now().timestamp(), "metadata": metadata });
    let write = caller.responses.transact(Commit::Durable, move |tables| {
        tables.put_conversation(&id, &object)?;
        add(tables, &id, &mut items, &mut held)?;
        held.respond(object.to_string())
    });
    write.await
}

pub(in crate::serve::http) async fn get(
    Located { ids: id, .. }: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    answer(incoming, Commit::Lazy, move |tables| {
        tables.conversation(&id)
    })
    .await
}

pub(in crate::serve::http) async fn update(
    Located { ids: id, .. }: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    let caller = incoming.caller.clone();
    let (metadata, held) = incoming.parse(|fields, _| take_metadata(fields)).await?;
    let write = caller.responses.transact(Commit::Durable, move |tables| {
        let old: Value = serde_json::from_str(&tables.conversation(&id)?).unwrap_or_default();
        let object = json!({ "id": id, "object": "conversation", "created_at": old["created_at"], "metadata": metadata });
        tables.put_conversation(&id, &object)?;
        tables.check_conversations_fit()?;
        held.respond(object.to_string())
    });
    write.await
}

pub(in crate::serve::http) async fn delete(
    Located { ids: id, .. }: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    let label = SessionChoice::default().label_of(id.as_bytes());
    let deleted = json!({ "id": id, "object": "conversation.deleted", "deleted": true });
    let delete = incoming
        .caller
        .responses
        .transact(Commit::Erasing, move |tables| {
            tables.conversation(&id)?;
            Ok(tables.delete_thread(&id)?)
        });
    delete.await?;
    incoming.close_cache(label).await;
    incoming.into_held().respond(deleted.to_string())
}

pub(in crate::serve::http) async fn list_items(
    Located { ids: id, query }: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    let page = query.into_page()?;
    answer(incoming, Commit::Lazy, move |tables| {
        tables.conversation(&id)?;
        tables.list_items(&id, &page)
    })
    .await
}

pub(in crate::serve::http) async fn add_items(
    Located { ids: id, .. }: Located<String>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    let caller = incoming.caller.clone();
    let (mut items, mut held) = incoming
        .parse(|fields, _| take_items(fields, "items"))
        .await?;
    let write = caller.responses.transact(Commit::Durable, move |tables| {
        tables.conversation(&id)?;
        add(tables, &id, &mut items, &mut held)?;
        let added = items
            .iter()
            .map(|item| (item.id().into(), item.0.to_string()));
        held.respond(item_list(&Vec::from_iter(added), false))
    });
    write.await
}

pub(in crate::serve::http) async fn get_item(
    Located {
        ids: (id, item), ..
    }: Located<(String, String)>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    answer(incoming, Commit::Lazy, move |tables| {
        tables.conversation(&id)?;
        tables.item(&item, Some(&id))
    })
    .await
}

pub(in crate::serve::http) async fn delete_item(
    Located {
        ids: (id, item), ..
    }: Located<(String, String)>,
    incoming: Incoming,
) -> Result<Response, ApiError> {
    let label = SessionChoice::default().label_of(id.as_bytes());
    let delete = incoming
        .caller
        .responses
        .transact(Commit::Erasing, move |tables| {
            let conversation = tables.conversation(&id)?;
            tables.delete_item(&item, &id)?;
            Ok(conversation)
        });
    let conversation = delete.await?;
    incoming.close_cache(label).await;
    incoming.into_held().respond(conversation)
}
