//! What the kernels alone take: steps go straight to a back end, on random weights, with no actor in between.
//!
//! After a short context nearly all of a step is its linears, and what a longer one adds is attention.

use std::path::PathBuf;
use std::time::Instant;

use actorlm::ModelFlags;
use actorlm_backends::{
    Backend, Device, Dispatch, Draw, Error, Input, KvDtype, LaneId, LoadOptions, Model,
    PAGE_TOKENS, PageId, PageSpan, Row, Sampler, Step, StreamId, Weights,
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
struct Seat {
    stream: StreamId,
    tables: Vec<Vec<PageId>>,
}

/// Runs the same step `count` times, with the next always queued, and gives the mean in milliseconds.
fn time(
    backend: &mut dyn Backend,
    seats: &[Seat],
    start: usize,
    tokens: &[u32],
    count: usize,
) -> Result<f64, Error> {
    let sights = backend.capacity().kv.sights.clone();
    let sampler = Sampler::default();
    let started = Instant::now();
    for index in 0..count {
        let rows = seats
            .iter()
            .zip(tokens.chunks(tokens.len() / seats.len()))
            .map(|(seat, tokens)| Row {
                stream: seat.stream,
                start,
                input: Input::Tokens(tokens),
                tables: seat
                    .tables
                    .iter()
                    .zip(&sights)
                    .map(|(pages, sight)| PageSpan {
                        kept: sight.kept_pages(),
                        skipped: 0,
                        pages,
                    })
                    .collect(),
                draws: vec![Draw {
                    sampler: &sampler,
                    adjustments: &[],
                    mask: None,
                }],
            });
        backend.submit(&Step {
            lane: LaneId(index % 2),
            dispatch: Dispatch::Batched,
            rows: rows.collect(),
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
    model.program.hold_weights_as(flags.weights);
    model.program.set_kv_policy(flags.kv_dtype, None)?;
    let [most_rows, longest] =
        [&flags.rows, &flags.context].map(|counts| counts.iter().copied().max().unwrap_or(1));
    let pages = longest / PAGE_TOKENS + 1;
    let options = LoadOptions {
        kv_budget: Some(
            (most_rows * pages * PAGE_TOKENS) as u64 * model.program.kv_bytes_per_token(),
        ),
        host_budget: Some(0),
        max_context: longest + 1,
        max_sessions: most_rows,
        prefill_chunk: None,
        threads: None,
    };
    let mut backend = actorlm_backends::open(flags.device, &model, &options, &|_, _| ())?;
    let capacity = backend.capacity().clone();
    let mut free = (0..).map(PageId);
    let seat = |index| Seat {
        stream: StreamId(index),
        tables: capacity
            .kv
            .sights
            .iter()
            .map(|_| free.by_ref().take(pages).collect())
            .collect(),
    };
    let seats: Vec<_> = (0..most_rows as u32).map(seat).collect();
    let random = |count| {
        (0..count)
            .map(|_| fastrand::u32(..capacity.vocab_size as u32))
            .collect::<Vec<_>>()
    };

    let chunk = capacity.lanes[0].prefill_tokens;
    for seat in seats.chunks(1) {
        for start in (0..longest).step_by(chunk) {
            time(
                &mut *backend,
                seat,
                start,
                &random(chunk.min(longest - start)),
                1,
            )?;
        }
    }
    for &rows in &flags.rows {
        for &context in &flags.context {
            let seats = &seats[..rows];
            let tokens = random(rows);
            // The first step on each lane builds its graph.
            time(&mut *backend, seats, context, &tokens, 2)?;
            let step_ms = time(&mut *backend, seats, context, &tokens, flags.steps)?;
            println!(
                "{}",
                serde_json::json!({ "rows": rows, "context": context, "step_ms": step_ms, "device": capacity.device })
            );
        }
    }
    Ok(())
}
