//! gpt-oss, with its sink logits, biases and MXFP4 experts.

use actorlm::{Device, KvDtype};

use crate::families::check_exact;
use crate::fixtures::{builder, sized};
use crate::reference::{assert_as_close_on_average, check_whole};

pub const MXFP4: &str = "tests/fixtures/gpt-oss-mxfp4";

async fn it_agrees_with_transformers_over_1100_tokens(device: Device) {
    for name in ["gpt-oss-mxfp4", "gpt-oss-bf16"]
        .into_iter()
        .take(sized(device, 2, 1))
    {
        let model = builder(format!("tests/fixtures/{name}"), device);
        assert_as_close_on_average(check_whole(model, name, device).await);
    }
}

async fn no_way_to_a_history_changes_a_bit(device: Device) {
    check_exact(builder(MXFP4, device), 300).await;
    check_exact(
        builder("tests/fixtures/gpt-oss-bf16", device).kv_dtype(KvDtype::Int8),
        300,
    )
    .await;
}

on_every_device!(it_agrees_with_transformers_over_1100_tokens; real weights: no_way_to_a_history_changes_a_bit);
