//! Bounded pools of threads for the CPU work that a request causes outside the model: parsing,
//! rendering, tokenising, and compiling and running grammars.
//!
//! Each pool has a quick queue and a slow one, with threads of their own, so slow work never delays
//! quick work. The caller estimates how long a job will take, and that picks the queue.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use actorlm_actors::Tenant;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use crate::Error;

/// A job that is estimated to take longer goes to the slow queue.
pub(crate) const QUICK_JOB: Duration = Duration::from_millis(10);
/// Schemas and templates are walked by recursion. Their limits are set so that they fit this stack
/// many times over, in unoptimised builds too. The system commits only the pages that are touched.
const STACK_BYTES: usize = 128 << 20;

tokio::task_local! {
    /// The tenant whose request the current task is handling.
    static TENANT: Arc<Tenant>;
}

/// Runs `work`, whose jobs then wait behind the same tenant's earlier ones, and not behind another tenant's backlog.
#[cfg(feature = "serve")]
pub(crate) async fn on_behalf_of<T>(tenant: Arc<Tenant>, work: impl Future<Output = T>) -> T {
    TENANT.scope(tenant, work).await
}

/// Tells a running job that nobody waits for its result any more.
#[derive(Clone, Default)]
pub(crate) struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// Long jobs call this between their steps.
    pub fn check(&self) -> Result<(), Error> {
        match self.0.load(Ordering::Relaxed) {
            true => Err(Error::Cancelled),
            false => Ok(()),
        }
    }
}

/// Threads start when they are first needed, and end when this is dropped.
pub(crate) struct WorkerPool {
    quick: Arc<Queue>,
    slow: Arc<Queue>,
}

struct Queue {
    thread_name: &'static str,
    max_threads: usize,
    has_low_priority: bool,
    state: Mutex<QueueState>,
    has_jobs: Condvar,
}

/// When a job would end if it had started on arrival, and its number. Short jobs so overtake long
/// ones, but not for ever. A tenant's job counts as starting when its previous one would end.
type JobKey = (Instant, u64);

#[derive(Default)]
struct QueueState {
    waiting: BTreeMap<JobKey, Box<dyn FnOnce() + Send>>,
    jobs_submitted: u64,
    /// When each tenant's latest job would end. It is forgotten whenever no job waits.
    tenant_ends: HashMap<String, Instant>,
    threads: usize,
    idle_threads: usize,
    /// Whether an idle thread has been woken and has yet to run. It then wakes the next, so that whoever submits many jobs makes one system call.
    is_waking: bool,
    is_closed: bool,
}

/// Takes a job out of its queue, or cancels it if it has started, when the caller stops waiting.
struct Submitted<'a> {
    queue: &'a Queue,
    key: JobKey,
    cancellation: Cancellation,
}

impl Drop for Submitted<'_> {
    fn drop(&mut self) {
        self.cancellation.0.store(true, Ordering::Relaxed);
        let job = self.queue.state.lock().waiting.remove(&self.key);
        drop(job);
    }
}

impl WorkerPool {
    pub fn new(thread_name: &'static str) -> Self {
        Self::on_cores(thread_name, cores())
    }

    /// For work that comes in bursts at every step, and would else keep the step thread and the sessions from a core.
    pub fn sparing(thread_name: &'static str) -> Self {
        Self::on_cores(thread_name, cores() * 3 / 4)
    }

    fn on_cores(thread_name: &'static str, cores: usize) -> Self {
        let queue = |max_threads, has_low_priority| {
            Arc::new(Queue {
                thread_name,
                max_threads,
                has_low_priority,
                state: Mutex::default(),
                has_jobs: Condvar::new(),
            })
        };
        Self {
            quick: queue(cores.clamp(2, 16), false),
            slow: queue((cores / 2).clamp(1, 8), true),
        }
    }

    fn queue_for(&self, estimate: Duration) -> &Arc<Queue> {
        if estimate <= QUICK_JOB {
            &self.quick
        } else {
            &self.slow
        }
    }

    /// Like [`run`](Self::run), for a caller that cannot wait. `done` gets the outcome on the worker.
    pub fn spawn<T>(
        &self,
        estimate: Duration,
        job: impl FnOnce() -> Result<T, Error> + Send + 'static,
        done: impl FnOnce(Result<T, Error>) + Send + 'static,
    ) {
        let queue = self.queue_for(estimate);
        let thread_name = queue.thread_name;
        let started = queue.state.lock().threads > 0;
        if !started && let Err(failure) = queue.submit(estimate, || ()) {
            return done(Err(failure));
        }
        let job = move || {
            done(catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|_| Err(panicked(thread_name))))
        };
        queue.submit(estimate, job).expect("the queue has a thread");
    }

    /// Runs `job` on a worker. Dropping the future cancels it, and a panic becomes an error.
    pub async fn run<T: Send + 'static>(
        &self,
        estimate: Duration,
        job: impl FnOnce(&Cancellation) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let queue = self.queue_for(estimate);
        let (sender, receiver) = oneshot::channel();
        let cancellation = Cancellation::default();
        let seen_by_job = cancellation.clone();
        let key = queue.submit(estimate, move || {
            if let Ok(outcome) = catch_unwind(AssertUnwindSafe(|| job(&seen_by_job))) {
                let _ = sender.send(outcome);
            }
        })?;
        let _submitted = Submitted {
            queue,
            key,
            cancellation,
        };
        receiver
            .await
            .unwrap_or_else(|_| Err(panicked(queue.thread_name)))
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

fn panicked(thread_name: &str) -> Error {
    Error::Internal(format!("a job panicked on the thread {thread_name}"))
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        for queue in [&self.quick, &self.slow] {
            queue.state.lock().is_closed = true;
            queue.has_jobs.notify_all();
        }
    }
}

impl QueueState {
    fn end_of_job(&mut self, estimate: Duration) -> Instant {
        let now = Instant::now();
        if self.waiting.is_empty() {
            self.tenant_ends.clear();
        }
        let of_tenant = TENANT.try_with(|tenant| {
            let end = self.tenant_ends.entry(tenant.name().into()).or_insert(now);
            *end = now.max(*end) + estimate / tenant.weight();
            *end
        });
        of_tenant.unwrap_or(now + estimate)
    }
}

impl Queue {
    fn submit(
        self: &Arc<Self>,
        estimate: Duration,
        job: impl FnOnce() + Send + 'static,
    ) -> Result<JobKey, Error> {
        let mut state = self.state.lock();
        if state.waiting.len() >= state.idle_threads && state.threads < self.max_threads {
            let queue = self.clone();
            let spawned = std::thread::Builder::new()
                .name(self.thread_name.into())
                .stack_size(STACK_BYTES)
                .spawn(move || queue.work());
            match spawned {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(cause) => {
                    return Err(Error::Internal(format!("cannot start a thread: {cause}")));
                }
            }
        }
        state.jobs_submitted += 1;
        let key = (state.end_of_job(estimate), state.jobs_submitted);
        state.waiting.insert(key, Box::new(job));
        self.wake_one(&mut state);
        Ok(key)
    }

    fn wake_one(&self, state: &mut QueueState) {
        if !state.is_waking && !state.waiting.is_empty() {
            state.is_waking = self.has_jobs.notify_one();
        }
    }

    fn work(&self) {
        if self.has_low_priority {
            lower_thread_priority();
        }
        let mut state = self.state.lock();
        while !state.is_closed {
            if let Some((_, job)) = state.waiting.pop_first() {
                self.wake_one(&mut state);
                parking_lot::MutexGuard::unlocked(&mut state, job);
            } else {
                state.idle_threads += 1;
                self.has_jobs.wait(&mut state);
                state.idle_threads -= 1;
                state.is_waking = false;
            }
        }
    }
}

/// Leaves the cores to the model and to quick work when they are all busy. Only on Linux does a
/// nice value belong to one thread.
fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(10);
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const SLOW: Duration = Duration::from_secs(1);

    #[tokio::test]
    async fn quick_jobs_pass_slow_ones_and_a_dropped_job_is_cancelled() {
        let pool = Arc::new(WorkerPool::new("test"));
        let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
        let (ended, ends) = mpsc::channel();
        let mut callers = tokio::task::JoinSet::new();
        for _ in 0..20 {
            let pool = pool.clone();
            let started = started.clone();
            let ended = ended.clone();
            callers.spawn(async move {
                let spin = move |cancellation: &Cancellation| {
                    started.send(()).unwrap();
                    while cancellation.check().is_ok() {
                        std::thread::yield_now();
                    }
                    ended.send(()).unwrap();
                    Ok(())
                };
                pool.run(SLOW, spin).await
            });
        }
        drop(ended);
        starts.recv().await.unwrap();
        assert_eq!(pool.run(Duration::ZERO, |_| Ok(7)).await.unwrap(), 7);
        assert!(pool.slow.state.lock().threads <= 8);

        callers.shutdown().await;
        assert!(ends.iter().count() > 0);
        assert!(pool.slow.state.lock().waiting.is_empty());
    }

    #[tokio::test]
    async fn a_panic_is_an_error_and_the_worker_goes_on() {
        let pool = WorkerPool::new("test");
        let panicked = pool.run::<()>(SLOW, |_| panic!("planted")).await;
        assert!(matches!(panicked, Err(Error::Internal(_))));
        assert_eq!(pool.run(SLOW, |_| Ok(7)).await.unwrap(), 7);
    }
}
