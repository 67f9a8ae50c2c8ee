//! Which quantised checkpoints are read, which are refused, and how mlx-lm renames experts.

use serde_json::Value;

use crate::Error;
use crate::model::{Matrix, MatrixPart, Program};

const ADVICE: &str = "use its bf16 original, with --weights int8 or int4 if need be, or an MLX conversion of 4 or 8 bits";

/// The error for a model in a format that is not read.
pub fn refuse_format(format: &str) -> Error {
    Error::Unsupported(format!("its weights are in the {format} format; {ADVICE}"))
}

/// Takes `quantization` or `quantization_config`. Each layer's bits and groups follow from its tensors' shapes.
pub(crate) fn check_quantization(key: &str, settings: &Value) -> Result<(), Error> {
    let layers = settings
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values());
    for settings in [settings].into_iter().chain(layers) {
        let mode = settings["mode"].as_str().filter(|mode| *mode != "affine");
        if let Some(name) = settings["quant_method"]
            .as_str()
            .or(settings["quant_algo"].as_str())
            .or(mode)
        {
            return Err(refuse_format(
                &name.to_uppercase().escape_debug().to_string(),
            ));
        } else if let Some(bits) = settings["bits"]
            .as_u64()
            .filter(|bits| ![4, 8].contains(bits))
        {
            return Err(refuse_format(&format!("{bits}-bit MLX")));
        }
    }
    if !settings.is_null() && !settings["bits"].is_u64() {
        return Err(Error::Unsupported(format!(
            "its `{key}` is of an unknown kind; {ADVICE}"
        )));
    }
    Ok(())
}

/// mlx-lm keeps all experts' gate projections in one tensor, and likewise their up and down projections.
fn stacked(matrix: &Matrix, experts: usize, projections: &[&str]) -> Option<MatrixPart> {
    let (module, rest) = matrix.parts[0].names[0].split_once(".experts.")?;
    let switch = if rest.starts_with("0.") {
        "switch_mlp"
    } else {
        "experts.switch_glu"
    };
    let names = projections
        .iter()
        .map(|name| format!("{module}.{switch}.{name}_proj.weight"));
    Some(MatrixPart::new(
        Vec::from_iter(names),
        [experts, matrix.rows() / experts / projections.len()],
    ))
}

impl Program {
    /// Takes the experts from mlx-lm's tensors, if the checkpoint `has` those.
    pub(in crate::model) fn find_stacked_experts(&mut self, has: impl Fn(&str) -> bool) {
        for moe in &self.moes {
            let count = moe.routing.num_experts;
            for (id, projections) in [(moe.gate_up, &["gate", "up"][..]), (moe.down, &["down"])] {
                let matrix = &mut self.matrices[id.0];
                if let Some(rows) =
                    stacked(matrix, count, projections).filter(|rows| has(&rows.names[0]))
                {
                    matrix.parts = vec![rows];
                }
            }
        }
    }
}
