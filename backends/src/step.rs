//! One forward pass, described in ids and counts.

use crate::{Draw, PAGE_TOKENS};

/// A page of KV, on the device or in host memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PageId(pub u32);

/// One of a back end's command streams. Each remembers the last token sampled for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamId(pub u32);

/// The scratch space that one step in flight borrows; an index into [`crate::Capacity::lanes`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneId(pub usize);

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

/// The rows of one forward pass. Outside [`Dispatch::Batched`] there is exactly one.
#[derive(Debug)]
pub struct Step<'a> {
    /// The scratch space to use, which no other step in flight may hold.
    pub lane: LaneId,
    /// Which stream runs the step, and what it waits for.
    pub dispatch: Dispatch,
    /// At most one for each stream.
    pub rows: Vec<Row<'a>>,
}

/// One session's share of a step.
#[derive(Debug)]
pub struct Row<'a> {
    /// The session's stream.
    pub stream: StreamId,
    /// The position of the first input token. All earlier positions are computed or in flight.
    pub start: usize,
    /// The tokens to compute.
    pub input: Input<'a>,
    /// One page table for each layer group, covering every position that the row reads or writes.
    pub tables: Vec<PageSpan<'a>>,
    /// How to sample after each of the last so many input tokens. After a row with several, the
    /// stream's [`Input::LastSampled`] is undefined.
    pub draws: Vec<Draw<'a>>,
}

impl<'a> Row<'a> {
    /// Each draw, after the offset in the row of the token that it follows.
    pub fn placed_draws(&self) -> impl Iterator<Item = (usize, &Draw<'a>)> {
        (self.token_count() - self.draws.len()..).zip(&self.draws)
    }

    /// How many of the lane's rows it takes.
    pub fn width(&self) -> usize {
        self.draws.len().max(1)
    }

    /// How many tokens the row computes.
    pub fn token_count(&self) -> usize {
        match self.input {
            Input::Tokens(tokens) => tokens.len(),
            Input::LastSampled => 1,
        }
    }

    /// The position after the last input token.
    pub fn end(&self) -> usize {
        self.start + self.token_count()
    }
}

/// What a row computes.
#[derive(Debug, Clone, Copy)]
pub enum Input<'a> {
    /// Known tokens; at least one.
    Tokens(&'a [u32]),
    /// The token that the previous step samples for this stream, which the host has not seen yet.
    LastSampled,
}

/// A page table, from which a sliding layer may have let a run of pages go.
#[derive(Debug, Clone, Copy)]
pub struct PageSpan<'a> {
    /// How many pages come before that run.
    pub kept: usize,
    /// How many are gone.
    pub skipped: usize,
    /// The others.
    pub pages: &'a [PageId],
}

impl PageSpan<'_> {
    /// The page that holds `position`.
    pub fn page_of(&self, position: usize) -> PageId {
        let index = position / PAGE_TOKENS;
        self.pages[if index < self.kept {
            index
        } else {
            index - self.skipped
        }]
    }
}
