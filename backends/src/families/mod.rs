//! Model families. Each turns its `config.json` into a [`Program`] and knows nothing of devices.

mod config;
pub(crate) mod llama;

use std::path::Path;

use crate::{Error, Program, read_json};
pub(crate) use config::Config;

/// The program for the model in `folder`.
pub(crate) fn read_program(folder: &Path) -> Result<Program, Error> {
    program(&Config::new(read_json(&folder.join("config.json"))?))
}

pub(crate) fn program(config: &Config) -> Result<Program, Error> {
    if config
        .get::<serde_json::Value>("quantization_config")?
        .is_some()
    {
        return Err(Error::Unsupported(
            "config.json has a quantization_config; use a checkpoint in bf16, f16 or f32".into(),
        ));
    }
    match config.require::<String>("model_type")?.as_str() {
        "llama" => llama::program(config),
        other => Err(Error::Unsupported(format!(
            "the model_type {other:?} is not implemented; use a model of type \"llama\""
        ))),
    }
}
