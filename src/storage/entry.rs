//! A stored session is a log of entries. Each says how much of the session to keep and what to add, so
//! a turn writes only what is new.

use serde::{Deserialize, Serialize};

use super::images::{FileRecord, ImageTable, SpanRecord, pack};
use super::records::{MessageRecord, SetupRecord, TurnRecord};
use super::state::SessionContents;
use super::{token_bytes, tokens_of};
use crate::chat::conversation::{Conversation, TurnMark, common_len};

/// The database's page size, and how much of a long row each overflow page holds.
pub(super) const PAGE_BYTES: usize = 1024;
const OVERFLOW_BYTES: usize = PAGE_BYTES - 4;
/// SQLite keeps the start of a row in a B-tree page. It moves those as the tree is balanced, and can
/// leave copies that `secure_delete` never finds. Overflow pages stay put and are zeroed when freed. So
/// an entry is this many zeros, which take the B-tree's share, and then whole overflow pages.
const LEADING_ZEROS: usize = 128;
const HEADER_BYTES: usize = 2 * size_of::<u64>();

#[derive(Serialize, Deserialize)]
struct Changes<'a> {
    kept_tokens: usize,
    kept_messages: usize,
    kept_turns: usize,
    messages: Vec<MessageRecord<'a>>,
    turns: Vec<TurnRecord>,
    /// Only if any of it has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    setup: Option<SetupRecord<'a>>,
    #[serde(default, skip_serializing_if = "is_zero")]
    kept_image_spans: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    image_spans: Vec<SpanRecord>,
    /// The files that follow the tokens.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<FileRecord>,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

pub(super) struct Entry {
    pub body: Vec<u8>,
    /// Its size without padding.
    pub content_bytes: usize,
}

fn summary_of(conversation: &Conversation) -> Option<(usize, &str)> {
    let summary = conversation.summary.as_ref()?;
    Some((summary.cut, summary.text()))
}

/// The entry that turns `old` into `new`.
pub(super) fn encode(old: &SessionContents, new: &SessionContents) -> Entry {
    let before = &old.conversation;
    let after = &new.conversation;
    let kept_tokens = common_len(old.tokens.iter(), new.tokens.iter());
    let kept_turns = common_len(before.turns.iter(), after.turns.iter());
    let message_pairs = before.messages.iter().zip(&after.messages);
    let kept_messages = message_pairs.take_while(|(a, b)| a.is_same(b)).count();
    let has_same_setup = before.tools.is_same(&after.tools)
        && before.template_arguments.is_same(&after.template_arguments)
        && before.end_tokens == after.end_tokens
        && before.cache_salt == after.cache_salt
        && before.overflow == after.overflow
        && summary_of(before) == summary_of(after);
    let kept_image_spans = common_len(old.images.iter(), new.images.iter());
    let added_spans = &new.images[kept_image_spans..];
    let of_messages = after.messages[kept_messages..]
        .iter()
        .flat_map(|message| message.images())
        .map(|image| &image.0);
    let (images, image_bytes) = pack(
        of_messages.chain(added_spans.iter().map(|span| &span.image)),
        old.image_files(),
    );
    let changes = Changes {
        kept_image_spans,
        image_spans: added_spans.iter().map(Into::into).collect(),
        images,
        kept_tokens,
        kept_messages,
        kept_turns,
        messages: after.messages[kept_messages..]
            .iter()
            .map(Into::into)
            .collect(),
        turns: after.turns[kept_turns..].iter().map(Into::into).collect(),
        setup: (!has_same_setup).then(|| SetupRecord::of(after)),
    };
    let json = serde_json::to_vec(&changes).expect("its keys are strings");
    let tokens = token_bytes(&new.tokens[kept_tokens..]);
    let [json_len, tokens_len] = [&json, &tokens].map(|part| (part.len() as u64).to_le_bytes());
    let mut body = [
        &[0; LEADING_ZEROS][..],
        &json_len,
        &tokens_len,
        &json,
        &tokens,
        &image_bytes,
    ]
    .concat();
    let content_bytes = body.len() - LEADING_ZEROS;
    body.resize(
        LEADING_ZEROS + content_bytes.next_multiple_of(OVERFLOW_BYTES),
        0,
    );
    Entry {
        body,
        content_bytes,
    }
}

/// Applies an entry, and returns its size without padding. `images` has the files of the entries before it.
pub(super) fn replay(
    body: &[u8],
    session: &mut SessionContents,
    images: &mut ImageTable,
) -> Result<usize, String> {
    let [json, tokens, rest] = split(body).ok_or("an entry is cut short")?;
    let changes: Changes = serde_json::from_slice(json).map_err(|cause| cause.to_string())?;
    let image_bytes = images.unpack(&changes.images, rest)?;
    session.images.truncate(changes.kept_image_spans);
    session.images.extend(images.spans(changes.image_spans)?);
    let conversation = &mut session.conversation;
    session.tokens.truncate(changes.kept_tokens);
    session
        .tokens
        .extend(tokens_of(tokens).ok_or("its tokens are cut short")?);
    conversation.messages.truncate(changes.kept_messages);
    for message in changes.messages {
        conversation.messages.push(message.read(images)?);
    }
    conversation.turns.truncate(changes.kept_turns);
    conversation
        .turns
        .extend(changes.turns.into_iter().map(TurnMark::from));
    if let Some(setup) = changes.setup {
        setup.apply_to(conversation);
    }
    Ok(HEADER_BYTES + json.len() + tokens.len() + image_bytes)
}

/// An entry's JSON, its tokens, and its images with the padding.
fn split(body: &[u8]) -> Option<[&[u8]; 3]> {
    let (json_len, rest) = body.get(LEADING_ZEROS..)?.split_first_chunk()?;
    let (tokens_len, rest) = rest.split_first_chunk()?;
    let (json, rest) = rest.split_at_checked(u64::from_le_bytes(*json_len) as usize)?;
    let (tokens, rest) = rest.split_at_checked(u64::from_le_bytes(*tokens_len) as usize)?;
    Some([json, tokens, rest])
}
