//! Runs transfers on their sessions' streams, from two threads, so the step thread only queues them.
//!
//! One thread serves each direction of the bus, one transfer at a time, so a wake never waits behind
//! a park.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::copier::Copier;
use super::driver::{Address, Context, Mapped, Stream};
use super::host_pool::HostPool;
use crate::model::KeyOrder;
use crate::threads::Joined;
use crate::{Error, PageId, Program, StreamId, Transfer, Transferred};

/// Snapshots pass through pinned memory of about this size.
const WINDOW_BYTES: usize = 8 << 20;

/// Where pages are.
pub(super) struct Pools {
    pub program: Program,
    pub buffers: Vec<Address>,
    pub device_pages: usize,
    pub host: HostPool,
}

type Job = (StreamId, Arc<Stream>, Transfer);

pub(super) struct Movers {
    /// Declared first: closing them is what ends the threads. Each holds a job for each stream at
    /// most.
    outbound: Sender<Job>,
    inbound: Sender<Job>,
    pub ended: Receiver<Transferred>,
    pools: Arc<Pools>,
    _joined: Joined,
}

impl Movers {
    /// The buffers of `pools` must outlive the result.
    pub fn start(device: usize, pools: Pools) -> Result<Self, Error> {
        let pools = Arc::new(pools);
        let (report, ended) = channel();
        let mut joined = Joined::default();
        let mut start = || {
            let (jobs, queue) = channel::<Job>();
            let pools = pools.clone();
            let report = report.clone();
            let serve = move || {
                let mut mover = Mover::new(device, &pools);
                for (id, stream, transfer) in queue {
                    let mover = mover.as_mut().map_err(|failure| failure.clone());
                    let outcome = mover.and_then(|mover| mover.run(&stream, &transfer));
                    let _ = report.send(Transferred {
                        stream: id,
                        outcome,
                    });
                }
            };
            joined.spawn("actorlm-mover", serve).map(|()| jobs)
        };
        let failed = |cause| Error::DeviceUnavailable(format!("cannot start a thread: {cause}"));
        let (outbound, inbound) = start()
            .and_then(|out| Ok((out, start()?)))
            .map_err(failed)?;
        Ok(Self {
            outbound,
            inbound,
            ended,
            pools,
            _joined: joined,
        })
    }

    /// `transfer` must fit the capacity.
    pub fn queue(&self, id: StreamId, stream: Arc<Stream>, transfer: Transfer) {
        let is_outbound = match &transfer {
            Transfer::Copy(pairs) => pairs
                .iter()
                .any(|(_, to)| self.pools.host_index(*to).is_some()),
            Transfer::Read(_) => true,
            Transfer::Write(..) => false,
        };
        let jobs = if is_outbound {
            &self.outbound
        } else {
            &self.inbound
        };
        jobs.send((id, stream, transfer))
            .expect("a mover runs until its queue is closed");
    }
}

/// Where one page's slots are.
#[derive(Clone, Copy)]
enum Place {
    /// One in each buffer.
    Pooled(PageId),
    /// One after another.
    Packed(Address),
}

impl Pools {
    fn host_index(&self, page: PageId) -> Option<usize> {
        (page.0 as usize).checked_sub(self.device_pages)
    }

    fn place(&self, page: PageId) -> Result<Place, Error> {
        match self.host_index(page) {
            Some(index) => self.host.address(index).map(Place::Packed),
            None => Ok(Place::Pooled(page)),
        }
    }

    fn slots(&self, place: Place) -> impl Iterator<Item = Address> {
        let slot_bytes = 2 * self.program.kv.slot_len as u64;
        (0..)
            .zip(&self.buffers)
            .map(move |(index, buffer)| match place {
                Place::Pooled(page) => buffer + u64::from(page.0) * slot_bytes,
                Place::Packed(start) => start + index * slot_bytes,
            })
    }
}

/// One thread's scratch space.
struct Mover<'a> {
    pools: &'a Pools,
    copier: Copier,
    window: Mapped<u8>,
    _context: Context,
}

impl<'a> Mover<'a> {
    fn new(device: usize, pools: &'a Pools) -> Result<Self, Error> {
        let context = Context::enter(device)?;
        let page_bytes = pools.program.kv.page_bytes();
        Ok(Self {
            pools,
            copier: Copier::new()?,
            window: Mapped::zeroed(WINDOW_BYTES.next_multiple_of(page_bytes))?,
            _context: context,
        })
    }

    fn run(&mut self, stream: &Stream, transfer: &Transfer) -> Result<Vec<u8>, Error> {
        let pools = self.pools;
        let window = self.window.address();
        let page_bytes = pools.program.kv.page_bytes();
        let window_pages = self.window.values().len() / page_bytes;
        let window = || (window..).step_by(page_bytes).map(Place::Packed);
        let mut out = Vec::new();
        match transfer {
            Transfer::Copy(pairs) => {
                let places = pairs
                    .iter()
                    .map(|&(from, to)| Ok((pools.place(from)?, pools.place(to)?)));
                self.copy(stream, places.collect::<Result<Vec<_>, Error>>()?)?;
            }
            Transfer::Read(parts) => {
                out.reserve_exact(parts.len() * page_bytes);
                for parts in parts.chunks(window_pages) {
                    let pages = parts.iter().map(|part| Place::Pooled(part.page));
                    self.copy(stream, pages.zip(window()))?;
                    out.extend_from_slice(&self.window.values()[..parts.len() * page_bytes]);
                }
                pools
                    .program
                    .blank_unwritten(parts, &mut out, KeyOrder::ByPosition);
            }
            Transfer::Write(pages, bytes) => {
                for (pages, bytes) in pages
                    .chunks(window_pages)
                    .zip(bytes.chunks(window_pages * page_bytes))
                {
                    self.window.values()[..bytes.len()].copy_from_slice(bytes);
                    self.copy(
                        stream,
                        window().zip(pages.iter().copied().map(Place::Pooled)),
                    )?;
                }
            }
        }
        Ok(out)
    }

    /// Copies each first page over the second, and waits for that.
    fn copy(
        &mut self,
        stream: &Stream,
        pages: impl IntoIterator<Item = (Place, Place)>,
    ) -> Result<(), Error> {
        let pools = self.pools;
        let slots = |(from, to)| pools.slots(from).zip(pools.slots(to));
        let (from, to): (Vec<_>, Vec<_>) = pages.into_iter().flat_map(slots).unzip();
        // SAFETY: the transfer fits the capacity, so every piece is a whole slot that stays allocated
        // until this thread has ended. Distinct pages do not overlap.
        unsafe {
            self.copier
                .copy(stream, &from, &to, 2 * pools.program.kv.slot_len)
        }
    }
}
