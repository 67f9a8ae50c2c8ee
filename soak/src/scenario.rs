//! What the agents of each scenario do.

use std::sync::Arc;
use std::time::Instant;

use actorlm::{Runtime, Sampling};
use tokio::task::JoinSet;

use crate::agent::Agent;
use crate::monitor::Process;
use crate::results::{Check, Findings, Level};
use crate::run::Run;
use crate::workload::{Op, SamplingPreset, SessionFault, TokenSource, Workload};
use crate::{Failure, hostile};

const IDENTICAL_ROUNDS: usize = 100;
/// At each level, each session takes this many turns of so many tokens in and out.
const RAMP_TURNS: u64 = 2;
const RAMP_PROMPT_TOKENS: u16 = 64;
const RAMP_REPLY_TOKENS: u32 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Scenario {
    /// All sessions do the same, for 100 rounds
    Identical,
    /// Long conversations with every operation and every fault
    Chaos,
    /// Sessions that open, fork and close all the time
    Churn,
    /// Doubles the sessions, and reports latency and memory at each level
    Capacity,
    /// Each session is parked with a code, and must give its own
    Recall,
    /// Conversations on a server, beside clients that send costly input over HTTP and gRPC
    Hostile,
}

/// Runs `count` agents at once. Each gets a seed of its own.
async fn each_agent<T, F>(
    run: &Arc<Run>,
    count: usize,
    live: impl Fn(Arc<Run>, usize, u64) -> F,
) -> Vec<T>
where
    T: Send + 'static,
    F: Future<Output = T> + Send + 'static,
{
    let mut seeds = fastrand::Rng::with_seed(run.seed);
    (0..count)
        .map(|index| live(run.clone(), index, seeds.u64(..)))
        .collect::<JoinSet<_>>()
        .join_all()
        .await
}

/// Performs operations for as long as there are any.
pub async fn run_agent(run: Arc<Run>, index: usize, mut next: impl FnMut(&Run) -> Option<Op>) {
    let mut agent = Agent::new(run.clone(), index);
    while let Some(op) = next(&run).filter(|_| !run.has_ended()) {
        run.oracle.has_room().await;
        agent.perform(op).await;
    }
    agent.leave().await;
}

impl Scenario {
    /// Whether memory should settle.
    pub fn is_steady(self) -> bool {
        !matches!(self, Self::Identical | Self::Capacity | Self::Hostile)
    }

    pub async fn execute(self, run: &Arc<Run>, has_faults: bool) -> Result<Findings, Failure> {
        match self {
            Self::Capacity => ramp(run).await,
            Self::Recall => recall(run).await,
            Self::Hostile => {
                let endpoints = run.endpoints.as_ref().expect("the flags were checked");
                let (hostile, ()) =
                    tokio::join!(hostile::execute(run, endpoints), self.converse(run, false));
                Ok(Findings {
                    hostile: Some(hostile?),
                    ..Findings::default()
                })
            }
            _ => {
                self.converse(run, has_faults).await;
                Ok(Findings::default())
            }
        }
    }

    async fn converse(self, run: &Arc<Run>, has_faults: bool) {
        each_agent(run, run.sessions, |run, index, seed| {
            let mut workload = Workload::new(
                if self == Self::Identical {
                    run.seed
                } else {
                    seed
                },
                run.context,
                run.pictures.longest_prompt(),
            );
            let mut rounds = 0..2 * IDENTICAL_ROUNDS;
            run_agent(run, index, move |run| match self {
                Self::Identical => rounds.next().map(|step| {
                    if step % 2 == 0 {
                        Op::Open
                    } else {
                        workload.turn()
                    }
                }),
                Self::Churn => run.is_running().then(|| workload.churn()),
                _ => run.is_running().then(|| workload.chaos(has_faults)),
            })
        })
        .await;
    }
}

async fn ramp(run: &Arc<Run>) -> Result<Findings, Failure> {
    let mut findings = Findings::default();
    let doubled = std::iter::successors(Some(1), |count| {
        (*count < run.sessions).then(|| run.sessions.min(2 * count))
    });
    for sessions in doubled.take_while(|_| !run.has_ended()) {
        let replays_wait = run.oracle.hold().await;
        let started = Instant::now();
        let mut agents = each_agent(run, sessions, move |run, index, seed| async move {
            let mut agent = Agent::new(run, index);
            for turn in 0..RAMP_TURNS {
                let text = TokenSource::Seeded {
                    seed: (seed >> 12) + turn + RAMP_TURNS * sessions as u64,
                    len: RAMP_PROMPT_TOKENS,
                };
                agent
                    .perform(Op::Generate {
                        text,
                        style: SamplingPreset::Greedy,
                        max_tokens: RAMP_REPLY_TOKENS,
                        fault: None,
                    })
                    .await;
            }
            agent
        })
        .await;
        let seconds = started.elapsed().as_secs_f64();
        let stats = run.target.stats().await?;
        let counters = std::mem::take(&mut run.results.lock().level);
        findings.levels.push(Level {
            sessions,
            tokens_per_second: counters.tokens as f64 / seconds,
            first_token_ms: counters.first_token.millis(),
            between_tokens_ms: counters.between_tokens.millis(),
            kv_bytes: stats.kv_bytes,
            host_bytes: stats.host_bytes,
            process_bytes: Process::of(run.target.pid()).map(|process| process.bytes),
        });
        drop(replays_wait);
        for agent in &mut agents {
            agent.close().await;
        }
        run.oracle.caught_up().await;
    }
    Ok(findings)
}

fn code(agent: usize, round: u64) -> String {
    (10_000 + (agent as u64 * 7919 + round * 104_729) % 90_000).to_string()
}

/// The tokens of a chat that hides `code` among other lines, and asks for it.
async fn recall_prompt(
    runtime: &Runtime,
    code: &str,
    seed: u64,
) -> Result<Vec<u32>, actorlm::Error> {
    let filler = [
        "The ferry leaves at dawn.",
        "Rain fell on the hills.",
        "A dog slept by the door.",
        "The market was quiet.",
    ];
    let mut random = fastrand::Rng::with_seed(seed);
    let mut lines: Vec<String> = (0..12)
        .map(|_| filler[random.usize(..filler.len())].into())
        .collect();
    lines.insert(
        random.usize(1..lines.len()),
        format!("The secret code is {code}."),
    );
    let session = runtime.spawn().await?;
    drop(
        session
            .chat(
                lines.join("\n") + "\n\nWhat is the secret code?",
                Sampling::greedy().max_tokens(1),
            )
            .await?,
    );
    let tokens = session.history().await?;
    session.close().await?;
    Ok([tokens, runtime.tokenize("The secret code is")?].concat())
}

async fn recall(run: &Arc<Run>) -> Result<Findings, Failure> {
    let mut asked = 0;
    let mut recalled = 0;
    for round in (0..).take_while(|round| *round == 0 || run.is_running()) {
        let mut prompts = Vec::new();
        for index in 0..run.sessions {
            prompts.push(
                recall_prompt(
                    &run.oracle.runtime,
                    &code(index, round),
                    run.seed ^ (round << 32) ^ index as u64,
                )
                .await?,
            );
        }
        let answers = each_agent(run, run.sessions, |run, index, _| {
            let mut story = prompts[index].clone();
            let question = TokenSource::Tokens(story.split_off(story.len() - 8));
            async move {
                let mut agent = Agent::new(run.clone(), index);
                agent
                    .perform(Op::Append {
                        text: TokenSource::Tokens(story),
                        timeout: None,
                    })
                    .await;
                agent
                    .perform(Op::InjectFault {
                        fault: SessionFault::Park,
                    })
                    .await;
                let answer = agent
                    .perform(Op::Generate {
                        text: question,
                        style: SamplingPreset::Greedy,
                        max_tokens: 8,
                        fault: None,
                    })
                    .await;
                let answer = run.oracle.runtime.detokenize(&answer).unwrap_or_default();
                let has = |other: &usize| answer.contains(&code(*other, round));
                if let Some(other) = (0..run.sessions).find(has).filter(|_| !has(&index)) {
                    agent.report(
                        Check::Isolation,
                        format!("it gave the code of agent {other}"),
                    );
                }
                agent.close().await;
                has(&index)
            }
        })
        .await;
        run.oracle.caught_up().await;
        asked += answers.len() as u64;
        recalled += answers.iter().filter(|is_right| **is_right).count() as u64;
    }
    Ok(Findings {
        asked: Some(asked),
        recalled: Some(recalled),
        ..Findings::default()
    })
}
