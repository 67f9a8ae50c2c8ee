//! Checks a program once, and infers the shape of every value. Kernels rely on these checks to stay in bounds.

use super::*;
use crate::model::{Matrix, ROW_MULTIPLE};

/// Kernels read the columns of a matrix and the dimensions of a head in runs of this many.
pub(crate) const WIDTH_MULTIPLE: usize = 16;
/// The routing kernels have a thread for each expert, and keep a token's top k in registers.
pub(crate) const MAX_EXPERTS: usize = 256;
pub(crate) const MAX_TOP_K: usize = 32;
pub(crate) const MAX_HEAD_DIM: usize = 512;
pub(crate) const MAX_CONV_SIZE: usize = 4;

/// A value is a matrix, whose number of rows depends on the step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub rows: Rows,
    pub width: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rows {
    /// One for each token of the step.
    Tokens,
    /// One for each token after which the step samples.
    Sampled,
}

fn per_token(width: usize) -> Shape {
    Shape {
        rows: Rows::Tokens,
        width,
    }
}

fn ensure(condition: bool, requirement: &str) -> Result<(), String> {
    if condition {
        Ok(())
    } else {
        Err(requirement.into())
    }
}

fn lookup<'a, T>(items: &'a [T], index: usize, kind: &str) -> Result<&'a T, String> {
    items
        .get(index)
        .ok_or_else(|| format!("{kind} {index} is not defined before it"))
}

/// Returns the shape of each operation's result.
pub(super) fn infer_shapes(program: &ProgramBuilder) -> Result<Vec<Shape>, Error> {
    let invalid =
        |cause: String| Error::Unsupported(format!("its forward pass is invalid: {cause}"));
    let mut validator = Validator {
        program,
        shapes: Vec::new(),
        has_stored_kv: vec![false; program.layers.len()],
        has_run: vec![false; program.recurrent_layers.len()],
    };
    for (index, layer) in program.layers.iter().enumerate() {
        validator
            .check_layer(layer)
            .map_err(|cause| invalid(format!("layer {index}: {cause}")))?;
    }
    for (index, moe) in program.moes.iter().enumerate() {
        validator
            .check_moe(moe)
            .map_err(|cause| invalid(format!("mixture {index}: {cause}")))?;
    }
    for (index, op) in program.ops.iter().enumerate() {
        let shape = validator
            .infer(op)
            .map_err(|cause| invalid(format!("operation {index}, {op:?}: {cause}")))?;
        validator.shapes.push(shape);
    }
    validator.check_whole().map_err(invalid)?;
    Ok(validator.shapes)
}

struct Validator<'a> {
    program: &'a ProgramBuilder,
    /// The shapes of the operations that have been checked.
    shapes: Vec<Shape>,
    /// For each layer, whether one of those operations has stored the step's keys and values.
    has_stored_kv: Vec<bool>,
    /// For each recurrent layer, whether one of them has run it.
    has_run: Vec<bool>,
}

impl<'a> Validator<'a> {
    fn shape(&self, value: ValueId) -> Result<Shape, String> {
        let shape = *lookup(&self.shapes, value.0, "value")?;
        let is_routes = matches!(self.program.ops[value.0], Op::Route { .. });
        ensure(!is_routes, "only experts can read routes")?;
        Ok(shape)
    }

    fn expect_shape(&self, value: ValueId, expected: Shape) -> Result<(), String> {
        match self.shape(value)? {
            shape if shape == expected => Ok(()),
            shape => Err(format!("value {} has {shape:?}, not {expected:?}", value.0)),
        }
    }

    /// For a value of which only the first columns are read.
    fn expect_columns(&self, value: ValueId, least: usize) -> Result<(), String> {
        self.expect_shape(value, per_token(least.max(self.shape(value)?.width)))
    }

    fn matrix(&self, id: MatrixId) -> Result<&'a Matrix, String> {
        let matrix = lookup(&self.program.matrices, id.0, "matrix")?;
        let is_whole =
            matrix.rows() > 0 && matrix.cols > 0 && matrix.cols.is_multiple_of(WIDTH_MULTIPLE);
        ensure(
            is_whole,
            "a matrix needs rows, and a multiple of 16 columns",
        )?;
        Ok(matrix)
    }

    fn expect_len(&self, id: VectorId, expected: usize) -> Result<(), String> {
        let parts = lookup(&self.program.vectors, id.0, "vector")?;
        match parts.iter().map(|part| part.len).sum::<usize>() {
            len if len == expected => Ok(()),
            len => Err(format!("vector {} has {len} values, not {expected}", id.0)),
        }
    }

    fn check_layer(&self, layer: &Layer) -> Result<(), String> {
        let Attention {
            heads,
            rope,
            bias,
            sink_logits,
            norm,
            ..
        } = *layer.attention();
        ensure(
            heads.kv > 0
                && (heads.query == 0) == matches!(layer, Layer::ContextKv { .. })
                && heads.query.is_multiple_of(heads.kv),
            "the KV heads must divide the query heads",
        )?;
        let multiple = if heads.dim > 128 { 128 } else { WIDTH_MULTIPLE };
        ensure(
            (1..=MAX_HEAD_DIM).contains(&heads.dim) && heads.dim.is_multiple_of(multiple),
            "no kernel has this head size",
        )?;
        let rope = lookup(&self.program.ropes, rope, "RoPE")?;
        ensure(
            2 * rope.frequencies.len() == heads.dim,
            "RoPE needs a frequency for each pair of dimensions",
        )?;
        if let Some(bias) = bias {
            self.expect_len(bias, layer.projected_heads() * heads.dim)?;
        }
        if let Some(logits) = sink_logits {
            self.expect_len(logits, heads.query)?;
        }
        let normed_heads = if matches!(layer, Layer::SharedKvAttention { .. }) {
            1
        } else {
            2
        };
        if let Layer::SharedKvAttention { source, .. } | Layer::ContextKv { target: source, .. } =
            layer
        {
            let source = lookup(&self.program.layers, source.0, "layer")?;
            let is_alike = matches!(source, Layer::Attention(source) if source.kv_kind() == layer.attention().kv_kind());
            ensure(
                is_alike,
                "its source must store KV, with the same heads and window",
            )?;
        }
        norm.map_or(Ok(()), |norm| {
            self.expect_len(norm.gain, normed_heads * heads.dim)
        })
    }

    fn check_moe(&self, moe: &Moe) -> Result<(), String> {
        let Routing {
            num_experts, top_k, ..
        } = moe.routing;
        let has_kernel =
            num_experts <= MAX_EXPERTS && (1..=num_experts.min(MAX_TOP_K)).contains(&top_k);
        ensure(has_kernel, "no kernel routes to this many experts")?;
        let gate_up = self.matrix(moe.gate_up)?;
        let down = self.matrix(moe.down)?;
        let is_mlp = gate_up.rows() == num_experts * 2 * down.cols
            && down.rows() == num_experts * gate_up.cols;
        ensure(
            is_mlp,
            "its two matrices do not make a gated MLP for each expert",
        )?;
        let has_whole_tiles = (2 * down.cols).is_multiple_of(ROW_MULTIPLE)
            && gate_up.cols.is_multiple_of(ROW_MULTIPLE);
        ensure(
            has_whole_tiles,
            "each expert needs a multiple of 64 rows in both matrices",
        )?;
        if let Some(biases) = moe.biases {
            self.expect_len(biases.router, num_experts)?;
            self.expect_len(biases.gate_up, gate_up.rows())?;
            self.expect_len(biases.down, down.rows())?;
        }
        moe.expert_scales
            .map_or(Ok(()), |scales| self.expect_len(scales, num_experts))
    }

    /// Each recurrent layer runs once, in the model's own pass, as that alone has its state.
    fn claim_recurrent_layer(&mut self, id: RecurrentId) -> Result<Recurrent, String> {
        let layer = *lookup(&self.program.recurrent_layers, id.0, "recurrent layer")?;
        let has_run = std::mem::replace(&mut self.has_run[id.0], true);
        ensure(
            !has_run && self.shapes.len() < self.program.main_len(),
            "a recurrent layer runs once, in the model's pass",
        )?;
        Ok(layer)
    }

    fn infer_delta_net(&mut self, op: DeltaNetOp) -> Result<Shape, String> {
        let Recurrent::DeltaNet(net) = self.claim_recurrent_layer(op.layer)? else {
            return Err("its layer is no delta net".into());
        };
        let heads = net.heads;
        let has_kernel = |dim: usize| {
            (1..=MAX_DELTA_DIM).contains(&dim) && dim.is_multiple_of(DELTA_DIM_MULTIPLE)
        };
        ensure(
            has_kernel(heads.key_dim)
                && has_kernel(heads.value_dim)
                && heads.key.min(heads.value).min(heads.run) > 0,
            "no kernel has these heads",
        )?;
        ensure(
            op.first_gate.is_multiple_of(2),
            "its gates must lie in pairs",
        )?;
        self.expect_len(
            net.parameters,
            heads.parameter_starts()[2] + heads.value_dim,
        )?;
        self.expect_columns(op.projected, heads.channels() + heads.value_width())?;
        self.expect_columns(op.gates, op.first_gate + 2 * heads.value)?;
        Ok(per_token(heads.value_width()))
    }

    fn infer(&mut self, op: &Op) -> Result<Shape, String> {
        let program = self.program;
        Ok(match *op {
            Op::Embedding { table, .. } => per_token(self.matrix(table)?.cols),
            Op::RmsNorm { input, norm } => {
                let shape = self.shape(input)?;
                self.expect_len(norm.gain, shape.width)?;
                shape
            }
            Op::Linear { input, weight } => {
                let matrix = self.matrix(weight)?;
                let rows = self.shape(input)?.rows;
                self.expect_shape(
                    input,
                    Shape {
                        rows,
                        width: matrix.cols,
                    },
                )?;
                let sections = std::iter::successors(Some(matrix), |section| {
                    Some(&program.matrices[section.next_section?])
                });
                Shape {
                    rows,
                    width: sections.map(Matrix::rows).sum(),
                }
            }
            Op::GatedActivation { gate_up, .. } => {
                let width = self.shape(gate_up)?.width / 2;
                self.expect_shape(gate_up, per_token(2 * width))?;
                per_token(width)
            }
            Op::Add { left, right } => {
                let shape = per_token(self.shape(left)?.width);
                self.expect_shape(left, shape)?;
                self.expect_shape(right, shape)?;
                shape
            }
            Op::AddBias { input, bias } => {
                let shape = self.shape(input)?;
                self.expect_len(bias, shape.width)?;
                shape
            }
            Op::Scale { input, factor } => {
                self.expect_len(factor, 1)?;
                self.shape(input)?
            }
            Op::QkNormRope { qkv, layer: id } => {
                let layer = lookup(&program.layers, id.0, "layer")?;
                let heads = layer.attention().heads;
                let mut width = layer.first_column() + layer.projected_heads() * heads.dim;
                let has_gates = |op: &Op| matches!(op, Op::SigmoidGate(gate) if gate.gates == qkv);
                if matches!(layer, Layer::ContextKv { .. }) || program.ops.iter().any(has_gates) {
                    width = width.max(self.shape(qkv)?.width);
                }
                self.expect_shape(qkv, per_token(width))?;
                ensure(
                    !self.has_stored_kv[id.0],
                    "the layer has already stored its KV",
                )?;
                self.has_stored_kv[id.0] = matches!(layer, Layer::Attention(_));
                // Without queries it still has a buffer, so that no kernel is given an empty one.
                per_token(heads.query_width().max(heads.dim))
            }
            Op::Attention { queries, layer: id } => {
                let layer = lookup(&program.layers, id.0, "layer")?;
                let source = match *layer {
                    Layer::Attention(_) => id,
                    Layer::SharedKvAttention { source, .. } => source,
                    Layer::ContextKv { .. } => return Err("its layer has no queries".into()),
                };
                let is_drafting = self.shapes.len() >= program.main_len();
                ensure(
                    is_drafting || !layer.attention().skips_first_key,
                    "the first token would see no key",
                )?;
                ensure(
                    self.has_stored_kv[source.0],
                    "the KV that it reads has not been stored yet",
                )?;
                let shape = per_token(layer.attention().heads.query_width());
                self.expect_shape(queries, shape)?;
                shape
            }
            Op::DeltaNet(op) => self.infer_delta_net(op)?,
            Op::TokenShift { input, layer } => match self.claim_recurrent_layer(layer)? {
                Recurrent::TokenShift { width } if width.is_multiple_of(WIDTH_MULTIPLE) => {
                    self.expect_shape(input, per_token(width))?;
                    per_token(width)
                }
                _ => return Err("its layer is no token shift of a width that kernels have".into()),
            },
            Op::SigmoidGate(op) => {
                let shape = per_token(self.shape(op.input)?.width);
                self.expect_shape(op.input, shape)?;
                let gates = if op.is_per_column { shape.width } else { 1 };
                self.expect_columns(op.gates, op.first_column + gates)?;
                shape
            }
            Op::Route { scores, moe } => {
                let routing = lookup(&program.moes, moe.0, "mixture")?.routing;
                self.expect_shape(scores, per_token(routing.num_experts))?;
                per_token(routing.top_k)
            }
            Op::Experts { input, routes, moe } => {
                let router = lookup(&program.ops[..self.shapes.len()], routes.0, "value")?;
                let is_own = matches!(router, Op::Route { moe: routed, .. } if *routed == moe);
                ensure(
                    is_own,
                    "its routes must come from a Route for the same mixture",
                )?;
                let shape = per_token(self.matrix(program.moes[moe.0].gate_up)?.cols);
                self.expect_shape(input, shape)?;
                shape
            }
            Op::PerLayerEmbedding(op) => {
                let cols = self.matrix(op.table)?.cols;
                ensure(
                    op.first_column + op.width <= cols,
                    "its columns lie outside the table",
                )?;
                self.expect_shape(op.projected, per_token(cols))?;
                self.expect_shape(op.gate, per_token(op.width))?;
                self.expect_len(op.norm.gain, op.width)?;
                per_token(op.width)
            }
            Op::SelectSampled { input } => {
                let width = self.shape(input)?.width;
                self.expect_shape(input, per_token(width))?;
                Shape {
                    rows: Rows::Sampled,
                    width,
                }
            }
            Op::Softcap { input, .. } => self.shape(input)?,
            Op::Tap(op) => {
                let width = self.shape(op.input)?.width;
                ensure(op.index < op.count, "its columns lie outside the result")?;
                self.expect_shape(op.input, per_token(width))?;
                let shape = per_token(op.count * width);
                op.joined
                    .map_or(Ok(()), |joined| self.expect_shape(joined, shape))?;
                shape
            }
            Op::BlockConv(op) => {
                let width = self.shape(op.input)?.width;
                let has_kernel = op.side < 2
                    && (1..=MAX_CONV_SIZE).contains(&op.size)
                    && op.group > 0
                    && width.is_multiple_of(op.group);
                ensure(has_kernel, "no kernel has this size and these groups")?;
                self.expect_shape(op.input, per_token(width))?;
                self.expect_shape(op.kernels, per_token(2 * op.size * width / op.group))?;
                self.expect_len(op.base, 2 * op.size * width)?;
                per_token(width)
            }
            Op::SaveState { input } => {
                let width = self.shape(input)?.width;
                let is_loaded = program
                    .ops
                    .iter()
                    .any(|op| matches!(op, Op::LoadState { width: loaded } if *loaded == width));
                ensure(is_loaded, "no state of this width is loaded")?;
                self.expect_shape(input, per_token(width))?;
                per_token(width)
            }
            Op::LoadState { width } => {
                let is_alike =
                    |op: &Op| !matches!(op, Op::LoadState { width: other } if *other != width);
                ensure(
                    program.ops.iter().all(is_alike),
                    "all states must have one width",
                )?;
                per_token(width)
            }
        })
    }

    fn check_drafter(&self, drafter: &Drafter, vocab_size: usize) -> Result<(), String> {
        let program = self.program;
        let first = lookup(&program.ops, drafter.first_op, "operation")?;
        ensure(
            matches!(first, Op::Embedding { .. }),
            "a drafter's pass must begin with an embedding",
        )?;
        let mut inputs = program.ops[drafter.first_op..].iter().flat_map(Op::inputs);
        ensure(
            inputs.all(|input| input.0 >= drafter.first_op),
            "a drafter's pass cannot read the model's values",
        )?;
        ensure(
            (1..STATE_RING).contains(&drafter.max_tokens),
            "a draft has 1 to 15 tokens",
        )?;
        if let crate::DraftMethod::Block { mask_token, .. } = drafter.method {
            ensure(
                (mask_token as usize) < vocab_size,
                "the mask token is not in the vocabulary",
            )?;
        }
        let logits = self.shapes[program.ops.len() - 1];
        ensure(
            logits.rows == Rows::Sampled
                && (drafter.candidates()..=vocab_size).contains(&logits.width),
            "a drafter's logits must be for some of the model's tokens",
        )?;
        if let Some(offsets) = drafter.token_offsets {
            self.expect_len(offsets, logits.width)?;
        }
        if let Some(selector) = drafter.selector {
            ensure(
                (1..=crate::MAX_TOP_LOGPROBS).contains(&selector.candidates),
                "a selector has 1 to 20 candidates",
            )?;
            for table in [selector.predecessors, selector.successors] {
                let table = self.matrix(table)?;
                ensure(
                    table.rows() >= vocab_size,
                    "a codebook has fewer rows than there are tokens",
                )?;
                self.expect_shape(selector.projected, per_token(table.cols))?;
            }
        }
        Ok(())
    }

    fn check_whole(&self) -> Result<(), String> {
        let program = self.program;
        ensure(!program.layers.is_empty(), "it has no attention layers")?;
        ensure(
            !self.has_run.contains(&false),
            "a recurrent layer never runs",
        )?;
        let logits = self.shapes[..program.main_len()]
            .last()
            .filter(|logits| logits.rows == Rows::Sampled);
        let vocab_size = logits
            .ok_or("its last operation must give a row for each sampled token")?
            .width;
        let mut is_used = Vec::from_iter(program.ops.iter().map(|op| op.is_sink(&program.layers)));
        is_used[program.main_len() - 1] = true;
        if let Some(drafter) = &program.drafter {
            self.check_drafter(drafter, vocab_size)?;
            is_used[program.ops.len() - 1] = true;
            if let Some(selector) = drafter.selector {
                is_used[selector.projected.0] = true;
            }
        }
        for op in &program.ops {
            for input in op.inputs() {
                is_used[input.0] = true;
            }
            if let Op::Embedding { table, .. }
            | Op::PerLayerEmbedding(PerLayerEmbedding { table, .. }) = op
            {
                ensure(
                    self.matrix(*table)?.rows() >= vocab_size,
                    "an embedding has fewer rows than there are logits",
                )?;
            }
        }
        match is_used.iter().position(|is_used| !is_used) {
            Some(index) => Err(format!("nothing reads the result of operation {index}")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::varied_programs;

    /// The error for a Gemma 4 with every kind of operation, after `damage`.
    fn error_after(damage: impl FnOnce(&mut ProgramBuilder)) -> String {
        let [(_, program), ..] = varied_programs();
        let mut builder = ProgramBuilder {
            matrices: program.matrices,
            vectors: program.vectors,
            ropes: program.ropes,
            layers: program.layers,
            recurrent_layers: program.recurrent_layers,
            moes: program.moes,
            ops: program.ops,
            drafter: None,
        };
        builder.clone().finish(16).unwrap();
        damage(&mut builder);
        builder.finish(16).unwrap_err().to_string()
    }

    #[test]
    fn each_mistake_in_a_family_is_named() {
        type Damage = fn(&mut ProgramBuilder);
        let cases: [(Damage, &str); 8] = [
            (
                |program| program.ops.swap(0, 1),
                "value 0 is not defined before it",
            ),
            (
                |program| program.matrices[0].cols += 16,
                "operation 1, Linear",
            ),
            (
                |program| program.vectors[0][0].len += 1,
                "vector 0 has 17 values, not 16",
            ),
            (
                |program| program.ops.truncate(5),
                "a row for each sampled token",
            ),
            (
                |program| program.moes[1].routing.top_k = 6,
                "mixture 1: no kernel",
            ),
            (
                |program| program.layers.swap(0, 1),
                "layer 2: its source must store KV",
            ),
            (
                |program| program.matrices[0].parts[0].shape[0] -= 1,
                "an embedding has fewer rows",
            ),
            (
                |program| program.ops.push(*program.ops.last().unwrap()),
                "nothing reads the result",
            ),
        ];
        for (damage, expected) in cases {
            let error = error_after(damage);
            assert!(error.contains(expected), "{error}");
        }
    }
}
