//! A stream of work on the device: its own command encoder, the ordered list of what it has submitted, and a signal for each of those.
//!
//! The device has one queue, which runs all streams' submissions in the order in which they come. So a wait for one
//! stream includes what others submitted earlier, and nothing that they submitted later.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::adapter::Gpu;
use super::readback::Readback;
use crate::Error;

#[derive(Default)]
pub(super) struct Stream {
    /// What has been recorded since the last submission.
    encoder: Option<wgpu::CommandEncoder>,
    /// The oldest comes first.
    submissions: VecDeque<Submission>,
}

struct Submission {
    index: wgpu::SubmissionIndex,
    /// It is set when the work has ended, to whether its results can be read.
    signal: Arc<OnceLock<bool>>,
}

impl Stream {
    pub fn encoder(&mut self, gpu: &Gpu) -> &mut wgpu::CommandEncoder {
        self.encoder
            .get_or_insert_with(|| gpu.device.create_command_encoder(&Default::default()))
    }

    /// Submits what has been recorded. `readback` can be read once it has ended.
    pub fn submit(&mut self, gpu: &Gpu, readback: &Readback) {
        let encoder = self.encoder.take().expect("work has been recorded");
        let signal = Arc::<OnceLock<bool>>::default();
        let setter = signal.clone();
        readback.map_after(&encoder, move |is_mapped| _ = setter.set(is_mapped));
        let index = gpu.queue.submit([encoder.finish()]);
        self.submissions.push_back(Submission { index, signal });
    }

    /// Submits what has been recorded, with no signal. The next submission's stands for both.
    pub fn flush(&mut self, gpu: &Gpu) {
        let encoder = self.encoder.take().expect("work has been recorded");
        gpu.queue.submit([encoder.finish()]);
    }

    /// Waits up to `timeout` for the oldest submission, and says whether it has ended.
    pub fn wait(&self, gpu: &Gpu, timeout: Duration) -> Result<bool, Error> {
        let Submission { index, signal } = self.submissions.front().expect("work was submitted");
        let started = Instant::now();
        loop {
            let left = timeout.saturating_sub(started.elapsed());
            if signal.get().is_none() {
                gpu.poll(index, left)?;
            }
            match signal.get() {
                Some(true) => return Ok(true),
                Some(false) => {
                    return Err(Error::DeviceFailed("its results could not be read".into()));
                }
                None if left.is_zero() => return Ok(false),
                None => {}
            }
        }
    }

    /// Forgets the oldest submission, which has ended.
    pub fn retire(&mut self) {
        self.submissions.pop_front();
    }
}
