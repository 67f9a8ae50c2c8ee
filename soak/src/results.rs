//! What has been done and found so far, and the summary of it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::hostile::HostileFindings;
use crate::monitor::Growth;
use crate::tenants::UsageFindings;
use crate::workload::Op;

/// The load stops after this many, as later ones mostly follow from the first.
pub const MAX_VIOLATIONS: usize = 20;

/// The promise that was broken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    /// A generation differs from its lone replay.
    Bits,
    /// A history is not what was acknowledged.
    History,
    /// A call failed with no fault to excuse it, or a bad one succeeded.
    Isolation,
    /// A call or a token took too long.
    Wait,
    /// Pages, streams or a tenant's usage do not add up.
    #[serde(rename = "books")]
    Accounting,
    /// Memory, threads or descriptors leak.
    Growth,
    /// The server's peak memory is too high.
    Memory,
}

/// An agent's operations since it opened a session.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Trace {
    pub agent: Option<usize>,
    pub operations: Vec<Arc<Op>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Violation {
    pub check: Check,
    pub what: String,
    pub seed: u64,
    #[serde(flatten)]
    pub trace: Trace,
}

/// A histogram of times, in microseconds.
#[derive(Clone)]
pub struct Latency(Histogram<u64>);

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
}

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new(2).expect("two digits are allowed"))
    }
}

impl Latency {
    pub fn record(&mut self, time: Duration) {
        self.0
            .record(time.as_micros() as u64)
            .expect("it grows as needed");
    }

    pub fn millis(&self) -> Option<Percentiles> {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        (!self.0.is_empty()).then(|| Percentiles {
            p50: at(0.5),
            p99: at(0.99),
        })
    }
}

/// Counters for one stretch of time.
#[derive(Clone, Default)]
pub struct Counters {
    pub operations: u64,
    pub tokens: u64,
    pub faults: BTreeMap<&'static str, u64>,
    pub first_token: Latency,
    pub between_tokens: Latency,
}

#[derive(Default)]
pub struct Results {
    pub seed: u64,
    pub whole: Counters,
    /// Since the last sample, and since the last level of a ramp.
    pub interval: Counters,
    pub level: Counters,
    pub generations: u64,
    pub with_images: u64,
    pub compared: u64,
    pub violations: Vec<Violation>,
    /// Failures that have been injected and that no call has met yet.
    pub pending_row_faults: u64,
    pub pending_allocation_faults: u64,
}

impl Results {
    pub fn count(&mut self, change: impl Fn(&mut Counters)) {
        for counters in [&mut self.whole, &mut self.interval, &mut self.level] {
            change(counters);
        }
    }

    pub fn fault(&mut self, kind: &'static str) {
        self.count(|counters| *counters.faults.entry(kind).or_default() += 1);
    }

    pub fn violation(&mut self, check: Check, what: impl ToString, trace: Trace) {
        if self.violations.len() < MAX_VIOLATIONS {
            let violation = Violation {
                check,
                what: what.to_string(),
                seed: self.seed,
                trace,
            };
            eprintln!(
                "violation: {}\n{}",
                violation.what,
                serde_json::json!(violation)
            );
            self.violations.push(violation);
        }
    }
}

/// One level of a ramp.
#[derive(Serialize)]
pub struct Level {
    pub sessions: usize,
    pub tokens_per_second: f64,
    pub first_token_ms: Option<Percentiles>,
    pub between_tokens_ms: Option<Percentiles>,
    pub kv_bytes: u64,
    pub host_bytes: u64,
    pub process_bytes: Option<u64>,
}

/// What only some scenarios find out.
#[derive(Default, Serialize)]
pub struct Findings {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub levels: Vec<Level>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asked: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recalled: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostile: Option<HostileFindings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<UsageFindings>,
}

#[derive(Serialize)]
pub struct Summary {
    pub operations: u64,
    pub faults: u64,
    /// Generations that were replayed alone.
    pub compared: u64,
    pub violations: usize,
    pub generations: u64,
    /// Those whose history has an image.
    pub with_images: u64,
    pub tokens: u64,
    pub scenario: crate::Scenario,
    pub seed: u64,
    pub sessions: usize,
    pub seconds: f64,
    pub model: String,
    pub target: &'static str,
    pub faults_by_kind: BTreeMap<&'static str, u64>,
    pub first_token_ms: Option<Percentiles>,
    pub between_tokens_ms: Option<Percentiles>,
    pub growth: Option<Growth>,
    #[serde(flatten)]
    pub findings: Findings,
    /// Since the last restart.
    pub stats: actorlm::serve::proto::actorlm::Stats,
    pub details: Vec<Violation>,
}

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pair = |times: Option<Percentiles>| {
            times.map_or("-".into(), |times| {
                format!("{:.1}/{:.1}", times.p50, times.p99)
            })
        };
        if !self.findings.levels.is_empty() {
            writeln!(
                f,
                "sessions    tok/s  first token p50/p99 ms  between p50/p99 ms   KV MiB  parked MiB  process MiB"
            )?;
        }
        for level in &self.findings.levels {
            let first = pair(level.first_token_ms);
            let between = pair(level.between_tokens_ms);
            let process = level
                .process_bytes
                .map_or("-".into(), |bytes| format!("{:.0}", mib(bytes)));
            writeln!(
                f,
                "{:8}{:9.0}{first:>24}{between:>20}{:9.1}{:12.1}{process:>13}",
                level.sessions,
                level.tokens_per_second,
                mib(level.kv_bytes),
                mib(level.host_bytes)
            )?;
        }
        if let (Some(asked), Some(recalled)) = (self.findings.asked, self.findings.recalled) {
            writeln!(f, "{recalled} of {asked} codes recalled")?;
        }
        if let Some(hostile) = &self.findings.hostile {
            let peak = hostile
                .peak_process_mib
                .map_or("-".into(), |peak| format!("{peak:.0}"));
            writeln!(
                f,
                "{} well-behaved HTTP requests, the slowest in {:.0} ms; the server's peak was {peak} MiB",
                hostile.requests, hostile.longest_wait_ms
            )?;
        }
        if let Some(usage) = &self.findings.usage {
            writeln!(
                f,
                "{} tenants were charged {} prompt and {} generated tokens; replies gave {} and {}, and {} were cut off before their counts",
                usage.tenants,
                usage.reported.prompt,
                usage.reported.generated,
                usage.acknowledged.prompt,
                usage.acknowledged.generated,
                usage.unacknowledged_replies
            )?;
        }
        if let Some(growth) = &self.growth {
            writeln!(f, "after warm-up: {growth}")?;
        }
        let Self {
            operations,
            faults,
            compared,
            violations,
            ..
        } = self;
        write!(
            f,
            "{operations} operations, {faults} faults, {compared} compared, {violations} violations"
        )
    }
}
