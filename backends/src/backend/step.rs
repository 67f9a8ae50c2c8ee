//! One forward pass, described in ids and counts.

use crate::{ImageRows, PAGE_TOKENS, SampleRequest};

/// A page of KV, on the device or in host memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

/// One of a back end's command streams. Each remembers the last token sampled for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamId(pub u32);

/// The scratch space that one step in flight borrows; an index into [`crate::Capacity::workspaces`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WorkspaceId(pub usize);

/// How sessions' steps reach the device. All modes give the same bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dispatch {
    /// One forward pass for all ready sessions.
    Batched,
    /// One session's step at a time, on that session's stream, round-robin.
    Serial,
    /// Each session's steps on its own stream, several at once.
    Streams,
}

impl std::fmt::Display for Dispatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

/// The sequences of one forward pass. Outside [`Dispatch::Batched`] there is exactly one.
#[derive(Debug)]
pub struct Step<'a> {
    /// The scratch space to use, which no other step in flight may hold.
    pub workspace: WorkspaceId,
    /// Which stream runs the step, and what it waits for.
    pub dispatch: Dispatch,
    /// At most one for each stream.
    pub sequences: Vec<Sequence<'a>>,
}

impl Step<'_> {
    /// How many of its samples have a [`crate::LATE_MASK`].
    pub fn late_masks(&self) -> usize {
        let samples = self.sequences.iter().flat_map(|sequence| &sequence.samples);
        samples.filter(|sample| sample.has_late_mask()).count()
    }
}

/// One session's part of a step: a chunk of its prompt, one token to decode, or a token and a draft to verify.
#[derive(Debug, Clone)]
pub struct Sequence<'a> {
    /// The session's stream.
    pub stream: StreamId,
    /// The position of the first input token. All earlier positions are computed or in flight.
    pub start: usize,
    /// The tokens to compute.
    pub input: Input<'a>,
    /// One page table for each layer group, covering every position that the sequence reads or writes.
    pub tables: Vec<PageTable<'a>>,
    /// What becomes of its recurrent state, if the model has one.
    pub state: Option<StateUpdate<'a>>,
    /// How to sample after each of the last so many input tokens. After a sequence with several, the
    /// stream's [`Input::LastSampled`] is undefined.
    pub samples: Vec<SampleRequest<'a>>,
}

impl Sequence<'_> {
    /// How many of [`crate::WorkspaceSize::sequences`] it takes.
    pub fn width(&self) -> usize {
        self.samples.len().max(1)
    }

    /// How many tokens the sequence computes.
    pub fn token_count(&self) -> usize {
        match self.input {
            Input::Tokens(tokens) | Input::WithImages(tokens, _) => tokens.len(),
            Input::LastSampled => 1,
            Input::Drafted { tokens, .. } => 1 + tokens,
        }
    }

    /// The position after the last input token.
    pub fn end(&self) -> usize {
        self.start + self.token_count()
    }
}

/// What a sequence computes.
#[derive(Debug, Clone, Copy)]
pub enum Input<'a> {
    /// Known tokens; at least one.
    Tokens(&'a [u32]),
    /// The same, but those that lie in one of these tiles take its embeddings.
    WithImages(&'a [u32], &'a [ImageRows]),
    /// The token that the previous step samples for this stream, which the host has not seen yet.
    LastSampled,
    /// A known token, and then so many that the back end's drafter makes in the same step. The sequence samples after each,
    /// with no penalties and no late mask. The stream's latest step must have computed the position before it.
    Drafted {
        /// The known token.
        anchor: u32,
        /// From 1 to [`crate::DrafterInfo::max_tokens`].
        tokens: usize,
    },
}

/// One step's use of a recurrent state. With other pages after than before, the step leaves the old ones as they are.
#[derive(Debug, Clone, Copy)]
pub struct StateUpdate<'a> {
    /// It must serve the sequence's start. At position 0 any pages do.
    pub before: StatePages<'a>,
    /// Its stored position is no earlier than before, and it must serve the sequence's end.
    pub after: StatePages<'a>,
}

/// A recurrent state. It serves any length from `stored` on that was computed with it, up to [`crate::MAX_STATE_LAG`] positions further.
#[derive(Debug, Clone, Copy)]
pub struct StatePages<'a> {
    /// As many as [`crate::KvLayout::state_pages`].
    pub pages: &'a [PageId],
    /// The positions that can no longer be undone. It is a whole number of pages.
    pub stored: usize,
}

impl StatePages<'_> {
    /// Whether it can stand for `len` positions.
    pub fn can_serve(self, len: usize) -> bool {
        self.stored.is_multiple_of(PAGE_TOKENS)
            && len
                .checked_sub(self.stored)
                .is_some_and(|lag| lag <= crate::MAX_STATE_LAG)
    }
}

/// One layer group's page table. A sliding layer may have freed a run of pages after its sinks.
#[derive(Debug, Clone, Copy)]
pub struct PageTable<'a> {
    /// How many pages come before that run.
    pub sink_pages: usize,
    /// How many pages have been freed.
    pub skipped: usize,
    /// The pages that remain, in the order of their positions.
    pub pages: &'a [PageId],
}

impl<'a> PageTable<'a> {
    /// The index into [`Self::pages`] of the page that holds `position`.
    pub(crate) fn index_of(&self, position: usize) -> usize {
        let index = position / PAGE_TOKENS;
        if index < self.sink_pages {
            index
        } else {
            index - self.skipped
        }
    }

    /// The page that holds `position`.
    pub fn page_of(&self, position: usize) -> PageId {
        self.pages[self.index_of(position)]
    }

    /// The pages that hold positions before `end`.
    pub(crate) fn pages_before(&self, end: usize) -> &'a [PageId] {
        &self.pages[..end.div_ceil(PAGE_TOKENS) - self.skipped]
    }
}
