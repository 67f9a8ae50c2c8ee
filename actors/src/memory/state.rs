//! A session's recurrent state, and its checkpoints.
//!
//! A state is a fixed number of pages. It serves every length from its *stored position*, which is the end of some page of the history,
//! up to what was computed with it. So the latest tokens are undone by forgetting them, and only a longer rewind needs a checkpoint.
//!
//! A checkpoint is a state that has been entered in the prefix cache, under the hash of its stored position. Making one copies
//! nothing: like any shared page it is no longer written, and the next step writes its result to new pages.
//!
//! ```text
//! history     | system prompt | question | reply | question | reply |
//! checkpoints                ▲        ▲       ▲         ▲        ▲     and where a prompt parts from a cached one
//! ```

use std::collections::{BTreeSet, VecDeque};

use actorlm_backends::{MAX_STATE_LAG, PAGE_TOKENS, PageId, StatePages, StateUpdate};

use super::{KvCache, PageHash, PoolState, Tier};

/// When a chat turn is rendered again, it differs from the history up to so many tokens before its reply.
const REPLY_MARGIN: usize = 8;
/// No checkpoint is planned before this position.
const FIRST_CHECKPOINT: usize = 2 * PAGE_TOKENS;
/// Where prompts part, a checkpoint must spare so many tokens more than the one before it.
const MIN_GAIN: usize = 3 * PAGE_TOKENS;

/// The places in a prompt where other histories are likely to part from it.
#[derive(Clone, Copy)]
pub(crate) struct PromptShape {
    /// That is usually the system prompt.
    pub first_message_len: Option<usize>,
    pub len: usize,
}

/// The pages of one state, each of which is referenced.
#[derive(Clone, Default)]
pub(super) struct State {
    pub pages: Vec<PageId>,
    pub stored: usize,
}

impl State {
    pub fn view(&self) -> StatePages<'_> {
        StatePages {
            pages: &self.pages,
            stored: self.stored,
        }
    }
}

/// All is empty if the model has no recurrent layers.
#[derive(Default)]
pub(super) struct Recurrence {
    /// The state that the steps in flight leave. It has no pages before the first step.
    pub current: State,
    /// Whether nobody else has its pages, or can find them.
    pub is_writable: bool,
    /// Allocated for the next step, if it is not.
    pub next_pages: Vec<PageId>,
    steps: VecDeque<StepInFlight>,
    /// The positions after `current` at which to leave a checkpoint.
    planned: BTreeSet<usize>,
    /// The latest checkpoint that this cache has started from, or has planned and passed.
    latest_checkpoint: usize,
    pub cached_kv_len: usize,
    /// The checkpoint before the latest reply is at this position, or an earlier one.
    reply_start: usize,
    /// That checkpoint, which an idle session holds and parks. A template that drops the reply's reasoning goes on from it.
    pub before_reply: State,
}

struct StepInFlight {
    /// It has no pages if the step works in place.
    before: State,
    /// What the step leaves, if that becomes a checkpoint. These are no references of their own.
    checkpoint: Option<State>,
}

fn page_start(position: usize) -> usize {
    position / PAGE_TOKENS * PAGE_TOKENS
}

impl Recurrence {
    /// Each reference that it holds.
    pub fn pages(&self) -> impl DoubleEndedIterator<Item = &PageId> + Clone {
        let read = self.steps.iter().flat_map(|step| &step.before.pages);
        self.current
            .pages
            .iter()
            .chain(&self.next_pages)
            .chain(&self.before_reply.pages)
            .chain(read)
    }

    pub fn release(&mut self, pool: &mut PoolState) {
        pool.release(std::mem::take(self).pages().copied());
    }

    /// The same states for a fork, which must still retain their pages. No step may be in flight.
    pub fn share(&mut self) -> Self {
        self.is_writable = false;
        Self {
            current: self.current.clone(),
            latest_checkpoint: self.latest_checkpoint,
            reply_start: self.reply_start,
            before_reply: self.before_reply.clone(),
            ..Self::default()
        }
    }

    /// Goes on from `checkpoint`, whose pages have been retained.
    pub fn restore(&mut self, checkpoint: State, pool: &mut PoolState) {
        self.latest_checkpoint = checkpoint.stored;
        self.is_writable = false;
        self.planned
            .retain(|&position| position > checkpoint.stored);
        pool.release(
            std::mem::replace(&mut self.current, checkpoint)
                .pages
                .into_iter(),
        );
    }
}

impl KvCache {
    pub(super) fn state_pages(&self) -> usize {
        self.pool.footprint.state_pages
    }

    /// In the prefix cache, each of a state's pages counts as a layer group of its own.
    fn state_groups(&self) -> std::ops::Range<usize> {
        self.tables.len()..self.tables.len() + self.state_pages()
    }

    fn hash_at(&self, position: usize) -> Option<PageHash> {
        self.page_hashes
            .get((position / PAGE_TOKENS).checked_sub(1)?)
            .copied()
    }

    /// The checkpoint at the end of one of the history's pages, if all of it is cached. A model without a state has an empty one everywhere.
    pub(super) fn find_checkpoint(&self, position: usize, pool: &PoolState) -> Option<State> {
        let hash = self.hash_at(position)?;
        let pages = self
            .state_groups()
            .map(|group| pool.find(hash, group))
            .collect::<Option<Vec<_>>>()?;
        let stored = if pages.is_empty() { 0 } else { position };
        Some(State { pages, stored })
    }

    fn insert_checkpoint(&self, state: &State, pool: &mut PoolState) {
        if let Some(hash) = self.hash_at(state.stored) {
            for (group, &page) in self.state_groups().zip(&state.pages) {
                pool.allocator_of(page)
                    .insert(page, (hash, group as u32), &self.tenant);
            }
        }
    }

    /// Makes checkpoints of the states that it holds. No step may be in flight.
    pub(super) fn insert_own_checkpoints(&mut self, pool: &mut PoolState) {
        self.insert_checkpoint(&self.recurrence.before_reply, pool);
        self.insert_checkpoint(&self.recurrence.current, pool);
        self.recurrence.is_writable &= self.hash_at(self.recurrence.current.stored).is_none();
    }

    /// Takes every checkpoint of the history out of the prefix cache.
    pub(super) fn remove_checkpoints(&self, pool: &mut PoolState) {
        for group in self.state_groups() {
            for &hash in &self.page_hashes {
                while let Some(page) = pool.find(hash, group) {
                    pool.allocator_of(page).remove_from_index(page);
                }
            }
        }
    }

    /// How far the prefix cache had the history's KV, with or without a checkpoint, when it was last asked.
    pub fn cached_kv_len(&self) -> usize {
        self.recurrence.cached_kv_len
    }

    /// Plans the checkpoints of a ticket that has just looked in the prefix cache. Only a generation has a `prompt`.
    pub fn plan_checkpoints(&mut self, prompt: Option<PromptShape>) {
        if self.state_pages() == 0 {
            return;
        }
        let recurrence = &mut self.recurrence;
        recurrence.planned.clear();
        if let Some(PromptShape {
            first_message_len,
            len,
        }) = prompt
        {
            recurrence.reply_start = page_start(len.saturating_sub(REPLY_MARGIN));
            let first_message = first_message_len
                .map(page_start)
                .filter(|&end| end < recurrence.reply_start);
            let ends = first_message.into_iter().chain([recurrence.reply_start]);
            let stored = recurrence.current.stored;
            recurrence
                .planned
                .extend(ends.filter(|&end| end > stored && end >= FIRST_CHECKPOINT));
        }
        self.plan_branch(self.recurrence.cached_kv_len);
    }

    /// Plans a checkpoint at the end of a page where another history parts from this one, unless one lies shortly before it.
    pub fn plan_branch(&mut self, position: usize) {
        if self.state_pages() == 0 || position <= self.len {
            return;
        }
        let recurrence = &mut self.recurrence;
        let earlier = recurrence.planned.range(..=position).next_back();
        if position >= MIN_GAIN + earlier.copied().unwrap_or(recurrence.latest_checkpoint) {
            recurrence.planned.insert(position);
        }
    }

    /// The most tokens that the next step may compute, so that its state can still be that of the next planned checkpoint.
    pub fn max_step_tokens(&self) -> usize {
        let next = self.recurrence.planned.first();
        next.map_or(usize::MAX, |position| {
            (position + MAX_STATE_LAG).saturating_sub(self.len).max(1)
        })
    }

    /// Whether the next step needs new pages for its state, and has none yet.
    pub(super) fn lacks_state_pages(&self) -> bool {
        self.state_pages() > 0
            && !self.recurrence.is_writable
            && self.recurrence.next_pages.is_empty()
    }

    /// Allocates them. They must be available.
    pub(super) fn take_state_pages(&mut self, pool: &mut PoolState) {
        self.recurrence.next_pages = (0..self.state_pages())
            .map(|_| pool.allocator(Tier::Device).allocate())
            .collect();
    }

    /// Gives the next step pages to write its state to. If the pool has too few, a checkpoint that only this cache holds is given up.
    pub(super) fn make_state_writable(&mut self) -> bool {
        !self.lacks_state_pages()
            || self.update(|cache, pool| {
                if pool.ensure(Tier::Device, cache.state_pages()).is_ok() {
                    cache.take_state_pages(pool);
                    return true;
                }
                let Recurrence {
                    current,
                    steps,
                    is_writable,
                    ..
                } = &mut cache.recurrence;
                let allocator = pool.allocator(Tier::Device);
                *is_writable = !current.pages.is_empty()
                    && current
                        .pages
                        .iter()
                        .all(|&page| allocator.ref_count(page) == 1);
                if *is_writable {
                    for &page in &current.pages {
                        allocator.remove_from_index(page);
                    }
                    if let Some(latest) = steps.back_mut() {
                        latest.checkpoint = None;
                    }
                }
                *is_writable
            })
    }

    /// Decides what becomes of the state in the step that the cache has just grown for. Only a rewind can undo the first `settled_len` positions.
    pub fn begin_step(&mut self, settled_len: usize) {
        if self.state_pages() == 0 {
            return;
        }
        let recurrence = &mut self.recurrence;
        let planned = recurrence
            .planned
            .first()
            .copied()
            .filter(|&position| position <= self.len);
        let earliest = self
            .len
            .saturating_sub(MAX_STATE_LAG)
            .next_multiple_of(PAGE_TOKENS);
        let wanted = planned.unwrap_or(page_start(settled_len.min(self.len)));
        let stored = wanted.max(earliest).max(recurrence.current.stored);
        recurrence.planned.retain(|&position| position > stored);

        let mut before = State {
            pages: Vec::new(),
            stored: recurrence.current.stored,
        };
        if !recurrence.is_writable {
            before.pages = std::mem::replace(
                &mut recurrence.current.pages,
                std::mem::take(&mut recurrence.next_pages),
            );
        }
        recurrence.current.stored = stored;
        let checkpoint = (planned == Some(stored)).then(|| recurrence.current.clone());
        recurrence.is_writable = checkpoint.is_none();
        if checkpoint.is_some() {
            recurrence.latest_checkpoint = stored;
        }
        recurrence
            .steps
            .push_back(StepInFlight { before, checkpoint });
    }

    /// What the latest step that has begun does with the state.
    pub fn state_update(&self) -> Option<StateUpdate<'_>> {
        let after = self.recurrence.current.view();
        let mut before = self.recurrence.steps.back()?.before.view();
        if before.pages.is_empty() {
            before.pages = after.pages;
        }
        Some(StateUpdate { before, after })
    }

    /// Notes the end of the oldest step in flight. If it is sound, its tokens must have been given to [`Self::insert_prefix`].
    pub fn end_step(&mut self, is_sound: bool) {
        let Some(step) = self.recurrence.steps.pop_front() else {
            return;
        };
        let checkpoint = step.checkpoint.filter(|_| is_sound);
        if checkpoint.is_some() || !step.before.pages.is_empty() {
            self.update(|cache, pool| {
                if let Some(checkpoint) = &checkpoint {
                    cache.insert_checkpoint(checkpoint, pool);
                }
                pool.release(step.before.pages.into_iter());
            });
        }
    }

    /// The latest checkpoint before the reply, unless it is the current state.
    fn find_before_reply(&self, pool: &PoolState) -> Option<State> {
        let Recurrence {
            current,
            reply_start,
            ..
        } = &self.recurrence;
        let mut page_counts = (1..=current.stored.min(*reply_start) / PAGE_TOKENS).rev();
        let latest = page_counts.find_map(|count| self.find_checkpoint(count * PAGE_TOKENS, pool));
        latest.filter(|checkpoint| checkpoint.stored < current.stored)
    }

    /// Marks the checkpoint before the reply as recently used. A running ticket does not hold it, which leaves room for twice as many.
    pub(super) fn refresh_checkpoint(&self, pool: &mut PoolState) {
        if let Some(checkpoint) = self.find_before_reply(pool) {
            pool.retain(&checkpoint.pages);
            pool.release(checkpoint.pages.into_iter());
        }
    }

    /// Makes a checkpoint of the state at the end of an operation, and takes hold of the one before its reply. No step may be in flight.
    pub fn end_operation(&mut self) {
        if self.state_pages() == 0 {
            return;
        }
        self.update(|cache, pool| {
            cache.recurrence.planned.clear();
            cache.insert_own_checkpoints(pool);
            // A parked session must not come to hold pages on the device.
            let is_on_device = |state: &State| {
                state
                    .pages
                    .iter()
                    .all(|&page| pool.tier_of(page) == Tier::Device)
            };
            if cache.recurrence.before_reply.pages.is_empty()
                && is_on_device(&cache.recurrence.current)
                && let Some(found) = cache.find_before_reply(pool).filter(is_on_device)
            {
                pool.retain(&found.pages);
                cache.recurrence.before_reply = found;
            }
        });
    }
}
