//! The threads on which sessions encode their images, each with a device stream of its own. They start with the first image.
//!
//! Tenants take turns by weight. While steps are running, a tower pauses after each layer, so that it slows them only a little.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use actorlm_backends::{ENCODER_THREADS, Embeddings, EncodeError, ImageFile, Pacer, Vision};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::cache::{EmbeddingCache, Key};
use crate::counter::Counter;
use crate::tenant::TenantId;
use crate::{CacheSalt, Error, Tenant};

/// A tower leaves the device to steps for this many times as long as it has had it. They then take at most a quarter longer.
const PAUSE_FACTOR: u32 = 4;
/// A layer that had to compile its kernels took long without using the device.
const MAX_PAUSE: Duration = Duration::from_secs(4);
/// How often a pause looks whether it is still needed, and a full cache whether tickets have let go of anything.
const POLL: Duration = Duration::from_millis(5);

/// A session's request for one image's embeddings.
pub(crate) struct EncodeJob {
    pub image: ImageFile,
    pub salt: CacheSalt,
    pub tenant: Arc<Tenant>,
    /// The rows that the history has of it.
    pub rows: usize,
    /// The job is given up once this has been dropped.
    pub result: Weak<OnceLock<Arc<Embeddings>>>,
    /// Is called when the result has been set, or with the reason why it never will be.
    pub on_end: Box<dyn FnOnce(Result<(), Error>) + Send>,
}

impl EncodeJob {
    fn key(&self) -> Key {
        (self.salt, *self.image.hash())
    }

    fn is_wanted(&self) -> bool {
        self.result.strong_count() > 0
    }

    fn end(self, outcome: Result<Arc<Embeddings>, Error>) {
        (self.on_end)(outcome.and_then(|embeddings| {
            if embeddings.rows() < self.rows {
                return Err(super::tiled_otherwise());
            }
            if let Some(result) = self.result.upgrade() {
                let _ = result.set(embeddings);
            }
            Ok(())
        }));
    }
}

pub(crate) struct EncoderPool {
    /// Or why the model takes no images.
    vision: Result<Arc<dyn Vision>, String>,
    state: Mutex<State>,
    has_news: Condvar,
    /// Whether the step thread has tickets.
    pub has_steps: AtomicBool,
    is_stopped: AtomicBool,
    pub encoded: Counter,
}

#[derive(Default)]
struct State {
    /// In the order of arrival, with at most one that is wanted for each session.
    jobs: Vec<EncodeJob>,
    in_progress: HashSet<Key>,
    cache: EmbeddingCache,
    /// Virtual times, as in start-time fair queueing: each tenant's, and that of the latest job.
    times: HashMap<TenantId, u64>,
    now: u64,
    threads: Vec<JoinHandle<()>>,
}

impl State {
    /// The oldest job of the tenant whose turn it is.
    fn take_job(&mut self) -> Option<EncodeJob> {
        self.jobs.retain(EncodeJob::is_wanted);
        let start = |job: &EncodeJob| {
            self.times
                .get(&job.tenant.id)
                .map_or(self.now, |time| self.now.max(*time))
        };
        let ready = self
            .jobs
            .iter()
            .enumerate()
            .filter(|(_, job)| !self.in_progress.contains(&job.key()));
        let (start, index) = ready.map(|(index, job)| (start(job), index)).min()?;
        let job = self.jobs.remove(index);
        self.now = start;
        self.times.insert(
            job.tenant.id,
            start + ((job.rows as u64) << 16) / u64::from(job.tenant.weight()),
        );
        self.in_progress.insert(job.key());
        Some(job)
    }
}

impl EncoderPool {
    pub fn new(vision: Result<Arc<dyn Vision>, String>) -> Arc<Self> {
        Arc::new(Self {
            vision,
            state: Mutex::default(),
            has_news: Condvar::new(),
            has_steps: false.into(),
            is_stopped: false.into(),
            encoded: Counter::default(),
        })
    }

    /// Ends the job at once if its embeddings are cached.
    pub fn submit(self: &Arc<Self>, job: EncodeJob) {
        let mut state = self.state.lock();
        let known = match (state.cache.get(&job.key()), self.start_threads(&mut state)) {
            (Some(embeddings), _) => Ok(embeddings),
            (None, Err(failure)) => Err(failure),
            (None, Ok(())) => {
                state.jobs.retain(EncodeJob::is_wanted);
                state.jobs.push(job);
                self.has_news.notify_one();
                return;
            }
        };
        drop(state);
        job.end(known);
    }

    fn start_threads(self: &Arc<Self>, state: &mut State) -> Result<(), Error> {
        let vision = self
            .vision
            .as_ref()
            .map_err(|reason| Error::Image(reason.clone()))?;
        if self.is_stopped.load(Ordering::Relaxed) {
            return Err(Error::ShutDown);
        }
        while state.threads.len() < ENCODER_THREADS {
            let pool = self.clone();
            let vision = vision.clone();
            let thread = std::thread::Builder::new()
                .name("actorlm-vision".into())
                .spawn(move || pool.serve(&*vision));
            state.threads.push(
                thread
                    .map_err(|cause| Error::Internal(format!("cannot start a thread: {cause}")))?,
            );
        }
        Ok(())
    }

    /// Gives up all jobs, and returns when the tower's memory is free.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        let state = std::mem::take(&mut *self.state.lock());
        self.has_news.notify_all();
        for thread in state.threads {
            let _ = thread.join();
        }
        if let Ok(vision) = &self.vision {
            vision.unload();
        }
    }

    fn serve(&self, vision: &dyn Vision) {
        let mut state = self.state.lock();
        while !self.is_stopped.load(Ordering::Relaxed) {
            // Only tickets that are running or waiting for their turn hold embeddings, so room will come.
            if !state.cache.make_room() {
                self.has_news.wait_for(&mut state, POLL);
                continue;
            }
            let Some(job) = state.take_job() else {
                self.has_news.wait(&mut state);
                continue;
            };
            let key = job.key();
            let pacer = JobPacer {
                pool: self,
                result: job.result.clone(),
            };
            let outcome =
                MutexGuard::unlocked(&mut state, || self.encode(vision, &job.image, &pacer));
            state.in_progress.remove(&key);
            let Some(outcome) = outcome else { continue };
            if let Ok(embeddings) = &outcome {
                state.cache.insert(key, embeddings.clone());
            }
            let alike = Vec::from_iter(state.jobs.extract_if(.., |other| other.key() == key));
            MutexGuard::unlocked(&mut state, || {
                for job in [job].into_iter().chain(alike) {
                    job.end(outcome.clone());
                }
            });
        }
    }

    /// `None` if it was given up.
    fn encode(
        &self,
        vision: &dyn Vision,
        image: &ImageFile,
        pacer: &JobPacer<'_>,
    ) -> Option<Result<Arc<Embeddings>, Error>> {
        let started = Instant::now();
        Some(
            match catch_unwind(AssertUnwindSafe(|| vision.encode(image, pacer))) {
                Ok(Ok(embeddings)) => {
                    tracing::debug!(
                        ?image,
                        tokens = embeddings.rows(),
                        seconds = started.elapsed().as_secs_f64(),
                        "encoded an image"
                    );
                    self.encoded.add(1);
                    Ok(Arc::new(embeddings))
                }
                Ok(Err(EncodeError::Cancelled)) => return None,
                Ok(Err(EncodeError::Damaged(cause))) => Err(Error::Image(cause)),
                Ok(Err(EncodeError::Model(failure))) => Err(failure.into()),
                Err(_) => Err(Error::Internal("encoding an image panicked".into())),
            },
        )
    }
}

struct JobPacer<'a> {
    pool: &'a EncoderPool,
    result: Weak<OnceLock<Arc<Embeddings>>>,
}

impl Pacer for JobPacer<'_> {
    fn is_cancelled(&self) -> bool {
        self.result.strong_count() == 0 || self.pool.is_stopped.load(Ordering::Relaxed)
    }

    fn has_competition(&self) -> bool {
        self.pool.has_steps.load(Ordering::Relaxed)
    }

    fn pause_after(&self, worked: Duration) {
        // The towers that are at work share one allowance.
        let towers = self.pool.state.lock().in_progress.len().max(1) as u32;
        let end = Instant::now() + (worked * ((PAUSE_FACTOR + 1) * towers - 1)).min(MAX_PAUSE);
        while self.has_competition()
            && !self.is_cancelled()
            && let Some(left) = end.checked_duration_since(Instant::now())
        {
            std::thread::sleep(left.min(POLL));
        }
    }
}
