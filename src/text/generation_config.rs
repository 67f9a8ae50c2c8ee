//! The sampling settings that a model's authors recommend in its `generation_config.json`.

use serde_json::{Map, Value};

use crate::Sampling;

pub(crate) struct GenerationConfig(Vec<(Setter, f32)>);

type Setter = fn(Sampling, f32) -> Sampling;

const SETTINGS: [(&str, Setter); 5] = [
    ("temperature", Sampling::temperature),
    ("top_k", |sampling, count| sampling.top_k(count as u32)),
    ("top_p", Sampling::top_p),
    ("min_p", Sampling::min_p),
    ("repetition_penalty", Sampling::repetition_penalty),
];

impl GenerationConfig {
    /// A value that is out of range is logged and left out, as it should not keep the model from loading.
    pub fn new(file: &Map<String, Value>) -> Self {
        let mut settings: Vec<(Setter, f32)> = Vec::new();
        let samples = file.get("do_sample").and_then(Value::as_bool);
        if samples == Some(true) {
            settings.push((Sampling::temperature, 1.0));
        }
        for (key, set) in SETTINGS {
            let Some(value) = file.get(key).filter(|value| !value.is_null()) else {
                continue;
            };
            let is_valid = |number: &f32| set(Sampling::greedy(), *number).check().is_ok();
            match value.as_f64().map(|number| number as f32).filter(is_valid) {
                Some(number) => settings.push((set, number)),
                None => tracing::warn!(
                    "the model's recommended {key} is not a number in range, and is ignored"
                ),
            }
        }
        if samples == Some(false) {
            settings.push((Sampling::temperature, 0.0));
        }
        Self(settings)
    }

    pub fn apply_to(&self, sampling: Sampling) -> Sampling {
        self.0
            .iter()
            .fold(sampling, |sampling, &(set, value)| set(sampling, value))
    }
}
