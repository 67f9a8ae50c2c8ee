//! Runs transfers on their sessions' streams, from two threads, so the step thread only queues them.
//!
//! One thread serves each direction of the bus, one transfer at a time, so a wake never waits behind
//! a park.

mod copier;
mod host_pool;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::driver::{Address, Context, Mapped, Stream};
use crate::model::KeyOrder;
use crate::threads::{Joined, Threads};
use crate::{Error, FinishedTransfer, PageId, Program, StreamId, Transfer};
use copier::Copier;
pub(super) use host_pool::HostPool;

/// Snapshots pass through pinned memory of about this size.
const STAGING_BYTES: usize = 8 << 20;
const PINNING_THREADS: usize = 4;

/// Where pages are.
pub(in crate::cuda) struct Pools {
    pub program: Program,
    pub buffers: Vec<Address>,
    pub device_pages: usize,
    pub host: HostPool,
}

type Job = (StreamId, Arc<Stream>, Transfer);

pub(in crate::cuda) struct TransferThreads {
    /// The queues are declared first, as closing them is what ends the threads. Each holds at most one
    /// job for each stream.
    outbound: Sender<Job>,
    inbound: Sender<Job>,
    pub ended: Receiver<FinishedTransfer>,
    pinners: Threads,
    /// How many slabs of the host pool they have been asked for.
    slabs_requested: usize,
    device: usize,
    pools: Arc<Pools>,
    _joined: Joined,
}

impl TransferThreads {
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
                let mut worker = TransferWorker::new(device, &pools);
                for (id, stream, transfer) in queue {
                    let worker = worker.as_mut().map_err(|failure| failure.clone());
                    let outcome = worker.and_then(|worker| worker.run(&stream, &transfer));
                    let _ = report.send(FinishedTransfer {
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
            pinners: Threads::start(Some(PINNING_THREADS))?,
            slabs_requested: 0,
            device,
            pools,
            _joined: joined,
        })
    }

    /// `transfer` must fit the capacity.
    pub fn queue(&mut self, id: StreamId, stream: Arc<Stream>, transfer: Transfer) {
        let is_outbound = match &transfer {
            Transfer::Copy(pairs) => {
                let last = pairs
                    .iter()
                    .filter_map(|(_, to)| self.pools.host_index(*to))
                    .max();
                if let Some(index) = last {
                    self.pin_ahead_of(index);
                }
                last.is_some()
            }
            Transfer::Read(_) => true,
            Transfer::Write(..) => false,
        };
        let jobs = if is_outbound {
            &self.outbound
        } else {
            &self.inbound
        };
        jobs.send((id, stream, transfer))
            .expect("a worker runs until its queue is closed");
    }

    fn pin_ahead_of(&mut self, host_page: usize) {
        for slab in self.slabs_requested..self.pools.host.slabs_wanted(host_page) {
            let pools = self.pools.clone();
            let device = self.device;
            // A failure comes again, and is reported, when a transfer needs the slab.
            self.pinners.pool.spawn_fifo(move || {
                drop(Context::enter(device).and_then(|_context| pools.host.slab_address(slab)))
            });
            self.slabs_requested = slab + 1;
        }
    }
}

/// Where one page's slots are.
#[derive(Clone, Copy)]
enum PageAddress {
    /// One in each buffer.
    Pooled(PageId),
    /// One after another.
    Packed(Address),
}

impl Pools {
    fn host_index(&self, page: PageId) -> Option<usize> {
        (page.0 as usize).checked_sub(self.device_pages)
    }

    fn place(&self, page: PageId) -> Result<PageAddress, Error> {
        match self.host_index(page) {
            Some(index) => self.host.address(index).map(PageAddress::Packed),
            None => Ok(PageAddress::Pooled(page)),
        }
    }

    fn slots(&self, place: PageAddress) -> impl Iterator<Item = Address> {
        let slot_bytes = 2 * self.program.kv.slot_len as u64;
        (0..)
            .zip(&self.buffers)
            .map(move |(index, buffer)| match place {
                PageAddress::Pooled(page) => buffer + u64::from(page.0) * slot_bytes,
                PageAddress::Packed(start) => start + index * slot_bytes,
            })
    }
}

/// One thread's scratch space.
struct TransferWorker<'a> {
    pools: &'a Pools,
    copier: Copier,
    staging: Mapped<u8>,
    _context: Context,
}

impl<'a> TransferWorker<'a> {
    fn new(device: usize, pools: &'a Pools) -> Result<Self, Error> {
        let context = Context::enter(device)?;
        let page_bytes = pools.program.kv.page_bytes();
        Ok(Self {
            pools,
            copier: Copier::new()?,
            staging: Mapped::zeroed(STAGING_BYTES.next_multiple_of(page_bytes))?,
            _context: context,
        })
    }

    fn run(&mut self, stream: &Stream, transfer: &Transfer) -> Result<Vec<u8>, Error> {
        let pools = self.pools;
        let staging = self.staging.address();
        let page_bytes = pools.program.kv.page_bytes();
        let staging_pages = self.staging.values().len() / page_bytes;
        let staging = || (staging..).step_by(page_bytes).map(PageAddress::Packed);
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
                for parts in parts.chunks(staging_pages) {
                    let pages = parts.iter().map(|part| PageAddress::Pooled(part.page));
                    self.copy(stream, pages.zip(staging()))?;
                    out.extend_from_slice(&self.staging.values()[..parts.len() * page_bytes]);
                }
                pools
                    .program
                    .zero_unwritten(parts, &mut out, KeyOrder::Positions);
            }
            Transfer::Write(pages, bytes) => {
                for (pages, bytes) in pages
                    .chunks(staging_pages)
                    .zip(bytes.chunks(staging_pages * page_bytes))
                {
                    self.staging.values()[..bytes.len()].copy_from_slice(bytes);
                    self.copy(
                        stream,
                        staging().zip(pages.iter().copied().map(PageAddress::Pooled)),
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
        pages: impl IntoIterator<Item = (PageAddress, PageAddress)>,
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
