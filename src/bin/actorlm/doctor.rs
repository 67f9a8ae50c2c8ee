//! `actorlm doctor`: describes the machine's devices, and checks and times one of them, for a bug report.

use std::env::consts::{ARCH, OS};
use std::io::{self, Write};
use std::time::Instant;

use actorlm::{Device, Dispatch, Error, ModelFlags, Runtime, Sampling, describe_device};

use crate::bench::random_prompt;
use crate::{Failure, all, with_runtime};

/// One more than the kernels' smallest tile of tokens, so that a batch spans two.
const SESSIONS: usize = 9;
const REPLY_TOKENS: usize = 8;
const TIMED_PROMPT_TOKENS: usize = 256;
const TIMED_STEPS: usize = 32;

#[derive(clap::Args)]
pub struct Flags {
    /// Use random weights, so that the model needs only a config.json
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    model: ModelFlags,
}

/// The lines of the block.
#[derive(Default)]
struct Report(Vec<String>);

impl Report {
    fn add(&mut self, name: &str, value: impl std::fmt::Display) {
        // A driver's or a user's text must not end the line.
        let value = value.to_string().replace(char::is_control, " ");
        self.0
            .push(format!("{:22}{}", format!("{name}:"), value.trim()));
    }

    fn add_device(&mut self, device: Device) {
        match describe_device(device) {
            Ok(facts) => {
                self.add(&device.to_string(), "found");
                for fact in facts {
                    self.add(&format!("  {}", fact.name), fact.value);
                }
            }
            Err(cause) => self.add(&device.to_string(), cause),
        }
    }
}

/// The block is printed whatever fails, as that is when it is needed.
pub async fn run(flags: Flags) -> Result<(), Failure> {
    let mut report = Report::default();
    report.add(
        "actorlm",
        format!("{} on {OS}, {ARCH}", env!("CARGO_PKG_VERSION")),
    );
    for device in [Device::Cpu, Device::Cuda(0), Device::Wgpu] {
        report.add_device(device);
    }
    report.add("model", flags.model.model.display());
    let builder = flags.model.builder().random_weights(flags.random_weights);
    let outcome = with_runtime(builder, async |runtime| {
        let stats = runtime.admin().stats().await?;
        report.add(
            "device",
            format!("{}, because {}", stats.device, stats.device_reason),
        );
        report.add(
            "dispatch",
            format!("{}, because {}", stats.dispatch, stats.dispatch_reason),
        );
        let is_exact = check_exactness(runtime, &mut report).await?;
        runtime.admin().set_dispatch(stats.dispatch).await?;
        time_one_session(runtime, &mut report).await?;
        match is_exact {
            true => Ok(()),
            false => Err("a session's logits depend on its company; please report this".into()),
        }
    })
    .await;
    match &outcome {
        Ok(()) => report.add("result", "healthy"),
        Err(failure) => report.add("result", failure),
    }
    writeln!(
        io::stdout(),
        "Paste this into a bug report:\n\n```text\n{}\n```",
        report.0.join("\n")
    )?;
    outcome
}

fn greedy(tokens: usize) -> Sampling {
    Sampling::greedy().ignore_eos(true).max_tokens(tokens)
}

/// The digests of the logits of one reply.
async fn digests(runtime: Runtime, prompt: Vec<u32>) -> Result<Vec<u64>, Error> {
    let session = runtime.spawn().await?;
    let reply = session
        .complete(prompt, greedy(REPLY_TOKENS))
        .await?
        .finish()
        .await?;
    session.close().await?;
    Ok(reply
        .pieces
        .iter()
        .map(|piece| piece.logits_digest)
        .collect())
}

/// Runs prompts of different lengths together in each dispatch mode, and then one by one.
async fn check_exactness(runtime: &Runtime, report: &mut Report) -> Result<bool, Failure> {
    let mut is_exact = true;
    for dispatch in [Dispatch::Batched, Dispatch::Serial, Dispatch::Streams] {
        let name = format!("exact in {dispatch}");
        if let Err(refusal) = runtime.admin().set_dispatch(dispatch).await {
            report.add(&name, refusal);
            continue;
        }
        // A prompt of less than a page is never found in the prefix cache, so both runs compute all of it.
        let prompts =
            (0..SESSIONS).map(|index| random_prompt(index, 7 + index, runtime.vocab_size()));
        let together = all(prompts
            .clone()
            .map(|prompt| digests(runtime.clone(), prompt)))
        .await?;
        let mut equal = 0;
        for (prompt, in_company) in prompts.zip(together) {
            equal += usize::from(digests(runtime.clone(), prompt).await? == in_company);
        }
        report.add(
            &name,
            format!("{equal} of {SESSIONS} sessions have the logits of a lone run"),
        );
        is_exact &= equal == SESSIONS;
    }
    Ok(is_exact)
}

async fn time_one_session(runtime: &Runtime, report: &mut Report) -> Result<(), Error> {
    let prompt_tokens = TIMED_PROMPT_TOKENS.min(runtime.max_context() / 2);
    let session = runtime.spawn().await?;
    let prompt = random_prompt("timed", prompt_tokens, runtime.vocab_size());
    let started = Instant::now();
    let mut reply = session.complete(prompt, greedy(1 + TIMED_STEPS)).await?;
    reply.next().await.transpose()?;
    let reading = started.elapsed().as_secs_f64();
    let mut steps = 0;
    while reply.next().await.transpose()?.is_some() {
        steps += 1;
    }
    let decoding = started.elapsed().as_secs_f64() - reading;
    report.add(
        "prompt",
        format!(
            "{:.0} tokens a second, over {prompt_tokens}",
            prompt_tokens as f64 / reading
        ),
    );
    report.add(
        "decoding",
        format!(
            "{:.2} ms a step, over {steps}",
            1e3 * decoding / f64::from(steps)
        ),
    );
    Ok(())
}
