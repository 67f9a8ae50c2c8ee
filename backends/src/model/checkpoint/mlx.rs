//! How mlx-lm renames experts.

use crate::model::{Matrix, MatrixPart, Program};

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
