//! `actorlm recall`: what a KV policy costs in recall and perplexity, and what it saves in memory.

mod needles;
mod perplexity;

use std::fmt;
use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;

use actorlm::{KvDtype, KvWindow, ModelFlags, Runtime};
use clap::builder::RangedU64ValueParser;

use crate::{Failure, print_json, with_runtime};
use needles::{CODES, Search};

#[derive(clap::Args)]
pub struct Flags {
    /// How many sessions run at once, each with one needle
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = RangedU64ValueParser::<usize>::new().range(1..=CODES as u64))]
    sessions: usize,
    /// About how long each question is, before the chat template
    #[arg(long, value_name = "TOKENS,..", value_delimiter = ',', default_value = "1300", value_parser = ModelFlags::count())]
    context: Vec<usize>,
    /// How far into the text the needles lie, taken in turn; by default evenly spread
    #[arg(long, value_name = "PERCENT,..", value_delimiter = ',', value_parser = RangedU64ValueParser::<usize>::new().range(0..=100))]
    depths: Vec<usize>,
    /// Also measure perplexity on this UTF-8 text, of up to 1 MiB
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Run exact KV and then these policies, such as int8,int4,4+64,4+64/int8
    #[arg(long, value_name = "POLICY,..", value_delimiter = ',', conflicts_with_all = ["kv_dtype", "kv_window"])]
    compare: Vec<Policy>,
    /// Print a line of JSON for each policy
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

/// The default is exact KV.
#[derive(Clone, Copy, Default, PartialEq)]
struct Policy {
    window: Option<KvWindow>,
    dtype: KvDtype,
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (window, dtype) = match text.trim().split_once('/') {
            Some((window, dtype)) => (Some(window), dtype),
            None if text.contains('+') => (Some(text), "bf16"),
            None => (None, text.trim()),
        };
        Ok(Self {
            window: window.map(str::parse).transpose()?,
            dtype: dtype.parse()?,
        })
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.window {
            Some(window) => write!(f, "{window}/{}", self.dtype),
            None => self.dtype.fmt(f),
        }
    }
}

#[derive(serde::Serialize)]
struct Report {
    policy: String,
    sessions: usize,
    /// Over all contexts, like the next.
    recalled: usize,
    /// Answers that hold another session's code.
    leaked: usize,
    /// Needles that exact KV found and this policy did not. Like the next, it needs `--compare`.
    lost: Option<usize>,
    lossy: Option<bool>,
    perplexity: Option<f64>,
    contexts: Vec<Search>,
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    let text = flags.text.as_deref().map(perplexity::read).transpose()?;
    let mut policies = vec![Policy {
        window: flags.model.kv_window,
        dtype: flags.model.kv_dtype,
    }];
    policies.extend(
        flags
            .compare
            .iter()
            .filter(|policy| **policy != Policy::default()),
    );
    let builder = |policy: &Policy| {
        let builder = flags.model.builder().kv_dtype(policy.dtype);
        policy
            .window
            .into_iter()
            .fold(builder, |builder, window| builder.kv_window(window))
    };
    for policy in &policies[1..] {
        builder(policy).check().await?;
    }
    let mut reports: Vec<Report> = Vec::new();
    for policy in &policies {
        let mut report = with_runtime(builder(policy), async |runtime| {
            measure(runtime, &flags, *policy, text.as_deref()).await
        })
        .await?;
        if !flags.compare.is_empty() {
            let exact = &reports.first().unwrap_or(&report).contexts;
            let lost = report
                .contexts
                .iter()
                .zip(exact)
                .map(|(own, exact)| own.lost_against(exact))
                .sum();
            report.lost = Some(lost);
            report.lossy = Some(lost > 0);
        }
        if flags.json {
            print_json(&report)?;
        }
        reports.push(report);
    }
    if !flags.json {
        print_table(&reports)?;
    }
    match reports.iter().any(|report| report.leaked > 0) {
        true => Err("an answer holds another session's needle".into()),
        false => Ok(()),
    }
}

async fn measure(
    runtime: &Runtime,
    flags: &Flags,
    policy: Policy,
    text: Option<&str>,
) -> Result<Report, Failure> {
    let limit = runtime.max_context();
    if let Some(&got) = flags.context.iter().find(|&&context| context > limit) {
        return Err(actorlm::Error::ContextOverflow { got, limit }.into());
    }
    let mut contexts = Vec::new();
    for &context in &flags.context {
        contexts.push(needles::search(runtime, flags.sessions, context, &flags.depths).await?);
    }
    Ok(Report {
        policy: policy.to_string(),
        sessions: flags.sessions,
        recalled: contexts.iter().map(|search| search.recalled).sum(),
        leaked: contexts.iter().map(|search| search.leaked).sum(),
        lost: None,
        lossy: None,
        perplexity: match text {
            Some(text) => Some(perplexity::measure(runtime, text).await?),
            None => None,
        },
        contexts,
    })
}

/// One column for each policy.
fn print_table(reports: &[Report]) -> io::Result<()> {
    let row = |name: &str, cell: &dyn Fn(&Report) -> Option<String>| match reports
        .iter()
        .map(cell)
        .collect::<Option<Vec<_>>>(
    ) {
        Some(cells) => writeln!(
            io::stdout(),
            "{name:26}{}",
            String::from_iter(cells.iter().map(|cell| format!("{cell:>13}")))
        ),
        None => Ok(()),
    };
    row("policy", &|report| Some(report.policy.clone()))?;
    for (index, search) in reports[0].contexts.iter().enumerate() {
        row(
            &format!("{} tokens: found", search.prompt_tokens),
            &|report| {
                Some(format!(
                    "{} of {}",
                    report.contexts[index].recalled, report.sessions
                ))
            },
        )?;
        row("  KV MiB each", &|report| {
            Some(format!(
                "{:.1}",
                report.contexts[index].kv_bytes_per_session as f64 / f64::from(1 << 20)
            ))
        })?;
        row("  sessions that fit", &|report| {
            Some(report.contexts[index].sessions_that_fit.to_string())
        })?;
    }
    row("perplexity", &|report| {
        Some(format!("{:.3}", report.perplexity?))
    })?;
    row("leaked", &|report| Some(report.leaked.to_string()))?;
    row("lost against exact KV", &|report| {
        Some(report.lost?.to_string() + if report.lossy? { " (lossy)" } else { "" })
    })
}
