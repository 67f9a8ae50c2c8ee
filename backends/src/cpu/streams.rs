//! Streams on the CPU: jobs on a shared thread pool that start when earlier jobs have ended.
//!
//! A stream is just the [`Event`] of its latest job, so an idle one costs no thread.

use std::sync::{Arc, Mutex};

/// The end of a job. The default has already happened.
#[derive(Clone, Default)]
pub(super) struct Event(Arc<Mutex<Option<Vec<Arc<PendingJob>>>>>);

/// Each event that a job waits for holds a reference to this. The job starts when the last one is dropped.
struct PendingJob {
    pool: Arc<rayon::ThreadPool>,
    job: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl Drop for PendingJob {
    fn drop(&mut self) {
        if let Ok(job) = self.job.get_mut()
            && let Some(job) = job.take()
        {
            self.pool.spawn(job);
        }
    }
}

/// Runs `job` on `pool` once all of `after` have happened.
pub(super) fn spawn_after<'a>(
    pool: &Arc<rayon::ThreadPool>,
    after: impl IntoIterator<Item = &'a Event>,
    job: impl FnOnce() + Send + 'static,
) -> Event {
    let ended = Event(Arc::new(Mutex::new(Some(Vec::new()))));
    let signal = ended.clone();
    let pending = Arc::new(PendingJob {
        pool: pool.clone(),
        job: Mutex::new(Some(Box::new(move || {
            job();
            let waiting = signal.0.lock().expect("no panic holds this lock").take();
            drop(waiting);
        }))),
    });
    for event in after {
        if let Some(waiting) = event.0.lock().expect("no panic holds this lock").as_mut() {
            waiting.push(pending.clone());
        }
    }
    ended
}
