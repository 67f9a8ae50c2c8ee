//! Threads that are gone when their owner has been dropped.

use std::sync::Arc;
use std::thread::JoinHandle;

use crate::Error;

pub(crate) struct Threads {
    /// This is declared first, as dropping the pool is what ends the threads.
    pub pool: Arc<rayon::ThreadPool>,
    _joined: Joined,
}

/// Dropping this waits for its threads.
#[derive(Default)]
pub(crate) struct Joined(Vec<JoinHandle<()>>);

impl Joined {
    pub fn spawn(
        &mut self,
        name: &str,
        run: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<()> {
        let thread = std::thread::Builder::new().name(name.into());
        self.0.push(thread.spawn(run)?);
        Ok(())
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        for thread in self.0.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Threads {
    /// Starts `count` threads, or one for each core that the process may use.
    pub fn start(count: Option<usize>) -> Result<Self, Error> {
        let mut joined = Joined::default();
        let builder = rayon::ThreadPoolBuilder::new().num_threads(count.unwrap_or(0));
        let builder =
            builder.spawn_handler(|worker| joined.spawn("actorlm-compute", || worker.run()));
        let pool = builder.build().map_err(|cause| {
            Error::DeviceUnavailable(format!("cannot start threads: {cause}; lower --threads"))
        })?;
        Ok(Self {
            pool: Arc::new(pool),
            _joined: joined,
        })
    }
}
