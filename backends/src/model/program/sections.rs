//! Holds a linear's matrix in sections of rows, each in a format of its own.
//!
//! GGUF files often give the values' projection more bits than the queries' and keys'. One format for all three
//! would take much more memory than the file. A linear over sections only stores its outputs.

use super::{DeltaNetOp, MatrixId, Op, Program};
use crate::model::{Matrix, ROW_MULTIPLE, WeightFormat};

impl Program {
    /// Splits each attention's and each delta net's projections where their integer formats differ. `formats` has those of each matrix's parts.
    pub(crate) fn split_mixed_projections(&mut self, formats: &[Vec<WeightFormat>]) {
        for op in &self.ops {
            let (Op::QkNormRope { qkv, .. } | Op::DeltaNet(DeltaNetOp { projected: qkv, .. })) = op
            else {
                continue;
            };
            let Op::Linear { weight, .. } = self.ops[qkv.0] else {
                continue;
            };
            let whole = &self.matrices[weight.0];
            let parts = Vec::from_iter(whole.parts.iter().zip(&formats[weight.0]));
            let sections = parts.chunk_by(|a, b| a.1 == b.1).map(|run| Matrix {
                parts: run.iter().map(|(part, _)| (*part).clone()).collect(),
                format: *run[0].1,
                ..whole.clone()
            });
            let sections = Vec::from_iter(sections);
            let can_stand_alone = |section: &Matrix| {
                matches!(section.format, WeightFormat::Affine(_))
                    && section.rows().is_multiple_of(ROW_MULTIPLE)
            };
            if !sections.iter().all(can_stand_alone) {
                continue;
            }
            let mut sections = sections.into_iter();
            let mut last = weight.0;
            self.matrices[last] = sections.next().expect("a matrix has parts");
            for section in sections {
                self.matrices[last].next_section = Some(self.matrices.len());
                last = self.matrices.len();
                self.matrices.push(section);
            }
        }
    }

    /// The matrices that hold the rows of a linear's `weight`, each with its first row.
    pub fn sections(&self, weight: MatrixId) -> impl Iterator<Item = (MatrixId, usize)> {
        std::iter::successors(Some((weight, 0)), |(id, first_row)| {
            let matrix = &self.matrices[id.0];
            Some((MatrixId(matrix.next_section?), first_row + matrix.rows()))
        })
    }
}
