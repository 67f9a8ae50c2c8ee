//! Collects the weights, layers and operations of a program, which is validated when it is finished.

use super::*;
use crate::model::{Matrix, MatrixPart, VectorPart, WeightFormat};

#[derive(Debug, Clone, Default)]
pub(crate) struct ProgramBuilder {
    pub(super) matrices: Vec<Matrix>,
    pub(super) vectors: Vec<Vec<VectorPart>>,
    pub(super) ropes: Vec<Rope>,
    pub(super) layers: Vec<Layer>,
    pub(super) recurrent_layers: Vec<Recurrent>,
    pub(super) moes: Vec<Moe>,
    pub(super) ops: Vec<Op>,
    pub(super) drafter: Option<Drafter>,
}

impl ProgramBuilder {
    pub fn push(&mut self, op: Op) -> ValueId {
        self.ops.push(op);
        ValueId(self.ops.len() - 1)
    }

    /// A matrix that stacks the rows of `parts`.
    pub fn matrix(&mut self, parts: Vec<MatrixPart>, cols: usize) -> MatrixId {
        self.matrices.push(Matrix {
            cols,
            parts,
            format: WeightFormat::Bf16,
            min_bits: 0,
            next_section: None,
        });
        MatrixId(self.matrices.len() - 1)
    }

    /// Keeps quantisation at load time from giving `matrix` fewer than `bits` bits a weight.
    pub fn require_bits(&mut self, matrix: MatrixId, bits: usize) {
        self.matrices[matrix.0].min_bits = bits;
    }

    /// A vector that joins `parts`.
    pub fn vector(&mut self, parts: impl Into<Vec<VectorPart>>) -> VectorId {
        self.vectors.push(parts.into());
        VectorId(self.vectors.len() - 1)
    }

    /// The index of `rope`. Layers with equal frequencies share one table of angles.
    pub fn rope(&mut self, rope: &Rope) -> usize {
        if let Some(index) = self.ropes.iter().position(|other| other == rope) {
            return index;
        }
        self.ropes.push(rope.clone());
        self.ropes.len() - 1
    }

    pub fn layer(&mut self, layer: Layer) -> LayerId {
        self.layers.push(layer);
        LayerId(self.layers.len() - 1)
    }

    pub fn recurrent_layer(&mut self, layer: Recurrent) -> RecurrentId {
        self.recurrent_layers.push(layer);
        RecurrentId(self.recurrent_layers.len() - 1)
    }

    pub fn attention(&self, layer: LayerId) -> Attention {
        *self.layers[layer.0].attention()
    }

    /// The operations so far.
    pub fn op_count(&self) -> usize {
        self.ops.len()
    }

    /// How many operations the model's own pass has.
    pub(super) fn main_len(&self) -> usize {
        self.drafter
            .map_or(self.ops.len(), |drafter| drafter.first_op)
    }

    /// Makes the operations from `drafter.first_op` on a pass of their own.
    pub fn set_drafter(&mut self, drafter: Drafter) {
        self.drafter = Some(drafter);
    }

    pub fn moe(&mut self, moe: Moe) -> MoeId {
        self.moes.push(moe);
        MoeId(self.moes.len() - 1)
    }

    /// Validates the program. The last operation of each pass must give its logits.
    pub fn finish(self, max_context: usize) -> Result<Program, Error> {
        let shapes = validate::infer_shapes(&self)?;
        Ok(Program {
            vocab_size: shapes[self.main_len() - 1].width,
            max_context,
            kv: KvLayout::new(&self.layers, &self.recurrent_layers, KvDtype::Bf16),
            matrices: self.matrices,
            vectors: self.vectors,
            ropes: self.ropes,
            layers: self.layers,
            recurrent_layers: self.recurrent_layers,
            moes: self.moes,
            ops: self.ops,
            drafter: self.drafter,
            image_input: None,
            shapes,
        })
    }
}
