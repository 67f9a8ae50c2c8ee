//! Pages that have been away give the same bits, and what is read holds nothing else.

use super::Subject;
use super::harness::{Harness, TestSession};
use crate::{
    Input, PAGE_TOKENS, PageContent, PageId, PagePart, SampledToken, SamplingParams, StreamId,
    Transfer,
};

/// Ends in the middle of a page.
const LEN: usize = 203;

impl Harness {
    pub fn transfer(&mut self, transfer: Transfer) -> Vec<u8> {
        self.backend.transfer(StreamId(5), transfer).unwrap();
        loop {
            if let Some(ended) = self.backend.transferred() {
                assert_eq!(ended.stream, StreamId(5));
                return ended.outcome.unwrap();
            }
            std::thread::yield_now();
        }
    }

    /// Computes positions `start..end` of one fixed text.
    pub fn compute(&mut self, session: &TestSession, start: usize, end: usize) -> SampledToken {
        let tokens = self.tokens(3, end);
        let params = SamplingParams::default();
        let sequence = session.sequence(start, Input::Tokens(&tokens[start..]), &params, &[]);
        self.step(vec![sequence]).remove(0).expect("finite logits")
    }
}

fn parts(session: &TestSession, len: usize) -> Vec<PagePart> {
    let part = |(group, index, page)| PagePart {
        page,
        content: PageContent::Kv {
            group,
            positions: PAGE_TOKENS.min(len - index * PAGE_TOKENS),
        },
    };
    let mut parts = Vec::from_iter(session.pages().map(part));
    if let Some(state) = session.state_at(len) {
        parts.extend(
            state
                .pages
                .iter()
                .enumerate()
                .map(|(index, &page)| PagePart {
                    page,
                    content: PageContent::State {
                        index,
                        stored: state.stored,
                        len,
                    },
                }),
        );
    }
    parts
}

fn pages(session: &TestSession) -> Vec<PageId> {
    session.pages().map(|(.., page)| page).collect()
}

pub(super) fn moved_pages_give_the_same_bits(subject: Subject) {
    let mut harness = subject.harness();
    let [first, copied, woken, loaded] = [0, 1, 2, 3].map(|stream| harness.session(stream, LEN));
    harness.compute(&first, 0, LEN);
    let capacity = harness.backend.capacity();
    // Spread from the host pool's last page down, so that they lie in several slabs.
    let host = (capacity.pages..capacity.pages + capacity.host_pages).rev();
    let host = host.step_by(capacity.host_pages / pages(&first).len());
    let host: Vec<_> = host.map(|id| PageId(id as u32)).collect();
    for (from, to) in [
        (pages(&first), pages(&copied)),
        (pages(&first), host.clone()),
        (host, pages(&woken)),
    ] {
        harness.transfer(Transfer::Copy(from.into_iter().zip(to).collect()));
    }
    let bytes = harness.transfer(Transfer::Read(parts(&first, LEN)));
    harness.transfer(Transfer::Write(pages(&loaded), bytes));

    let expected = harness.compute(&first, LEN, LEN + 2);
    for session in [copied, woken, loaded] {
        assert_eq!(harness.compute(&session, LEN, LEN + 2), expected);
    }
}

pub(super) fn a_read_holds_only_the_positions_asked_for(subject: Subject) {
    let bytes = check_read(&mut subject.harness(), LEN);
    assert!(
        bytes
            .as_chunks()
            .0
            .iter()
            .all(|&value| half::bf16::from_le_bytes(value).is_finite())
    );
}

/// What is read of `len` positions is the same whatever follows them, and is all that they need.
pub(super) fn check_read(harness: &mut Harness, len: usize) -> Vec<u8> {
    let [exact, longer, loaded] = [0, 1, 2].map(|stream| harness.session(stream, len));
    harness.compute(&exact, 0, len);
    harness.compute(&longer, 0, len + 4);
    let bytes = harness.transfer(Transfer::Read(parts(&exact, len)));
    assert!(bytes == harness.transfer(Transfer::Read(parts(&longer, len))));
    let loaded_pages = parts(&loaded, len).into_iter().map(|part| part.page);
    harness.transfer(Transfer::Write(loaded_pages.collect(), bytes.clone()));
    assert_eq!(
        harness.compute(&loaded, len, len + 1),
        harness.compute(&exact, len, len + 1)
    );
    bytes
}
