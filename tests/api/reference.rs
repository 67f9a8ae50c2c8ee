//! Agreement with Hugging Face transformers, as recorded by `tests/reference/make_references.py`.

use std::path::Path;

use actorlm::{Device, Message, RuntimeBuilder};

use crate::fixtures::{builder, greedy, read_json, sized, smollm2};

#[derive(serde::Deserialize)]
struct Reference {
    tokens: Vec<u32>,
    probes: Vec<Probe>,
    conversation: Vec<Message>,
    chat_ids: Vec<u32>,
}

#[derive(serde::Deserialize)]
struct Probe {
    length: usize,
    ids: Vec<u32>,
    float32: Vec<f32>,
    bfloat16: Vec<f32>,
    /// For FP8 weights, the same with each linear's inputs in FP8.
    fp8: Option<Vec<f32>>,
}

/// The mean and the worst.
pub type Errors = (f32, f32);

pub fn mean_and_worst(errors: &[f32]) -> Errors {
    (
        errors.iter().sum::<f32>() / errors.len() as f32,
        errors.iter().copied().fold(0.0, f32::max),
    )
}

/// Gives our errors against float32, and those of transformers in bfloat16.
pub async fn check(builder: RuntimeBuilder, name: &str, device: Device) -> [Errors; 2] {
    check_against(
        builder,
        format!("tests/reference/{name}.json").as_ref(),
        device,
    )
    .await
}

/// The same with every probe, on the slow software rasteriser too.
pub async fn check_whole(builder: RuntimeBuilder, name: &str, device: Device) -> [Errors; 2] {
    check_up_to(
        usize::MAX,
        builder,
        format!("tests/reference/{name}.json").as_ref(),
        device,
    )
    .await
}

pub async fn check_against(builder: RuntimeBuilder, file: &Path, device: Device) -> [Errors; 2] {
    check_up_to(sized(device, usize::MAX, 270), builder, file, device).await
}

async fn check_up_to(
    len: usize,
    builder: RuntimeBuilder,
    file: &Path,
    device: Device,
) -> [Errors; 2] {
    let reference: Reference = serde_json::from_value(read_json(file)).unwrap();
    let name = file.file_stem().unwrap().to_string_lossy();
    let runtime = builder.start().await.unwrap();
    let session = runtime.spawn().await.unwrap();
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    let mut done = 0;
    for probe in reference
        .probes
        .iter()
        .filter(|probe| probe.length < len || name.starts_with("smollm2"))
    {
        // Forcing the next token of the text lets one session visit every probe.
        let sampling = greedy(1)
            .top_logprobs(20)
            .logit_bias(reference.tokens[probe.length], 100.0);
        let reply = session
            .complete(&reference.tokens[done..probe.length], sampling)
            .await
            .unwrap();
        let piece = reply.finish().await.unwrap().pieces.remove(0);
        assert_eq!(piece.token, reference.tokens[probe.length]);
        done = probe.length + 1;
        // Hopper rounds inputs to FP8, so on CUDA the fair comparison is with a run that does too.
        let rounded = match (&probe.fp8, device) {
            (Some(fp8), Device::Cuda(_)) => fp8,
            _ => &probe.bfloat16,
        };
        for ((id, exact), rounded) in probe.ids.iter().zip(&probe.float32).zip(rounded) {
            let got = piece
                .top_logprobs
                .iter()
                .find(|top| top.token == *id)
                .expect("among the top 20");
            ours.push((got.logprob - exact).abs());
            theirs.push((rounded - exact).abs());
        }
    }
    let ours = mean_and_worst(&ours);
    let theirs = mean_and_worst(&theirs);
    println!(
        "{name} on {device}: mean and worst error {ours:.4?}; transformers in bfloat16 {theirs:.4?}"
    );

    // The conversation has two turns, so a template and a tokenizer that both add BOS would show.
    let reply = session
        .chat(reference.conversation, greedy(1))
        .await
        .unwrap();
    drop(reply);
    assert_eq!(session.history().await.unwrap(), reference.chat_ids);
    runtime.shutdown().await;
    [ours, theirs]
}

pub fn assert_as_close([ours, theirs]: [Errors; 2]) {
    assert!(ours.0 <= theirs.0 && ours.1 <= theirs.1);
}

/// Over this many models and devices, the worst of a few hundred errors is too much a matter of chance
/// to be asked to win every time.
pub fn assert_as_close_on_average([ours, theirs]: [Errors; 2]) {
    assert!(ours.0 <= theirs.0 && ours.1 <= 2.0 * theirs.1);
}

async fn tiny_checkpoints_are_as_close_to_float32_as_transformers_bfloat16(device: Device) {
    for name in ["tiny-bf16", "tiny-f16", "tiny-f32-sharded"] {
        assert_as_close(
            check(
                builder(format!("tests/fixtures/{name}"), device),
                name,
                device,
            )
            .await,
        );
    }
}

async fn so_is_every_other_family(device: Device) {
    for family in [
        "mistral",
        "qwen2",
        "qwen3",
        "qwen3-moe",
        "gemma3",
        "gemma4-dense",
        "gemma4-moe",
        "gemma4-small",
        "gemma4-unified",
        "granite",
        "granite-moe",
        "granite-hybrid",
        "ministral",
        "ministral3",
        "phi3",
        "smollm3",
    ] {
        assert_as_close_on_average(
            check(
                builder(format!("tests/fixtures/tiny-{family}"), device),
                &format!("tiny-{family}"),
                device,
            )
            .await,
        );
    }
}

async fn so_is_a_window_with_sinks_under_the_same_mask(device: Device) {
    let windowed =
        builder("tests/fixtures/tiny-gemma4-moe", device).kv_window("4+64".parse().unwrap());
    assert_as_close_on_average(check(windowed, "tiny-gemma4-moe-windowed", device).await);
}

async fn smollm2_is_as_close_to_float32_as_transformers_bfloat16(device: Device) {
    assert_as_close(check(builder(smollm2(), device), "smollm2-135m", device).await);
}

async fn so_are_checkpoints_that_mlx_lm_quantised(device: Device) {
    for name in ["mlx-qwen3-moe", "mlx-gemma4-moe", "mlx-odd-widths"] {
        assert_as_close_on_average(
            check(
                builder(format!("tests/fixtures/{name}"), device),
                name,
                device,
            )
            .await,
        );
    }
}

async fn so_are_the_integer_formats_that_servers_use(device: Device) {
    let formats = ["awq", "gptq", "gptq-3-scattered", "w4a16", "w8a16", "w8a8"];
    // They all load into formats that the tests above have run on the slow software rasteriser.
    for format in formats.into_iter().take(sized(device, formats.len(), 1)) {
        assert_as_close_on_average(check_packed(format, device).await);
    }
}

async fn so_are_fp8_checkpoints(device: Device) {
    let formats = ["fp8-block", "fp8-channel", "fp8-tensor", "fp8-ue8m0"];
    for format in formats.into_iter().take(sized(device, formats.len(), 1)) {
        assert_as_close_in_fp8(check_packed(format, device).await, device);
    }
}

pub fn assert_as_close_in_fp8([ours, theirs]: [Errors; 2], device: Device) {
    // Where both runs round inputs to FP8, that is nearly all of the error, and chance decides which has less.
    let chance = if matches!(device, Device::Cuda(_)) {
        1.25
    } else {
        1.0
    };
    assert_as_close_on_average([ours, (chance * theirs.0, theirs.1)]);
}

async fn check_packed(format: &str, device: Device) -> [Errors; 2] {
    let name = format!("packed-{format}");
    check(
        builder(format!("tests/fixtures/{name}"), device),
        &name,
        device,
    )
    .await
}

on_every_device!(
    tiny_checkpoints_are_as_close_to_float32_as_transformers_bfloat16,
    so_is_every_other_family,
    so_are_checkpoints_that_mlx_lm_quantised,
    so_are_the_integer_formats_that_servers_use,
    so_are_fp8_checkpoints,
    so_is_a_window_with_sinks_under_the_same_mask;
    real weights:
    smollm2_is_as_close_to_float32_as_transformers_bfloat16,
);
