//! `actorlm bench`: speed as a caller sees it, timed at the session handles.
//!
//! All sessions first read distinct random prompts and give one token. Then they all decode.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use actorlm::{Dispatch, ModelFlags, Runtime, Sampling, Session};

use crate::{Failure, all, print_json, with_runtime};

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
    /// Make up the weights, so that the model needs only a config.json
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
    dispatch: Dispatch,
}

struct Run {
    step: Option<Duration>,
    all_first_tokens: Duration,
    first_token: Duration,
    kv_bytes: u64,
    experts_per_layer: Option<f64>,
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    let sampling = Sampling::with_temperature(flags.temperature)
        .top_p(flags.top_p)
        .seed(1)
        .ignore_eos(true);
    sampling.check()?;
    with_runtime(flags.model.builder().random_weights(flags.random_weights), async |runtime| {
        let (got, limit) = (flags.prompt + flags.generate, runtime.max_context());
        if got > limit {
            return Err(actorlm::Error::ContextOverflow { got, limit }.into());
        }
        let stats = runtime.admin().stats().await?;
        // The first steps pay for loading kernels and touching memory.
        measure(runtime, &sampling, 1, flags.prompt, flags.generate.min(4)).await?;
        if !flags.json {
            writeln!(io::stdout(), "sessions   step ms  decode tok/s  prefill tok/s  first token ms  KV MiB each")?;
        }
        for &sessions in &flags.sessions {
            let mut runs = Vec::new();
            for _ in 0..flags.runs {
                runs.push(measure(runtime, &sampling, sessions, flags.prompt, flags.generate).await?);
            }
            let step = median(runs.iter().map(|run| run.step)).map(|step| step.as_secs_f64());
            let prefill = median(runs.iter().map(|run| run.all_first_tokens));
            let report = Report {
                sessions,
                step_ms: step.map(|step| step * 1e3),
                decode_tok_s: step.map(|step| sessions as f64 / step),
                prefill_tok_s: (sessions * flags.prompt) as f64 / prefill.as_secs_f64(),
                ttft_ms: median(runs.iter().map(|run| run.first_token)).as_secs_f64() * 1e3,
                kv_bytes_per_session: median(runs.iter().map(|run| run.kv_bytes)),
                experts_per_layer: runs[0].experts_per_layer,
                prompt: flags.prompt,
                generate: flags.generate,
                device: &stats.device,
                dispatch: stats.dispatch,
            };
            if flags.json { print_json(&report)? } else { print_row(&report)? }
        }
        let stats = runtime.admin().stats().await?;
        if stats.parks + stats.evictions > 0 {
            eprintln!("warning: KV was parked or recomputed, which cost time; raise --kv-budget or --park-after");
        }
        Ok(())
    })
    .await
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
    let (step, decode) = (show(report.step_ms, 3), show(report.decode_tok_s, 0));
    let kv_mib = report.kv_bytes_per_session as f64 / f64::from(1 << 20);
    writeln!(
        io::stdout(),
        "{sessions:8}{step:>10}{decode:>14}{prefill_tok_s:15.0}{ttft_ms:16.1}{kv_mib:13.1}{}",
        report
            .experts_per_layer
            .map_or(String::new(), |count| format!(
                "  ({count:.1} experts a layer)"
            ))
    )
}

async fn measure(
    runtime: &Runtime,
    sampling: &Sampling,
    count: usize,
    prompt: usize,
    generate: usize,
) -> Result<Run, Failure> {
    let mut sessions = Vec::new();
    for _ in 0..count {
        let session = runtime.spawn().await?;
        sessions.push((
            random_prompt(&session, prompt, runtime.vocab_size()),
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
    let (arrivals, kv_bytes): (Vec<_>, Vec<_>) = all(decodes).await?.into_iter().unzip();
    let after = runtime.admin().stats().await?;
    let expert_layers = after.expert_layers - before.expert_layers;
    for (_, session) in sessions {
        session.close().await?;
    }
    Ok(Run {
        experts_per_layer: (expert_layers > 0)
            .then(|| (after.experts - before.experts) as f64 / expert_layers as f64),
        step: mean_gap(&arrivals),
        all_first_tokens: first_tokens.iter().copied().max().unwrap_or_default(),
        first_token: median(first_tokens.into_iter()),
        kv_bytes: kv_bytes.iter().sum::<u64>() / count as u64,
    })
}

fn random_prompt(session: &Session, len: usize, vocab_size: usize) -> Vec<u32> {
    let mut hasher = DefaultHasher::new();
    let mut next = || {
        session.id().hash(&mut hasher);
        (hasher.finish() % vocab_size as u64) as u32
    };
    (0..len).map(|_| next()).collect()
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

/// The mean time between a session's tokens, while every session was decoding.
fn mean_gap(arrivals: &[Vec<Instant>]) -> Option<Duration> {
    let start = arrivals.iter().filter_map(|times| times.first()).max()?;
    let end = arrivals.iter().filter_map(|times| times.last()).min()?;
    let gaps = arrivals.iter().flat_map(|times| times.windows(2));
    let gaps: Vec<_> = gaps
        .filter(|gap| gap[0] >= *start && gap[1] <= *end)
        .map(|gap| gap[1] - gap[0])
        .collect();
    gaps.iter().sum::<Duration>().checked_div(gaps.len() as u32)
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
            mean_gap(&[at(&[0, 1, 10, 20, 30]), at(&[10, 20, 30, 31])]),
            Some(Duration::from_millis(10))
        );
        assert_eq!(mean_gap(&[at(&[0, 1]), at(&[2, 3])]), None);
    }
}
