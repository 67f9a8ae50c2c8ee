//! The KV policy: which positions a session keeps, and in how many bits.

use std::fmt;
use std::str::FromStr;

use super::PAGE_TOKENS;

/// How keys and values are stored. The integer types change the model's output a little.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvDtype {
    /// 16 bits a value.
    #[default]
    Bf16,
    /// 8.5 bits a value, scales included.
    Int8,
    /// 5 bits a value, scales included.
    Int4,
}

impl FromStr for KvDtype {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let mut all = [Self::Bf16, Self::Int8, Self::Int4].into_iter();
        all.find(|dtype| dtype.to_string() == name)
            .ok_or_else(|| "use bf16, int8 or int4".into())
    }
}

impl fmt::Display for KvDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

/// What a query of a sliding layer sees: the first `sink` tokens, and the last `recent` up to its own.
/// It is written as `4+64`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KvWindow {
    /// At most 16.
    pub sink: usize,
    /// At least 1, and at most the model's own window.
    pub recent: usize,
}

impl FromStr for KvWindow {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.split_once('+').and_then(|(sink, recent)| {
            Some(Self {
                sink: sink.trim().parse().ok()?,
                recent: recent.trim().parse().ok()?,
            })
        });
        parsed.ok_or_else(|| "write SINK+WINDOW, such as 4+64".into())
    }
}

impl fmt::Display for KvWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{}", self.sink, self.recent)
    }
}

/// Which positions a layer's queries attend to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum AttentionWindow {
    /// Every position up to the query's own.
    Full,
    /// The attention sinks and the most recent positions.
    Sliding(KvWindow),
}

impl AttentionWindow {
    /// A sliding window over the last `recent` positions, with no sink.
    pub fn last(recent: usize) -> Self {
        Self::Sliding(KvWindow { sink: 0, recent })
    }

    /// The sizes of the window, if it slides.
    pub fn sliding(self) -> Option<KvWindow> {
        match self {
            Self::Full => None,
            Self::Sliding(window) => Some(window),
        }
    }

    /// How many positions from the start stay visible as attention sinks.
    pub fn sink(self) -> usize {
        self.sliding().map_or(0, |window| window.sink)
    }

    /// The earliest of the recent positions that a query at `position` sees.
    fn first_recent(self, position: usize) -> usize {
        match self {
            Self::Full => 0,
            Self::Sliding(window) => (position + 1).saturating_sub(window.recent),
        }
    }

    /// The positions that a query at `position` sees: first the sinks, then the rest. Either range may be empty.
    pub fn visible(self, position: usize) -> [std::ops::Range<usize>; 2] {
        self.visible_ahead(position, 0)
    }

    /// The same for a query that also sees so many positions after its own.
    pub(crate) fn visible_ahead(
        self,
        position: usize,
        ahead: usize,
    ) -> [std::ops::Range<usize>; 2] {
        let end = position + ahead + 1;
        let sink = self.sink();
        [
            0..sink.min(end),
            self.first_recent(position).max(sink).min(end)..end,
        ]
    }

    /// How many pages at the start of a page table hold sinks, and so are never freed.
    pub fn sink_pages(self) -> usize {
        self.sink().div_ceil(PAGE_TOKENS)
    }

    /// How many pages after the sink pages no query from `position` on reads.
    pub fn skippable_pages(self, position: usize) -> usize {
        (self.first_recent(position) / PAGE_TOKENS).saturating_sub(self.sink_pages())
    }

    /// The indices of the pages that are needed to continue after `len` computed positions.
    pub fn live_pages(self, len: usize) -> impl Iterator<Item = usize> {
        let sink_pages = self.sink_pages();
        let end = len.div_ceil(PAGE_TOKENS);
        (0..sink_pages.min(end)).chain(sink_pages + self.skippable_pages(len)..end)
    }
}
