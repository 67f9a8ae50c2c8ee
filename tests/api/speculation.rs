//! Drafts change no bit.

use std::path::Path;

use actorlm::{Device, Sampling, Speculation};

use crate::fixtures::{
    Altered, TINY, builder, complete_all, greedy, read_json, sized, start, tokens,
};

/// A draft model proposes only tokens that it is sure of, and a random one is sure of none. This sets every
/// gain of the final norm to 8, which makes the logits far apart.
fn with_sharp_logits(model: &str) -> Altered {
    const BF16_EIGHT: [u8; 2] = [0x00, 0x41];
    let copy = Altered::of(model);
    let weights = copy.file("model.safetensors");
    let mut bytes = std::fs::read(&weights).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let tensors = header.tensors();
    let (_, norm) = tensors
        .iter()
        .find(|(name, _)| name.ends_with("model.norm.weight"))
        .unwrap();
    let (start, end) = norm.data_offsets;
    bytes[8 + header_len..][start..end]
        .as_chunks_mut()
        .0
        .fill(BF16_EIGHT);
    std::fs::write(&weights, bytes).unwrap();
    copy
}

async fn speculation_changes_no_bit(device: Device) {
    let (count, len) = sized(device, (6, 150), (2, 40));
    // A bias towards two tokens makes a random model repeat itself.
    let repeating = greedy(len).logit_bias(7, 100.0).logit_bias(8, 100.0);
    let styles: [Sampling; 4] = [
        greedy(len).temperature(1.0).seed(5),
        repeating.clone(),
        repeating
            .clone()
            .temperature(0.5)
            .seed(4)
            .frequency_penalty(0.01),
        repeating.stop("%$%$$"),
    ];
    let jobs =
        || (0..count).map(|seed| (tokens(seed, 30).into(), styles[seed as usize % 4].clone()));
    for name in [TINY, "tests/fixtures/tiny-gemma3"] {
        let confident = with_sharp_logits(name);
        let model: &Path = confident.as_ref();
        let expected = complete_all(&start(model, device).await, jobs()).await;
        for speculation in [Speculation::Ngram, Speculation::Model(model.into())] {
            let runtime = builder(model, device)
                .speculate(speculation.clone())
                .untimed_drafts()
                .start()
                .await
                .unwrap();
            assert_eq!(
                complete_all(&runtime, jobs()).await,
                expected,
                "{name}, {speculation:?}"
            );
            assert_eq!(complete_all(&runtime, jobs().take(1)).await, expected[..1]);
            let stats = runtime.admin().stats().await.unwrap();
            assert!(stats.accepted_tokens > 0, "{speculation:?}: {stats:?}");
            runtime.shutdown().await;
        }
    }
}

on_every_device!(speculation_changes_no_bit);

#[tokio::test]
async fn a_draft_model_with_another_vocabulary_is_refused() {
    let mut tokenizer = read_json(format!("{TINY}/tokenizer.json"));
    let vocabulary = &mut tokenizer["model"]["vocab"];
    let a = vocabulary["a"].take();
    vocabulary["a"] = std::mem::replace(&mut vocabulary["b"], a);
    let draft = Altered::of(TINY).set("tokenizer.json", tokenizer);
    let refusal = builder(TINY, Device::Cpu)
        .speculate(Speculation::Model(draft.as_ref().into()))
        .start()
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("same vocabulary"), "{refusal}");
}
