//! What the actors cost, on a model so small that little else is left. Run with `cargo bench`.

use actorlm::{Device, Runtime, Sampling};
use divan::Bencher;
use divan::counter::ItemsCount;

const TOKENS: usize = 64;

fn main() {
    divan::main();
}

fn start() -> (tokio::runtime::Runtime, Runtime) {
    let tokio = tokio::runtime::Runtime::new().expect("tokio starts");
    let runtime = tokio.block_on(
        Runtime::builder("tests/fixtures/tiny-bf16")
            .device(Device::Cpu)
            .start(),
    );
    (tokio, runtime.expect("the fixture loads"))
}

#[divan::bench]
fn spawn_and_close(bencher: Bencher) {
    let (tokio, runtime) = start();
    bencher.bench(|| {
        tokio
            .block_on(async { runtime.spawn().await?.close().await })
            .expect("it closes")
    });
}

#[divan::bench(args = [1, 64, 1024], sample_count = 10)]
fn tokens_through_sessions(bencher: Bencher, sessions: usize) {
    let (tokio, runtime) = start();
    let generate = |runtime: Runtime| async move {
        let sampling = Sampling::greedy().max_tokens(TOKENS).ignore_eos(true);
        runtime
            .spawn()
            .await?
            .complete([5], sampling)
            .await?
            .finish()
            .await
    };
    bencher
        .counter(ItemsCount::new(sessions * TOKENS))
        .bench(|| {
            let tasks: Vec<_> = (0..sessions)
                .map(|_| tokio.spawn(generate(runtime.clone())))
                .collect();
            for task in tasks {
                tokio
                    .block_on(task)
                    .expect("no panic")
                    .expect("it generates");
            }
        });
}
