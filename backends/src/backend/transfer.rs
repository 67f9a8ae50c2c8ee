//! A session's private device work: moving its pages while other sessions' steps run.

use crate::{Error, PageId, StreamId};

/// Work for one session's stream.
#[derive(Debug)]
pub enum Transfer {
    /// Copies each first page over the second. Either may be a host page.
    Copy(Vec<(PageId, PageId)>),
    /// Gives the bytes of these device pages, in the back end's own layout.
    Read(Vec<PagePart>),
    /// Fills these device pages with bytes that [`Transfer::Read`] gave.
    Write(Vec<PageId>, Vec<u8>),
}

impl Transfer {
    /// How many pages it moves.
    pub fn pages(&self) -> usize {
        match self {
            Self::Copy(pairs) => pairs.len(),
            Self::Read(parts) => parts.len(),
            Self::Write(pages, _) => pages.len(),
        }
    }
}

/// The part of a page that a session has written. The rest may hold another session's KV, so it
/// reads as zeros.
#[derive(Debug, Clone, Copy)]
pub struct PagePart {
    /// The page.
    pub page: PageId,
    /// What it holds.
    pub content: PageContent,
}

/// What a session has written in a page.
#[derive(Debug, Clone, Copy)]
pub enum PageContent {
    /// Keys and values.
    Kv {
        /// The layer group that it serves.
        group: usize,
        /// How many of its positions count.
        positions: usize,
    },
    /// A part of a recurrent state.
    State {
        /// Its place among the state's pages.
        index: usize,
        /// The state's [stored position](crate::StatePages::stored).
        stored: usize,
        /// How many positions have been computed.
        len: usize,
    },
}

/// A transfer that has ended.
#[derive(Debug)]
pub struct FinishedTransfer {
    /// The stream that is free again.
    pub stream: StreamId,
    /// What was read, if anything. After [`Error::Memory`] the back end can still be used.
    pub outcome: Result<Vec<u8>, Error>,
}
