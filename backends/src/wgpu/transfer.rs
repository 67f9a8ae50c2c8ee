//! Runs transfers in parts through a small staging buffer, each part on its session's stream. Steps run between
//! the parts, and transfers take turns, so a long one holds up neither.

use std::collections::VecDeque;
use std::time::Duration;

use memmap2::MmapMut;

use super::load::LoadedModel;
use super::memory::Buffer;
use super::pipelines::Bound;
use super::readback::Readback;
use super::stream::Stream;
use crate::model::KeyOrder;
use crate::{Error, FinishedTransfer, PageId, StreamId, Transfer};

const STAGING_BYTES: usize = 8 << 20;
const GATHER: usize = 0;
const SCATTER: usize = 1;

struct Job {
    stream: StreamId,
    transfer: Transfer,
    /// The pages that have been through the staging buffer.
    done: usize,
    out: Vec<u8>,
}

pub(super) struct TransferWorker {
    /// The first has the staging buffer, if `staged_pages` is not 0.
    jobs: VecDeque<Job>,
    staged_pages: usize,
    /// To gather and to scatter: one for each of the pool's buffers, and their list of pages.
    page_copies: [(Vec<Bound>, Buffer); 2],
    staging: Buffer,
    staging_pages: usize,
    readback: Readback,
    _layers: Vec<Buffer>,
    device_pages: usize,
    /// Whole pages, one after another. The system provides it as it is first written.
    host: MmapMut,
    page_bytes: usize,
}

impl TransferWorker {
    pub fn new(
        loaded: &mut LoadedModel,
        device_pages: usize,
        host_pages: usize,
    ) -> Result<Self, Error> {
        let allocator = &loaded.allocator;
        let page_bytes = loaded.program.kv.page_bytes();
        let staging_pages = loaded
            .limits
            .fitting(page_bytes, "one page")?
            .min(STAGING_BYTES.div_ceil(page_bytes));
        let staging = allocator.reserve(staging_pages * page_bytes)?;
        let layers = (0..loaded.kv_banks.len() as u32).map(|layer| allocator.upload(&[layer]));
        let layers = layers.collect::<Result<Vec<_>, _>>()?;
        let mut bind = |way: usize| {
            let list = allocator.reserve(4 * staging_pages)?;
            let bound = layers.iter().zip(&loaded.kv_banks).map(|(layer, banks)| {
                loaded.pipelines.bind(
                    &allocator.gpu,
                    loaded.launches.page_copies[way],
                    [&list, layer, &staging].into_iter().chain(banks),
                )
            });
            Ok::<_, Error>((bound.collect::<Result<_, _>>()?, list))
        };
        let host = memmap2::MmapOptions::new()
            .len(host_pages * page_bytes)
            .no_reserve_swap()
            .map_anon();
        Ok(Self {
            jobs: VecDeque::new(),
            staged_pages: 0,
            page_copies: [bind(GATHER)?, bind(SCATTER)?],
            readback: Readback::new(allocator, &mut loaded.pipelines, staging.bytes)?,
            staging,
            staging_pages,
            _layers: layers,
            device_pages,
            host: host.map_err(|cause| {
                Error::Memory(format!(
                    "cannot map host memory: {cause}; lower --host-budget"
                ))
            })?,
            page_bytes,
        })
    }

    pub fn queue(&mut self, stream: StreamId, transfer: Transfer) {
        self.jobs.push_back(Job {
            stream,
            transfer,
            done: 0,
            out: Vec::new(),
        });
    }

    /// Reads the staging buffer if its copy has finished, and submits the next part. Returns a transfer that has ended.
    pub fn advance(
        &mut self,
        loaded: &LoadedModel,
        streams: &mut [Stream],
    ) -> Option<FinishedTransfer> {
        let mut job = self.jobs.pop_front()?;
        let stream = &mut streams[job.stream.0 as usize];
        let outcome = if self.staged_pages == 0 {
            self.send(loaded, stream, &job)
        } else {
            self.receive(loaded, stream, &mut job)
        };
        match outcome {
            Ok(()) if self.staged_pages > 0 => self.jobs.push_front(job),
            Ok(()) if job.done < job.transfer.pages() => {
                self.jobs.push_back(job);
                return self.advance(loaded, streams);
            }
            outcome => {
                self.staged_pages = 0;
                if let (Transfer::Read(parts), Ok(())) = (&job.transfer, &outcome) {
                    loaded
                        .program
                        .zero_unwritten(parts, &mut job.out, KeyOrder::Pieces);
                }
                return Some(FinishedTransfer {
                    stream: job.stream,
                    outcome: outcome.map(|()| job.out),
                });
            }
        }
        None
    }

    /// Where a host page's bytes are.
    fn host_range(&self, page: PageId) -> Option<std::ops::Range<usize>> {
        let start = (page.0 as usize).checked_sub(self.device_pages)? * self.page_bytes;
        Some(start..start + self.page_bytes)
    }

    fn send(&mut self, loaded: &LoadedModel, stream: &mut Stream, job: &Job) -> Result<(), Error> {
        let gpu = &loaded.allocator.gpu;
        let page_bytes = self.page_bytes;
        let span = job.done..job.transfer.pages().min(job.done + self.staging_pages);
        // The device pages that fill the staging buffer and that it fills, and the bytes that the host puts in it.
        let (mut lists, mut uploads): ([Vec<PageId>; 2], Vec<&[u8]>) = Default::default();
        match &job.transfer {
            Transfer::Read(parts) => lists[GATHER].extend(parts[span].iter().map(|part| part.page)),
            Transfer::Write(pages, bytes) => {
                uploads.extend(
                    bytes[span.start * page_bytes..span.end * page_bytes].chunks(page_bytes),
                );
                lists[SCATTER].extend(&pages[span]);
            }
            Transfer::Copy(pairs) => {
                // A part serves one direction.
                let route = |(from, to): &(PageId, PageId)| {
                    [from, to].map(|page| self.host_range(*page).is_some())
                };
                for (from, to) in pairs[span]
                    .chunk_by(|a, b| route(a) == route(b))
                    .next()
                    .unwrap_or_default()
                {
                    match self.host_range(*from) {
                        Some(range) => uploads.push(&self.host[range]),
                        None => lists[GATHER].push(*from),
                    }
                    lists[SCATTER].extend(self.host_range(*to).is_none().then_some(*to));
                }
            }
        }
        self.staged_pages = lists[GATHER].len() + uploads.len();
        if self.staged_pages == 0 {
            return Ok(());
        }
        gpu.guard(|| {
            for (offset, bytes) in (0..).step_by(page_bytes).zip(uploads) {
                gpu.queue.write_buffer(&self.staging.raw, offset, bytes);
            }
            let kernels = |pass: &mut wgpu::ComputePass<'_>| {
                for ((page_copies, list), pages) in self
                    .page_copies
                    .iter()
                    .zip(&lists)
                    .filter(|(_, pages)| !pages.is_empty())
                {
                    let ids: Vec<_> = pages.iter().map(|page| page.0).collect();
                    gpu.queue
                        .write_buffer(&list.raw, 0, bytemuck::cast_slice(&ids));
                    for page_copy in page_copies {
                        page_copy.dispatch(pass, [ids.len(), 1]);
                    }
                }
            };
            let for_host = if lists[SCATTER].is_empty() {
                self.staged_pages * page_bytes
            } else {
                0
            };
            self.readback
                .record(gpu, stream.encoder(gpu), kernels, &self.staging, for_host);
            stream.submit(gpu, &self.readback);
            Ok(())
        })
    }

    fn receive(
        &mut self,
        loaded: &LoadedModel,
        stream: &mut Stream,
        job: &mut Job,
    ) -> Result<(), Error> {
        let gpu = &loaded.allocator.gpu;
        if !stream.wait(gpu, Duration::ZERO)? {
            return Ok(());
        }
        stream.retire();
        let places: Vec<_> = match &job.transfer {
            Transfer::Copy(pairs) => pairs[job.done..][..self.staged_pages]
                .iter()
                .filter_map(|(_, to)| self.host_range(*to))
                .collect(),
            _ => Vec::new(),
        };
        self.readback.read(gpu, |bytes| {
            if let Transfer::Read(_) = job.transfer {
                job.out.extend_from_slice(bytes);
            }
            for (place, page) in places.into_iter().zip(bytes.chunks(self.page_bytes)) {
                self.host[place].copy_from_slice(page);
            }
        })?;
        job.done += std::mem::take(&mut self.staged_pages);
        Ok(())
    }
}
