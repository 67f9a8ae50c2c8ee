//! Qwen's layer for multi-token prediction (MTP): one decoder layer that drafts token by token, with KV of its own.
//!
//! Its input is `fc` of a token's embedding joined with the hidden state before that token: the model's for the history, and
//! its own for a draft. An entry is kept at its token's position, so a page of its KV depends on the page's history alone.

use crate::families::attention::AttentionConfig;
use crate::families::decoder::{Decoder, Scope};
use crate::model::*;
use crate::{DraftMethod, Error};

/// Each token takes a pass, and each pass has inputs of its own on a GPU.
const MAX_TOKENS: usize = 7;
const LAYER: &str = "mtp.layers.0.";

/// The two halves of `fc`. Only the hidden state's share of that product is kept from one token to the next.
#[derive(Clone, Copy)]
struct Projection {
    of_token: MatrixId,
    of_state: MatrixId,
}

impl Projection {
    /// Applies the module `final_norm` to the residual stream `x`, and keeps its share for the next token.
    fn save_state(self, model: &mut Decoder, final_norm: &str, x: ValueId) -> ValueId {
        // Two norms follow each other, so the first is stored, by adding it to zeros.
        let zeros = model.embed_tokens(0.0);
        let mut root = model.scope("");
        let normed = root.rms_norm(final_norm, x);
        let hidden = root.add(zeros, normed);
        let input = root.rms_norm("mtp.pre_fc_norm_hidden", hidden);
        let share = root.program.push(Op::Linear {
            input,
            weight: self.of_state,
        });
        root.program.push(Op::SaveState { input: share })
    }

    fn add_token(self, model: &mut Decoder, share: ValueId, embedded: ValueId) -> ValueId {
        let mut root = model.scope("");
        let input = root.rms_norm("mtp.pre_fc_norm_embedding", embedded);
        root.add_product(share, input, self.of_token)
    }
}

/// Ends a model whose last layer has given `x` with its logits, and then the drafter's pass.
pub(in crate::families) fn finish_with_mtp(
    mut model: Decoder,
    x: ValueId,
    attention: &AttentionConfig,
    add_feed_forward: impl FnOnce(&mut Scope<'_>, ValueId) -> ValueId,
) -> Result<Program, Error> {
    let attention = AttentionConfig {
        skips_first_key: true,
        ..attention.clone()
    };
    let mut root = model.scope("");
    let width = root.config.hidden_size;
    let [of_token, of_state] = [0, 1].map(|half| root.half_of_matrix("mtp.fc", width, half));
    let projection = Projection { of_token, of_state };
    let shift = root
        .program
        .recurrent_layer(Recurrent::TokenShift { width });
    let target = model.scope(LAYER).attention_layer(&attention);

    let input = projection.save_state(&mut model, "model.norm", x);
    let share = model.scope("").program.push(Op::TokenShift {
        input,
        layer: shift,
    });
    let embedded = model.embed_tokens(1.0);
    let context = projection.add_token(&mut model, share, embedded);
    let mut layer = model.scope(LAYER);
    let input = layer.rms_norm("input_layernorm", context);
    let weight = layer
        .program
        .matrix(layer.kv_projections(&attention), width);
    let qkv = layer.program.push(Op::Linear { input, weight });
    layer.store_context(target, qkv, 0);
    model.logits("model.norm", x);

    let embedded = model.embed_tokens(1.0);
    let share = model.scope("").program.push(Op::LoadState { width });
    let x = projection.add_token(&mut model, share, embedded);
    let mut layer = model.scope(LAYER);
    let h = layer.rms_norm("input_layernorm", x);
    let h = layer.attend(target, &attention, h);
    let x = layer.add(x, h);
    let x = add_feed_forward(&mut layer, x);
    projection.save_state(&mut model, "mtp.norm", x);
    model.logits("mtp.norm", x);
    model.scope("").program.set_drafter(Drafter {
        method: DraftMethod::Autoregressive,
        max_tokens: MAX_TOKENS,
        first_op: embedded.0,
        token_offsets: None,
        selector: None,
    });
    model.finish()
}
