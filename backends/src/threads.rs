//! A pool of compute threads that are gone when it has been dropped.

use std::sync::Arc;
use std::thread::JoinHandle;

use crate::Error;

pub(crate) struct Threads {
    /// Declared first: letting go of it is what ends the threads.
    pub pool: Arc<rayon::ThreadPool>,
    _joined: Joined,
}

struct Joined(Vec<JoinHandle<()>>);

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
        let mut joined = Joined(Vec::new());
        let builder = rayon::ThreadPoolBuilder::new().num_threads(count.unwrap_or(0));
        let builder = builder.spawn_handler(|worker| {
            let thread = std::thread::Builder::new().name("actorlm-compute".into());
            joined.0.push(thread.spawn(|| worker.run())?);
            Ok(())
        });
        let pool = builder.build().map_err(|cause| {
            Error::DeviceUnavailable(format!("cannot start threads: {cause}; lower --threads"))
        })?;
        Ok(Self {
            pool: Arc::new(pool),
            _joined: joined,
        })
    }
}
