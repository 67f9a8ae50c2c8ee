//! Turns a plan into the list of kernels of one forward pass, with their buffers. It needs no device.

mod drafter;
mod linear;
mod recurrent;

use super::kernels::{self, Kernel, LayerKv, Lookup, Pool, Qkv};
use super::launch::{Launch, Operand};
use super::limits::Limits;
use super::tiling::{RowSource, TileSize, Tiling};
use crate::Error;
use crate::model::*;
use crate::plan::{AddNorm, FusedOp, PassKind, Plan, Target};

pub(super) const TARGET: Target = Target {
    name: "wgpu",
    norm_into_linear: true,
    norms_per_add: 0,
    softcap_into_linear: true,
};

/// Every binding needs a buffer, so one that a kernel does not read gets the step's inputs.
const UNUSED: Operand = Operand::Inputs;

fn vector(id: Option<VectorId>) -> Operand {
    id.map_or(UNUSED, Operand::Vector)
}

fn gain(norm: Option<Norm>) -> Operand {
    vector(norm.map(|norm| norm.gain))
}

fn eps(norm: Option<Norm>) -> Option<u32> {
    norm.map(|norm| norm.eps.to_bits())
}

pub(super) struct Launches {
    /// The kernels up to the logits.
    pub forward: Vec<Launch>,
    pub sample: Kernel,
    /// All kernels of one of the drafter's passes.
    pub draft: Vec<Launch>,
    /// The kernels that copy pages into the transfer window, and out of it.
    pub page_copies: [Kernel; 2],
}

impl Launches {
    pub fn new(
        program: &Program,
        plan: &Plan,
        limits: Limits,
        tiling: Tiling,
        pool: Pool,
    ) -> Result<Self, Error> {
        let mut builder = Builder {
            program,
            plan,
            limits,
            tiling,
            pool,
            launches: Vec::new(),
        };
        for op in plan.ops_of(PassKind::Model) {
            builder.add(op)?;
        }
        let forward = std::mem::take(&mut builder.launches);
        if let Some(drafter) = &program.drafter {
            for op in plan.ops_of(PassKind::Drafter) {
                builder.add(op)?;
            }
            builder.sample_drafts(drafter)?;
        }
        Ok(Self {
            forward,
            sample: builder.sample(PassKind::Model),
            draft: builder.launches,
            page_copies: [true, false].map(|into_window| {
                Kernel::PageCopy(kernels::PageCopy {
                    pool,
                    depth: program.kv.depth,
                    into_window,
                })
            }),
        })
    }
}

struct Builder<'a> {
    program: &'a Program,
    plan: &'a Plan,
    limits: Limits,
    tiling: Tiling,
    pool: Pool,
    launches: Vec<Launch>,
}

impl Builder<'_> {
    fn push(&mut self, kernel: Kernel, operands: impl Into<Vec<Operand>>) {
        self.launches.push(Launch {
            kernel,
            operands: operands.into(),
            build: None,
        });
    }

    fn push_build(
        &mut self,
        build: (RowSource, TileSize),
        kernel: Kernel,
        operands: impl Into<Vec<Operand>>,
    ) {
        self.launches.push(Launch {
            kernel,
            operands: operands.into(),
            build: Some(build),
        });
    }

    fn sample(&self, pass: PassKind) -> Kernel {
        let logits = self.plan.logits_of(pass);
        Kernel::Sample(kernels::Sample {
            vocab_size: self.program.shapes()[logits.0].width,
            width: self.plan.value(logits).stride,
        })
    }

    fn scratch(&self, value: ValueId) -> Operand {
        Operand::Scratch(self.plan.value(value).buffer)
    }

    fn expert_tiles(&self, routes: ValueId) -> Operand {
        Operand::ExpertTiles(self.plan.value(routes).buffer)
    }

    fn banks(&self, layer: LayerId) -> Operand {
        Operand::Banks(self.program.kv.sites[layer.0].buffer)
    }

    fn add(&mut self, op: &FusedOp) -> Result<(), Error> {
        match *op {
            FusedOp::Embedding {
                table,
                scale,
                output,
            } => {
                for (shard, lookup) in self.lookups(table, scale)? {
                    self.push(
                        Kernel::Embed(lookup),
                        [
                            Operand::Inputs,
                            Operand::LastSampled,
                            shard,
                            self.scratch(output),
                        ],
                    );
                }
            }
            FusedOp::Linear(linear) => self.linear(linear)?,
            FusedOp::QkNormRope {
                qkv,
                layer,
                queries,
            } => self.qk_norm_rope(qkv, layer, queries),
            FusedOp::Attention {
                queries,
                layer,
                output,
            } => self.attention(queries, layer, output),
            FusedOp::Route {
                scores,
                moe,
                routes,
            } => self.route(scores, moe, routes),
            FusedOp::DeltaNet { op, output, .. } => self.delta_net(op, output),
            FusedOp::TokenShift {
                input,
                layer,
                output,
            } => self.token_shift(input, layer, output),
            FusedOp::SigmoidGate { op, output } => self.sigmoid_gate(op, output),
            FusedOp::Experts(experts) => self.experts(experts)?,
            FusedOp::AddNorm(ref add) => self.add_norm(add),
            FusedOp::PerLayerEmbedding { op, output } => self.per_layer_embedding(op, output)?,
            FusedOp::Tap { op, output } => self.tap(op, output),
            FusedOp::BlockConv(convolution) => self.block_conv(convolution),
            FusedOp::SaveState { input, .. } => self.copy_state(input, true),
            FusedOp::LoadState { output } => self.copy_state(output, false),
            FusedOp::Normalize { .. } | FusedOp::Softcap { .. } => return Err(TARGET.decline(op)),
        }
        Ok(())
    }

    /// Each shard of an embedding table, and the rows that it holds.
    fn lookups(&self, table: MatrixId, scale: f32) -> Result<Vec<(Operand, Lookup)>, Error> {
        let matrix = &self.program.matrices[table.0];
        let mut lookups = Vec::new();
        for (shard, rows) in self.limits.shards(matrix)?.into_iter().enumerate() {
            let lookup = Lookup {
                first_row: rows.start,
                rows: rows.len(),
                format: kernels::RowFormat::of(matrix),
                scale: scale.to_bits(),
            };
            lookups.push((Operand::Shard(table, shard), lookup));
        }
        Ok(lookups)
    }

    fn per_layer_embedding(&mut self, op: PerLayerEmbedding, output: ValueId) -> Result<(), Error> {
        for (shard, table) in self.lookups(op.table, op.scale)? {
            let kernel = kernels::PerLayerEmbedding {
                table,
                first_column: op.first_column,
                width: op.width,
                activation: op.activation,
                eps: op.norm.eps.to_bits(),
            };
            let operands = [
                Operand::Inputs,
                Operand::LastSampled,
                shard,
                self.scratch(op.projected),
                self.scratch(op.gate),
                gain(Some(op.norm)),
                self.scratch(output),
            ];
            self.push(Kernel::PerLayerEmbedding(kernel), operands);
        }
        Ok(())
    }

    fn qkv(&self, layer: LayerId) -> Qkv {
        let attention = self.program.attention(layer);
        let site = self.program.kv.sites[layer.0];
        let earlier_ropes = self.program.ropes[..attention.rope].iter();
        Qkv {
            place: LayerKv {
                heads: attention.heads,
                group: site.group,
                slot_heads: site.slot_heads,
                dtype: self.program.kv.dtype,
                pool: self.pool,
            },
            cos_sin: earlier_ropes.map(|rope| 2 * rope.frequencies.len()).sum(),
        }
    }

    fn attention(&mut self, queries: ValueId, layer: LayerId, output: ValueId) {
        let attention = self.program.attention(layer);
        let has_tiles = self.tiling.tiles_queries(usize::MAX);
        for is_tiled in [false].into_iter().chain(has_tiles.then_some(true)) {
            let kernel = kernels::Attention {
                place: self.qkv(layer).place,
                window: attention.window,
                scale: attention.scale.to_bits(),
                is_tiled,
                has_sink_logits: attention.sink_logits.is_some(),
                sees_block: attention.sees_block,
                first_key: attention.skips_first_key.into(),
            };
            let operands = [
                Operand::Inputs,
                self.scratch(queries),
                vector(attention.sink_logits),
                self.scratch(output),
                self.banks(layer),
            ];
            self.push(Kernel::Attention(kernel), operands);
        }
    }

    fn qk_norm_rope(&mut self, qkv: ValueId, layer: LayerId, queries: ValueId) {
        let attention = self.program.attention(layer);
        let kernel = kernels::QkNormRope {
            qkv: self.qkv(layer),
            count: self.program.layers[layer.0].projected_heads(),
            first_column: self.program.layers[layer.0].first_column(),
            stride: self.plan.value(qkv).stride,
            has_bias: attention.bias.is_some(),
            norm: eps(attention.norm),
            norms_values: attention.norms_values,
            query_beta: attention
                .query_scaling
                .map_or(0, |scaling| scaling.beta.to_bits()),
            query_period: attention.query_scaling.map_or(0, |scaling| scaling.period),
        };
        let operands = [
            Operand::Inputs,
            self.scratch(qkv),
            vector(attention.bias),
            gain(attention.norm),
            self.scratch(queries),
            self.banks(layer),
        ];
        self.push(Kernel::QkNormRope(kernel), operands);
    }

    fn route(&mut self, scores: ValueId, moe: MoeId, routes: ValueId) {
        let Moe {
            routing,
            expert_scales,
            biases,
            ..
        } = self.program.moes[moe.0];
        let top_k = kernels::TopK {
            routing,
            has_biases: biases.is_some(),
            has_weights: expert_scales.is_some(),
        };
        self.push(
            Kernel::TopK(top_k),
            [
                self.scratch(scores),
                vector(biases.map(|biases| biases.router)),
                vector(expert_scales),
                self.scratch(routes),
            ],
        );
        let source = RowSource::Experts(routing);
        for size in self.tiling.builds() {
            let kernel = kernels::SortByExpert {
                routing,
                tile_tokens: self.tiling.tile_tokens(size, source),
            };
            let operands = [
                Operand::Inputs,
                self.scratch(routes),
                self.expert_tiles(routes),
                Operand::Outcomes,
            ];
            self.push_build((source, size), Kernel::SortByExpert(kernel), operands);
        }
    }

    fn sigmoid_gate(&mut self, op: SigmoidGate, output: ValueId) {
        let kernel = kernels::SigmoidGate {
            width: self.plan.value(output).stride,
            gate_stride: self.plan.value(op.gates).stride,
            first_column: op.first_column,
            gate_step: op.is_per_column.into(),
        };
        self.push(
            Kernel::SigmoidGate(kernel),
            [self.scratch(op.gates), self.scratch(output)],
        );
    }

    fn add_norm(&mut self, add: &AddNorm) {
        let kernel = kernels::AddNorm {
            hidden: self.plan.value(add.output).stride,
            has_dense: add.dense.is_some(),
            has_bias: add.bias.is_some(),
            top_k: add
                .routed
                .map_or(0, |routed| self.program.moes[routed.moe.0].routing.top_k),
            term_norms: add
                .term_norms
                .map(|norms| norms.map(|norm| norm.eps.to_bits())),
            norm: eps(add.norm),
            is_scaled: add.scale.is_some(),
        };
        let operands = [
            add.dense.map_or(UNUSED, |dense| self.scratch(dense)),
            vector(add.bias),
            add.routed
                .map_or(UNUSED, |routed| self.scratch(routed.expert_outputs)),
            gain(add.term_norms.map(|[dense, _]| dense)),
            gain(add.term_norms.map(|[_, routed]| routed)),
            gain(add.norm),
            vector(add.scale),
            self.scratch(add.output),
        ];
        self.push(Kernel::AddNorm(kernel), operands);
    }
}
