//! Runs a plan over one batch, on the thread pool that calls it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use rayon::prelude::*;

use super::attention::Attend;
use super::epilogue::{Add, Gate, OutputRows, Qkv, Store};
use super::experts::Routes;
use super::linear::{PackInput, Packed, Part, input_stride, multiply};
use super::memory::Buffer;
use super::pages::LayerPages;
use super::sample::Sample;
use super::simd::Isa;
use crate::backend::Batch;
use crate::model::{LayerId, MatrixId, Norm, Rows, ValueId};
use crate::plan::{BufferId, Epilogue, FusedOp, Linear, Plan};
use crate::{PageId, Program, SampledToken, WorkspaceSize};

/// Fewer rows than this are done sooner than another thread can be asked to do them.
pub(super) const TASK_ROWS: usize = 16;

/// What all steps share.
pub(super) struct LoadedModel {
    pub isa: Isa,
    pub program: Program,
    pub plan: Plan,
    pub matrices: Vec<Packed>,
    pub vectors: Vec<Vec<f32>>,
    pub kv_buffers: Vec<Buffer>,
    /// One token for each stream, and those of drafts. A stream's jobs run in order, which orders the accesses.
    pub last_sampled: Vec<AtomicU32>,
    /// Each stream's ring of states for a drafter, which is allocated when it is first written.
    pub states: Vec<Mutex<Vec<f32>>>,
}

/// The scratch memory of one step in flight.
pub(super) struct Workspace {
    /// The plan's buffers, all in f32. A value is rounded to bf16 when it is packed for a linear.
    buffers: Vec<Vec<f32>>,
    pub routes: HashMap<BufferId, Routes>,
    /// The input of the linear that is running.
    pub packed_inputs: Vec<u32>,
    /// For each RoPE, `[tokens, head_dim / 2, (cos, sin)]`.
    pub cos_sin: Vec<Vec<f32>>,
}

impl Workspace {
    pub fn new(loaded: &LoadedModel, size: WorkspaceSize) -> Self {
        let LoadedModel { program, plan, .. } = loaded;
        let words = |matrix: MatrixId| input_stride(program.matrices[matrix.0].cols);
        let dense = plan.linears().map(|linear| words(linear.weight));
        let routed = program
            .moes
            .iter()
            .map(|moe| moe.routing.top_k * words(moe.gate_up).max(words(moe.down)));
        let words_per_token = dense.chain(routed).max().unwrap_or(0);
        let buffers = plan
            .buffers
            .iter()
            .map(|buffer| vec![0.0; buffer.len(size, |rows| rows)]);
        Self {
            buffers: buffers.collect(),
            routes: HashMap::new(),
            packed_inputs: vec![0; size.tokens() * words_per_token],
            cos_sin: vec![Vec::new(); program.ropes.len()],
        }
    }
}

/// One step's forward pass.
pub(super) struct Pass<'a> {
    pub loaded: &'a LoadedModel,
    pub batch: &'a Batch<'a>,
    pub workspace: &'a mut Workspace,
}

/// The rows of a stored value.
#[derive(Clone, Copy)]
pub(super) struct InputRows<'a> {
    values: &'a [f32],
    stride: usize,
}

impl<'a> InputRows<'a> {
    /// The row with any padding.
    pub fn row(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.stride]
    }
}

impl LoadedModel {
    /// Computes the logits, and returns how many distinct experts ran.
    pub fn forward(&self, batch: &Batch<'_>, workspace: &mut Workspace) -> usize {
        for (rope, cos_sin) in self.program.ropes.iter().zip(&mut workspace.cos_sin) {
            cos_sin.clear();
            for token in &batch.tokens {
                rope.extend_cos_sin(token.position, cos_sin);
            }
        }
        let mut pass = Pass {
            loaded: self,
            batch,
            workspace,
        };
        let mut experts = 0;
        for op in self.plan.ops_of(batch.pass) {
            match *op {
                FusedOp::Embedding {
                    table,
                    scale,
                    output,
                } => pass.embedding(table, scale, output),
                FusedOp::Linear(linear) => pass.linear(linear),
                FusedOp::QkNormRope {
                    qkv,
                    layer,
                    queries,
                } => pass.qk_norm_rope(qkv, layer, queries),
                FusedOp::Attention {
                    queries,
                    layer,
                    output,
                } => pass.attention(queries, layer, output),
                FusedOp::Route {
                    scores,
                    moe,
                    routes,
                } => experts += pass.route(scores, moe, routes),
                FusedOp::Experts(op) => pass.experts(op),
                FusedOp::DeltaNet { op, output, .. } => pass.delta_net(op, output),
                FusedOp::TokenShift {
                    input,
                    layer,
                    output,
                } => pass.token_shift(input, layer, output),
                FusedOp::SigmoidGate { op, output } => pass.sigmoid_gate(op, output),
                FusedOp::AddNorm(ref op) => pass.add_norm(op),
                FusedOp::PerLayerEmbedding { op, output } => pass.per_layer_embedding(op, output),
                FusedOp::Softcap { cap, output, .. } => pass.softcap(cap, output),
                FusedOp::Tap { op, output } => pass.tap(op, output),
                FusedOp::BlockConv(convolution) => pass.block_conv(convolution),
                FusedOp::SaveState { input, .. } => pass.save_state(input),
                FusedOp::LoadState { output } => pass.load_state(output),
                FusedOp::Normalize { .. } => {
                    unreachable!("this back end's target fuses norms into linears")
                }
            }
        }
        experts
    }

    /// Samples from the logits that [`forward`](Self::forward) has left.
    pub fn sample(
        &self,
        batch: &Batch<'_>,
        workspace: &mut Workspace,
    ) -> Vec<Option<SampledToken>> {
        let pass = Pass {
            loaded: self,
            batch,
            workspace,
        };
        pass.sample()
    }

    pub fn gain_and_eps(&self, norm: Norm) -> (&[f32], f32) {
        (&self.vectors[norm.gain.0], norm.eps)
    }

    pub fn pages(&self, layer: LayerId) -> LayerPages<'_> {
        let site = self.program.kv.sites[layer.0];
        LayerPages {
            buffer: self.kv_buffers[site.buffer].shared(),
            slot_len: self.program.kv.slot_len,
            heads: self.program.attention(layer).heads,
            dtype: self.program.kv.dtype,
            site,
        }
    }
}

impl Pass<'_> {
    pub fn input(&self, id: ValueId) -> InputRows<'_> {
        let value = self.loaded.plan.value(id);
        InputRows {
            values: &self.workspace.buffers[value.buffer.0],
            stride: value.stride,
        }
    }

    /// Calls `kernel` with the buffer of the value `id` and its stride. The pass's other buffers can be read meanwhile.
    pub fn write(&mut self, id: ValueId, kernel: impl FnOnce(&Self, &mut [f32], usize)) {
        let value = self.loaded.plan.value(id);
        let mut buffer = std::mem::take(&mut self.workspace.buffers[value.buffer.0]);
        kernel(self, &mut buffer, value.stride);
        self.workspace.buffers[value.buffer.0] = buffer;
    }

    pub fn row_count(&self, id: ValueId) -> usize {
        match self.loaded.plan.value(id).rows {
            Rows::Tokens => self.batch.tokens.len(),
            Rows::Sampled => self.batch.samples.len(),
        }
    }

    /// Makes `id` the token that follows the batch's `token`.
    pub fn set_result(&self, token: usize, id: u32) {
        self.loaded.last_sampled[self.batch.tokens[token].result_slot as usize]
            .store(id, Ordering::Relaxed);
    }

    pub fn token_id(&self, token: usize) -> u32 {
        let token = &self.batch.tokens[token];
        token.id.unwrap_or_else(|| {
            self.loaded.last_sampled[token.slot as usize].load(Ordering::Relaxed)
        })
    }

    /// Packs `count` rows as the input of a product with `weight`. `source_row` says which row of `input` each comes from.
    pub fn pack_inputs(
        &mut self,
        input: ValueId,
        norm: Option<Norm>,
        weight: MatrixId,
        count: usize,
        source_row: impl Fn(usize) -> usize + Sync,
    ) {
        let loaded = self.loaded;
        let matrix = &loaded.program.matrices[weight.0];
        let values = &self.workspace.buffers[loaded.plan.value(input).buffer.0];
        let norm = norm.map(|norm| loaded.gain_and_eps(norm));
        let rows = self
            .workspace
            .packed_inputs
            .par_chunks_mut(input_stride(matrix.cols));
        rows.take(count)
            .enumerate()
            .with_min_len(TASK_ROWS)
            .for_each(|(row, words)| {
                loaded.isa.run(PackInput {
                    values: &values[source_row(row) * matrix.cols..][..matrix.cols],
                    norm,
                    format: matrix.format,
                    words,
                });
            });
    }

    fn linear(&mut self, linear: Linear) {
        for (section, first_row) in linear.sections(&self.loaded.program) {
            self.linear_section(section, first_row);
        }
    }

    fn linear_section(&mut self, linear: Linear, first_row: usize) {
        let loaded = self.loaded;
        let batch = self.batch;
        let count = self.row_count(linear.output);
        let source_row = |row: usize| match linear.input.select_sampled {
            true => batch.samples[row].token,
            false => row,
        };
        self.pack_inputs(
            linear.input.value,
            linear.input.norm,
            linear.weight,
            count,
            source_row,
        );

        let isa = loaded.isa;
        let weight = &loaded.matrices[linear.weight.0];
        let whole = [Part {
            tokens: 0..count,
            rows: 0..loaded.program.matrices[linear.weight.0].padded_rows(),
        }];
        self.write(linear.output, |pass, output, stride| {
            let inputs = &pass.workspace.packed_inputs;
            let output = OutputRows::new(output, stride);
            match linear.epilogue {
                Epilogue::Store { softcap } => {
                    assert!(
                        softcap.is_none(),
                        "this back end's target keeps softcaps apart"
                    );
                    multiply(isa, weight, inputs, &whole, &Store(output, first_row));
                }
                Epilogue::AddResidual { .. } => multiply(isa, weight, inputs, &whole, &Add(output)),
                Epilogue::Gate(activation) => multiply(
                    isa,
                    weight,
                    inputs,
                    &whole,
                    &Gate(output, activation.coefficients()),
                ),
                Epilogue::Qkv { layer } => {
                    let epilogue = Qkv {
                        queries: output,
                        pages: loaded.pages(layer),
                        batch,
                        cos_sin: &pass.workspace.cos_sin[loaded.program.attention(layer).rope],
                    };
                    multiply(isa, weight, inputs, &whole, &epilogue);
                }
            }
        });
    }

    /// Runs one task for each KV head of each token.
    fn attention(&mut self, queries: ValueId, layer: LayerId, output: ValueId) {
        let loaded = self.loaded;
        let batch = self.batch;
        let attention = loaded.program.attention(layer);
        let pages = loaded.pages(layer);
        let heads = attention.heads;
        let task_width = heads.group() * heads.dim;
        self.write(output, |pass, output, stride| {
            let queries = pass.input(queries);
            let tasks = output[..batch.tokens.len() * stride].par_chunks_mut(task_width);
            tasks.enumerate().for_each(|(task, out)| {
                let token = task / heads.kv;
                let kv_head = task % heads.kv;
                let query = &batch.tokens[token];
                let ahead = if attention.sees_block {
                    query.block_rest
                } else {
                    0
                };
                let mut visible = attention.window.visible_ahead(query.query_position, ahead);
                visible[1].start = visible[1].start.max(attention.skips_first_key.into());
                loaded.isa.run(Attend {
                    pages,
                    table: pages.table(batch, token, kv_head),
                    head_offset: pages.keys_offset(PageId(0), kv_head),
                    visible,
                    scale: attention.scale,
                    sink_logits: attention.sink_logits.map_or(&[], |logits| {
                        &loaded.vectors[logits.0][kv_head * heads.group()..]
                    }),
                    queries: &queries.row(token)[kv_head * task_width..][..task_width],
                    out,
                });
            });
        });
    }

    pub fn sample(&self) -> Vec<Option<SampledToken>> {
        let logits = self.loaded.plan.logits_of(self.batch.pass);
        let vocab_size = self.loaded.program.shapes()[logits.0].width;
        let logits = self.input(logits);
        let samples = self.batch.samples.par_iter().enumerate();
        let sampled = samples.map(|(row, sample)| {
            let is_fed_back = self.batch.tokens[sample.token].id.is_none();
            let sampled = self.loaded.isa.run(Sample {
                logits: &logits.row(row)[..vocab_size],
                params: &sample.params,
                adjustments: &sample.adjustments,
                mask: sample.mask.as_deref(),
                uncounted: is_fed_back.then(|| self.token_id(sample.token)),
                noise_key: sample.noise_key,
            });
            let token = sampled.as_ref().map_or(0, |sampled| sampled.chosen.token);
            self.set_result(sample.token, token);
            sampled
        });
        sampled.collect()
    }
}
