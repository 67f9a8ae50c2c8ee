//! Pages that have been away give the same bits, and what is read holds nothing else.

use super::Subject;
use super::rig::{Rig, Seat};
use crate::{Input, PAGE_TOKENS, PageId, PagePart, Sampled, Sampler, StreamId, Transfer};

/// Ends in the middle of a page.
const LEN: usize = 203;

impl Rig {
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
    pub fn compute(&mut self, seat: &Seat, start: usize, end: usize) -> Sampled {
        let tokens = self.tokens(3, end);
        let sampler = Sampler::default();
        let row = seat.row(start, Input::Tokens(&tokens[start..]), &sampler, &[]);
        self.step(vec![row]).remove(0).expect("finite logits")
    }
}

fn parts(seat: &Seat, len: usize) -> Vec<PagePart> {
    let part = |(group, index, page)| PagePart {
        page,
        group,
        positions: PAGE_TOKENS.min(len - index * PAGE_TOKENS),
    };
    seat.pages().map(part).collect()
}

fn pages(seat: &Seat) -> Vec<PageId> {
    seat.pages().map(|(.., page)| page).collect()
}

pub(super) fn moved_pages_give_the_same_bits(subject: Subject) {
    let mut rig = subject.rig();
    let [first, copied, woken, loaded] = [0, 1, 2, 3].map(|stream| rig.seat(stream, LEN));
    rig.compute(&first, 0, LEN);
    let capacity = rig.backend.capacity();
    // Spread from the host pool's last page down, so that they lie in several slabs.
    let host = (capacity.pages..capacity.pages + capacity.host_pages).rev();
    let host = host.step_by(capacity.host_pages / pages(&first).len());
    let host: Vec<_> = host.map(|id| PageId(id as u32)).collect();
    for (from, to) in [
        (pages(&first), pages(&copied)),
        (pages(&first), host.clone()),
        (host, pages(&woken)),
    ] {
        rig.transfer(Transfer::Copy(from.into_iter().zip(to).collect()));
    }
    let bytes = rig.transfer(Transfer::Read(parts(&first, LEN)));
    rig.transfer(Transfer::Write(pages(&loaded), bytes));

    let expected = rig.compute(&first, LEN, LEN + 2);
    for seat in [copied, woken, loaded] {
        assert_eq!(rig.compute(&seat, LEN, LEN + 2), expected);
    }
}

pub(super) fn a_read_holds_only_the_positions_asked_for(subject: Subject) {
    let bytes = check_read(&mut subject.rig(), LEN);
    assert!(
        bytes
            .as_chunks()
            .0
            .iter()
            .all(|&value| half::bf16::from_le_bytes(value).is_finite())
    );
}

/// What is read of `len` positions is the same whatever follows them, and is all that they need.
pub(super) fn check_read(rig: &mut Rig, len: usize) -> Vec<u8> {
    let [exact, longer, loaded] = [0, 1, 2].map(|stream| rig.seat(stream, len));
    rig.compute(&exact, 0, len);
    rig.compute(&longer, 0, len + 4);
    let bytes = rig.transfer(Transfer::Read(parts(&exact, len)));
    assert!(bytes == rig.transfer(Transfer::Read(parts(&longer, len))));
    rig.transfer(Transfer::Write(pages(&loaded), bytes.clone()));
    assert_eq!(
        rig.compute(&loaded, len, len + 1),
        rig.compute(&exact, len, len + 1)
    );
    bytes
}
