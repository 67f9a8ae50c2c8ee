//! A session's tokens and images. They outlive its actor, and so does what is needed to undo its open edit.

use std::time::{Duration, Instant};

use crate::ImageSpan;
use crate::ids::TicketId;

/// The time constant of the moving average of the token rate.
const RATE_SECONDS: f64 = 2.0;

pub(crate) struct TokenLog {
    tokens: Vec<u32>,
    images: Vec<ImageSpan>,
    open: Option<OpenEdit>,
    /// No token before this has changed since the cache was last trimmed.
    intact: usize,
    idle_since: Instant,
    /// How long it had been idle by then, if it was loaded from a store.
    idle_before: Duration,
    /// Tokens a second, as of this instant.
    rate: (f64, Instant),
}

/// An edit lasts until its caller ends it, as only the caller knows what it has seen.
struct OpenEdit {
    ticket: TicketId,
    /// To undo it, cut the log to `kept` and put `removed` back.
    kept: usize,
    removed: Vec<u32>,
    removed_images: Vec<ImageSpan>,
    prompt_len: usize,
}

impl TokenLog {
    pub fn new(tokens: Vec<u32>, images: Vec<ImageSpan>) -> Self {
        let now = Instant::now();
        Self {
            tokens,
            images,
            open: None,
            intact: usize::MAX,
            idle_since: now,
            idle_before: Duration::ZERO,
            rate: (0.0, now),
        }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn images(&self) -> &[ImageSpan] {
        &self.images
    }

    /// The length if the open edit were undone.
    pub fn settled_len(&self) -> usize {
        self.open
            .as_ref()
            .map_or(self.tokens.len(), |open| open.kept + open.removed.len())
    }

    fn splice(&mut self, kept: usize, added: &[u32]) {
        self.tokens.truncate(kept);
        self.images.retain(|span| span.positions.start < kept);
        self.tokens.extend_from_slice(added);
        self.intact = self.intact.min(kept);
    }

    /// Opens an edit that keeps `kept` tokens and adds others.
    pub fn open(&mut self, ticket: TicketId, kept: usize, added: &[u32]) {
        let removed = self.tokens[kept..].to_vec();
        let removed_images = self
            .images
            .iter()
            .filter(|span| span.positions.start >= kept)
            .cloned()
            .collect();
        let prompt_len = kept + added.len();
        self.open = Some(OpenEdit {
            ticket,
            kept,
            removed,
            removed_images,
            prompt_len,
        });
        self.splice(kept, added);
    }

    /// Adds images for tokens that the open edit has added.
    pub fn add_images(&mut self, spans: impl Iterator<Item = ImageSpan>) {
        self.images.extend(spans);
    }

    pub fn is_open(&self, ticket: TicketId) -> bool {
        self.open.as_ref().is_some_and(|open| open.ticket == ticket)
    }

    pub fn push_generated(&mut self, token: u32) {
        self.tokens.push(token);
        self.rate = (
            self.tokens_per_second() + 1.0 / RATE_SECONDS,
            Instant::now(),
        );
    }

    /// Ends an edit, keeping its prompt and this many generated tokens. `None` undoes it.
    pub fn close(&mut self, ticket: TicketId, generated: Option<usize>) {
        if let Some(open) = self.open.take_if(|open| open.ticket == ticket) {
            match generated {
                Some(generated) => self.splice(open.prompt_len + generated, &[]),
                None => {
                    self.splice(open.kept, &open.removed);
                    self.images.extend(open.removed_images);
                }
            }
            self.set_idle(Duration::ZERO);
        }
    }

    pub fn set_idle(&mut self, idle: Duration) {
        self.idle_since = Instant::now();
        self.idle_before = idle;
    }

    /// A planted bug: drops the last token, if there is one and no edit is open. Says whether it did.
    pub fn lose_token(&mut self) -> bool {
        let can_lose = self.open.is_none() && !self.tokens.is_empty();
        if can_lose {
            self.splice(self.tokens.len() - 1, &[]);
        }
        can_lose
    }

    /// How many positions of KV are still valid, given the changes since the last call. The last token's
    /// KV is never kept, as sampling the next token needs its logits.
    pub fn take_valid_kv_len(&mut self) -> usize {
        std::mem::replace(&mut self.intact, usize::MAX).min(self.tokens.len().saturating_sub(1))
    }

    /// `None` while an edit is open.
    pub fn idle(&self) -> Option<Duration> {
        self.open
            .is_none()
            .then(|| self.idle_before + self.idle_since.elapsed())
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.rate.0 * (-self.rate.1.elapsed().as_secs_f64() / RATE_SECONDS).exp()
    }
}
