//! The other forms in which transformers and mlx-lm store some tensors.

use crate::model::{CONV_TAPS, Matrix, MatrixPart, Program};

/// mlx-lm keeps all experts' gate projections in one tensor, and likewise their up and down projections.
fn stacked_by_mlx(matrix: &Matrix, experts: usize, projections: &[&str]) -> Option<MatrixPart> {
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

/// Some of transformers' checkpoints have one tensor for all experts' gates and ups, and one for their downs.
fn stacked_by_transformers(
    matrix: &Matrix,
    experts: usize,
    projections: &[&str],
) -> Option<MatrixPart> {
    let (module, _) = matrix.parts[0].names[0].split_once(".experts.0.")?;
    let rows = matrix.rows() / experts;
    let part = MatrixPart::new(
        [format!("{module}.experts.{}_proj", projections.join("_"))],
        [experts, rows],
    );
    Some(if projections.len() == 2 {
        part.paired(rows)
    } else {
        part
    })
}

impl Program {
    /// mlx-lm turns the weights of a convolution over. Where it has done so, it has also added the 1 to the norms' gains.
    pub(in crate::model) fn follow_mlx_conversion(
        &mut self,
        last_extent: impl Fn(&str) -> Option<usize>,
    ) {
        let mut is_converted = false;
        for part in self.vectors.iter_mut().flatten() {
            if part.name.ends_with(".conv1d.weight") && last_extent(&part.name) == Some(1) {
                part.leading = vec![part.len / CONV_TAPS, CONV_TAPS];
                is_converted = true;
            }
        }
        for part in self.vectors.iter_mut().flatten().filter(|_| is_converted) {
            part.offset = 0.0;
        }
    }

    /// Takes the experts from stacked tensors, if the checkpoint `has` those.
    pub(in crate::model) fn find_stacked_experts(&mut self, has: impl Fn(&str) -> bool) {
        for moe in &self.moes {
            let count = moe.routing.num_experts;
            for (id, projections) in [(moe.gate_up, &["gate", "up"][..]), (moe.down, &["down"])] {
                let matrix = &mut self.matrices[id.0];
                let forms = [stacked_by_mlx, stacked_by_transformers]
                    .map(|form| form(matrix, count, projections));
                if let Some(rows) = forms.into_iter().flatten().find(|rows| has(&rows.names[0])) {
                    matrix.parts = vec![rows];
                }
            }
        }
    }
}
