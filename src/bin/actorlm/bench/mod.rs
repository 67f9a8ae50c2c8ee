//! `actorlm bench`: speed as a caller sees it, timed at the session handles.
//!
//! All sessions first read distinct random prompts and give one token. Then they all decode.

mod agents;
#[cfg(feature = "serve")]
mod served;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use actorlm::{Dispatch, ModelFlags, Runtime, Sampling, Session};

use crate::{Failure, all, print_json, with_runtime};

const ARRIVAL_TOKENS: usize = 2048;

#[derive(clap::Args)]
pub struct Flags {
    /// The numbers of sessions to measure
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,8,64", value_parser = ModelFlags::count())]
    sessions: Vec<usize>,
    /// Each session's prompt
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = ModelFlags::count())]
    prompt: usize,
    /// Each session's reply
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = ModelFlags::count())]
    generate: usize,
    /// Measure this many times, and report each figure's median
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = ModelFlags::count())]
    runs: usize,
    /// Sample at this temperature; 0 is greedy
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// With a temperature, sample with this top-p
    #[arg(long, default_value_t = 1.0)]
    top_p: f32,
    /// While they decode, have another prompt of 2,048 tokens arrive this often, such as 200ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    arrivals: Option<Duration>,
    /// Instead, run this many agents with one 2,000-token system prompt: 200 tokens in, 64 out, and pauses of 1 to 5 s
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "300", value_parser = ModelFlags::count())]
    #[arg(conflicts_with_all = ["sessions", "prompt", "generate", "runs", "arrivals"])]
    agents: Option<usize>,
    /// Each agent's turns
    #[arg(long, value_name = "N", default_value_t = 10, requires = "agents", value_parser = ModelFlags::count())]
    turns: usize,
    /// Measure the server at this address, and load no model
    #[cfg(feature = "serve")]
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["agents", "arrivals"])]
    grpc: Option<String>,
    /// That server's API key
    #[cfg(feature = "serve")]
    #[arg(
        long,
        value_name = "KEY",
        env = "ACTORLM_API_KEY",
        hide_env_values = true
    )]
    api_key: Option<String>,
    /// Use random weights, so that the model needs only a config.json
    #[arg(long)]
    random_weights: bool,
    /// Print a line of JSON for each number of sessions
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    sessions: usize,
    /// The mean time between a session's tokens. `None` if they never all decoded together.
    step_ms: Option<f64>,
    step_p99_ms: Option<f64>,
    decode_tok_s: Option<f64>,
    prefill_tok_s: f64,
    /// The median over the sessions.
    ttft_ms: f64,
    kv_bytes_per_session: u64,
    /// The mean, over the layers that have experts and the steps that decode.
    experts_per_layer: Option<f64>,
    prompt: usize,
    generate: usize,
    device: &'a str,
    /// A server does not tell its clients.
    dispatch: Option<Dispatch>,
}

struct Run {
    /// Between a session's tokens, while every session was decoding.
    gaps: Vec<Duration>,
    first_tokens: Vec<Duration>,
    kv_bytes: u64,
    experts_per_layer: Option<f64>,
}

impl Run {
    fn new(first_tokens: Vec<Duration>, arrivals: &[Vec<Instant>], kv_bytes: u64) -> Self {
        Self {
            gaps: gaps(arrivals),
            first_tokens,
            kv_bytes,
            experts_per_layer: None,
        }
    }

    fn step(&self) -> Option<Duration> {
        self.gaps
            .iter()
            .sum::<Duration>()
            .checked_div(self.gaps.len() as u32)
    }
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    let sampling = Sampling::with_temperature(flags.temperature)
        .top_p(flags.top_p)
        .seed(1)
        .ignore_eos(true);
    sampling.check()?;
    #[cfg(feature = "serve")]
    if let Some(address) = &flags.grpc {
        return report(&flags, address, None, async |count, generate| {
            served::measure(address, &flags, count, generate).await
        })
        .await;
    }
    with_runtime(flags.model.builder().random_weights(flags.random_weights), async |runtime| {
        if let Some(count) = flags.agents {
            return agents::run(runtime, count, flags.turns, &sampling, flags.json).await;
        }
        let got = flags.prompt + flags.generate;
        let limit = runtime.max_context();
        if got > limit {
            return Err(actorlm::Error::ContextOverflow { got, limit }.into());
        }
        let stats = runtime.admin().stats().await?;
        report(&flags, &stats.device, Some(stats.dispatch), async |count, generate| measure(runtime, &flags, &sampling, count, generate).await).await?;
        let stats = runtime.admin().stats().await?;
        if stats.parks + stats.evictions > 0 {
            eprintln!("warning: KV was parked or recomputed, which cost time; raise --kv-budget or --park-after");
        }
        Ok(())
    })
    .await
}

/// `measure` takes the number of sessions and the length of their replies.
async fn report(
    flags: &Flags,
    device: &str,
    dispatch: Option<Dispatch>,
    measure: impl AsyncFn(usize, usize) -> Result<Run, Failure>,
) -> Result<(), Failure> {
    // The first steps pay for loading kernels and touching memory.
    measure(1, flags.generate.min(4)).await?;
    if !flags.json {
        writeln!(
            io::stdout(),
            "sessions   step ms    p99 ms  decode tok/s  prefill tok/s  first token ms  KV MiB each"
        )?;
    }
    for &sessions in &flags.sessions {
        let mut runs = Vec::new();
        for _ in 0..flags.runs {
            runs.push(measure(sessions, flags.generate).await?);
        }
        let step = median(runs.iter().map(Run::step)).map(|step| step.as_secs_f64());
        let prefill = median(
            runs.iter()
                .map(|run| run.first_tokens.iter().copied().max().unwrap_or_default()),
        );
        let report = Report {
            sessions,
            step_ms: step.map(|step| step * 1e3),
            step_p99_ms: quantile_ms(
                &mut Vec::from_iter(runs.iter().flat_map(|run| &run.gaps).copied()),
                0.99,
            ),
            decode_tok_s: step.map(|step| sessions as f64 / step),
            prefill_tok_s: (sessions * flags.prompt) as f64 / prefill.as_secs_f64(),
            ttft_ms: median(runs.iter().map(|run| median(run.first_tokens.iter()))).as_secs_f64()
                * 1e3,
            kv_bytes_per_session: median(runs.iter().map(|run| run.kv_bytes)) / sessions as u64,
            experts_per_layer: runs[0].experts_per_layer,
            prompt: flags.prompt,
            generate: flags.generate,
            device,
            dispatch,
        };
        if flags.json {
            print_json(&report)?
        } else {
            print_row(&report)?
        }
    }
    Ok(())
}

fn print_row(report: &Report<'_>) -> io::Result<()> {
    let show =
        |value: Option<f64>, digits| value.map_or("-".into(), |value| format!("{value:.digits$}"));
    let Report {
        sessions,
        prefill_tok_s,
        ttft_ms,
        ..
    } = report;
    let step = show(report.step_ms, 3);
    let p99 = show(report.step_p99_ms, 3);
    let decode = show(report.decode_tok_s, 0);
    let kv_mib = report.kv_bytes_per_session as f64 / f64::from(1 << 20);
    writeln!(
        io::stdout(),
        "{sessions:8}{step:>10}{p99:>10}{decode:>14}{prefill_tok_s:15.0}{ttft_ms:16.1}{kv_mib:13.1}{}",
        report
            .experts_per_layer
            .map_or(String::new(), |count| format!(
                "  ({count:.1} experts a layer)"
            ))
    )
}

async fn measure(
    runtime: &Runtime,
    flags: &Flags,
    sampling: &Sampling,
    count: usize,
    generate: usize,
) -> Result<Run, Failure> {
    let mut sessions = Vec::new();
    for _ in 0..count {
        let session = runtime.spawn().await?;
        sessions.push((
            random_prompt(session.id(), flags.prompt, runtime.vocab_size()),
            session,
        ));
    }
    let started = Instant::now();
    let first_tokens = sessions.iter().cloned().map(|(prompt, session)| {
        let sampling = sampling.clone().max_tokens(1);
        async move {
            session
                .complete(prompt, sampling)
                .await?
                .finish()
                .await
                .map(|_| started.elapsed())
        }
    });
    let first_tokens = all(first_tokens).await?;
    let before = runtime.admin().stats().await?;
    let decodes = sessions
        .iter()
        .map(|(_, session)| decode(session.clone(), sampling.clone(), generate - 1));
    let decoded = tokio::select! {
        decoded = all(decodes) => decoded,
        Err(failure) = interrupt(runtime, flags.arrivals) => Err(failure),
    };
    let (arrivals, kv_bytes): (Vec<_>, Vec<_>) = decoded?.into_iter().unzip();
    let after = runtime.admin().stats().await?;
    let expert_layers = after.expert_layers - before.expert_layers;
    for (_, session) in sessions {
        session.close().await?;
    }
    Ok(Run {
        experts_per_layer: (expert_layers > 0)
            .then(|| (after.experts - before.experts) as f64 / expert_layers as f64),
        ..Run::new(first_tokens, &arrivals, kv_bytes.iter().sum())
    })
}

/// Has a long prompt read in every `period`, for good.
async fn interrupt(runtime: &Runtime, period: Option<Duration>) -> Result<(), Failure> {
    let Some(period) = period else {
        return Ok(());
    };
    let mut ticks = tokio::time::interval(period.max(Duration::from_millis(1)));
    loop {
        ticks.tick().await;
        let session = runtime.spawn().await?;
        session
            .append(random_prompt(
                session.id(),
                ARRIVAL_TOKENS,
                runtime.vocab_size(),
            ))
            .await?;
    }
}

fn random_numbers(seed: impl Hash) -> impl Iterator<Item = u64> {
    let mut hasher = DefaultHasher::new();
    std::iter::repeat_with(move || {
        seed.hash(&mut hasher);
        hasher.finish()
    })
}

pub fn random_prompt(seed: impl Hash, len: usize, vocab_size: usize) -> Vec<u32> {
    random_numbers(seed)
        .map(|number| (number % vocab_size as u64) as u32)
        .take(len)
        .collect()
}

/// When each token arrived, and the KV that the session held at the end.
async fn decode(
    session: Session,
    sampling: Sampling,
    tokens: usize,
) -> Result<(Vec<Instant>, u64), actorlm::Error> {
    let mut arrivals = Vec::with_capacity(tokens);
    while arrivals.len() < tokens {
        // If the KV budget ends a reply early, asking for the rest gives the error that says so.
        let mut reply = session
            .generate(sampling.clone().max_tokens(tokens - arrivals.len()))
            .await?;
        while reply.next().await.transpose()?.is_some() {
            arrivals.push(Instant::now());
        }
    }
    Ok((arrivals, session.info().await?.kv_bytes))
}

fn gaps(arrivals: &[Vec<Instant>]) -> Vec<Duration> {
    let start = arrivals.iter().filter_map(|times| times.first()).max();
    let end = arrivals.iter().filter_map(|times| times.last()).min();
    let gaps = arrivals.iter().flat_map(|times| times.windows(2));
    gaps.filter(|gap| Some(&gap[0]) >= start && Some(&gap[1]) <= end)
        .map(|gap| gap[1] - gap[0])
        .collect()
}

/// The time that this share of `times` stay within.
fn quantile_ms(times: &mut [Duration], share: f64) -> Option<f64> {
    times.sort_unstable();
    Some(times[(times.len().checked_sub(1)? as f64 * share).ceil() as usize].as_secs_f64() * 1e3)
}

fn median<T: Ord>(values: impl Iterator<Item = T>) -> T {
    let mut values: Vec<T> = values.collect();
    values.sort_unstable();
    values.swap_remove(values.len() / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_when_all_decode_counts() {
        let start = Instant::now();
        let at = |times: &[u64]| {
            times
                .iter()
                .map(|&ms| start + Duration::from_millis(ms))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            gaps(&[at(&[0, 1, 10, 20, 30]), at(&[10, 20, 30, 31])]),
            [Duration::from_millis(10); 4]
        );
        assert!(gaps(&[at(&[0, 1]), at(&[2, 3])]).is_empty());
    }
}
