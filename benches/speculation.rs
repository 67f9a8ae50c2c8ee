//! What speculation gains: on a task that mostly copies its input, on ordinary chat, and on a file of prompts. Two runtimes
//! take turns, one with the given `--speculate` and one without, and must give the same bits. With `--random-weights` it
//! measures only what a step with drafts costs.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use actorlm::{Error, LogFormat, Message, ModelFlags, Piece, Runtime, Sampling, Speculation};
use clap::Parser;
use serde_json::json;
use tokio::task::JoinSet;

type Failure = Box<dyn std::error::Error>;

const CODE: &str = "def summarise(orders, rates):
    totals = {}
    for order in orders:
        if order.status == \"cancelled\":
            continue
        amount = order.price * order.quantity
        if order.currency != \"EUR\":
            amount = amount * rates[order.currency]
        if order.discount is not None:
            amount = amount * (1 - order.discount / 100)
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    lines = []
    for position, (customer, total) in enumerate(ranked, start=1):
        lines.append(f\"{position}. {customer}: {total:.2f} EUR\")
    if not lines:
        return \"No orders were found for this period.\"
    header = f\"Report for {len(ranked)} customers\"
    footer = f\"Grand total: {sum(totals.values()):.2f} EUR\"
    return \"\\n\".join([header, *lines, footer])";

const QUESTIONS: [&str; 8] = [
    "Explain why the sky is blue.",
    "How do I make a good omelette?",
    "What caused the fall of the Roman Empire?",
    "Write a short story about a lighthouse keeper.",
    "What is the difference between a process and a thread?",
    "Give me advice for a first job interview.",
    "How do vaccines work?",
    "Plan a weekend in Lisbon.",
];

/// The history before the steps whose cost is measured.
const COST_PROMPT_TOKENS: u32 = 512;

#[derive(Parser)]
struct Flags {
    /// The tasks to measure; `prompts` is the file
    #[arg(long, value_delimiter = ',', default_value = "copy,chat", value_parser = ["copy", "chat", "prompts"])]
    tasks: Vec<String>,
    /// Lines of JSON, each with `messages`
    #[arg(long, default_value = "benches/prompts/held_out.jsonl")]
    prompts: PathBuf,
    /// Use only so many of the file's prompts, evenly spread
    #[arg(long)]
    limit: Option<usize>,
    /// The numbers of sessions to measure
    #[arg(long, value_delimiter = ',', default_value = "1,8")]
    sessions: Vec<usize>,
    /// The temperatures to measure
    #[arg(long, value_delimiter = ',', default_value = "0")]
    temperatures: Vec<f32>,
    /// Each reply's limit
    #[arg(long, default_value_t = 224)]
    generate: usize,
    /// The speeds are over all runs. Each run of `copy` and `chat` has other prompts
    #[arg(long, default_value_t = 4)]
    runs: usize,
    /// Measure the cost of a step, with a config.json for the model and one for the drafter
    #[arg(long)]
    random_weights: bool,
    /// The output is always JSON
    #[arg(long)]
    json: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    model: ModelFlags,
}

type Request = (Vec<Message>, Sampling);

#[derive(serde::Deserialize)]
struct Line {
    messages: Vec<Message>,
}

fn prompt(task: &str, index: usize) -> Vec<Message> {
    vec![Message::user(match task {
        "copy" => format!(
            "```python\n{CODE}\n```\nRename the function to report_{index}, and repeat the whole code."
        ),
        _ => QUESTIONS[index % QUESTIONS.len()].into(),
    })]
}

/// Whether 40 of 64 tokens in a row each end a run of 8 that the reply has had before. Such replies are easy to draft.
fn loops(reply: &[Piece]) -> bool {
    let tokens = Vec::from_iter(reply.iter().map(|piece| piece.token));
    let mut seen = HashSet::new();
    let repeats = tokens
        .windows(8)
        .enumerate()
        .filter(|(_, run)| !seen.insert(*run));
    Vec::from_iter(repeats.map(|(start, _)| start))
        .windows(40)
        .any(|starts| starts[39] - starts[0] < 64)
}

/// Keeps `sessions` requests in progress until all are done. Returns the seconds that this takes, and the replies.
async fn answer(
    runtime: &Runtime,
    requests: &Arc<[Request]>,
    sessions: usize,
) -> Result<(f64, Vec<Vec<Piece>>), Error> {
    let started = Instant::now();
    let next = Arc::new(AtomicUsize::new(0));
    let mut workers = JoinSet::new();
    for _ in 0..sessions {
        let (runtime, requests, next) = (runtime.clone(), requests.clone(), next.clone());
        workers.spawn(async move {
            let mut replies = Vec::new();
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some((messages, sampling)) = requests.get(index).cloned() else {
                    return Ok::<_, Error>(replies);
                };
                let session = runtime.spawn().await?;
                replies.push((
                    index,
                    session
                        .chat(messages, sampling)
                        .await?
                        .finish()
                        .await?
                        .pieces,
                ));
            }
        });
    }
    let mut replies = vec![Vec::new(); requests.len()];
    for done in workers.join_all().await {
        for (index, reply) in done? {
            replies[index] = reply;
        }
    }
    Ok((started.elapsed().as_secs_f64(), replies))
}

/// The file's requests whose replies do not loop.
async fn read_requests(
    flags: &Flags,
    plain: &Runtime,
    sampling: &Sampling,
) -> Result<Vec<Request>, Failure> {
    let text = std::fs::read_to_string(&flags.prompts)?;
    let lines = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect::<Result<Vec<Line>, _>>()?;
    let stride = lines
        .len()
        .div_ceil(flags.limit.unwrap_or(usize::MAX).max(1))
        .max(1);
    let requests = (0..)
        .zip(lines)
        .step_by(stride)
        .map(|(seed, line)| (line.messages, sampling.clone().seed(seed)));
    let requests = Arc::from_iter(requests);
    let (_, replies) = answer(plain, &requests, 64).await?;
    Ok(requests
        .iter()
        .zip(replies)
        .filter(|(_, reply)| !loops(reply))
        .map(|(request, _)| request.clone())
        .collect())
}

async fn measure_gain(
    flags: &Flags,
    [plain, speculating]: [&Runtime; 2],
    task: &str,
    temperature: f32,
) -> Result<(), Failure> {
    let sampling = Sampling::greedy()
        .temperature(temperature)
        .max_tokens(flags.generate);
    let from_file = match task {
        "prompts" => read_requests(flags, plain, &sampling).await?,
        _ => Vec::new(),
    };
    for &sessions in &flags.sessions {
        let requests_of = |run: usize| -> Arc<[Request]> {
            match task {
                // There are enough to keep the batch full for most of the time.
                "prompts" => from_file
                    .iter()
                    .cycle()
                    .take(from_file.len().max(8 * sessions))
                    .cloned()
                    .collect(),
                _ => (run..run + sessions)
                    .map(|index| (prompt(task, index), sampling.clone().seed(index as u64)))
                    .collect(),
            }
        };
        // The first steps of each size pay for building their graphs.
        for runtime in [plain, speculating] {
            answer(
                runtime,
                &requests_of(1000)
                    .iter()
                    .take(8 * sessions)
                    .cloned()
                    .collect(),
                sessions,
            )
            .await?;
        }
        let before = speculating.admin().stats().await?;
        let mut seconds = [0.0; 2];
        let mut tokens = 0;
        let mut later_tokens = 0;
        let mut gains = Vec::new();
        for requests in (0..flags.runs).map(requests_of) {
            let off = answer(plain, &requests, sessions).await?;
            let on = answer(speculating, &requests, sessions).await?;
            assert!(off.1 == on.1, "speculation changed a bit");
            gains.push((100.0 * off.0 / on.0).round() / 100.0);
            seconds = [seconds[0] + off.0, seconds[1] + on.0];
            tokens += off.1.iter().map(Vec::len).sum::<usize>();
            later_tokens += off.1.iter().map(|reply| reply.len() - 1).sum::<usize>();
        }
        let after = speculating.admin().stats().await?;
        let accepted = after.accepted_tokens - before.accepted_tokens;
        let report = json!({
            "task": task,
            "temperature": temperature,
            "sessions": sessions,
            "prompts": (task == "prompts").then_some(from_file.len()),
            "tokens": tokens,
            "plain_tok_s": tokens as f64 / seconds[0],
            "speculating_tok_s": tokens as f64 / seconds[1],
            "speedup": seconds[0] / seconds[1],
            "gain": seconds[0] / seconds[1],
            "gain_by_run": gains,
            "drafted": after.drafted_tokens - before.drafted_tokens,
            "accepted": accepted,
            // A reply's first token comes from its prompt, and every other pass gives one token beyond those that it accepts.
            "acceptance_length": later_tokens as f64 / (later_tokens as u64 - accepted) as f64,
        });
        println!("{report}");
    }
    Ok(())
}

/// For each number of sessions, the milliseconds of a step in the fastest run, and the draft tokens of each sequence in it.
async fn time_steps(
    flags: &Flags,
    builder: actorlm::RuntimeBuilder,
) -> Result<Vec<(f64, f64)>, Error> {
    let runtime = builder.random_weights(true).start().await?;
    let mut timings = Vec::new();
    for &sessions in &flags.sessions {
        let mut best = (f64::INFINITY, 0.0);
        for _ in 0..=flags.runs {
            let mut replies = JoinSet::new();
            let mut prompted = Vec::new();
            for index in 0..sessions as u32 {
                prompted.push(runtime.spawn().await?);
                prompted[index as usize]
                    .append(Vec::from_iter(index..index + COST_PROMPT_TOKENS))
                    .await?;
            }
            let before = runtime.admin().stats().await?;
            let started = Instant::now();
            for session in prompted {
                let sampling = Sampling::greedy()
                    .max_tokens(flags.generate)
                    .ignore_eos(true);
                replies.spawn(
                    async move { session.generate(sampling).await?.finish().await.map(drop) },
                );
            }
            replies
                .join_all()
                .await
                .into_iter()
                .collect::<Result<(), _>>()?;
            let millis = started.elapsed().as_secs_f64() * 1e3;
            let after = runtime.admin().stats().await?;
            let steps = (after.steps - before.steps) as f64;
            if millis / steps < best.0 {
                best = (
                    millis / steps,
                    (after.drafted_tokens - before.drafted_tokens) as f64 / steps / sessions as f64,
                );
            }
        }
        timings.push(best);
    }
    runtime.shutdown().await;
    Ok(timings)
}

/// The runtimes follow each other, as a large model may not fit twice.
async fn measure_cost(flags: &Flags) -> Result<(), Error> {
    let plain = time_steps(flags, flags.model.builder().speculate(Speculation::Off)).await?;
    let drafting = time_steps(flags, flags.model.builder()).await?;
    for ((sessions, (plain_ms, _)), (cycle_ms, draft_tokens)) in
        flags.sessions.iter().zip(plain).zip(drafting)
    {
        let report = json!({ "task": "cost", "sessions": sessions, "plain_ms": plain_ms, "cycle_ms": cycle_ms, "cost": cycle_ms / plain_ms, "draft_tokens": draft_tokens });
        println!("{report}");
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let flags = Flags::parse();
    actorlm::log_to_stderr(LogFormat::Text);
    if flags.random_weights {
        return Ok(measure_cost(&flags).await?);
    }
    let plain = flags
        .model
        .builder()
        .speculate(Speculation::Off)
        .start()
        .await?;
    let speculating = flags.model.builder().start().await?;
    for task in &flags.tasks {
        for &temperature in &flags.temperatures {
            measure_gain(&flags, [&plain, &speculating], task, temperature).await?;
        }
    }
    plain.shutdown().await;
    speculating.shutdown().await;
    Ok(())
}
