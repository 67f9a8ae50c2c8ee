//! Drafters that read a model's hidden states. Each turns its `config.json` and the model's program into one program.

mod assistant;
mod dflash;
mod dflash_config;
pub(super) mod mtp;

use super::Config;
use super::decoder::Scope;
use crate::Error;
use crate::model::{MatrixId, Op, Program, ValueId};

type Attach = fn(&Program, Config) -> Result<Program, Error>;

fn recognize(config: &Config) -> Result<Option<Attach>, Error> {
    let model_type: Option<String> = config.get("model_type")?;
    let architectures: Vec<String> = config
        .get("architectures")
        .ok()
        .flatten()
        .unwrap_or_default();
    Ok(if config.has("speculators_model_type") {
        Some(|model, config| {
            dflash::attach(model, &dflash_config::read_speculators(model, &config)?)
        })
    } else if architectures.iter().any(|name| name.starts_with("DFlash"))
        || config.has("dflash_config")
    {
        Some(|model, config| dflash::attach(model, &dflash_config::read_z_lab(model, config)?))
    } else if matches!(
        model_type.as_deref(),
        Some("gemma4_assistant" | "gemma4_unified_assistant")
    ) {
        Some(assistant::attach)
    } else {
        None
    })
}

pub(crate) fn is_drafter(config: &Config) -> Result<bool, Error> {
    Ok(recognize(config)?.is_some())
}

/// The program of `model` with the drafter that `config` describes.
pub(crate) fn attach(model: &Program, config: Config) -> Result<Program, Error> {
    recognize(&config)?.expect("it is a drafter's config")(model, config).map_err(|failure| {
        match failure {
            Error::Unsupported(cause) => {
                Error::Unsupported(format!("the drafter does not suit it: {cause}"))
            }
            other => other,
        }
    })
}

fn wrong_pairing(evidence: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!(
        "it was made for another model, as {evidence}; use a drafter for this one"
    ))
}

/// Fails unless a size that the drafter's config gives is the model's.
fn expect_same(what: &str, of_drafter: usize, of_model: usize) -> Result<(), Error> {
    match of_drafter == of_model {
        true => Ok(()),
        false => Err(wrong_pairing(format!(
            "it expects {what} of {of_drafter} and the model has {of_model}"
        ))),
    }
}

impl Scope<'_> {
    /// Rows of zeros, as wide as the model's. A linear's result is added to them where a norm or another linear must read it.
    fn zeros(&mut self, model: &Program) -> ValueId {
        self.program.push(Op::Embedding {
            table: model.embedding().0,
            scale: 0.0,
        })
    }

    /// `sum + input × weightᵀ`
    fn add_product(&mut self, sum: ValueId, input: ValueId, weight: MatrixId) -> ValueId {
        let product = self.program.push(Op::Linear { input, weight });
        self.add(sum, product)
    }
}
