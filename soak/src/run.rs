//! One run: the target, the oracle and the agents, from start to summary.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use actorlm::Error;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::hostile::{ATTACKERS_SESSIONS, Endpoints};
use crate::monitor::{self, Sample};
use crate::oracle::Oracle;
use crate::pictures::Pictures;
use crate::results::{Check, Findings, MAX_VIOLATIONS, Results, Summary, Trace, Violation};
use crate::target::{Addresses, Local, Origin, Prompt, Remote, Server, Target};
use crate::tenants::{ADMIN_KEY, Tenants, UsageFindings};
use crate::workload::{Op, SamplingPreset};
use crate::{Failure, Flags, Scenario, faults, scenario};

const DEFAULT_CONTEXT: usize = 1024;
const LEAST_CONTEXT: usize = 256;
/// By default the device holds one longest history for this many sessions, and the host half as much. A session has about a fifth of one.
const SESSIONS_PER_HISTORY: u64 = 16;
/// How many generations of each session may wait for their replays.
const BACKLOG_EACH: usize = 8;
/// Few enough that the silent sockets of two attackers reach it.
const HOSTILE_MAX_CONNECTIONS: usize = 256;

/// What all agents share.
pub struct Run {
    pub target: Box<dyn Target>,
    pub oracle: Arc<Oracle>,
    tenants: Arc<Tenants>,
    pub results: Arc<Mutex<Results>>,
    pub seed: u64,
    pub sessions: usize,
    pub context: usize,
    pub vocab_size: u32,
    pub has_snapshots: bool,
    pub pictures: Pictures,
    pub max_wait: Duration,
    pub max_memory_gain: u64,
    /// Where hostile clients go.
    pub endpoints: Option<Endpoints>,
    /// A replay is over in a moment, so its bug is planted after every operation.
    pub replayed_bug: Option<faults::PlantedBug>,
    pub started: Instant,
    pub duration: Duration,
    ended: AtomicBool,
    /// Counts the beginnings and the ends of outages, so it is odd during one.
    epoch: watch::Sender<u64>,
}

impl Run {
    pub fn end(&self) {
        self.ended.store(true, Ordering::Relaxed);
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed) || self.results.lock().violations.len() >= MAX_VIOLATIONS
    }

    pub fn is_running(&self) -> bool {
        self.started.elapsed() < self.duration && !self.has_ended()
    }

    pub fn warm_up(&self) -> Duration {
        self.duration / 4
    }

    /// The epoch before any outage that is in progress.
    pub fn epoch(&self) -> u64 {
        *self.epoch.borrow() / 2 * 2
    }

    /// Whether an outage has begun since `epoch`.
    pub fn had_outage_since(&self, epoch: u64) -> bool {
        *self.epoch.borrow() != epoch
    }

    /// Waits out any outage, and gives the epoch after it.
    pub async fn wait_for_recovery(&self) -> u64 {
        *self
            .epoch
            .subscribe()
            .wait_for(|epoch| epoch % 2 == 0)
            .await
            .expect("this holds the sender")
    }

    /// Runs an outage, during which failed calls are excused.
    pub async fn run_outage(
        &self,
        outage: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        self.epoch.send_modify(|epoch| *epoch += 1);
        let outcome = outage.await;
        if outcome.is_err() {
            self.end();
        }
        self.epoch.send_modify(|epoch| *epoch += 1);
        outcome
    }

    pub fn violation(&self, check: Check, what: impl ToString) {
        self.results.lock().violation(check, what, Trace::default());
    }
}

fn read_operations(path: &Path) -> Result<Vec<Arc<Op>>, String> {
    let invalid = |cause: String| {
        format!(
            "cannot replay {}: {cause}; save one violation's line of JSON there, in UTF-8",
            path.display()
        )
    };
    let text = std::fs::read_to_string(path).map_err(|cause| invalid(cause.to_string()))?;
    let violation: Violation = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| invalid(cause.to_string()))?;
    Ok(violation.trace.operations)
}

async fn start_target(
    flags: &Flags,
    oracle: &Oracle,
    sessions: usize,
    tenants: &Arc<Tenants>,
) -> Result<(Box<dyn Target>, Option<Endpoints>), Failure> {
    let model = &flags.model;
    let context = oracle.runtime.max_context();
    let each = oracle.session_bytes().await?;
    let is_tight = flags.scenario != Scenario::Capacity;
    let kv_budget = (each * sessions as u64 / SESSIONS_PER_HISTORY).max(2 * each);
    let unset = [
        (
            "kv-budget",
            model.kv_budget.is_none() && is_tight,
            kv_budget,
        ),
        (
            "host-budget",
            model.host_budget.is_none() && is_tight,
            kv_budget / 2,
        ),
        ("max-context", model.max_context.is_none(), context as u64),
    ];
    let endpoints = |http, grpc, max_sessions| Endpoints {
        http,
        grpc,
        max_sessions,
        api_key: flags.api_key.clone(),
        admin_key: flags.admin_key.clone(),
    };
    if let Some(address) = &flags.grpc {
        let remote = Remote::connect(address.clone(), None, flags, tenants.clone()).await?;
        let http = flags
            .http
            .as_ref()
            .map(|http| http.trim_start_matches("http://").into());
        Ok((
            Box::new(remote),
            http.map(|http| endpoints(http, address.clone(), model.max_sessions)),
        ))
    } else if let Some(program) = &flags.serve {
        let mut arguments = flags.model_arguments.clone();
        for (flag, _, value) in unset.iter().filter(|(_, is_unset, _)| *is_unset) {
            arguments.push(format!("--{flag}={value}"));
        }
        let mut max_sessions = model.max_sessions;
        if flags.scenario == Scenario::Hostile {
            arguments.push(format!("--max-connections={HOSTILE_MAX_CONNECTIONS}"));
            // Cache keys soon fill the places that are not in use.
            if !arguments
                .iter()
                .any(|flag| flag.starts_with("--max-sessions="))
            {
                max_sessions = 2 * sessions + ATTACKERS_SESSIONS;
                arguments.push(format!("--max-sessions={max_sessions}"));
            }
        }
        let mut server = Server::new(program.clone(), arguments)?;
        if tenants.are_used() {
            server.set_tenants(&tenants.file(), ADMIN_KEY)?;
        }
        let Addresses { http, grpc } = server.start().await?;
        let remote = Remote::connect(grpc.clone(), Some(server), flags, tenants.clone()).await?;
        Ok((Box::new(remote), Some(endpoints(http, grpc, max_sessions))))
    } else {
        let [kv, host, _] = unset.map(|(_, is_unset, value)| is_unset.then_some(value));
        let mut model = model.clone();
        model.kv_budget = model.kv_budget.or(kv);
        model.host_budget = model.host_budget.or(host);
        let local = Local::start(model.builder().max_context(context), tenants.clone()).await?;
        Ok((Box::new(local), None))
    }
}

/// Checks that an idle target gives the oracle's bits, and says whether it has snapshots.
async fn probe(target: &dyn Target, oracle: &Oracle) -> Result<bool, Failure> {
    let session = target.open(0, Origin::Empty).await?;
    let prompt = vec![0; 40];
    let tokens: Vec<_> = target
        .generate(
            &session,
            Prompt::Tokens(prompt.clone()),
            SamplingPreset::Greedy.sampling(2),
        )
        .await?
        .try_collect()
        .await?;
    let has_snapshots = target
        .save(&session, "soak-0")
        .await
        .and(target.delete_snapshot("soak-0").await)
        .is_ok();
    target.close(&session).await?;
    if target.is_remote()
        && tokens
            != oracle
                .replay(None, &prompt, SamplingPreset::Greedy, 2)
                .await?
    {
        return Err("the idle server has other bits than this program; give both the same build, kind of device, model, --weights and KV policy".into());
    }
    Ok(has_snapshots || !target.is_remote())
}

pub async fn run(flags: &Flags) -> Result<(Summary, Vec<Sample>), Failure> {
    let replayed = flags.replay.as_deref().map(read_operations).transpose()?;
    let usual = match flags.scenario {
        Scenario::Identical | Scenario::Hostile => 16,
        _ => 64,
    };
    let usual_wait = Duration::from_secs(if flags.scenario == Scenario::Hostile {
        10
    } else {
        120
    });
    if flags.scenario == Scenario::Hostile && flags.grpc.is_some() && flags.http.is_none() {
        return Err(Error::invalid("--http", "missing", "given with --grpc for hostile").into());
    }
    if flags.scenario == Scenario::Hostile && flags.tenants.is_some() {
        return Err(Error::invalid("--tenants", "given", "left out for hostile").into());
    }
    let sessions = if replayed.is_some() {
        1
    } else {
        flags.sessions.unwrap_or(usual)
    };
    let context = flags.model.max_context.unwrap_or(DEFAULT_CONTEXT);
    if 2 * sessions > flags.model.max_sessions {
        return Err(Error::invalid(
            "--max-sessions",
            flags.model.max_sessions,
            "at least twice --sessions, as each may fork",
        )
        .into());
    } else if context < LEAST_CONTEXT {
        return Err(Error::invalid(
            "--max-context",
            context,
            format!("at least {LEAST_CONTEXT}"),
        )
        .into());
    }
    let oracle = Oracle::start(&flags.model, context, BACKLOG_EACH * sessions).await?;
    let tenants = Tenants::new(flags.tenants.unwrap_or(0), context);
    let (target, endpoints) = start_target(flags, &oracle, sessions, &tenants).await?;
    let run = Arc::new(Run {
        has_snapshots: probe(&*target, &oracle).await?,
        pictures: Pictures::for_model(&oracle.runtime).await?,
        vocab_size: oracle.runtime.vocab_size() as u32,
        results: Arc::new(Mutex::new(Results {
            seed: flags.seed,
            ..Results::default()
        })),
        oracle: Arc::new(oracle),
        tenants,
        target,
        seed: flags.seed,
        sessions,
        context,
        max_wait: flags.max_wait.map_or(usual_wait, Duration::from),
        max_memory_gain: flags.max_memory_gain,
        endpoints,
        replayed_bug: flags.plant.filter(|_| replayed.is_some()),
        started: Instant::now(),
        duration: *flags.duration,
        ended: false.into(),
        epoch: watch::Sender::new(0),
    });
    let outcome = load(&run, flags, replayed).await;
    run.target.stop().await;
    run.oracle.runtime.shutdown().await;
    outcome
}

async fn check_usage(run: &Run) -> Result<UsageFindings, Failure> {
    let (findings, problems) = run.tenants.compare(&run.target.tenants().await?);
    for problem in problems {
        run.violation(Check::Accounting, problem);
    }
    Ok(findings)
}

async fn load(
    run: &Arc<Run>,
    flags: &Flags,
    replayed: Option<Vec<Arc<Op>>>,
) -> Result<(Summary, Vec<Sample>), Failure> {
    let others = run.target.stats().await?.sessions;
    let has_faults =
        flags.scenario == Scenario::Chaos && flags.plant.is_none() && replayed.is_none();
    let agents = async {
        let findings = match replayed.map(Vec::into_iter) {
            Some(mut ops) => {
                scenario::run_agent(run.clone(), 0, |_| ops.next().map(Arc::unwrap_or_clone)).await;
                Ok(Findings::default())
            }
            None => flags.scenario.execute(run, has_faults).await,
        };
        run.end();
        findings
    };
    let faults = async {
        match flags.plant {
            Some(bug) => faults::plant(run, bug).await,
            None if has_faults => faults::inject_at_random(run, !run.seed).await,
            None => Ok(()),
        }
    };
    let watched = async {
        tokio::select! {
            samples = monitor::sample_until_end(run) => samples,
            () = async {
                // Ctrl-C ends the load, and the summary still comes.
                let _ = tokio::signal::ctrl_c().await;
                run.end();
                std::future::pending().await
            } => unreachable!("it never ends"),
        }
    };
    let (findings, faults, samples) = tokio::join!(agents, faults, watched);
    let mut findings = findings?;
    let seconds = run.started.elapsed().as_secs_f64();
    if let Err(failure) = faults {
        run.violation(
            Check::Isolation,
            format!("the target did not recover from a fault: {failure}"),
        );
    }
    run.oracle.caught_up().await;
    let stats = monitor::check_empty(run, others).await;
    if run.tenants.are_used() {
        findings.usage = Some(check_usage(run).await?);
    }
    let growth = flags
        .scenario
        .is_steady()
        .then(|| monitor::check_growth(run, &samples))
        .flatten();

    let results = run.results.lock();
    let summary = Summary {
        operations: results.whole.operations,
        faults: results.whole.faults.values().sum(),
        compared: results.compared,
        violations: results.violations.len(),
        generations: results.generations,
        with_images: results.with_images,
        tokens: results.whole.tokens,
        scenario: flags.scenario,
        seed: run.seed,
        sessions: run.sessions,
        seconds,
        model: flags.model.model.display().to_string(),
        target: if run.target.is_remote() {
            "server"
        } else {
            "in process"
        },
        faults_by_kind: results.whole.faults.clone(),
        first_token_ms: results.whole.first_token.millis(),
        between_tokens_ms: results.whole.between_tokens.millis(),
        growth,
        findings,
        stats,
        details: results.violations.clone(),
    };
    Ok((summary, samples))
}
