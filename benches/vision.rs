//! What images cost: the first one, each tile, and the steps of other sessions while images are encoded without a pause.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use actorlm::{Error, Image, LogFormat, Message, ModelFlags, Runtime, Sampling};
use clap::Parser;
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::json;
use tokio::task::JoinSet;

const PROMPT_TOKENS: u32 = 128;

#[derive(Parser)]
struct Flags {
    /// The side of the square pictures, in pixels
    #[arg(long, default_value_t = 1024)]
    side: u32,
    /// The tiles that the model makes of such a picture; 17 for SmolVLM, and 1 for Gemma
    #[arg(long, default_value_t = 17)]
    tiles: u32,
    /// How many pictures are timed, and how often the steps are
    #[arg(long, default_value_t = 5)]
    runs: usize,
    /// The sessions that decode beside the images; 0 leaves that out
    #[arg(long, default_value_t = 64)]
    sessions: u32,
    /// The tokens that each of those generates in a run
    #[arg(long, default_value_t = 6000)]
    generate: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    model: ModelFlags,
}

fn new_picture(side: u32) -> Image {
    let mut pixels = RgbImage::from_fn(side, side, |x, y| Rgb([x as u8, y as u8, (x ^ y) as u8]));
    for x in 0..4 {
        pixels.put_pixel(x, 0, Rgb([(); 3].map(|()| fastrand::u8(..))));
    }
    let mut file = Cursor::new(Vec::new());
    pixels
        .write_to(&mut file, ImageFormat::Png)
        .expect("memory takes every write");
    Image::new(file.into_inner()).expect("it is a PNG")
}

/// The seconds until a reply's first token. Prompts with different `system` messages share no KV.
async fn look(runtime: &Runtime, system: &str, image: Image) -> Result<f64, Error> {
    let session = runtime.spawn().await?;
    let messages = vec![
        Message::system(system),
        Message::user("What is this?").with_image(image),
    ];
    let started = Instant::now();
    session
        .chat(messages, Sampling::greedy().max_tokens(1))
        .await?
        .finish()
        .await?;
    Ok(started.elapsed().as_secs_f64())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The second look at a picture finds its embeddings, so the difference is decoding, resizing and the tower.
async fn time_tiles(flags: &Flags, runtime: &Runtime) -> Result<(), Error> {
    let first_image_s = look(runtime, "First", new_picture(flags.side)).await?;
    let mut whole = Vec::new();
    let mut encoding = Vec::new();
    for _ in 0..flags.runs {
        let image = new_picture(flags.side);
        let seconds = look(runtime, "New", image.clone()).await?;
        whole.push(seconds);
        encoding.push(seconds - look(runtime, "Again", image).await?);
    }
    let tile_ms = 1e3 * median(encoding) / f64::from(flags.tiles);
    println!(
        "{}",
        json!({ "first_image_s": first_image_s, "first_token_s": median(whole), "tile_ms": tile_ms })
    );
    Ok(())
}

/// The milliseconds between one session's tokens.
async fn time_steps(flags: &Flags, runtime: &Runtime) -> Result<f64, Error> {
    let mut sessions = Vec::new();
    for index in 0..flags.sessions {
        let session = runtime.spawn().await?;
        session
            .append(Vec::from_iter(index..index + PROMPT_TOKENS))
            .await?;
        sessions.push(session);
    }
    let started = Instant::now();
    let mut replies = JoinSet::new();
    for session in sessions {
        let sampling = Sampling::greedy()
            .max_tokens(flags.generate)
            .ignore_eos(true);
        replies.spawn(async move { session.generate(sampling).await?.finish().await.map(drop) });
    }
    replies
        .join_all()
        .await
        .into_iter()
        .collect::<Result<(), _>>()?;
    Ok(1e3 * started.elapsed().as_secs_f64() / flags.generate as f64)
}

/// Two clients send one new picture after another, so the steps also read those prompts.
async fn time_neighbours(flags: &Flags, runtime: &Runtime) -> Result<(), Error> {
    time_steps(flags, runtime).await?;
    let encoded = async || Ok::<_, Error>(runtime.admin().stats().await?.encoded_images);
    for _ in 0..flags.runs {
        let alone_ms = time_steps(flags, runtime).await?;
        let is_over = Arc::new(AtomicBool::new(false));
        let mut clients = JoinSet::new();
        for _ in 0..2 {
            let runtime = runtime.clone();
            let is_over = is_over.clone();
            let side = flags.side;
            clients.spawn(async move {
                while !is_over.load(Ordering::Relaxed) {
                    look(
                        &runtime,
                        "New",
                        tokio::task::block_in_place(|| new_picture(side)),
                    )
                    .await?;
                }
                Ok::<_, Error>(())
            });
        }
        let before = encoded().await?;
        let beside_ms = time_steps(flags, runtime).await?;
        let images = encoded().await? - before;
        is_over.store(true, Ordering::Relaxed);
        clients
            .join_all()
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        let report = json!({ "sessions": flags.sessions, "alone_ms": alone_ms, "beside_ms": beside_ms, "ratio": beside_ms / alone_ms, "images": images });
        println!("{report}");
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let flags = Flags::parse();
    actorlm::log_to_stderr(LogFormat::Text);
    let runtime = flags.model.builder().start().await?;
    time_tiles(&flags, &runtime).await?;
    if flags.sessions > 0 {
        time_neighbours(&flags, &runtime).await?;
    }
    runtime.shutdown().await;
    Ok(())
}
