//! Reads a config's rotary position embedding (RoPE), with each kind of scaling.

use std::f32::consts::TAU;

use super::config::{Config, MAX_SIZE, layer_type, refusal};
use crate::Error;
use crate::model::{AttentionWindow, Rope};

impl Config {
    /// `rope_parameters`, or the older `rope_scaling`. Where each type of layer has its own, `window` says which to read.
    pub fn rope_parameters(&self, window: Option<AttentionWindow>) -> Result<Self, Error> {
        let mut parameters = self.section("rope_parameters")?;
        if let Some(all) = &parameters {
            let has_layer_type = |key: &&str| all.has(key);
            if let Some(window) = window {
                parameters = Some(Self::new(
                    all.require(layer_type(window != AttentionWindow::Full))?,
                ));
            } else if let Some(key) = [true, false]
                .map(layer_type)
                .into_iter()
                .find(has_layer_type)
            {
                return Err(refusal(
                    "rope_parameters",
                    format!("{key} is not implemented for this model_type"),
                ));
            }
        }
        let parameters = self.section("rope_scaling")?.or(parameters);
        Ok(parameters.unwrap_or_else(|| Self::new(Default::default())))
    }

    fn rope_type(&self) -> Result<String, Error> {
        let kind = self.get("rope_type")?.or(self.get("type")?);
        Ok(kind.unwrap_or_else(|| "default".into()))
    }

    /// The RoPE of heads of this size. `window` is as for [`rope_parameters`](Self::rope_parameters).
    pub fn rope(&self, head_dim: usize, window: Option<AttentionWindow>) -> Result<Rope, Error> {
        let parameters = self.rope_parameters(window)?;
        let inherited =
            |key, default| parameters.positive(key, Some(self.positive(key, Some(default))?));
        let theta = inherited("rope_theta", 10_000.0)?;
        let rotary_share = inherited("partial_rotary_factor", 1.0)?;
        let rotary_dim = (rotary_share * head_dim as f64) as usize;
        let kind = parameters.rope_type()?;
        if !(1..=head_dim).contains(&rotary_dim)
            || kind != "proportional" && !rotary_dim.is_multiple_of(2)
        {
            let cause =
                format!("it gives {rotary_dim}, which is no even part of a head of {head_dim}");
            return Err(refusal("partial_rotary_factor", cause));
        }
        let mut rope = Rope::partial(head_dim, rotary_dim, theta);
        match kind.as_str() {
            "default" => {}
            "linear" => slow_down(&mut rope, parameters.positive("factor", None)?),
            // The frequencies are those of a whole head, of which only the first pairs turn.
            "proportional" => {
                rope = Rope::new(head_dim, theta);
                rope.frequencies[rotary_dim / 2..].fill(0.0);
                slow_down(&mut rope, parameters.positive("factor", Some(1.0))?);
            }
            "llama3" => scale_as_llama3(&mut rope, &parameters)?,
            "yarn" => scale_as_yarn(
                &mut rope,
                &parameters,
                Yarn::read(self, &parameters)?,
                theta,
            )?,
            other => {
                let cause = format!(
                    "{other:?} is not implemented, only default, linear, llama3, proportional and yarn"
                );
                return Err(refusal("rope_type", cause));
            }
        }
        // Only the config that is made of a GGUF file has this key.
        let divisors: Option<Vec<f32>> = parameters.get("frequency_divisors")?;
        for (frequency, divisor) in rope
            .frequencies
            .iter_mut()
            .zip(divisors.unwrap_or_default())
        {
            *frequency /= divisor;
        }
        Ok(rope)
    }

    /// The longest history. Qwen's users switch YaRN on without raising `max_position_embeddings`.
    pub fn max_context(&self) -> Result<usize, Error> {
        let stated = self.size("max_position_embeddings", Some(2048), 1)?;
        let Some(parameters) = self
            .section("rope_scaling")?
            .or(self.section("rope_parameters")?)
        else {
            return Ok(stated);
        };
        if parameters.rope_type()? != "yarn" {
            return Ok(stated);
        }
        let yarn = Yarn::read(self, &parameters)?;
        Ok(((yarn.original_context * yarn.factor) as usize).clamp(stated, MAX_SIZE))
    }
}

fn slow_down(rope: &mut Rope, factor: f64) {
    for frequency in &mut rope.frequencies {
        *frequency /= factor as f32;
    }
}

/// Pairs that turn often within the original context keep their speed, pairs that turn seldom slow down by
/// the factor, and those between are blended.
fn scale_as_llama3(rope: &mut Rope, parameters: &Config) -> Result<(), Error> {
    let number = |key| parameters.positive(key, None).map(|value| value as f32);
    let factor = number("factor")?;
    let context = number("original_max_position_embeddings")?;
    let low = number("low_freq_factor")?;
    let high = number("high_freq_factor")?;
    if high < low {
        return Err(refusal("high_freq_factor", "it is below low_freq_factor"));
    }
    for frequency in &mut rope.frequencies {
        let rotations = context * *frequency / TAU;
        let kept = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
        *frequency *= kept + (1.0 - kept) / factor;
    }
    Ok(())
}

/// The context that a model was first trained for, and how many times as long YaRN makes it.
#[derive(Clone, Copy)]
struct Yarn {
    original_context: f64,
    factor: f64,
}

impl Yarn {
    fn read(config: &Config, parameters: &Config) -> Result<Self, Error> {
        let context = config.size("max_position_embeddings", Some(2048), 1)? as f64;
        let original_context =
            parameters.positive("original_max_position_embeddings", Some(context))?;
        Ok(Self {
            original_context,
            factor: parameters.positive("factor", Some(context / original_context))?,
        })
    }

    /// How much sharper attention must be to make up for the longer context.
    fn magnitude(self, mscale: f64) -> f64 {
        1.0 + 0.1 * mscale * self.factor.ln().max(0.0)
    }
}

/// The same blend as Llama 3's, but linear in the pair's index, and with a factor on queries and keys.
fn scale_as_yarn(
    rope: &mut Rope,
    parameters: &Config,
    yarn: Yarn,
    theta: f64,
) -> Result<(), Error> {
    // The ends of the blend are logarithms to the base theta.
    if theta <= 1.0 {
        return Err(refusal("rope_theta", "YaRN needs it to be above 1"));
    }
    let nonzero = |key| Ok::<_, Error>(parameters.get::<f64>(key)?.filter(|value| *value != 0.0));
    let rotary_dim = rope.rotary_dim as f64;
    let pair_that_turns = |rotations: f64| {
        rotary_dim / 2.0 * (yarn.original_context / (rotations * std::f64::consts::TAU)).log(theta)
    };
    let rotations = |key, default| match nonzero(key)? {
        Some(_) => parameters.positive(key, None),
        None => Ok(default),
    };
    let mut last_kept = pair_that_turns(rotations("beta_fast", 32.0)?);
    let mut first_slowed = pair_that_turns(rotations("beta_slow", 1.0)?);
    if parameters.get("truncate")? != Some(false) {
        last_kept = last_kept.floor();
        first_slowed = first_slowed.ceil();
    }
    let last_kept = last_kept.max(0.0);
    let ramp_len = (first_slowed.min(rotary_dim - 1.0) - last_kept).max(0.001);
    for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
        let slowed = ((pair as f64 - last_kept) / ramp_len).clamp(0.0, 1.0);
        *frequency *= (1.0 - slowed + slowed / yarn.factor) as f32;
    }

    let derived = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(mscale), Some(all_dims)) => yarn.magnitude(mscale) / yarn.magnitude(all_dims),
        _ => yarn.magnitude(1.0),
    };
    let magnitude = parameters.positive("attention_factor", Some(derived))?;
    if magnitude != 1.0 && rope.rotary_dim != 2 * rope.frequencies.len() {
        return Err(refusal(
            "partial_rotary_factor",
            "it is not implemented together with YaRN's attention factor",
        ));
    }
    rope.score_scale = (magnitude * magnitude) as f32;
    Ok(())
}
