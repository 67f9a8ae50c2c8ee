//! Runs a program over one batch, on the thread pool that calls it.

use std::sync::atomic::{AtomicU32, Ordering};

use rayon::prelude::*;

use super::attention::Attend;
use super::batch::Batch;
use super::epilogue::{Add, Gate, Qkv, Register, Store};
use super::experts::Routes;
use super::linear::{PackInput, Packed, Part, input_stride, multiply};
use super::memory::Buffer;
use super::pages::LayerPages;
use super::sample::Sample;
use super::simd::Isa;
use crate::model::{Epilogue, Linear, Matrix, Op, Prologue};
use crate::{LaneShape, PageId, Program, Sampled};

/// Fewer rows than this are done sooner than another thread can be asked to.
pub(super) const TASK_ROWS: usize = 16;

/// All that steps share.
pub(super) struct Loaded {
    pub isa: Isa,
    pub program: Program,
    pub matrices: Vec<Packed>,
    pub vectors: Vec<Vec<f32>>,
    pub kv_buffers: Vec<Buffer>,
    /// One for each stream. The order of a stream's jobs orders the accesses.
    pub last_sampled: Vec<AtomicU32>,
}

/// One lane's registers, each `[tokens, width]`. They are rounded to bf16 when they are read.
pub(super) struct Scratch {
    pub residual: Vec<f32>,
    pub branch: Vec<f32>,
    pub projected: Vec<f32>,
    pub queries: Vec<f32>,
    attended: Vec<f32>,
    pub gated: Vec<f32>,
    logits: Vec<f32>,
    pub inputs: Vec<u32>,
    pub routes: Routes,
    /// One for each rope.
    pub turns: Vec<Vec<f32>>,
}

impl Scratch {
    pub fn new(program: &Program, lane: LaneShape) -> Self {
        let register = |width| vec![0.0; lane.tokens() * width];
        let widths = program.widths();
        let routed_inputs = widths.chosen * input_stride(widths.expert.max(program.hidden_size));
        Self {
            residual: register(program.hidden_size),
            branch: register(widths.branch),
            projected: register(widths.projected),
            queries: register(widths.input),
            attended: register(widths.input),
            gated: register(widths.input),
            logits: vec![0.0; lane.rows * program.vocab_size],
            inputs: vec![0; lane.tokens() * input_stride(widths.input).max(routed_inputs)],
            routes: Routes::new(program, lane.tokens()),
            turns: vec![Vec::new(); program.ropes.len()],
        }
    }
}

impl Loaded {
    /// The draws, and the distinct experts that ran in all layers.
    pub fn forward(&self, batch: &Batch, scratch: &mut Scratch) -> (Vec<Option<Sampled>>, usize) {
        for (rope, turns) in self.program.ropes.iter().zip(&mut scratch.turns) {
            turns.clear();
            for token in &batch.tokens {
                rope.extend_turns(token.position, turns);
            }
        }
        let mut distinct = 0;
        for op in &self.program.ops {
            match op {
                Op::Embed { table, scale } => {
                    let rows = scratch.residual.chunks_mut(self.program.hidden_size);
                    for (token, row) in rows.take(batch.tokens.len()).enumerate() {
                        self.matrices[table.0].read_row(
                            self.token_id(batch, token) as usize,
                            0,
                            *scale,
                            row,
                        );
                    }
                }
                Op::Linear(linear) => self.linear(linear, batch, scratch),
                Op::Heads { layer } => self.heads(*layer, batch, scratch),
                Op::Experts(experts) => {
                    distinct += self.experts(experts, batch.tokens.len(), scratch)
                }
                Op::Merge(merge) => self.merge(merge, batch.tokens.len(), scratch),
                Op::Inject(inject) => self.inject(inject, batch, scratch),
                Op::Softcap(cap) => super::rows::softcap(
                    &mut scratch.logits[..batch.draws.len() * self.program.vocab_size],
                    *cap,
                ),
                Op::Attention { layer } => self.attention(*layer, batch, scratch),
            }
        }
        (self.sample(batch, scratch), distinct)
    }

    fn last_sampled(&self, batch: &Batch, token: usize) -> &AtomicU32 {
        &self.last_sampled[batch.stream(token).0 as usize]
    }

    pub fn token_id(&self, batch: &Batch, token: usize) -> u32 {
        let fed = || self.last_sampled(batch, token).load(Ordering::Relaxed);
        batch.tokens[token].id.unwrap_or_else(fed)
    }

    pub fn pages(&self, layer: usize) -> LayerPages<'_> {
        let site = self.program.kv.sites[layer];
        LayerPages {
            buffer: self.kv_buffers[site.buffer].shared(),
            slot_len: self.program.kv.slot_len,
            heads: self.program.layers[layer].heads,
            dtype: self.program.kv.dtype,
            site,
        }
    }

    /// Runs a linear's prologue into `scratch.inputs`, and returns how many tokens that holds.
    fn pack_inputs(&self, linear: &Linear, batch: &Batch, scratch: &mut Scratch) -> usize {
        let Matrix { cols, coding, .. } = self.program.matrices[linear.weight.0];
        let (register, norm) = match linear.prologue {
            Prologue::Residual(norm) => (
                &scratch.residual,
                norm.map(|norm| (&self.vectors[norm.gain.0][..], norm.eps)),
            ),
            Prologue::Attended => (&scratch.attended, None),
            Prologue::Gated => (&scratch.gated, None),
        };
        let draws_only = matches!(linear.epilogue, Epilogue::Logits);
        let count = if draws_only {
            batch.draws.len()
        } else {
            batch.tokens.len()
        };
        let inputs = scratch
            .inputs
            .par_chunks_mut(input_stride(cols))
            .take(count);
        inputs
            .enumerate()
            .with_min_len(TASK_ROWS)
            .for_each(|(index, words)| {
                let token = if draws_only {
                    batch.draws[index].token
                } else {
                    index
                };
                let values = &register[token * cols..][..cols];
                self.isa.run(PackInput {
                    values,
                    norm,
                    coding,
                    words,
                });
            });
        count
    }

    fn linear(&self, linear: &Linear, batch: &Batch, scratch: &mut Scratch) {
        let tokens = self.pack_inputs(linear, batch, scratch);
        let isa = self.isa;
        let weight = &self.matrices[linear.weight.0];
        let inputs = &scratch.inputs;
        let matrix = &self.program.matrices[linear.weight.0];
        let whole = &[Part {
            tokens: 0..tokens,
            rows: 0..matrix.padded_rows(),
        }];
        let rows = matrix.rows();
        match linear.epilogue {
            Epilogue::Qkv { layer } => {
                let pages = self.pages(layer);
                let sink = Qkv {
                    queries: Register::new(&mut scratch.queries, pages.heads.query_width()),
                    pages,
                    batch,
                    turns: &scratch.turns[self.program.layers[layer].rope],
                };
                multiply(isa, weight, inputs, whole, &sink);
            }
            Epilogue::Residual => {
                let sink = Add(Register::new(&mut scratch.residual, rows));
                multiply(isa, weight, inputs, whole, &sink);
            }
            Epilogue::Gate(activation) => {
                let sink = Gate(
                    Register::new(&mut scratch.gated, rows / 2),
                    activation.coefficients(),
                );
                multiply(isa, weight, inputs, whole, &sink);
            }
            Epilogue::Branch | Epilogue::Projected | Epilogue::Logits => {
                let sink = Store(match linear.epilogue {
                    Epilogue::Branch => Register::new(&mut scratch.branch, matrix.padded_rows()),
                    Epilogue::Projected => {
                        Register::new(&mut scratch.projected, matrix.padded_rows())
                    }
                    _ => Register::new(&mut scratch.logits, rows),
                });
                multiply(isa, weight, inputs, whole, &sink);
            }
        }
    }

    fn attention(&self, layer: usize, batch: &Batch, scratch: &mut Scratch) {
        let attention = self.program.layers[layer];
        let pages = self.pages(layer);
        let heads = attention.heads;
        let width = heads.group() * heads.dim;
        let len = batch.tokens.len() * heads.query_width();
        let queries = scratch.queries[..len].par_chunks(width);
        let tasks = queries.zip(scratch.attended[..len].par_chunks_mut(width));
        tasks.enumerate().for_each(|(task, (queries, out))| {
            let token = task / heads.kv;
            let position = batch.tokens[token].position;
            self.isa.run(Attend {
                pages,
                table: pages.table(batch, token, task % heads.kv),
                head_offset: pages.keys_offset(PageId(0), task % heads.kv),
                visible: attention.sight.visible(position),
                scale: attention.scale,
                queries,
                out,
            });
        });
    }

    fn sample(&self, batch: &Batch, scratch: &mut Scratch) -> Vec<Option<Sampled>> {
        let logits = scratch.logits.par_chunks(self.program.vocab_size);
        let sampled = batch.draws.par_iter().zip(logits).map(|(draw, logits)| {
            let input = &batch.tokens[draw.token];
            let sampled = self.isa.run(Sample {
                logits,
                sampler: &draw.sampler,
                adjustments: &draw.adjustments,
                mask: draw.mask.as_deref(),
                uncounted: input.id.is_none().then(|| self.token_id(batch, draw.token)),
                position: input.position + 1,
            });
            let token = sampled.as_ref().map_or(0, |sampled| sampled.chosen.token);
            self.last_sampled(batch, draw.token)
                .store(token, Ordering::Relaxed);
            sampled
        });
        sampled.collect()
    }
}
