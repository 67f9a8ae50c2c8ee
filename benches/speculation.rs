//! What speculation gains, on a task that mostly copies its input and on ordinary chat. Two runtimes take
//! turns, one with the given `--speculate` and one without, and must give the same bits.

use std::time::Instant;

use actorlm::{Error, LogFormat, ModelFlags, Piece, Runtime, Sampling, Speculation};
use clap::Parser;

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

#[derive(Parser)]
struct Flags {
    /// The tasks to measure
    #[arg(long, value_delimiter = ',', default_value = "copy,chat", value_parser = ["copy", "chat"])]
    tasks: Vec<String>,
    /// The numbers of sessions to measure
    #[arg(long, value_delimiter = ',', default_value = "1,8")]
    sessions: Vec<usize>,
    /// Each reply's limit
    #[arg(long, default_value_t = 224)]
    generate: usize,
    /// Each run has other prompts, and the speeds are over all runs
    #[arg(long, default_value_t = 4)]
    runs: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    model: ModelFlags,
}

fn prompt(task: &str, index: usize) -> String {
    match task {
        "copy" => format!(
            "```python\n{CODE}\n```\nRename the function to report_{index}, and repeat the whole code."
        ),
        _ => QUESTIONS[index % QUESTIONS.len()].into(),
    }
}

/// The seconds from when all have their first token, and the pieces after it.
async fn decode(
    runtime: &Runtime,
    prompts: &[String],
    tokens: usize,
) -> Result<(f64, Vec<Vec<Piece>>), Error> {
    let mut sessions = Vec::new();
    for prompt in prompts {
        let session = runtime.spawn().await?;
        session
            .chat(prompt, Sampling::greedy().max_tokens(1))
            .await?
            .finish()
            .await?;
        sessions.push(session);
    }
    let finish = move |session: actorlm::Session| {
        tokio::spawn(async move {
            session
                .generate(Sampling::greedy().max_tokens(tokens))
                .await?
                .finish()
                .await
        })
    };
    let started = Instant::now();
    let mut pieces = Vec::new();
    for task in sessions.into_iter().map(finish).collect::<Vec<_>>() {
        pieces.push(task.await.expect("no task panics")?.pieces);
    }
    Ok((started.elapsed().as_secs_f64(), pieces))
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let flags = Flags::parse();
    actorlm::log_to_stderr(LogFormat::Text);
    let plain = flags
        .model
        .builder()
        .speculate(Speculation::Off)
        .start()
        .await?;
    let speculating = flags.model.builder().start().await?;
    for (task, &sessions) in flags
        .tasks
        .iter()
        .flat_map(|task| flags.sessions.iter().map(move |count| (task, count)))
    {
        // The first steps of each size pay for building their graphs.
        for runtime in [&plain, &speculating] {
            decode(runtime, &vec![prompt(task, 1000); sessions], 48).await?;
        }
        let before = speculating.admin().stats().await?;
        let mut seconds = [0.0; 2];
        let mut tokens = 0.0;
        let mut gains = Vec::new();
        for run in 0..flags.runs {
            let prompts: Vec<_> = (0..sessions)
                .map(|index| prompt(task, run + index))
                .collect();
            let off = decode(&plain, &prompts, flags.generate).await?;
            let on = decode(&speculating, &prompts, flags.generate).await?;
            assert!(off.1 == on.1, "speculation changed a bit");
            gains.push((100.0 * off.0 / on.0).round() / 100.0);
            seconds = [seconds[0] + off.0, seconds[1] + on.0];
            tokens += off.1.concat().len() as f64;
        }
        let after = speculating.admin().stats().await?;
        let report = serde_json::json!({
            "task": task,
            "sessions": sessions,
            "tokens": tokens,
            "plain_tok_s": tokens / seconds[0],
            "speculating_tok_s": tokens / seconds[1],
            "gain": seconds[0] / seconds[1],
            "gain_by_run": gains,
            "drafted": after.drafted_tokens - before.drafted_tokens,
            "accepted": after.accepted_tokens - before.accepted_tokens,
        });
        println!("{report}");
    }
    plain.shutdown().await;
    speculating.shutdown().await;
    Ok(())
}
