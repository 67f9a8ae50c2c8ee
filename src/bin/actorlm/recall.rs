//! `actorlm recall`: sessions that run together each look for a code hidden in their own prompt.

use std::collections::HashSet;
use std::io::{self, Write};

use actorlm::{ModelFlags, Runtime, Sampling};
use clap::builder::RangedU64ValueParser;

use crate::{Failure, all, print_json, with_runtime};

const FILLER: &str =
    "The river was calm, the market opened on time, and the baker sold all of his bread.\n";
const QUESTION: &str = "\nWhat is the secret code?";
/// How many five-digit codes there are.
const CODES: usize = 90_000;
const ANSWER_TOKENS: usize = 32;

#[derive(clap::Args)]
pub struct Flags {
    /// How many sessions run at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = RangedU64ValueParser::<usize>::new().range(1..=CODES as u64))]
    sessions: usize,
    /// About how long each question is, before the chat template
    #[arg(long, value_name = "TOKENS", default_value_t = 1300, value_parser = ModelFlags::count())]
    context: usize,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(serde::Serialize)]
struct Report {
    sessions: usize,
    recalled: usize,
    /// Answers that hold another session's code.
    leaked: usize,
    /// Of the longest prompt.
    prompt_tokens: usize,
}

/// The stride shares no factor with the number of codes, so no two sessions get the same.
fn code(session: usize) -> String {
    (10_000 + (38_213 + session * 26_723) % CODES).to_string()
}

fn needle(code: &str) -> String {
    format!("The secret code is {code}.\n")
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    with_runtime(flags.model.builder(), async |runtime| {
        let report = recall(runtime, flags.sessions, flags.context).await?;
        let Report {
            sessions,
            recalled,
            leaked,
            prompt_tokens,
        } = report;
        if flags.json {
            print_json(&report)?;
        } else {
            let found = format!("{recalled} of {sessions} sessions found their needle");
            writeln!(
                io::stdout(),
                "{found} in {prompt_tokens} tokens; {leaked} leaked"
            )?;
        }
        match leaked {
            0 => Ok(()),
            _ => Err("an answer holds another session's needle".into()),
        }
    })
    .await
}

async fn recall(runtime: &Runtime, sessions: usize, context: usize) -> Result<Report, Failure> {
    if context > runtime.max_context() {
        return Err(actorlm::Error::ContextOverflow {
            got: context,
            limit: runtime.max_context(),
        }
        .into());
    }
    let fixed_tokens = runtime.tokenize(&(needle(&code(0)) + QUESTION))?.len();
    let lines = context.saturating_sub(fixed_tokens) / runtime.tokenize(FILLER)?.len();
    let answers = (0..sessions).map(|index| {
        // The needles lie at evenly spread depths, each after at least one line.
        let before = ((2 * index + 1) * lines).div_ceil(2 * sessions);
        let prompt = FILLER.repeat(before)
            + &needle(&code(index))
            + &FILLER.repeat(lines - before)
            + QUESTION;
        let (runtime, sampling) = (
            runtime.clone(),
            Sampling::greedy().max_tokens(ANSWER_TOKENS),
        );
        async move {
            runtime
                .spawn()
                .await?
                .chat(prompt, sampling)
                .await?
                .finish()
                .await
        }
    });
    let answers = all(answers).await?;

    let codes: HashSet<String> = (0..sessions).map(code).collect();
    let mut report = Report {
        sessions,
        recalled: 0,
        leaked: 0,
        prompt_tokens: 0,
    };
    for (index, answer) in answers.iter().enumerate() {
        let (own, numbers) = (code(index), || {
            answer.text.split(|c: char| !c.is_ascii_digit())
        });
        let recalled = numbers().any(|number| number == own);
        if !recalled {
            eprintln!(
                "session {index} was told {own} and answered {:?}",
                answer.text
            );
        }
        report.recalled += usize::from(recalled);
        report.leaked +=
            usize::from(numbers().any(|number| number != own && codes.contains(number)));
        report.prompt_tokens = report.prompt_tokens.max(answer.prompt_tokens);
    }
    Ok(report)
}
