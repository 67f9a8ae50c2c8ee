//! What a session holds in host memory beside its KV, and how that is charged to the history budget.

use std::collections::HashSet;
use std::sync::Arc;

use actorlm_actors::{ImageSpan, Reservation, SessionInit};
use parking_lot::Mutex;

use crate::chat::conversation::Conversation;
use crate::chat::json::{MAX_JSON_DEPTH, MAX_JSON_VALUES};
use crate::chat::tools::check_tools;
use crate::storage::StoredCopy;
use crate::text::{BlockIndex, check_text_len};
use crate::{Error, Overflow, Policy, Runtime};

/// Every sampled token is compared with each end token.
pub(super) const MAX_END_TOKENS: usize = 1024;
/// The most images in a conversation, and the most bytes of their files.
const MAX_IMAGES: usize = 4096;
pub(crate) const MAX_IMAGE_BYTES: usize = 256 << 20;
/// A token is in the log, which has room to grow, and in the copy that the state folder compares with.
const BYTES_PER_TOKEN: usize = 3 * size_of::<u32>();

/// This crate's part of a session. It outlives the session's actor.
pub(crate) struct SessionData {
    pub conversation: Mutex<Conversation>,
    /// How the latest prompt was tokenised.
    pub blocks: Mutex<BlockIndex>,
    pub stored: StoredCopy,
    /// For the tokens, and the lists that point to the conversation's shared parts.
    charge: Mutex<Reservation>,
}

fn own_bytes(conversation: &Conversation, tokens: usize) -> usize {
    conversation.unshared_bytes() + tokens * BYTES_PER_TOKEN
}

/// The bytes of the images that a history has and its conversation does not, as after a rewind into a turn.
pub(crate) fn bytes_of_stray_images(conversation: &Conversation, spans: &[ImageSpan]) -> usize {
    if spans.is_empty() {
        return 0;
    }
    let mut counted = HashSet::<_>::from_iter(conversation.images().map(|image| image.hash()));
    let strays = spans
        .iter()
        .filter(|span| counted.insert(span.image.hash()));
    strays.map(|span| span.image.bytes().len()).sum()
}

impl SessionData {
    /// `reservation` must cover the conversation and the tokens.
    pub fn new(conversation: Conversation, mut reservation: Reservation) -> Arc<Self> {
        conversation.charge(&mut reservation);
        Arc::new(Self {
            conversation: Mutex::new(conversation),
            blocks: Mutex::default(),
            stored: StoredCopy::default(),
            charge: Mutex::new(reservation),
        })
    }

    /// What the engine needs to spawn a session that has this data and these tokens.
    pub fn into_init(
        self: Arc<Self>,
        runtime: &Runtime,
        label: Option<String>,
        tokens: Vec<u32>,
    ) -> SessionInit {
        let cache_salt = self.conversation.lock().cache_salt;
        SessionInit {
            tenant: runtime.tenant.clone(),
            cache_salt,
            label,
            is_evictable: false,
            tokens,
            images: Vec::new(),
            policy: Policy::default(),
            attachment: self,
        }
    }

    /// Charges what the session holds after an operation. A reply can take the budget past its limit,
    /// as it is kept in any case.
    pub fn recount(&self, tokens: usize, images: &[ImageSpan]) {
        let conversation = self.conversation.lock();
        let mut charge = self.charge.lock();
        conversation.charge(&mut charge);
        charge.resize(
            own_bytes(&conversation, tokens) + bytes_of_stray_images(&conversation, images),
        );
    }
}

impl Runtime {
    /// Refuses a conversation that could never become a prompt.
    pub(crate) fn check_conversation(&self, conversation: &Conversation) -> Result<(), Error> {
        self.check_size(conversation)?;
        check_tools(&conversation.tools)?;
        if conversation.images().next().is_some() {
            self.text()?.vision().map_err(Error::Image)?;
        }
        if conversation.overflow == Overflow::Error && conversation.summary.is_none() {
            let size = conversation.size();
            // Each value is at least one character.
            check_text_len(size.text_bytes + size.values, self.max_context())?;
        }
        self.engine
            .check_tokens(conversation.end_tokens.as_deref().unwrap_or_default())
    }

    /// The limits that hold whatever the context.
    pub(crate) fn check_size(&self, conversation: &Conversation) -> Result<(), Error> {
        let size = conversation.size();
        let end_tokens = conversation.end_tokens.as_deref().unwrap_or_default();
        for (name, got, most) in [
            (
                "the nesting of JSON in a conversation",
                size.depth,
                MAX_JSON_DEPTH,
            ),
            (
                "the number of messages and JSON values",
                size.values,
                MAX_JSON_VALUES,
            ),
            (
                "the number of images in a conversation",
                size.images,
                MAX_IMAGES,
            ),
            (
                "the number of bytes in a conversation's images",
                size.image_bytes,
                MAX_IMAGE_BYTES,
            ),
            ("the number of end tokens", end_tokens.len(), MAX_END_TOKENS),
        ] {
            if got > most {
                return Err(Error::invalid(name, got, format!("at most {most}")));
            }
        }
        Ok(())
    }

    /// Reserves memory for a session with this conversation and so many tokens.
    pub(crate) async fn reserve_session(
        &self,
        conversation: &Conversation,
        tokens: usize,
    ) -> Result<Reservation, Error> {
        let bytes = conversation.uncharged_bytes() + own_bytes(conversation, tokens);
        self.reserve_history(bytes).await
    }

    /// Charges a session for the conversation and the tokens that an operation is about to give it.
    pub(crate) async fn reserve_growth(
        &self,
        data: &SessionData,
        conversation: &Conversation,
        tokens: usize,
    ) -> Result<(), Error> {
        let growth = own_bytes(conversation, tokens).saturating_sub(data.charge.lock().bytes());
        let mut reservation = self
            .reserve_history(conversation.uncharged_bytes() + growth)
            .await?;
        conversation.charge(&mut reservation);
        let mut charge = data.charge.lock();
        let total = charge.bytes() + growth;
        charge.resize(total);
        Ok(())
    }

    /// Evicts or unloads idle sessions until `bytes` are free.
    async fn reserve_history(&self, bytes: usize) -> Result<Reservation, Error> {
        let limit = self.history_budget.limit();
        let mut can_free_more = bytes <= limit;
        loop {
            if let Some(reservation) = self.history_budget.try_reserve(bytes) {
                return Ok(reservation);
            } else if !can_free_more {
                return Err(Error::HistoryBudget { bytes, limit });
            }
            can_free_more = self.engine.free_memory().await?;
        }
    }
}
