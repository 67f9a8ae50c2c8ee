//! Samples the target as the load goes on, shows progress, and checks the page accounting and that nothing grows.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use actorlm::serve::proto::actorlm::Stats;
use indicatif::{ProgressBar, ProgressStyle};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::results::{Check, Percentiles, mib};
use crate::run::Run;

/// A run has about this many samples, however long it is.
const SAMPLES: u32 = 300;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// A shorter run has not warmed up, and its growth is not judged.
const SHORTEST_JUDGED: Duration = Duration::from_secs(120);
const MAX_GROWTH_MIB: f64 = 16.0;
/// Threads for blocking work come and go, and so do snapshots' files.
const MAX_GROWTH_COUNT: f64 = 8.0;
/// Without a terminal, progress is a line this often.
const LINE_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Process {
    pub bytes: u64,
    threads: Option<usize>,
    files: Option<usize>,
}

impl Process {
    pub fn of(pid: Option<u32>) -> Option<Self> {
        let mut system = System::new();
        let pid = Pid::from_u32(pid?);
        system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[pid]),
            true,
            ProcessRefreshKind::nothing().with_memory().with_tasks(),
        );
        let process = system.process(pid)?;
        Some(Self {
            bytes: process.memory(),
            threads: process.tasks().map(|tasks| tasks.len()),
            files: process.open_files(),
        })
    }

    /// The most memory that it has had, on Linux. Elsewhere, what it has now.
    pub fn peak_bytes(pid: u32) -> Option<u64> {
        let Ok(status) = std::fs::read_to_string(format!("/proc/{pid}/status")) else {
            return Self::of(Some(pid)).map(|process| process.bytes);
        };
        let line = status.lines().find(|line| line.starts_with("VmHWM:"))?;
        Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? << 10)
    }
}

pub struct Sample {
    pub seconds: f64,
    pub operations_per_second: f64,
    pub tokens_per_second: f64,
    pub first_token: Option<Percentiles>,
    pub between_tokens: Option<Percentiles>,
    pub faults: BTreeMap<&'static str, u64>,
    pub process: Option<Process>,
    pub device_bytes: Option<u64>,
    /// On the device and on the host.
    pub kv_bytes: Option<[u64; 2]>,
}

/// From the first fifth of the time after warm-up to the last fifth, by their medians.
#[derive(serde::Serialize)]
pub struct Growth {
    process_mib: Option<f64>,
    device_mib: Option<f64>,
    threads: Option<f64>,
    files: Option<f64>,
}

impl Growth {
    fn parts(&self) -> impl Iterator<Item = (&'static str, f64, f64)> {
        let parts = [
            ("MiB of process memory", self.process_mib, MAX_GROWTH_MIB),
            ("MiB of device memory", self.device_mib, MAX_GROWTH_MIB),
            ("threads", self.threads, MAX_GROWTH_COUNT),
            ("file descriptors", self.files, MAX_GROWTH_COUNT),
        ];
        parts
            .into_iter()
            .filter_map(|(name, growth, most)| Some((name, growth?, most)))
    }

    fn of(steady: &[Sample]) -> Self {
        let fifth = steady.len() / 5;
        let of = |value: fn(&Sample) -> Option<f64>| {
            let median = |samples: &[Sample]| {
                let mut values: Vec<f64> = samples.iter().filter_map(value).collect();
                values.sort_by(f64::total_cmp);
                values.get(values.len() / 2).copied()
            };
            Some(median(&steady[steady.len() - fifth..])? - median(&steady[..fifth])?)
        };
        Self {
            process_mib: of(|sample| Some(mib(sample.process?.bytes))),
            device_mib: of(|sample| sample.device_bytes.map(mib)),
            threads: of(|sample| Some(sample.process?.threads? as f64)),
            files: of(|sample| Some(sample.process?.files? as f64)),
        }
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self
            .parts()
            .map(|(name, growth, _)| format!("{:+} {name}", (growth * 10.0).round() / 10.0))
            .collect();
        if parts.is_empty() {
            "nothing could be measured".fmt(f)
        } else {
            parts.join(", ").fmt(f)
        }
    }
}

async fn sample(run: &Run, since: Instant) -> Sample {
    let seconds = since.elapsed().as_secs_f64();
    let counters = std::mem::take(&mut run.results.lock().interval);
    let audit = run.target.audit().await.ok();
    let stats = run.target.stats().await.ok();
    if let Some(problem) = audit.as_ref().and_then(|audit| audit.problems.first()) {
        run.violation(Check::Accounting, problem);
    }
    if let Some(stats) = stats.as_ref().filter(|stats| {
        stats.kv_bytes + stats.kv_cached_bytes > stats.kv_budget_bytes
            || stats.host_bytes > stats.host_budget_bytes
    }) {
        run.violation(
            Check::Accounting,
            format!("KV is past its budget: {stats:?}"),
        );
    }
    Sample {
        seconds: run.started.elapsed().as_secs_f64(),
        operations_per_second: counters.operations as f64 / seconds,
        tokens_per_second: counters.tokens as f64 / seconds,
        first_token: counters.first_token.millis(),
        between_tokens: counters.between_tokens.millis(),
        faults: counters.faults,
        process: Process::of(run.target.pid()),
        device_bytes: audit.and_then(|audit| audit.driver_bytes),
        kv_bytes: stats.map(|stats| [stats.kv_bytes, stats.host_bytes]),
    }
}

/// Returns when the load has ended.
pub async fn sample_until_end(run: &Run) -> Vec<Sample> {
    let bar = ProgressBar::new_spinner().with_style(
        ProgressStyle::with_template("{elapsed_precise} {msg}").expect("the template is valid"),
    );
    let mut samples = Vec::new();
    let mut sampled = Instant::now();
    let mut printed = Instant::now();
    while !run.has_ended() {
        tokio::time::sleep(SHORTEST_INTERVAL).await;
        if sampled.elapsed() >= run.duration.max(run.started.elapsed()) / SAMPLES {
            let since = sampled;
            sampled = Instant::now();
            samples.push(sample(run, since).await);
        }
        let results = run.results.lock();
        let faults = results.whole.faults.values().sum::<u64>();
        let rate = samples
            .last()
            .map_or(0.0, |sample| sample.tokens_per_second);
        bar.set_message(format!(
            "{} operations, {faults} faults, {} compared, {} violations, {rate:.0} tok/s",
            results.whole.operations,
            results.compared,
            results.violations.len()
        ));
        if bar.is_hidden() && printed.elapsed() >= LINE_INTERVAL {
            printed = Instant::now();
            eprintln!("{}s: {}", run.started.elapsed().as_secs(), bar.message());
        }
    }
    bar.finish_and_clear();
    samples
}

/// Every agent has closed its sessions, so only the `others` that were there before may be left.
pub async fn check_empty(run: &Run, others: u64) -> Stats {
    sample(run, run.started).await;
    let is_empty = |stats: &Stats| {
        stats.sessions == others
            && (others > 0
                || stats.kv_bytes
                    + stats.host_bytes
                    + stats.streams
                    + stats.running
                    + stats.waiting
                    == 0)
    };
    let stats = run.target.stats().await;
    if !stats.as_ref().is_ok_and(is_empty) {
        run.violation(
            Check::Accounting,
            format!("with every session closed, the target reports {stats:?}"),
        );
    }
    stats.unwrap_or_default()
}

pub fn check_growth(run: &Run, samples: &[Sample]) -> Option<Growth> {
    if run.duration < SHORTEST_JUDGED || run.started.elapsed() < run.duration {
        return None;
    }
    let [first, end] = [run.warm_up(), run.duration]
        .map(|time| samples.partition_point(|sample| sample.seconds < time.as_secs_f64()));
    let growth = Growth::of(&samples[first..end]);
    for (name, grown, _) in growth.parts().filter(|(_, grown, most)| grown >= most) {
        run.violation(
            Check::Growth,
            format!("after warm-up the target gained {grown:.1} {name}"),
        );
    }
    Some(growth)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_counts_as_growth_and_a_spike_does_not() {
        let sample = |index: u64| Sample {
            seconds: index as f64,
            operations_per_second: 0.0,
            tokens_per_second: 0.0,
            first_token: None,
            between_tokens: None,
            faults: BTreeMap::new(),
            process: Some(Process {
                bytes: index << 20,
                threads: Some(if index == 99 { 500 } else { 9 }),
                files: None,
            }),
            device_bytes: None,
            kv_bytes: None,
        };
        assert_eq!(
            Growth::of(&Vec::from_iter((0..100).map(sample))).to_string(),
            "+80 MiB of process memory, +0 threads"
        );
    }
}
