//! Bounded pools of ids, for pages and for streams.

use std::sync::{Arc, Mutex, MutexGuard};

use actorlm_backends::StreamId;

/// The ids below a limit. The latest to come back is the first to go out, so memory that was never
/// needed is never touched.
pub(crate) struct Pool {
    total: usize,
    state: Mutex<State>,
    doorbell: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct State {
    returned: Vec<u32>,
    /// Ids from here on have never been out.
    fresh: u32,
    /// Whether a request has failed since the doorbell last rang.
    wanted: bool,
}

impl Pool {
    /// `doorbell` rings when ids come back after a failed request, by whatever path they come.
    pub fn new(total: usize, doorbell: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            total,
            state: Mutex::default(),
            doorbell: Box::new(doorbell),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no panic holds this lock")
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn used(&self) -> usize {
        let state = self.state();
        state.fresh as usize - state.returned.len()
    }

    /// Takes `count` ids if `headroom` more would still be free, or says how many are lacking.
    pub fn take(&self, count: usize, headroom: usize) -> Result<Vec<u32>, usize> {
        let mut state = self.state();
        let free = self.total - state.fresh as usize + state.returned.len();
        if count + headroom > free {
            state.wanted = true;
            return Err(count + headroom - free);
        }
        let mut next = || {
            state.returned.pop().unwrap_or_else(|| {
                state.fresh += 1;
                state.fresh - 1
            })
        };
        Ok((0..count).map(|_| next()).collect())
    }

    pub fn give_back(&self, ids: impl ExactSizeIterator<Item = u32>) {
        if ids.len() == 0 {
            return;
        }
        let mut state = self.state();
        state.returned.extend(ids);
        if std::mem::take(&mut state.wanted) {
            drop(state);
            (self.doorbell)();
        }
    }
}

/// The right to one of the device's command streams. Dropping it gives the stream back.
pub(crate) struct Stream {
    pub id: StreamId,
    pool: Arc<Pool>,
}

impl Stream {
    pub fn take(pool: &Arc<Pool>) -> Option<Self> {
        let id = StreamId(pool.take(1, 0).ok()?[0]);
        Some(Self {
            id,
            pool: pool.clone(),
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.pool.give_back(std::iter::once(self.id.0));
    }
}
