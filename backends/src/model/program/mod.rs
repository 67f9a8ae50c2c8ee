//! A model's forward pass as data: a validated list of operations, and the weights and layers that they name.

mod builder;
mod drafter;
mod layers;
mod ops;
mod recurrent;
mod rope;
mod sections;
mod validate;

use super::kv_quant::HADAMARD_SIZE;
use super::{AffineQuant, Fp8Scales, KvLayout, Matrix, VectorPart, WeightFormat, Weights};
use crate::{AttentionWindow, Error, ImageInput, KvDtype, KvWindow, PAGE_TOKENS};
pub(crate) use builder::ProgramBuilder;
pub(crate) use drafter::*;
pub(crate) use layers::*;
pub(crate) use ops::*;
pub(crate) use recurrent::*;
pub(crate) use rope::Rope;
pub(crate) use validate::{
    MAX_CONV_SIZE, MAX_EXPERTS, MAX_HEAD_DIM, MAX_TOP_K, Rows, Shape, WIDTH_MULTIPLE,
};

/// Only [`ProgramBuilder::finish`] makes one. After that its shapes never change, though the formats
/// of its weights and of its KV may.
#[derive(Debug, Clone)]
pub(crate) struct Program {
    pub vocab_size: usize,
    /// The longest history that the model was trained for.
    pub max_context: usize,
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vec<VectorPart>>,
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
    pub recurrent_layers: Vec<Recurrent>,
    pub moes: Vec<Moe>,
    pub kv: KvLayout,
    pub drafter: Option<Drafter>,
    pub image_input: Option<ImageInput>,
    ops: Vec<Op>,
    /// The shape of each operation's result.
    shapes: Vec<Shape>,
}

impl Program {
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    pub fn logits(&self) -> ValueId {
        ValueId(
            self.drafter
                .map_or(self.ops.len(), |drafter| drafter.first_op)
                - 1,
        )
    }

    /// The matrix of the linear that gives `logits`.
    pub fn head(&self, logits: ValueId) -> Option<MatrixId> {
        self.ops[..=logits.0].iter().rev().find_map(|op| match op {
            Op::Linear { weight, .. } => Some(*weight),
            _ => None,
        })
    }

    pub fn attention(&self, layer: LayerId) -> &Attention {
        self.layers[layer.0].attention()
    }

    pub fn attention_layers(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().map(Layer::attention)
    }

    pub fn delta_net(&self, layer: RecurrentId) -> DeltaNet {
        match self.recurrent_layers[layer.0] {
            Recurrent::DeltaNet(net) => net,
            other => unreachable!("{other:?} passed as a delta net"),
        }
    }

    /// The mixtures in the model's own pass. They come before a drafter's.
    pub fn expert_layers(&self) -> usize {
        let own = &self.ops[..=self.logits().0];
        own.iter()
            .filter(|op| matches!(op, Op::Route { .. }))
            .count()
    }

    /// Stores KV as `dtype`, and gives sliding layers `window` in place of their own.
    pub fn set_kv_policy(&mut self, dtype: KvDtype, window: Option<KvWindow>) -> Result<(), Error> {
        self.check_dtype(dtype)?;
        if let Some(window) = window {
            self.check_window(window)?;
            for layer in &mut self.layers {
                if let AttentionWindow::Sliding(own) = &mut layer.attention_mut().window {
                    *own = window;
                }
            }
        }
        self.kv = KvLayout::new(&self.layers, &self.recurrent_layers, dtype);
        Ok(())
    }

    pub(super) fn check_dtype(&self, dtype: KvDtype) -> Result<(), Error> {
        let refuse = |cause: String| {
            Err(Error::Policy(format!(
                "--kv-dtype {dtype} does not suit this model: {cause}"
            )))
        };
        for layer in self.attention_layers() {
            if dtype != KvDtype::Bf16 && !layer.heads.dim.is_multiple_of(HADAMARD_SIZE) {
                return refuse(format!(
                    "its head size of {} is no multiple of {HADAMARD_SIZE}; use bf16",
                    layer.heads.dim
                ));
            } else if dtype == KvDtype::Int4 && layer.bias.is_some() {
                return refuse(
                    "its keys have biases, whose outliers 4 bits cannot hold; use int8".into(),
                );
            }
        }
        Ok(())
    }

    fn check_window(&self, window: KvWindow) -> Result<(), Error> {
        let own = self
            .attention_layers()
            .filter_map(|layer| Some(layer.window.sliding()?.recent))
            .min();
        let cause = match own {
            None => "it has no sliding layers, and a window on full attention loses what lies outside it; \
                     leave the flag out, or use --kv-dtype".into(),
            Some(own) if !(1..=own).contains(&window.recent) => format!("the window must be from 1 to its own {own}"),
            Some(_) if window.sink > PAGE_TOKENS => format!("the sink must be at most {PAGE_TOKENS}"),
            Some(_) => return Ok(()),
        };
        Err(Error::Policy(format!(
            "--kv-window {window} does not suit this model: {cause}"
        )))
    }

    /// The name and shape of every tensor that a checkpoint must hold.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, Vec<usize>)> {
        let matrices = self.matrices.iter().flat_map(|matrix| {
            matrix.parts.iter().flat_map(move |part| {
                part.names
                    .iter()
                    .map(move |name| (name.as_str(), part.tensor_shape(matrix.cols)))
            })
        });
        let vectors = self.vectors.iter().flatten();
        matrices.chain(vectors.flat_map(|part| part.names().map(|name| (name, part.shape()))))
    }

    /// The bytes that the loaded matrices take.
    pub fn weight_bytes(&self) -> u64 {
        let bytes = self.matrices.iter().map(|matrix| {
            (matrix.padded_rows() as u64).saturating_mul(4 * matrix.row_words() as u64)
        });
        bytes.fold(0, u64::saturating_add)
    }

    /// What the weights leave of a device's `free_bytes`.
    pub fn room_beside_weights(&self, free_bytes: u64) -> Result<u64, Error> {
        free_bytes.checked_sub(self.weight_bytes()).ok_or_else(|| {
            Error::Memory(format!(
                "the weights take {} MiB but the device has {} MiB free; use {}a smaller model",
                self.weight_bytes() >> 20,
                free_bytes >> 20,
                self.smaller_weights()
            ))
        })
    }

    /// The flags that would shrink the weights, each followed by "or", to begin the advice in an error.
    pub fn smaller_weights(&self) -> String {
        let advice = |weights| {
            let mut smaller = self.clone();
            smaller.quantize_weights(weights);
            let bytes = smaller.weight_bytes();
            (bytes < self.weight_bytes())
                .then(|| format!("--weights {weights} ({} MiB) or ", bytes >> 20))
        };
        [Weights::Int8, Weights::Int4]
            .into_iter()
            .filter_map(advice)
            .collect()
    }

    /// Quantises each matrix that has more bits than `weights`, unless its rows hold no whole groups.
    pub fn quantize_weights(&mut self, weights: Weights) {
        let bits = match weights {
            Weights::Auto => return,
            Weights::Fp8 => return self.quantize_to_fp8(),
            Weights::Int8 => 8,
            Weights::Int4 => 4,
        };
        for matrix in &mut self.matrices {
            let bits = matrix.min_bits.max(bits);
            if matrix.format.bits() > bits {
                let quant = AffineQuant::for_columns(bits, matrix.cols);
                matrix.format = quant.map_or(WeightFormat::Bf16, WeightFormat::Affine);
            }
        }
    }

    /// As in published FP8 checkpoints, the embeddings, the output layer and routers keep their bits.
    fn quantize_to_fp8(&mut self) {
        let heads = [Some(self.logits()), self.draft_logits()].map(|logits| self.head(logits?));
        for (index, matrix) in self.matrices.iter_mut().enumerate() {
            if matrix.format == WeightFormat::Bf16
                && matrix.min_bits == 0
                && !heads.contains(&Some(MatrixId(index)))
            {
                matrix.format = WeightFormat::Fp8(Fp8Scales::Row);
            }
        }
        self.widen_float_tables();
    }

    /// Holds in bf16 any matrix in FP8 or MXFP4 whose rows are looked up, as not every back end has a kernel for that.
    pub fn widen_float_tables(&mut self) {
        for op in &self.ops {
            if let Op::Embedding { table, .. }
            | Op::PerLayerEmbedding(PerLayerEmbedding { table, .. }) = op
                && let format @ (WeightFormat::Fp8(_) | WeightFormat::Affine(AffineQuant::MXFP4)) =
                    &mut self.matrices[table.0].format
            {
                *format = WeightFormat::Bf16;
            }
        }
    }

    /// The memory of one token's KV, while the token is inside every sliding window.
    pub fn kv_bytes_per_token(&self) -> u64 {
        (self.kv.page_bytes() * self.kv.windows.len() / PAGE_TOKENS) as u64
    }
}
