//! Reads the sessions of a version 1 state folder into a new database.

use rusqlite::{Connection, Result};

use super::records::ConversationRecord;
use super::state::SessionContents;
use super::tables::{Summary, Tables, bytes_of};
use super::tokens_of;
use crate::Policy;

/// A row that cannot be a session.
pub(super) struct DamagedRow {
    pub label: String,
    pub cause: String,
    pub columns: Vec<u8>,
}

/// Version 1 kept no times, so every session's idle time starts now.
pub(super) fn copy_version_1(
    old: &Connection,
    new: &Tables<'_>,
    vocab_size: usize,
) -> Result<Vec<DamagedRow>> {
    let mut query =
        old.prepare("SELECT label, policy, conversation, tokens FROM sessions ORDER BY rowid")?;
    let mut rows = query.query([])?;
    let mut damaged = Vec::new();
    while let Some(row) = rows.next()? {
        let columns = [0, 1, 2, 3].map(|column| bytes_of(row, column));
        let label = String::from_utf8_lossy(columns[0]);
        match parse(columns, vocab_size) {
            Ok((policy, contents)) => {
                let summary = Summary::new(false, policy, contents.tokens.len());
                new.write(&label, summary, None, &contents)?;
            }
            Err(cause) => damaged.push(DamagedRow {
                label: label.into_owned(),
                cause,
                columns: columns.join(&b'\n'),
            }),
        }
    }
    Ok(damaged)
}

fn parse(
    [_, policy, conversation, tokens]: [&[u8]; 4],
    vocab_size: usize,
) -> std::result::Result<(Policy, SessionContents), String> {
    let policy: Policy =
        serde_json::from_slice(policy).map_err(|cause| format!("its policy: {cause}"))?;
    policy.check().map_err(|cause| cause.to_string())?;
    let conversation: ConversationRecord = serde_json::from_slice(conversation)
        .map_err(|cause| format!("its conversation: {cause}"))?;
    let tokens = tokens_of(tokens).ok_or("its tokens are cut short")?;
    match tokens.iter().find(|&&token| token as usize >= vocab_size) {
        Some(token) => Err(format!("the token {token} is outside the vocabulary")),
        None => Ok((
            policy,
            SessionContents {
                conversation: conversation.read(&Default::default())?,
                tokens,
                images: Vec::new(),
            },
        )),
    }
}
