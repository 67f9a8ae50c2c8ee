//! A forward pass as data: a list of operations, and the weights that they name.

use super::codec::SPREAD;
use super::coding::GROUPS;
use super::*;
use crate::Error;

/// A model's forward pass, with the shapes and names of its weights.
#[derive(Debug, Clone)]
pub struct Program {
    /// Token ids are below this.
    pub vocab_size: usize,
    /// The longest history that the model was made for.
    pub max_context: usize,
    pub(crate) hidden_size: usize,
    pub(crate) matrices: Vec<Matrix>,
    pub(crate) vectors: Vec<Vec<Values>>,
    pub(crate) ropes: Vec<Rope>,
    pub(crate) layers: Vec<Attention>,
    pub(crate) routing: Option<Routing>,
    pub(crate) kv: KvLayout,
    pub(crate) ops: Vec<Op>,
}

impl Program {
    /// Stores KV as `dtype`, and gives sliding layers `window` in place of their own.
    pub fn set_kv_policy(&mut self, dtype: KvDtype, window: Option<KvWindow>) -> Result<(), Error> {
        self.check_dtype(dtype)?;
        if let Some(window) = window {
            self.check_window(window)?;
            let sliding = self
                .layers
                .iter_mut()
                .filter_map(|layer| layer.sight.0.as_mut());
            sliding.for_each(|own| *own = window);
        }
        self.lay_out(dtype);
        Ok(())
    }

    fn check_dtype(&self, dtype: KvDtype) -> Result<(), Error> {
        let refuse = |cause: String| {
            Err(Error::Policy(format!(
                "--kv-dtype {dtype} does not suit this model: {cause}"
            )))
        };
        for layer in &self.layers {
            if dtype != KvDtype::Bf16 && !layer.heads.dim.is_multiple_of(SPREAD) {
                return refuse(format!(
                    "its head size of {} is no multiple of {SPREAD}; use bf16",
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
            .layers
            .iter()
            .filter_map(|layer| Some(layer.sight.0?.recent))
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

    /// Places the layers' KV, and splits off the epilogues that take whole heads.
    pub(crate) fn lay_out(&mut self, dtype: KvDtype) {
        self.kv = KvLayout::new(&self.layers, dtype);
        let works_on_pairs = |layer: usize| {
            let Attention {
                bias, norm, source, ..
            } = self.layers[layer];
            dtype == KvDtype::Bf16 && bias.is_none() && norm.is_none() && source == layer
        };
        let split = |&op: &Op| match op {
            Op::Linear(
                linear @ Linear {
                    epilogue: Epilogue::Qkv { layer },
                    ..
                },
            ) if !works_on_pairs(layer) => {
                vec![
                    Op::Linear(Linear {
                        epilogue: Epilogue::Branch,
                        ..linear
                    }),
                    Op::Heads { layer },
                ]
            }
            op => vec![op],
        };
        self.ops = self.ops.iter().flat_map(split).collect();
    }

    /// The name and shape of every tensor that a checkpoint must hold.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&str, Vec<usize>)> {
        let matrices = self.matrices.iter().flat_map(|matrix| {
            matrix.parts.iter().flat_map(move |part| {
                part.names
                    .iter()
                    .map(move |name| (name.as_str(), [&part.shape[..], &[matrix.cols]].concat()))
            })
        });
        matrices.chain(
            self.vectors
                .iter()
                .flatten()
                .map(|values| (values.name.as_str(), vec![values.len])),
        )
    }

    /// The bytes that the loaded matrices take.
    pub(crate) fn weight_bytes(&self) -> u64 {
        let bytes = self.matrices.iter().map(|matrix| {
            (matrix.padded_rows() as u64).saturating_mul(4 * matrix.row_words() as u64)
        });
        bytes.fold(0, u64::saturating_add)
    }

    /// What the weights leave of a device's `free_bytes`.
    pub(crate) fn room_beside_weights(&self, free_bytes: u64) -> Result<u64, Error> {
        free_bytes.checked_sub(self.weight_bytes()).ok_or_else(|| {
            Error::Memory(format!(
                "the weights take {} MiB but the device has {} MiB free; use {}a smaller model",
                self.weight_bytes() >> 20,
                free_bytes >> 20,
                self.smaller_weights()
            ))
        })
    }

    /// The flags that would shrink the weights, as the start of a list of cures.
    pub(crate) fn smaller_weights(&self) -> String {
        let cure = |weights| {
            let mut smaller = self.clone();
            smaller.hold_weights_as(weights);
            let bytes = smaller.weight_bytes();
            (bytes < self.weight_bytes())
                .then(|| format!("--weights {weights} ({} MiB) or ", bytes >> 20))
        };
        [Weights::Int8, Weights::Int4]
            .into_iter()
            .filter_map(cure)
            .collect()
    }

    /// Quantises each matrix that has more bits than `weights`, unless its rows hold no whole groups.
    pub fn hold_weights_as(&mut self, weights: Weights) {
        let bits = match weights {
            Weights::Auto => return,
            Weights::Int8 => 8,
            Weights::Int4 => 4,
        };
        // A router is small, and one wrong choice of expert costs much.
        let routers = self.ops.windows(2).filter_map(|pair| match pair {
            [Op::Linear(router), Op::Experts(_)] => Some(router.weight),
            _ => None,
        });
        let routers: Vec<_> = routers.collect();
        for (index, matrix) in self.matrices.iter_mut().enumerate() {
            let bits = if routers.contains(&MatrixId(index)) {
                8
            } else {
                bits
            };
            if matrix.coding.is_none_or(|coding| coding.bits > bits) {
                let group = GROUPS
                    .into_iter()
                    .find(|group| matrix.cols.is_multiple_of(*group));
                matrix.coding = group.map(|group| Coding { bits, group });
            }
        }
    }

    /// The memory of one token's KV, while no window has been left.
    pub fn kv_bytes_per_token(&self) -> u64 {
        (self.kv.page_bytes() * self.kv.sights.len() / PAGE_TOKENS) as u64
    }

    pub(crate) fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.ops.iter().filter_map(|op| match op {
            Op::Linear(linear) => Some(linear),
            _ => None,
        })
    }

    pub(crate) fn experts(&self) -> impl Iterator<Item = &Experts> {
        self.ops.iter().filter_map(|op| match op {
            Op::Experts(experts) => Some(experts),
            _ => None,
        })
    }

    /// The heads that a layer's projection gives: its queries', and if it stores KV, its keys' and values'.
    pub(crate) fn projected_heads(&self, layer: usize) -> usize {
        let Attention { heads, source, .. } = self.layers[layer];
        heads.query + if source == layer { 2 * heads.kv } else { 0 }
    }

    /// The most values that each register holds for one token.
    pub(crate) fn widths(&self) -> Widths {
        let mut widths = Widths::default();
        for linear in self.linears() {
            let matrix = &self.matrices[linear.weight.0];
            widths.input = widths.input.max(matrix.cols);
            match linear.epilogue {
                Epilogue::Branch => widths.branch = widths.branch.max(matrix.padded_rows()),
                Epilogue::Projected => widths.projected = matrix.padded_rows(),
                _ => {}
            }
        }
        if let (Some(routing), Some(experts)) = (self.routing, self.experts().next()) {
            widths.chosen = routing.chosen;
            widths.expert = self.matrices[experts.down.0].cols;
        }
        widths
    }
}

/// Each is 0 if the program has no use for it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Widths {
    /// Of any linear.
    pub input: usize,
    pub branch: usize,
    pub projected: usize,
    /// A token's experts, and the gated values of each.
    pub chosen: usize,
    pub expert: usize,
}
