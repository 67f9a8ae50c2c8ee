//! Llama 2 and 3, and SmolLM2. Mistral, SmolLM3 and Qwen's dense models have the same forward pass.

use super::attention::AttentionConfig;
use super::config::Config;
use super::decoder::{Decoder, DecoderConfig};
use crate::Error;
use crate::model::{AttentionWindow, Program};

pub(crate) struct LlamaConfig {
    pub decoder: DecoderConfig,
    pub layers: Vec<LlamaLayerConfig>,
}

#[derive(Clone)]
pub(crate) struct LlamaLayerConfig {
    pub attention: AttentionConfig,
    pub intermediate_size: usize,
}

pub(crate) fn forward(config: &LlamaConfig) -> Result<Program, Error> {
    let mut model = Decoder::new(config.decoder);
    let mut x = model.embed_tokens(1.0);
    for (index, config) in config.layers.iter().enumerate() {
        let mut layer = model.layer(index);
        let h = layer.rms_norm("input_layernorm", x);
        let h = layer.self_attention(&config.attention, h);
        x = layer.add(x, h);

        let h = layer.rms_norm("post_attention_layernorm", x);
        let h = layer.mlp(config.intermediate_size, h);
        x = layer.add(x, h);
    }
    model.lm_head(x)
}

pub(super) fn llama(config: Config) -> Result<Program, Error> {
    let windows = vec![AttentionWindow::Full; config.num_layers()?];
    forward(&LlamaConfig::read(
        &config,
        &AttentionConfig::read(&config)?,
        windows,
    )?)
}

impl LlamaConfig {
    /// Reads what Llama's relatives share. Each layer gets `attention`, with a window of its own.
    pub(super) fn read(
        config: &Config,
        attention: &AttentionConfig,
        windows: Vec<AttentionWindow>,
    ) -> Result<Self, Error> {
        config.expect("rope_interleaved", false)?;
        let intermediate_size = config.intermediate_size()?;
        let layers = windows.into_iter().map(|window| LlamaLayerConfig {
            attention: AttentionConfig {
                window,
                ..attention.clone()
            },
            intermediate_size,
        });
        Ok(Self {
            decoder: DecoderConfig::read(config, "hidden_act")?,
            layers: layers.collect(),
        })
    }
}
