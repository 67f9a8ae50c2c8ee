//! What of its KV a session keeps, and in how many bits.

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

/// Which positions a layer's queries see. The default sees all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Sight(pub Option<KvWindow>);

impl Sight {
    /// The last `recent` positions, or all.
    pub fn last(recent: Option<usize>) -> Self {
        Self(recent.map(|recent| KvWindow { sink: 0, recent }))
    }

    /// The positions from the start that stay in sight.
    pub fn sink(self) -> usize {
        self.0.map_or(0, |window| window.sink)
    }

    /// What a query at `position` sees of the sink, and past it. Either may be empty.
    pub fn visible(self, position: usize) -> [std::ops::Range<usize>; 2] {
        let end = position + 1;
        let sink = self.sink();
        let first = self.0.map_or(0, |window| end.saturating_sub(window.recent));
        [0..sink.min(end), first.max(sink).min(end)..end]
    }

    /// The pages at the start of a table that are never let go.
    pub fn kept_pages(self) -> usize {
        self.sink().div_ceil(PAGE_TOKENS)
    }

    /// How many pages after those no query from `position` on reads.
    pub fn skippable_pages(self, position: usize) -> usize {
        let first = self
            .0
            .map_or(0, |window| (position + 1).saturating_sub(window.recent));
        (first / PAGE_TOKENS).saturating_sub(self.kept_pages())
    }

    /// The indices of the pages that are needed to go on from `len` computed positions.
    pub fn live_pages(self, len: usize) -> impl Iterator<Item = usize> {
        let kept = self.kept_pages();
        let end = len.div_ceil(PAGE_TOKENS);
        (0..kept.min(end)).chain(kept + self.skippable_pages(len)..end)
    }
}
