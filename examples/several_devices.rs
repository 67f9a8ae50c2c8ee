//! Spreads sessions over one runtime for each device, and moves one between them.
//!
//! `cargo run --release --features cuda --example several_devices [MODEL] [DEVICE]...`, such as
//! `cuda:0 cuda:1`. By default there are two runtimes on the CPU.

use actorlm::{Device, Error, Runtime, Sampling};

async fn least_busy(runtimes: &[Runtime]) -> Result<&Runtime, Error> {
    let mut loads = Vec::new();
    for runtime in runtimes {
        let stats = runtime.admin().stats().await?;
        loads.push(((stats.failure.is_some(), stats.sessions), runtime));
    }
    Ok(loads
        .into_iter()
        .min_by_key(|(load, _)| *load)
        .expect("there is a device")
        .1)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments
        .next()
        .unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let mut devices = arguments
        .map(|name| name.parse())
        .collect::<Result<Vec<Device>, _>>()?;
    if devices.is_empty() {
        devices = vec![Device::Cpu; 2];
    }
    let mut runtimes = Vec::new();
    for device in devices {
        runtimes.push(
            Runtime::builder(&model)
                .device(device)
                .kv_budget(256 << 20)
                .start()
                .await?,
        );
    }

    let sampling = Sampling::greedy().max_tokens(24);
    let mut started = Vec::new();
    for country in ["Norway", "Peru", "Kenya", "Japan"] {
        let session = least_busy(&runtimes).await?.spawn().await?;
        started.push((
            session
                .chat(
                    format!("What is the capital of {country}?"),
                    sampling.clone(),
                )
                .await?,
            session,
        ));
    }
    let mut sessions = Vec::new();
    for (reply, session) in started {
        println!("{:?}", reply.finish().await?.text);
        sessions.push(session);
    }

    // Between devices of one kind the KV moves too. Otherwise it is computed again from the tokens.
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("moving.session");
    sessions.remove(0).save(&path).await?;
    let moved = runtimes
        .last()
        .expect("there is a device")
        .load(&path)
        .await?;
    println!(
        "{:?}",
        moved
            .chat("Name a sight there.", sampling)
            .await?
            .finish()
            .await?
            .text
    );
    Ok(())
}
