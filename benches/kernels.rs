//! What the kernels alone take: steps go straight to a back end, on random weights, with no actor in between.
//!
//! After a short context nearly all of a step is its linears, and what a longer one adds is attention.

use std::path::PathBuf;
use std::time::Instant;

use actorlm::ModelFlags;
use actorlm_backends::{
    Backend, Device, Dispatch, Error, Input, KvDtype, LoadOptions, Model, PAGE_TOKENS, PageId,
    PageTable, SampleRequest, SamplingParams, Sequence, Step, StreamId, Weights, WorkspaceId,
};
use clap::Parser;

#[derive(Parser)]
struct Flags {
    /// A folder with a config.json
    #[arg(long, default_value = "benches/shapes/smollm2-135m")]
    model: PathBuf,
    #[arg(long, default_value = "auto")]
    device: Device,
    #[arg(long, default_value = "auto")]
    weights: Weights,
    #[arg(long, default_value = "bf16")]
    kv_dtype: KvDtype,
    /// The numbers of decoding rows to measure
    #[arg(long, value_delimiter = ',', default_value = "1,8", value_parser = ModelFlags::count())]
    rows: Vec<usize>,
    /// The numbers of tokens before each row's
    #[arg(long, value_delimiter = ',', default_value = "1,576", value_parser = ModelFlags::count())]
    context: Vec<usize>,
    /// The steps that each mean is over
    #[arg(long, default_value_t = 32, value_parser = ModelFlags::count())]
    steps: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// One row's stream, and its page table for each layer group.
struct Session {
    stream: StreamId,
    tables: Vec<Vec<PageId>>,
}

/// Runs the same step `count` times, with the next always queued, and gives the mean in milliseconds.
fn time(
    backend: &mut dyn Backend,
    sessions: &[Session],
    start: usize,
    tokens: &[u32],
    count: usize,
) -> Result<f64, Error> {
    let windows = backend.capacity().kv.windows.clone();
    let sampler = SamplingParams::default();
    let started = Instant::now();
    for index in 0..count {
        let rows = sessions
            .iter()
            .zip(tokens.chunks(tokens.len() / sessions.len()))
            .map(|(session, tokens)| Sequence {
                stream: session.stream,
                start,
                input: Input::Tokens(tokens),
                state: None,
                tables: session
                    .tables
                    .iter()
                    .zip(&windows)
                    .map(|(pages, window)| PageTable {
                        sink_pages: window.sink_pages(),
                        skipped: 0,
                        pages,
                    })
                    .collect(),
                samples: vec![SampleRequest {
                    params: &sampler,
                    adjustments: &[],
                    mask: None,
                }],
            });
        backend.submit(&Step {
            workspace: WorkspaceId(index % 2),
            dispatch: Dispatch::Batched,
            sequences: rows.collect(),
        })?;
        if index > 0 {
            backend.collect()?;
        }
    }
    backend.collect()?;
    Ok(started.elapsed().as_secs_f64() * 1e3 / count as f64)
}

fn main() -> Result<(), Error> {
    let flags = Flags::parse();
    let mut model = Model::with_random_weights(&flags.model)?;
    model.quantize_weights(flags.weights);
    model.set_kv_policy(flags.kv_dtype, None)?;
    let [most_rows, longest] =
        [&flags.rows, &flags.context].map(|counts| counts.iter().copied().max().unwrap_or(1));
    let pages = longest / PAGE_TOKENS + 1;
    let options = LoadOptions {
        kv_budget: Some((most_rows * pages * PAGE_TOKENS) as u64 * model.kv_bytes_per_token()),
        host_budget: Some(0),
        max_context: longest + 1,
        max_sessions: most_rows,
        prefill_chunk: None,
        threads: None,
    };
    let mut backend = actorlm_backends::open(flags.device, &model, &options, &|_, _| ())?;
    let capacity = backend.capacity().clone();
    if capacity.kv.state_pages > 0 {
        return Err(Error::Unsupported(
            "a recurrent state cannot run the same step twice; use `actorlm bench`".into(),
        ));
    }
    let mut free = (0..).map(PageId);
    let session = |index| Session {
        stream: StreamId(index),
        tables: capacity
            .kv
            .windows
            .iter()
            .map(|_| free.by_ref().take(pages).collect())
            .collect(),
    };
    let sessions: Vec<_> = (0..most_rows as u32).map(session).collect();
    let random = |count| {
        (0..count)
            .map(|_| fastrand::u32(..capacity.vocab_size as u32))
            .collect::<Vec<_>>()
    };

    let chunk = capacity.workspaces[0].prefill_tokens;
    for session in sessions.chunks(1) {
        for start in (0..longest).step_by(chunk) {
            time(
                &mut *backend,
                session,
                start,
                &random(chunk.min(longest - start)),
                1,
            )?;
        }
    }
    for &rows in &flags.rows {
        for &context in &flags.context {
            let sessions = &sessions[..rows];
            let tokens = random(rows);
            // The first step on each workspace builds its graph.
            time(&mut *backend, sessions, context, &tokens, 2)?;
            let step_ms = time(&mut *backend, sessions, context, &tokens, flags.steps)?;
            println!(
                "{}",
                serde_json::json!({ "rows": rows, "context": context, "step_ms": step_ms, "device": capacity.device })
            );
        }
    }
    Ok(())
}
