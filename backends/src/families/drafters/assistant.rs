//! Gemma 4's assistant: a few Gemma layers that draft token by token. They attend to the model's own KV, and store none.
//!
//! Each pass starts from `pre_projection` of a token's embedding joined with a hidden state: the model's at first, and then its
//! own. Only the state's share of that product is kept from one pass to the next.

use serde_json::json;

use super::{expect_same, wrong_pairing};
use crate::families::config::Config;
use crate::families::decoder::{DecoderConfig, Scope};
use crate::families::gemma4::{LayerConfig, dense_layer, read_layers, with_gemma4_defaults};
use crate::model::*;
use crate::{DraftMethod, Error};

/// Each token takes a pass, and each pass has inputs of its own on a GPU.
const MAX_TOKENS: usize = 7;

pub(super) fn attach(model: &Program, config: Config) -> Result<Program, Error> {
    let model_width = model.hidden_size();
    expect_same(
        "a hidden size",
        config.require("backbone_hidden_size")?,
        model_width,
    )?;
    let text = with_gemma4_defaults(config.text_model()?)
        .with_overrides(json!({ "num_kv_shared_layers": 0 }));
    let decoder = DecoderConfig::read(&text, "hidden_activation")?;
    expect_same("a vocabulary", decoder.vocab_size, model.vocab_size)?;
    let mut layers = read_layers(&text, decoder.num_layers)?;
    for layer in &mut layers {
        share_kv(model, layer)?;
    }

    let width = decoder.hidden_size;
    let mut projections = None;
    let mut program = model.rebuild(|program, passed, input| {
        if passed == model.num_layers() {
            let mut root = Scope::new(decoder, program, DRAFTER_PREFIX.into());
            let halves =
                [0, 1].map(|half| root.half_of_matrix("pre_projection", model_width, half));
            let state = program.push(Op::RmsNorm {
                input,
                norm: model.final_norm(),
            });
            save_state(program, state, halves[1]);
            projections = Some(halves);
        }
    });
    let [of_token, of_state] = projections.expect("the model has a last layer");

    let first_op = program.op_count();
    let (table, scale) = model.embedding();
    let embedded = program.push(Op::Embedding { table, scale });
    let state = program.push(Op::LoadState { width });
    let mut x =
        Scope::new(decoder, &mut program, String::new()).add_product(state, embedded, of_token);
    for (index, layer) in layers.iter().enumerate() {
        x = dense_layer(
            &mut Scope::new(
                decoder,
                &mut program,
                format!("{DRAFTER_PREFIX}model.layers.{index}."),
            ),
            layer,
            x,
        );
    }

    let mut root = Scope::new(decoder, &mut program, DRAFTER_PREFIX.into());
    let h = root.rms_norm("model.norm", x);
    let zeros = root.zeros(model);
    let weight = root.matrix("post_projection", model_width, width);
    let state = root.add_product(zeros, h, weight);
    save_state(root.program, state, of_state);

    // A checkpoint's centroids only spare rows of this product, so they are not used.
    let sampled = root.program.push(Op::SelectSampled { input: x });
    let h = root.rms_norm("model.norm", sampled);
    root.linear(
        if decoder.ties_embeddings {
            "model.embed_tokens"
        } else {
            "lm_head"
        },
        width,
        decoder.vocab_size,
        h,
    );
    program.set_drafter(Drafter {
        method: DraftMethod::Sequential,
        max_tokens: MAX_TOKENS,
        first_op,
        token_offsets: None,
        selector: None,
    });
    model.finish_rebuilding(program)
}

fn save_state(program: &mut ProgramBuilder, state: ValueId, weight: MatrixId) {
    let input = program.push(Op::Linear {
        input: state,
        weight,
    });
    program.push(Op::SaveState { input });
}

/// Has `layer` read the KV of the model's last layer that stores any, of those that slide or of those that do not.
fn share_kv(model: &Program, layer: &mut LayerConfig) -> Result<(), Error> {
    let own = &mut layer.attention;
    let slides = own.window.sliding().is_some();
    let is_source = |layer: &Layer| matches!(layer, Layer::Attention(theirs) if theirs.norms_values && theirs.window.sliding().is_some() == slides);
    let index = model
        .layers
        .iter()
        .rposition(is_source)
        .ok_or_else(|| wrong_pairing("it reads the KV of a Gemma 4"))?;
    let theirs = model.attention(LayerId(index));
    expect_same("a number of KV heads", own.heads.kv, theirs.heads.kv)?;
    expect_same("a head size", own.heads.dim, theirs.heads.dim)?;
    expect_same(
        "a rotary size",
        own.rope.rotary_dim,
        model.ropes[theirs.rope].rotary_dim,
    )?;
    own.window = theirs.window;
    own.kv_source = Some(index);
    Ok(())
}
