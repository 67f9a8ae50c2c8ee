//! DFlash: a few Qwen3 layers that draft a whole block in one pass. Their keys and values for the history come from
//! the model's hidden states, and they borrow the model's embeddings and head.
//!
//! The block's own keys and values go to the same pages, where the step that verifies it replaces them.

use super::dflash_config::{DflashConfig, Version2};
use crate::Error;
use crate::families::decoder::Scope;
use crate::model::*;

impl DflashConfig {
    fn root<'a>(&self, program: &'a mut ProgramBuilder) -> Scope<'a> {
        Scope::new(self.decoder, program, DRAFTER_PREFIX.into())
    }

    fn layer<'a>(&self, program: &'a mut ProgramBuilder, index: usize) -> Scope<'a> {
        Scope::new(
            self.decoder,
            program,
            format!("{DRAFTER_PREFIX}layers.{index}."),
        )
    }
}

pub(super) fn attach(model: &Program, config: &DflashConfig) -> Result<Program, Error> {
    let (mut program, layers) = with_context(model, config);
    let first_op = program.op_count();
    // The rows are taken as the table has them, without any scale of the model's.
    let mut x = program.push(Op::Embedding {
        table: model.embedding().0,
        scale: config.embedding_scale,
    });
    for (index, (id, attention)) in layers.into_iter().zip(&config.layers).enumerate() {
        let layer = &mut config.layer(&mut program, index);
        let h = layer.rms_norm("input_layernorm", x);
        let h = convolved(layer, "attention_conv", config.version_2, h, |layer, h| {
            layer.attend(id, attention, h)
        });
        x = layer.add(x, h);

        let h = layer.rms_norm("post_attention_layernorm", x);
        let h = convolved(layer, "mlp_conv", config.version_2, h, |layer, h| {
            layer.mlp(config.intermediate_size, h)
        });
        x = layer.add(x, h);
    }

    let root = &mut config.root(&mut program);
    let selector = config.version_2.map(|sizes| selector(root, sizes, x));
    head(root, model, config, x);
    let token_offsets = config.draft_vocab_size.map(|rows| root.vector("d2t", rows));
    program.set_drafter(Drafter {
        method: config.method,
        max_tokens: config.max_tokens,
        first_op,
        token_offsets,
        selector,
    });
    model.finish_rebuilding(program)
}

/// The model's pass, which also gives each of the drafter's layers the keys and values of `hidden_norm(fc(taps))`.
fn with_context(model: &Program, config: &DflashConfig) -> (ProgramBuilder, Vec<LayerId>) {
    let mut joined = None;
    let mut layers = Vec::new();
    let program = model.rebuild(|program, passed, input| {
        let count = config.taps.len();
        for index in (0..count).filter(|&index| config.taps[index] == passed) {
            joined = Some(program.push(Op::Tap(Tap {
                input,
                joined,
                index,
                count,
            })));
        }
        if let Some(taps) = joined.filter(|_| passed == model.num_layers()) {
            let context = fuse_taps(&mut config.root(program), model, config.taps.len(), taps);
            layers = store_context(program, config, context);
        }
    });
    (program, layers)
}

fn fuse_taps(root: &mut Scope<'_>, model: &Program, count: usize, taps: ValueId) -> ValueId {
    let width = root.config.hidden_size;
    let weight = root.matrix("fc", width, count * width);
    // The residual stream has a few huge values, which FP8 inputs would not keep apart from the rest.
    root.program.require_bits(weight, 8);
    // A norm can read a linear's rows as they are unless those are padded.
    let fused = if width == padded(width) {
        root.program.push(Op::Linear {
            input: taps,
            weight,
        })
    } else {
        let zeros = root.zeros(model);
        root.add_product(zeros, taps, weight)
    };
    root.rms_norm("hidden_norm", fused)
}

/// Declares the drafter's layers, and projects the keys and values of all of them with one matrix.
fn store_context(
    program: &mut ProgramBuilder,
    config: &DflashConfig,
    context: ValueId,
) -> Vec<LayerId> {
    let mut layers = Vec::new();
    let mut parts = Vec::new();
    for (index, attention) in config.layers.iter().enumerate() {
        let mut layer = config.layer(program, index);
        layers.push(layer.attention_layer(attention));
        parts.extend(layer.kv_projections(attention));
    }
    let weight = program.matrix(parts, config.decoder.hidden_size);
    let qkv = program.push(Op::Linear {
        input: context,
        weight,
    });
    for (index, &target) in layers.iter().enumerate() {
        let first_column = index * 2 * program.attention(target).heads.kv_width();
        config
            .layer(program, index)
            .store_context(target, qkv, first_column);
    }
    layers
}

/// Applies `sublayer`, in DFlash 2 between two convolutions along the block.
fn convolved(
    layer: &mut Scope<'_>,
    module: &str,
    version_2: Option<Version2>,
    input: ValueId,
    sublayer: impl FnOnce(&mut Scope<'_>, ValueId) -> ValueId,
) -> ValueId {
    let Some(Version2 {
        conv_size: size,
        conv_group: group,
        ..
    }) = version_2
    else {
        return sublayer(layer, input);
    };
    let width = layer.config.hidden_size;
    let kernels = layer.linear(
        &format!("{module}.kernel_projection"),
        width,
        2 * size * width / group,
        input,
    );
    let base = VectorPart {
        leading: vec![2, size],
        ..VectorPart::new(
            layer.tensor_name(&format!("{module}.base_kernel")),
            2 * size * width,
        )
    };
    let base = layer.program.vector([base]);
    let conv = |side, input| {
        Op::BlockConv(BlockConv {
            input,
            kernels,
            base,
            side,
            size,
            group,
        })
    };
    let before = layer.program.push(conv(0, input));
    let output = sublayer(layer, before);
    layer.program.push(conv(1, output))
}

fn selector(root: &mut Scope<'_>, sizes: Version2, x: ValueId) -> Selector {
    let rank = sizes.selector_rank;
    let [predecessors, successors] = ["predecessor", "successor"].map(|role| {
        let name = root.tensor_name(&format!("candidate_selector.{role}_codebook"));
        let table = root.program.matrix(
            vec![MatrixPart::new([name], [root.config.vocab_size])],
            rank,
        );
        root.program.require_bits(table, 16);
        table
    });
    let h = root.rms_norm("norm", x);
    Selector {
        projected: root.linear(
            "candidate_selector.hidden_projection",
            root.config.hidden_size,
            rank,
            h,
        ),
        predecessors,
        successors,
        candidates: sizes.selector_candidates,
    }
}

fn head(root: &mut Scope<'_>, model: &Program, config: &DflashConfig, x: ValueId) {
    let hidden_size = config.decoder.hidden_size;
    let sampled = root.program.push(Op::SelectSampled { input: x });
    let gain = VectorPart {
        scale: config.decoder.logit_scale,
        ..root.gain("norm", hidden_size)
    };
    let input = root.rms_norm_with(gain, sampled);
    let weight = match config.draft_vocab_size {
        Some(rows) => root.matrix("lm_head", rows, hidden_size),
        None => model.head(model.logits()).expect("a model has a head"),
    };
    let logits = root.program.push(Op::Linear { input, weight });
    if let Some(cap) = config.decoder.logit_softcap {
        root.program.push(Op::Softcap { input: logits, cap });
    }
}
