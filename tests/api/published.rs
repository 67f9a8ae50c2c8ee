//! Published models other than the default one, on their real weights.
//!
//! They take 10 GB to download, so each is ignored unless it is asked for: `cargo test --test api -- --ignored published::`.
//! `ACTORLM_TEST_DEVICE` names another device than the CPU.

use actorlm::{Device, FinishReason, Sampling, SessionOptions};

use crate::families::check_exact;
use crate::fixtures::{builder, start};
use crate::reference::{assert_as_close, assert_as_close_on_average, check};

const GRANITE_4: &str = "ibm-granite/granite-4.0-350m";
const GRANITE_3: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const SMOLLM3: &str = "HuggingFaceTB/SmolLM3-3B";

pub fn device() -> Device {
    std::env::var("ACTORLM_TEST_DEVICE").map_or(Device::Cpu, |name| name.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads 0.7 GB"]
async fn granite_4_agrees_with_transformers_and_is_exact() {
    assert_as_close(check(builder(GRANITE_4, device()), "granite-4.0-350m", device()).await);
    check_exact(builder(GRANITE_4, device()), 70).await;
}

/// Its worst error is where rounding swaps two experts, which is a matter of chance in either run.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads 2.7 GB"]
async fn granite_3_agrees_with_transformers_and_is_exact() {
    assert_as_close_on_average(
        check(
            builder(GRANITE_3, device()),
            "granite-3.1-1b-a400m",
            device(),
        )
        .await,
    );
    check_exact(builder(GRANITE_3, device()), 70).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads 6.2 GB"]
async fn smollm3_agrees_with_transformers_and_is_exact() {
    assert_as_close(check(builder(SMOLLM3, device()), "smollm3-3b", device()).await);
    check_exact(builder(SMOLLM3, device()), 44).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads 6.2 GB"]
async fn smollm3_reasons_apart_from_its_text_and_reuses_what_its_template_keeps() {
    let runtime = start(SMOLLM3, device()).await;
    for is_on in [true, false] {
        let options = SessionOptions::default().system("Think for one short sentence at most.");
        let session = runtime
            .spawn_with(options.template_argument("enable_thinking", is_on))
            .await
            .unwrap();
        let reply = session
            .chat("What is 2 + 3?", Sampling::greedy().max_tokens(400))
            .await;
        let first = reply.unwrap().finish().await.unwrap();
        assert_eq!(first.finish_reason, FinishReason::EndOfSequence);
        assert_eq!(!first.reasoning.is_empty(), is_on, "{:?}", first.reasoning);
        assert!(first.text.contains('5') && !(first.text + &first.reasoning).contains("think>"));

        let before = session.history().await.unwrap();
        let mut second = session
            .chat("And twice that?", Sampling::greedy().max_tokens(1))
            .await
            .unwrap();
        second.next().await.unwrap().unwrap();
        let after = session.history().await.unwrap();
        let unchanged = before
            .iter()
            .zip(&after)
            .take_while(|(a, b)| a == b)
            .count();
        println!(
            "reasoning {is_on}: {} of {unchanged} unchanged tokens were reused",
            second.cached_tokens()
        );
        // The first reply's last token was sampled but never computed.
        assert!(
            unchanged >= first.prompt_tokens
                && second.cached_tokens() >= unchanged.min(before.len() - 1)
        );
    }
}
