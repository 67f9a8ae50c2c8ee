//! The fusion pass: covers a program's operations with fused ones.
//!
//! It walks back from the logits. Each value that must be stored is matched with the largest pattern that
//! ends in it, and that pattern's inputs must be stored in turn.

use super::*;
use crate::KvDtype;
use crate::model::{BlockConv, Layer, LayerId, Norm, Op, Shape, VectorId};

/// Appends the shapes of any values that it adds to `shapes`.
pub(super) fn fuse(
    program: &Program,
    target: Target,
    shapes: &mut Vec<Shape>,
) -> Result<Vec<FusedOp>, Error> {
    let mut use_counts = vec![0; program.ops().len()];
    for input in program.ops().iter().flat_map(Op::inputs) {
        use_counts[input.0] += 1;
    }
    let mut matcher = Matcher {
        program,
        target,
        use_counts,
        shapes,
    };
    let mut is_stored = Vec::from_iter(program.ops().iter().map(|op| op.is_sink(&program.layers)));
    for result in program.results() {
        is_stored[result.0] = true;
    }
    let mut fused = Vec::new();
    for (index, op) in program.ops().iter().enumerate().rev() {
        if !is_stored[index] {
            continue;
        }
        let matched = matcher
            .match_pattern(ValueId(index))
            .ok_or_else(|| target.decline(op))?;
        for input in matched.inputs(program) {
            is_stored[input.0] = true;
        }
        fused.push(matched);
    }
    fused.reverse();
    Ok(fused)
}

struct Matcher<'a> {
    program: &'a Program,
    target: Target,
    /// How many operations read each value.
    use_counts: Vec<usize>,
    shapes: &'a mut Vec<Shape>,
}

impl Matcher<'_> {
    fn producer(&self, value: ValueId) -> Op {
        self.program.ops()[value.0]
    }

    /// The producer of a value that has one reader, and so can be fused into that reader.
    fn sole_producer(&self, value: ValueId) -> Option<Op> {
        (self.use_counts[value.0] == 1).then(|| self.producer(value))
    }

    /// The fused operation that gives `output`, or `None` if no kernel does.
    fn match_pattern(&mut self, output: ValueId) -> Option<FusedOp> {
        Some(match self.producer(output) {
            Op::Embedding { table, scale } => FusedOp::Embedding {
                table,
                scale,
                output,
            },
            Op::Linear { input, weight } => FusedOp::Linear(Linear {
                input: self.linear_input(input),
                weight,
                epilogue: Epilogue::Store { softcap: None },
                output,
            }),
            Op::GatedActivation {
                gate_up,
                activation,
            } => self.linear_with(gate_up, Epilogue::Gate(activation), output)?,
            Op::QkNormRope { qkv, layer } => self
                .linear_with(qkv, Epilogue::Qkv { layer }, output)
                .filter(|_| self.needs_only_rope(layer))
                .unwrap_or(FusedOp::QkNormRope {
                    qkv,
                    layer,
                    queries: output,
                }),
            Op::Softcap { input, cap } => self
                .linear_with(input, Epilogue::Store { softcap: Some(cap) }, output)
                .filter(|_| self.target.softcap_into_linear)
                .unwrap_or(FusedOp::Softcap { input, cap, output }),
            Op::Add { left, right } => self
                .linear_with(right, Epilogue::AddResidual { residual: left }, output)
                .or_else(|| match self.sole_producer(right)? {
                    Op::BlockConv(op) => Some(FusedOp::BlockConv(Convolution {
                        op,
                        norm: None,
                        residual: Some(left),
                        output,
                    })),
                    _ => None,
                })
                .or_else(|| self.add_norm(left, right, None, output))?,
            Op::BlockConv(op) => match self.producer(op.input) {
                Op::RmsNorm { input, norm } => FusedOp::BlockConv(Convolution {
                    op: BlockConv { input, ..op },
                    norm: Some(norm),
                    residual: None,
                    output,
                }),
                _ => return None,
            },
            Op::Tap(op) => FusedOp::Tap { op, output },
            Op::SaveState { input } => FusedOp::SaveState { input, output },
            Op::LoadState { .. } => FusedOp::LoadState { output },
            Op::Scale { input, factor } => match self.sole_producer(input)? {
                Op::Add { left, right } => self.add_norm(left, right, Some(factor), output)?,
                _ => return None,
            },
            Op::Attention { queries, layer } => FusedOp::Attention {
                queries,
                layer,
                output,
            },
            Op::DeltaNet(op) => {
                self.shapes.push(self.shapes[output.0]);
                FusedOp::DeltaNet {
                    op,
                    unnormed: ValueId(self.shapes.len() - 1),
                    output,
                }
            }
            Op::TokenShift { input, layer } => FusedOp::TokenShift {
                input,
                layer,
                output,
            },
            Op::SigmoidGate(op) => FusedOp::SigmoidGate { op, output },
            Op::Route { scores, moe } => FusedOp::Route {
                scores,
                moe,
                routes: output,
            },
            Op::Experts { input, routes, moe } => {
                let width = self.program.matrices[self.program.moes[moe.0].down.0].cols;
                self.shapes.push(Shape {
                    width,
                    ..self.shapes[output.0]
                });
                FusedOp::Experts(Experts {
                    input: self.linear_input(input),
                    routes,
                    moe,
                    intermediate: ValueId(self.shapes.len() - 1),
                    output,
                })
            }
            Op::PerLayerEmbedding(op) => FusedOp::PerLayerEmbedding { op, output },
            // Kernels do these only on the way into a linear or into a residual add.
            Op::RmsNorm { .. } | Op::SelectSampled { .. } | Op::AddBias { .. } => return None,
        })
    }

    /// Matches `norm(select_sampled(value))`, where both are optional. A norm with several readers is fused into each.
    fn linear_input(&self, value: ValueId) -> LinearInput {
        let mut fused = LinearInput::unchanged(value);
        if let Op::RmsNorm { input, norm } = self.producer(fused.value) {
            fused.norm = Some(norm);
            fused.value = input;
        }
        if let Op::SelectSampled { input } = self.producer(fused.value) {
            fused.select_sampled = true;
            fused.value = input;
        }
        fused
    }

    /// If `product` comes from a linear over one section and has no other reader, that linear with `epilogue`.
    fn linear_with(
        &self,
        product: ValueId,
        epilogue: Epilogue,
        output: ValueId,
    ) -> Option<FusedOp> {
        let Op::Linear { input, weight } = self.sole_producer(product)? else {
            return None;
        };
        if self.program.matrices[weight.0].next_section.is_some() {
            return None;
        }
        Some(FusedOp::Linear(Linear {
            input: self.linear_input(input),
            weight,
            epilogue,
            output,
        }))
    }

    /// An epilogue sees only pairs of outputs. That is enough for RoPE, but a head's norm and quantised KV need the whole head.
    fn needs_only_rope(&self, layer: LayerId) -> bool {
        match self.program.layers[layer.0] {
            Layer::Attention(attention) => {
                self.program.kv.dtype == KvDtype::Bf16
                    && attention.bias.is_none()
                    && attention.norm.is_none()
                    && attention.query_scaling.is_none()
            }
            Layer::SharedKvAttention { .. } | Layer::ContextKv { .. } => false,
        }
    }

    /// Matches `norm(value)`, where the norm is optional.
    fn optional_norm(&self, value: ValueId) -> (ValueId, Option<Norm>) {
        match self.sole_producer(value) {
            Some(Op::RmsNorm { input, norm }) => (input, Some(norm)),
            _ => (value, None),
        }
    }

    fn routed_term(&self, expert_outputs: ValueId) -> Option<RoutedTerm> {
        match self.producer(expert_outputs) {
            Op::Experts { routes, moe, .. } => Some(RoutedTerm {
                expert_outputs,
                routes,
                moe,
            }),
            _ => None,
        }
    }

    /// Matches `residual + norm(term)`, where the term is dense with or without a bias, routed, or `norm(dense) + norm(routed)`.
    fn add_norm(
        &self,
        residual: ValueId,
        addend: ValueId,
        scale: Option<VectorId>,
        output: ValueId,
    ) -> Option<FusedOp> {
        let (term, norm) = self.optional_norm(addend);
        let mut add = AddNorm {
            residual,
            dense: None,
            bias: None,
            routed: None,
            term_norms: None,
            norm,
            scale,
            output,
            normed_outputs: Vec::new(),
        };
        if let Some(Op::Add { left, right }) = self.sole_producer(term) {
            let (dense, dense_norm) = self.optional_norm(left);
            let (routed, routed_norm) = self.optional_norm(right);
            add.dense = Some(dense);
            add.routed = Some(self.routed_term(routed)?);
            add.term_norms = Some([dense_norm?, routed_norm?]);
        } else if let Some(routed) = self.routed_term(term) {
            add.routed = Some(routed);
        } else if let Some(Op::AddBias { input, bias }) = self.sole_producer(term) {
            add.dense = Some(input);
            add.bias = Some(bias);
        } else {
            add.dense = Some(term);
        }
        Some(FusedOp::AddNorm(add))
    }
}
