//! Reads a DFlash drafter's config, in z-lab's format or in that of the `speculators` package.

use serde_json::{Value, json};

use super::{expect_same, wrong_pairing};
use crate::families::attention::AttentionConfig;
use crate::families::config::{Config, refusal};
use crate::families::decoder::DecoderConfig;
use crate::model::{AttentionWindow, MAX_CONV_SIZE, Program, STATE_RING, WIDTH_MULTIPLE};
use crate::{DraftMethod, Error, MAX_TOP_LOGPROBS};

const MAX_TAPS: usize = 64;

pub(super) struct DflashConfig {
    pub decoder: DecoderConfig,
    pub layers: Vec<AttentionConfig>,
    pub intermediate_size: usize,
    /// For each input of `fc`, how many of the model's layers the residual stream has passed.
    pub taps: Vec<usize>,
    pub method: DraftMethod,
    pub max_tokens: usize,
    pub embedding_scale: f32,
    /// The rows of a head of its own, which covers only some tokens.
    pub draft_vocab_size: Option<usize>,
    pub version_2: Option<Version2>,
}

/// What DFlash 2 adds.
#[derive(Clone, Copy)]
pub(super) struct Version2 {
    pub conv_size: usize,
    pub conv_group: usize,
    pub selector_rank: usize,
    pub selector_candidates: usize,
}

pub(super) fn read_z_lab(model: &Program, config: Config) -> Result<DflashConfig, Error> {
    let own: Option<Value> = config.get("dflash_config")?;
    let mut config = config
        .with_overrides(own.unwrap_or_default())
        .with_defaults(json!({ "block_size": 16, "head_dim": 128 }));
    if config
        .get::<f64>("final_logit_softcapping")?
        .is_some_and(|cap| cap <= 0.0)
    {
        config = config.with_overrides(json!({ "final_logit_softcapping": null }));
    }
    let model_layers = model.num_layers();
    if let Some(layers) = config.get("num_target_layers")? {
        expect_same("a number of layers", layers, model_layers)?;
    }
    let tapped: Vec<usize> = match config.get("target_layer_ids")? {
        Some(layers) => layers,
        None => default_taps(config.num_layers()?, model_layers),
    };
    let taps = tapped
        .into_iter()
        .map(|layer| layer.saturating_add(1))
        .collect();
    let is_causal = config.get("is_causal")?.or(config.get("causal")?);
    let architectures: Vec<String> = config.get("architectures")?.unwrap_or_default();
    let is_version_2 = match architectures.first().map(String::as_str) {
        None | Some("DFlashDraftModel") => false,
        Some("DFlash2DraftModel") => true,
        Some(other) => {
            return Err(refusal(
                "architectures",
                format!("{other:?} is not implemented"),
            ));
        }
    };
    read(model, config, taps, is_version_2, |slides| {
        is_causal.unwrap_or(slides)
    })
}

pub(super) fn read_speculators(model: &Program, outer: &Config) -> Result<DflashConfig, Error> {
    let is_version_2 = match &*outer.require::<String>("speculators_model_type")? {
        "dflash" => false,
        "dflash2" => true,
        other => {
            return Err(refusal(
                "speculators_model_type",
                format!("{other:?} is not implemented, only dflash and dflash2"),
            ));
        }
    };
    let config = outer
        .clone()
        .with_overrides(outer.require("transformer_layer_config")?)
        .with_defaults(json!({ "block_size": 8 }));
    if let Some(width) = config.get("target_hidden_size")? {
        expect_same("a hidden size", width, model.hidden_size())?;
    }
    let taps = config.require("aux_hidden_state_layer_ids")?;
    let slides_causally = !config
        .get("sliding_window_non_causal")?
        .unwrap_or(is_version_2);
    let draft_vocab_size = config.size("draft_vocab_size", Some(32_000), 1)?;
    if draft_vocab_size > model.vocab_size {
        let cause = format!(
            "{draft_vocab_size} is more than the model's {}",
            model.vocab_size
        );
        return Err(refusal("draft_vocab_size", cause));
    }
    Ok(DflashConfig {
        draft_vocab_size: (draft_vocab_size != model.vocab_size).then_some(draft_vocab_size),
        ..read(model, config, taps, is_version_2, |slides| {
            slides && slides_causally
        })?
    })
}

/// The layers that z-lab's code taps unless it is told which.
fn default_taps(draft_layers: usize, model_layers: usize) -> Vec<usize> {
    if draft_layers == 1 {
        return vec![model_layers / 2];
    }
    let spacing =
        |index: usize| index as f64 * (model_layers as f64 - 4.0) / (draft_layers - 1) as f64;
    (0..draft_layers)
        .map(|index| (1.0 + spacing(index)).round_ties_even() as usize)
        .collect()
}

/// What both formats share. `is_causal` is asked for layers that slide, and for those that do not.
fn read(
    model: &Program,
    config: Config,
    taps: Vec<usize>,
    is_version_2: bool,
    is_causal: impl Fn(bool) -> bool,
) -> Result<DflashConfig, Error> {
    let config = config.with_overrides(json!({ "is_causal": null }));
    let mut decoder = DecoderConfig::read(&config, "hidden_act")?;
    decoder.logit_scale = config.positive("output_multiplier", Some(1.0))? as f32;
    expect_same("a hidden size", decoder.hidden_size, model.hidden_size())?;
    expect_same("a vocabulary", decoder.vocab_size, model.vocab_size)?;
    if !(1..=MAX_TAPS).contains(&taps.len()) {
        return Err(refusal(
            "the list of layers to read",
            format!("it must have 1 to {MAX_TAPS}"),
        ));
    } else if let Some(tap) = taps.iter().find(|&&tap| tap > model.num_layers()) {
        return Err(wrong_pairing(format!(
            "it reads the state after {tap} layers and the model has {}",
            model.num_layers()
        )));
    }
    let mask_token: u32 = config.require("mask_token_id")?;
    if mask_token as usize >= model.vocab_size {
        return Err(refusal("mask_token_id", "it is not below vocab_size"));
    }
    let method = DraftMethod::Block {
        mask_token,
        drafts_from_anchor: config.is_set("sample_from_anchor")?,
    };
    let max_tokens = (config.size("block_size", None, 1)? - method.first_row()).min(STATE_RING - 1);
    if max_tokens == 0 {
        return Err(refusal("block_size", "a block of 1 drafts nothing"));
    }

    let attention = AttentionConfig {
        has_qk_norm: true,
        ..AttentionConfig::read(&config)?
    };
    let windows = config.windows(decoder.num_layers, |_| false)?;
    if windows.iter().any(|window| {
        window
            .sliding()
            .is_some_and(|window| window.recent <= max_tokens)
    }) {
        return Err(refusal("sliding_window", "it is shorter than a block"));
    }
    let layer = |window| AttentionConfig {
        window,
        sees_block: !is_causal(window != AttentionWindow::Full),
        ..attention.clone()
    };
    Ok(DflashConfig {
        decoder,
        layers: windows.into_iter().map(layer).collect(),
        intermediate_size: config.intermediate_size()?,
        taps,
        method,
        max_tokens,
        embedding_scale: config.positive("input_embedding_scale", Some(1.0))? as f32,
        draft_vocab_size: None,
        version_2: is_version_2
            .then(|| read_version_2(config, decoder.hidden_size))
            .transpose()?,
    })
}

fn read_version_2(config: Config, hidden_size: usize) -> Result<Version2, Error> {
    let config = config.with_defaults(json!({ "conv_kernel_size": 2, "selector_top_k": 16 }));
    let conv_group = config.size("conv_group_size", Some(16), 1)?;
    if !hidden_size.is_multiple_of(conv_group) {
        return Err(refusal("conv_group_size", "it does not divide hidden_size"));
    }
    Ok(Version2 {
        conv_size: config.count("conv_kernel_size", MAX_CONV_SIZE)?,
        conv_group,
        selector_rank: config.size("selector_rank", Some(256), WIDTH_MULTIPLE)?,
        selector_candidates: config.count("selector_top_k", MAX_TOP_LOGPROBS)?,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_default_taps_are_those_of_published_drafters() {
        assert_eq!(super::default_taps(5, 36), [1, 9, 17, 25, 33]);
        assert_eq!(super::default_taps(5, 32), [1, 8, 15, 22, 29]);
        assert_eq!(super::default_taps(1, 30), [15]);
    }
}
