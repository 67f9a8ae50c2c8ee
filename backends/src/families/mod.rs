//! Model families. Each turns its `config.json` into a [`Program`] and knows nothing of devices.

pub(crate) mod attention;
mod config;
pub(crate) mod decoder;
mod delta_net;
pub(crate) mod drafters;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
pub(crate) mod llama;
mod mistral;
mod phi3;
mod qwen;
mod qwen3_5;
mod rope;
mod smollm3;

use std::path::Path;

use crate::model::{Program, Quantization, refuse_format};
use crate::{Error, read_json};
#[cfg(feature = "vision")]
pub(crate) use config::refusal;
pub(crate) use config::{Config, layer_type};

type Family = fn(Config) -> Result<Program, Error>;

const FAMILIES: &[(&str, Family)] = &[
    ("llama", llama::llama),
    ("idefics3", |config| {
        let text = config.text_model()?;
        text.expect("model_type", "llama".to_owned())?;
        llama::llama(text)
    }),
    ("mistral", mistral::mistral),
    ("ministral", mistral::mistral),
    ("ministral3", mistral::ministral3),
    ("mistral3", mistral::mistral3),
    ("granite", granite::dense),
    ("granitemoe", granite::moe),
    ("granitemoehybrid", granite::hybrid),
    ("smollm3", smollm3::program),
    ("phi3", phi3::program),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen3_5", qwen3_5::dense),
    ("qwen3_5_text", qwen3_5::dense),
    ("qwen3_5_moe", qwen3_5::moe),
    ("qwen3_5_moe_text", qwen3_5::moe),
    ("gpt_oss", gpt_oss::program),
    ("gemma3_text", gemma3::program),
    ("gemma3", |config| gemma3::program(config.text_model()?)),
    ("gemma4_text", gemma4::program),
    ("gemma4", |config| gemma4::program(config.text_model()?)),
    ("gemma4_unified_text", gemma4::unified),
    ("gemma4_unified", |config| {
        gemma4::unified(config.text_model()?)
    }),
];

pub(crate) fn read_config(folder: &Path) -> Result<Config, Error> {
    read_json(&folder.join("config.json")).map(Config::new)
}

/// Whether to add the drafter that is in the model's own checkpoint: its layer for multi-token prediction (MTP).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mtp {
    Unused,
    Drafts,
}

/// Tells a family to do so. It is no key of any real config.
const MTP_KEY: &str = "drafts_with_mtp";

pub(crate) fn lacks_mtp() -> Error {
    Error::Unsupported("it has no layer for multi-token prediction, which only Qwen3.5 and later have, and some of their conversions leave out; give --speculate another drafter, or use the original checkpoint".into())
}

pub(crate) fn program_with(config: Config, mtp: Mtp) -> Result<Program, Error> {
    let program =
        program(config.with_overrides(serde_json::json!({ MTP_KEY: mtp == Mtp::Drafts })))?;
    match (mtp, program.drafter) {
        (Mtp::Drafts, None) => Err(lacks_mtp()),
        _ => Ok(program),
    }
}

pub(crate) fn program(config: Config) -> Result<Program, Error> {
    if drafters::is_drafter(&config)? {
        return Err(Error::Unsupported("it is a drafter, which cannot run alone; give it to --speculate, with the model that it was made for".into()));
    }
    // The type comes first, as advice about its quantisation would not help with an unknown one.
    let model_type: String = config.require("model_type")?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        return Err(Error::Unsupported(format!(
            "the model_type {model_type:?} is not implemented; use a model of one of these: {}",
            Vec::from_iter(FAMILIES.iter().map(|(name, _)| *name)).join(", ")
        )));
    };
    if quantization(&config)?.is_mxfp4 && model_type != "gpt_oss" {
        return Err(refuse_format("MXFP4"));
    }
    family(config)
}

/// The first key is mlx-lm's. It may have kept the second from the checkpoint that it converted.
pub(crate) fn quantization(config: &Config) -> Result<Quantization, Error> {
    let key = if config.has("quantization") {
        "quantization"
    } else {
        "quantization_config"
    };
    Quantization::read(key, &config.get(key)?.unwrap_or_default())
}
