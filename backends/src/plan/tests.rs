//! What the passes make of real families, and what they decline. The conformance suite checks that the results are right.

use std::collections::HashMap;

use super::*;
use crate::conformance::{mixed_program, quantized_programs, varied_programs};
use crate::families::attention::AttentionConfig;
use crate::families::decoder::{Decoder, DecoderConfig, Scope};
use crate::model::{Activation, HeadShape, Rope};

const FUSED_NORMS: Target = Target {
    name: "test",
    norm_into_linear: true,
    norms_per_add: 0,
    softcap_into_linear: true,
};
const SEPARATE_NORMS: Target = Target {
    name: "test",
    norm_into_linear: false,
    norms_per_add: 3,
    softcap_into_linear: false,
};

fn names(plan: &Plan) -> String {
    let name = |op: &FusedOp| match op {
        FusedOp::Linear(linear) => format!("{:?}", linear.epilogue),
        FusedOp::AddNorm(add) => format!("AddNorm+{}", add.normed_outputs.len()),
        other => format!("{other:?}"),
    };
    let first_word = |name: String| name.split([' ', '(']).next().unwrap().to_owned();
    Vec::from_iter(plan.ops.iter().map(name).map(first_word)).join(" ")
}

#[test]
fn a_llama_layer_is_four_linears_and_attention() {
    let layers = "Qkv Attention AddResidual Gate AddResidual ".repeat(4);
    let plan = Plan::new(&mixed_program(), FUSED_NORMS).unwrap();
    assert_eq!(names(&plan), format!("Embedding {layers}Store"));
    // The residual stream, the logits, and two that queries, attention and the MLP take turns at.
    assert_eq!(plan.buffers.len(), 4);
}

#[test]
fn a_residual_add_writes_the_norms_that_follow_it() {
    let [(_, gemma), _, (_, qwen), _] = varied_programs();
    let gemma = names(&Plan::new(&gemma, SEPARATE_NORMS).unwrap());
    assert!(
        gemma.contains(
            "Attention Store AddNorm+3 Store Route Gate Store Experts AddNorm+0 Normalize"
        ),
        "{gemma}"
    );
    assert!(
        gemma.ends_with("AddNorm+0 Normalize Store Softcap"),
        "{gemma}"
    );
    // The router and the experts read one norm.
    let qwen = names(&Plan::new(&qwen, SEPARATE_NORMS).unwrap());
    assert!(
        qwen.contains("AddResidual Normalize Store Route Experts AddNorm+1 Store"),
        "{qwen}"
    );
}

#[test]
fn no_buffer_is_reused_while_its_value_is_still_to_be_read() {
    for (name, program) in varied_programs().into_iter().chain(quantized_programs()) {
        for target in [FUSED_NORMS, SEPARATE_NORMS] {
            let plan = Plan::new(&program, target).unwrap();
            let mut contents = HashMap::new();
            for op in &plan.ops {
                for (output, _) in op.outputs(&program) {
                    let value = plan.value(output);
                    let replaced = contents.insert(value.buffer, output);
                    assert!(
                        replaced == op.overwritten_input()
                            || !op
                                .inputs(&program)
                                .iter()
                                .any(|input| Some(*input) == replaced)
                    );
                }
                for input in op.inputs(&program) {
                    let is_intact = contents[&plan.value(input).buffer] == input;
                    assert!(
                        is_intact || op.overwritten_input() == Some(input),
                        "{name}: {op:?}"
                    );
                }
            }
        }
    }
}

/// Plans one layer of attention, followed by `block`.
fn plan_with(block: fn(&mut Scope<'_>, ValueId) -> ValueId) -> Result<Plan, Error> {
    let config = DecoderConfig {
        vocab_size: 64,
        hidden_size: 64,
        num_layers: 1,
        max_context: 16,
        activation: Activation::Silu,
        eps: 1e-6,
        gain_offset: 0.0,
        ties_embeddings: true,
        logit_scale: 1.0,
        logit_softcap: None,
    };
    let mut decoder = Decoder::new(config);
    let mut x = decoder.embed_tokens(1.0);
    let mut layer = decoder.layer(0);
    let attention = AttentionConfig::new(
        HeadShape {
            query: 1,
            kv: 1,
            dim: 16,
        },
        Rope::new(16, 1e4),
    );
    let h = layer.self_attention(&attention, x);
    x = layer.add(x, h);
    x = block(&mut layer, x);
    Plan::new(&decoder.lm_head(x)?, FUSED_NORMS)
}

#[test]
fn a_valid_program_with_no_kernel_is_declined_by_name() {
    assert!(plan_with(|_, x| x).is_ok());
    let norm_of_norm = plan_with(|layer, x| layer.rms_norm("extra", x));
    let error = norm_of_norm.err().unwrap().to_string();
    assert!(
        error.contains("the test back end has no kernel for RmsNorm"),
        "{error}"
    );
    // The kernel would write the residual stream while other threads read it.
    let in_place = plan_with(|layer, x| {
        let h = layer.linear("extra", 64, 64, x);
        layer.add(x, h)
    });
    assert!(
        in_place
            .err()
            .unwrap()
            .to_string()
            .contains("no kernel for Linear")
    );
}
