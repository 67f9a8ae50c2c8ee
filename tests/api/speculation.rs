//! Drafts change no bit.

use actorlm::{Device, Sampling, Speculation};

use crate::fixtures::{
    Altered, TINY, builder, complete_all, greedy, read_json, sized, start, tokens,
};

async fn speculation_changes_no_bit(device: Device) {
    let (count, len) = sized(device, (6, 150), (2, 40));
    // A bias towards two tokens makes a random model repeat itself.
    let repeating = greedy(len).logit_bias(7, 14.0).logit_bias(8, 14.0);
    let styles: [Sampling; 3] = [
        repeating.clone(),
        repeating
            .clone()
            .temperature(0.5)
            .seed(4)
            .frequency_penalty(0.01),
        repeating.stop("%$%$$"),
    ];
    let jobs =
        || (0..count).map(|seed| (tokens(seed, 30).into(), styles[seed as usize % 3].clone()));
    for model in [TINY, "tests/fixtures/tiny-gemma3"] {
        let expected = complete_all(&start(model, device).await, jobs()).await;
        for speculation in [Speculation::Ngram, Speculation::Model(model.into())] {
            let runtime = builder(model, device)
                .speculate(speculation.clone())
                .start()
                .await
                .unwrap();
            assert_eq!(
                complete_all(&runtime, jobs()).await,
                expected,
                "{model}, {speculation:?}"
            );
            assert_eq!(complete_all(&runtime, jobs().take(1)).await, expected[..1]);
            let stats = runtime.admin().stats().await.unwrap();
            assert!(
                speculation != Speculation::Ngram || stats.accepted_tokens > 0,
                "{stats:?}"
            );
            runtime.shutdown().await;
        }
    }
}

on_every_device!(speculation_changes_no_bit);

#[tokio::test]
async fn a_draft_model_with_another_vocabulary_is_refused() {
    let mut tokenizer = read_json(format!("{TINY}/tokenizer.json"));
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    let draft = Altered::of(TINY).set("tokenizer.json", tokenizer);
    let refusal = builder(TINY, Device::Cpu)
        .speculate(Speculation::Model(draft.as_ref().into()))
        .start()
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("same vocabulary"), "{refusal}");
}
