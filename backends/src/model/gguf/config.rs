//! Turns a GGUF file's metadata into the `config.json` that transformers would have for the model.

use serde_json::{Map, Value, json};

use super::Gguf;
use crate::Error;
use crate::families::{Config, layer_type};

/// Each architecture that is read, and the `model_type` that it usually is.
const ARCHITECTURES: [(&str, &str); 14] = [
    ("llama", "llama"),
    ("mistral3", "ministral3"),
    ("granite", "granite"),
    ("granitemoe", "granitemoe"),
    ("smollm3", "smollm3"),
    ("phi3", "phi3"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("gpt-oss", "gpt_oss"),
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
];

/// Keys of the config, and the keys under the architecture's name that have their values.
const COPIED_KEYS: [(&str, &str); 27] = [
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("num_attention_heads", "attention.head_count"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("sliding_window", "attention.sliding_window"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("num_experts", "expert_count"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("top_k_experts", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    (
        "shared_intermediate_size",
        "expert_shared_feed_forward_length",
    ),
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
    ("num_kv_shared_layers", "attention.shared_kv_layers"),
    (
        "hidden_size_per_layer_input",
        "embedding_length_per_layer_input",
    ),
    ("rope_local_base_freq", "rope.freq_base_swa"),
    (
        "shared_expert_intermediate_size",
        "expert_shared_feed_forward_length",
    ),
    ("full_attention_interval", "full_attention_interval"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
];

/// Every file has these, except that old ones leave out the last, and some with experts the size of an MLP.
const SIZE_KEYS: [&str; 6] = [
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.key_length",
];

const ROPE_KEYS: [(&str, &str); 9] = [
    ("rope_theta", "rope.freq_base"),
    ("rope_type", "rope.scaling.type"),
    ("factor", "rope.scaling.factor"),
    (
        "original_max_position_embeddings",
        "rope.scaling.original_context_length",
    ),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("truncate", "rope.scaling.yarn_truncate"),
    ("attention_factor", "rope.scaling.yarn_attn_factor"),
    ("llama_4_scaling_beta", "attention.temperature_scale"),
];

/// Holds a divisor for each of RoPE's frequencies, which is how the format spells Llama 3's scaling and Gemma 4's.
pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// Gemma 3 27B, which has this many layers, scales its queries by another size than its heads'.
const GEMMA3_27B_LAYERS: u64 = 62;

/// The architecture's name and its usual `model_type`.
pub(super) fn architecture(
    metadata: &Map<String, Value>,
) -> Result<(&'static str, &'static str), Error> {
    let stated = metadata.get("general.architecture").and_then(Value::as_str);
    let stated = stated.ok_or_else(|| {
        Error::Unsupported(
            "the GGUF file has no general.architecture; use a file that holds a model".into(),
        )
    })?;
    let known = ARCHITECTURES.into_iter().find(|(name, _)| *name == stated);
    known.ok_or_else(|| {
        Error::Unsupported(format!(
            "the GGUF architecture \"{:.60}\" is not implemented; use a model of one of these: {}",
            stated.escape_debug().to_string(),
            ARCHITECTURES.map(|(name, _)| name).join(", ")
        ))
    })
}

/// Rewords a family's refusal of a config, so that it names the key that the GGUF file has.
pub(super) fn with_gguf_key(refusal: &str) -> String {
    let Some((key, cause)) = refusal.split_once(" in config.json") else {
        return refusal.into();
    };
    match COPIED_KEYS
        .iter()
        .chain(&ROPE_KEYS)
        .find(|(own, _)| *own == key)
    {
        Some((_, stored)) => format!("{stored} in the GGUF file{cause}"),
        None => format!("the {key} that the GGUF file's metadata gives{cause}"),
    }
}

/// The metadata under an architecture's name.
struct Settings<'a> {
    gguf: &'a Gguf,
    architecture: &'static str,
}

impl Settings<'_> {
    fn get(&self, key: &str) -> &Value {
        let key = format!("{}.{key}", self.architecture);
        self.gguf.metadata.get(&key).unwrap_or(&Value::Null)
    }

    /// A setting that may have a value for each layer.
    fn of_layer(&self, key: &str, layer: usize) -> &Value {
        match self.get(key) {
            list @ Value::Array(_) => &list[layer],
            one => one,
        }
    }

    /// Zero and "none" are how the format says that there is no such thing.
    fn copy(&self, keys: &[(&str, &str)]) -> Value {
        let values = keys
            .iter()
            .map(|(to, from)| (to.to_string(), self.get(from)));
        let present = values.filter(|(_, value)| {
            !value.is_null() && !value.is_array() && **value != 0 && **value != "none"
        });
        Value::from_iter(present.map(|(key, value)| (key, value.clone())))
    }

    fn number(&self, key: &str) -> f64 {
        self.get(key).as_f64().unwrap_or(0.0)
    }

    /// The RoPE of the full layers.
    fn rope(&self, head_dim: f64) -> Result<Value, Error> {
        let mut rope = self.copy(&ROPE_KEYS);
        let rotary_dim = self.number("rope.dimension_count");
        if rotary_dim > 0.0 && rotary_dim != head_dim {
            // The half keeps rounding from losing a dimension.
            rope["partial_rotary_factor"] = json!((rotary_dim + 0.5) / head_dim);
        }
        if let mscale @ Value::Number(_) = self.get("rope.scaling.yarn_log_multiplier") {
            rope["mscale"] = json!(1);
            rope["mscale_all_dim"] = mscale.clone();
        }
        if self.gguf.has("rope_factors_long.weight") {
            rope["long_factor"] = json!([]);
        }
        if self.gguf.has(ROPE_DIVISORS) {
            let mut divisors =
                vec![0.0; (rotary_dim.max(head_dim) as usize / 2).min(crate::model::MAX_HEAD_DIM)];
            self.gguf
                .tensor(ROPE_DIVISORS, &[divisors.len()])?
                .read(0, &mut divisors, |value| value);
            rope["frequency_divisors"] = json!(divisors);
        }
        Ok(rope)
    }

    /// For each layer whether it slides, if the file lists that.
    fn sliding_layers(&self) -> Option<Vec<bool>> {
        let pattern = self.get("attention.sliding_window_pattern").as_array()?;
        Some(pattern.iter().map(|slides| *slides == true).collect())
    }

    fn qwen35(&self, config: &mut Value) {
        let layers = self.gguf.own_layers();
        config["num_hidden_layers"] = json!(layers);
        config["linear_value_head_dim"] =
            json!((self.number("ssm.inner_size") / self.number("ssm.time_step_rank")) as u64);
        if let Some(recurrent) = self.get("attention.recurrent_layers").as_array() {
            let layer_type = |is_recurrent: &Value| {
                if *is_recurrent == true {
                    "linear_attention"
                } else {
                    "full_attention"
                }
            };
            config["layer_types"] = Value::from_iter(
                recurrent
                    .iter()
                    .take(layers.min(usize::from(u16::MAX)))
                    .map(layer_type),
            );
        }
        // The family then keeps apart the projections that quantisers treat differently.
        config["quantization"] = json!({ "bits": 8 });
    }

    fn gemma3(&self, config: &mut Value, head_dim: f64) {
        config["query_pre_attn_scalar"] = match *self.get("block_count") == GEMMA3_27B_LAYERS {
            true => json!(self.number("embedding_length") / self.number("attention.head_count")),
            false => json!(head_dim),
        };
        if config["sliding_window"].is_null() {
            config["sliding_window_pattern"] = json!(1);
        } else if let period @ Value::Number(_) = self.get("attention.sliding_window_pattern") {
            config["sliding_window_pattern"] = period.clone();
        }
        let local_theta = config["rope_local_base_freq"].take();
        add_sliding_rope(config, local_theta);
    }

    fn gemma4(&self, config: &mut Value) {
        let slides = self.sliding_layers().unwrap_or_default();
        let [sliding, full] = [true, false].map(|kind| {
            slides
                .iter()
                .position(|slides| *slides == kind)
                .unwrap_or(0)
        });
        let last_layer = slides.len().saturating_sub(1);
        config["head_dim"] = self.get("attention.key_length_swa").clone();
        let full_layers = (0..)
            .zip(slides.iter().take(usize::from(u16::MAX)))
            .filter(|(_, slides)| !**slides);
        let full_heads = json!({
            "head_dim": self.get("attention.key_length").as_u64(),
            "num_key_value_heads": self.of_layer("attention.head_count_kv", full).as_u64(),
        });
        config["per_layer_config"] = Value::from_iter(
            full_layers.map(|(layer, _): (usize, _)| (layer.to_string(), full_heads.clone())),
        );
        config["num_key_value_heads"] = self.of_layer("attention.head_count_kv", sliding).clone();
        config["attention_k_eq_v"] = json!(!self.gguf.has(&format!("blk.{full}.attn_v.weight")));
        config["use_double_wide_mlp"] =
            json!(*self.of_layer("feed_forward_length", last_layer) != config["intermediate_size"]);
        config["enable_moe_block"] = json!(self.gguf.has("blk.0.ffn_gate_inp.weight"));
        config["hidden_size_per_layer_input"] =
            json!(self.number("embedding_length_per_layer_input") as u64);
        config["vocab_size_per_layer_input"] = json!(
            self.gguf
                .entries
                .get("per_layer_token_embd.weight")
                .map(|entry| entry.shape[0])
        );
        let local_theta = config["rope_local_base_freq"].clone();
        add_sliding_rope(config, local_theta);
    }
}

/// Keeps the RoPE of `config` for full attention, and gives the sliding layers a plain one of base `theta`.
fn add_sliding_rope(config: &mut Value, theta: Value) {
    config["rope_parameters"] = json!({
        "full_attention": config["rope_parameters"],
        "sliding_attention": { "rope_theta": theta },
    });
}

impl Gguf {
    fn setting(&self, key: &str) -> u64 {
        let architecture = self.metadata["general.architecture"]
            .as_str()
            .unwrap_or_default();
        self.metadata
            .get(&format!("{architecture}.{key}"))
            .and_then(Value::as_u64)
            .unwrap_or(0)
    }

    /// The model's layers, without those for multi-token prediction that follow them.
    pub(super) fn own_layers(&self) -> usize {
        self.setting("block_count")
            .saturating_sub(self.setting("nextn_predict_layers")) as usize
    }

    pub fn has_mtp_layer(&self) -> bool {
        self.setting("nextn_predict_layers") > 0
    }

    pub(super) fn config(&self) -> Result<Config, Error> {
        let (architecture, model_type) = architecture(&self.metadata)?;
        let settings = Settings {
            gguf: self,
            architecture,
        };
        for key in SIZE_KEYS {
            let size = settings.of_layer(key, 0);
            let is_optional = key == "attention.key_length"
                || (key == "feed_forward_length" && architecture == "qwen35moe");
            if size.as_u64().is_none_or(|size| size == 0) && !(size.is_null() && is_optional) {
                return Err(Error::file(
                    &self.path,
                    format!("its {architecture}.{key} is missing or is no whole number above 0"),
                ));
            }
        }
        let mut config = settings.copy(&COPIED_KEYS);
        let head_dim = config["head_dim"].as_f64();
        let head_dim = head_dim.unwrap_or(
            settings.number("embedding_length") / settings.number("attention.head_count"),
        );
        config["model_type"] = json!(model_type);
        config["head_dim"] = json!(head_dim as u64);
        config["vocab_size"] = json!(self.entry("token_embd.weight")?.shape[0]);
        config["tie_word_embeddings"] = json!(!self.has("output.weight"));
        config["intermediate_size"] = settings.of_layer("feed_forward_length", 0).clone();
        config["num_key_value_heads"] = settings.of_layer("attention.head_count_kv", 0).clone();
        config["rope_parameters"] = settings.rope(head_dim)?;
        // A null keeps a family from assuming a window.
        config["sliding_window"] = config["sliding_window"].take();
        if let Some(slides) = settings.sliding_layers() {
            config["layer_types"] = Value::from_iter(
                slides
                    .into_iter()
                    .take(usize::from(u16::MAX))
                    .map(layer_type),
            );
        }
        match architecture {
            "llama" if !config["sliding_window"].is_null() => {
                config["model_type"] = json!("mistral")
            }
            "mistral3" if config["rope_parameters"]["llama_4_scaling_beta"].is_null() => {
                config["model_type"] = json!("mistral")
            }
            "granitemoe" if self.has("blk.0.ffn_down_shexp.weight") => {
                config["model_type"] = json!("granitemoehybrid");
                config["layer_types"] = json!(["attention"]);
                let has_rope = *settings.get("rope.scaling.finetuned") != false;
                config["position_embedding_type"] = json!(has_rope.then_some("rope"));
            }
            // Older files do not say so, but no gpt-oss rounds the ends of YaRN's ramp.
            "gpt-oss" if config["rope_parameters"]["truncate"].is_null() => {
                config["rope_parameters"]["truncate"] = json!(false)
            }
            "qwen3moe" => config["norm_topk_prob"] = json!(true),
            "smollm3" => {
                let pattern = settings.get("attention.rope_pattern").as_array();
                config["no_rope_layers"] = json!(pattern.map(|layers| Vec::from_iter(
                    layers.iter().map(|has_rope| u8::from(*has_rope == true))
                )));
            }
            "qwen35" | "qwen35moe" => settings.qwen35(&mut config),
            "gemma3" => settings.gemma3(&mut config, head_dim),
            "gemma4" => settings.gemma4(&mut config),
            _ => {}
        }
        Ok(Config::new(Map::new()).with_overrides(config))
    }
}
