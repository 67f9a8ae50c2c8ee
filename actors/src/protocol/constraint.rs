//! A generation's grammar, and the masks that it has computed so far.
//!
//! The step thread asks for masks as soon as it has a token, and worker threads answer into a shared slot. The supervisor hears
//! of it only if the ticket has had to leave the running set to wait.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::min_length::MinLength;
use crate::{Error, GrammarMatcher, MaskRequest, Masks};

/// A ticket whose mask was too late for two steps waits for each mask, until one takes less than this.
const QUICK_MASK: Duration = Duration::from_millis(1);
/// A ticket sits out the step before a draft and the one after it, so fewer forced tokens save nothing.
const MIN_FORCED_TOKENS: usize = 3;
const MAX_FORCED_TOKENS: usize = 7;
/// Forced tokens are no longer asked for once their first has been wrong this much more often than right.
const MAX_EXCESS_MISSES: i32 = 1;

pub(crate) type Mask = Arc<[u32]>;

/// Takes `None` when a mask that the scheduler waits for has come, or else the grammar's failure.
pub(crate) type OnAnswer = Arc<dyn Fn(Option<Error>) + Send + Sync>;

pub(crate) struct Constraint {
    request: Box<dyn FnMut(MaskRequest) + Send>,
    slot: Arc<Mutex<Slot>>,
    min_length: Option<MinLength>,
    on_answer: OnAnswer,
    /// How much more often the first of the forced tokens was wrong than right.
    excess_misses: i32,
}

#[derive(Default)]
struct Slot {
    /// The length of the history that the grammar has been given.
    position: usize,
    forced: Vec<u32>,
    /// For that position, and after each forced token. It is empty while a request is under way.
    masks: Vec<Mask>,
    /// Whether a step has had to sample without the mask that is under way.
    was_missed: bool,
    is_slow: bool,
    is_awaited: bool,
}

impl Slot {
    fn fill(&mut self, answer: Masks, min_length: Option<&MinLength>) {
        self.forced = answer.forced;
        self.was_missed = false;
        self.is_slow &= answer.compute_time >= QUICK_MASK;
        for (position, mut mask) in (self.position..).zip(answer.masks) {
            if let Some(min_length) = min_length {
                min_length.restrict(&mut mask, position);
            }
            self.masks.push(mask.into());
        }
    }
}

impl Constraint {
    /// `position` is the length of the prompt.
    pub fn new(
        grammar: GrammarMatcher,
        position: usize,
        min_length: Option<MinLength>,
        on_answer: OnAnswer,
    ) -> Self {
        let mut slot = Slot {
            position,
            ..Slot::default()
        };
        let first = Masks {
            masks: vec![grammar.first_mask],
            ..Masks::default()
        };
        slot.fill(first, min_length.as_ref());
        Self {
            request: grammar.request,
            slot: Arc::new(Mutex::new(slot)),
            min_length,
            on_answer,
            excess_misses: 0,
        }
    }

    /// The masks from `position` on, which is the length of the history that [`advance`](Self::advance) last saw.
    /// All but the first hold only after the forced tokens.
    pub fn masks_from(&self, position: usize) -> Vec<Mask> {
        let slot = self.slot.lock();
        slot.masks
            .get(position - slot.position..)
            .unwrap_or_default()
            .to_vec()
    }

    /// The forced tokens from the same position on.
    pub fn forced_from(&self, position: usize) -> Vec<u32> {
        let slot = self.slot.lock();
        slot.forced
            .get(position - slot.position..)
            .unwrap_or_default()
            .to_vec()
    }

    /// Whether it pays to wait for the token at `position`, and then to verify the forced tokens after it.
    pub fn expects_draft(&self, position: usize) -> bool {
        self.forced_from(position).len() >= MIN_FORCED_TOKENS
    }

    /// Whether a step must not begin before the mask for the token after `samples_in_flight` has come.
    pub fn must_wait(&self, samples_in_flight: usize) -> bool {
        let mut slot = self.slot.lock();
        let must_wait = slot.is_slow && (samples_in_flight > 0 || slot.masks.is_empty());
        slot.is_awaited |= must_wait && samples_in_flight == 0;
        must_wait
    }

    /// Notes that a step had to sample without this grammar's mask.
    pub fn note_miss(&self) {
        let mut slot = self.slot.lock();
        slot.is_slow |= slot.was_missed;
        slot.was_missed = slot.masks.is_empty();
    }

    /// Takes the history after a step, and asks for the next masks unless it has followed the forced tokens.
    pub fn advance(&mut self, history: &[u32]) {
        let mut slot = self.slot.lock();
        let tokens = &history[slot.position..];
        if let ([token], [forced, ..]) = (tokens, &slot.forced[..]) {
            self.excess_misses += if token == forced { -1 } else { 1 };
        }
        if slot.forced.starts_with(tokens) {
            return;
        }
        slot.position = history.len();
        slot.forced.clear();
        slot.masks.clear();
        drop(slot);

        let slot = self.slot.clone();
        let min_length = self.min_length.clone();
        let on_answer = self.on_answer.clone();
        let answer = move |answer: Result<Masks, Error>| match answer {
            Ok(masks) => {
                let mut slot = slot.lock();
                slot.fill(masks, min_length.as_ref());
                let was_awaited = std::mem::take(&mut slot.is_awaited);
                drop(slot);
                if was_awaited {
                    on_answer(None);
                }
            }
            Err(failure) => on_answer(Some(failure)),
        };
        (self.request)(MaskRequest {
            tokens: tokens.to_vec(),
            max_forced: if self.excess_misses < MAX_EXCESS_MISSES {
                MAX_FORCED_TOKENS
            } else {
                0
            },
            answer: Box::new(answer),
        });
    }
}
