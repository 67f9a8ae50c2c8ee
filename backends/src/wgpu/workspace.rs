//! The buffers that one step in flight borrows, with the forward pass bound to them.

use std::collections::HashMap;

use super::adapter::Gpu;
use super::inputs::{Inputs, read_outcome};
use super::kernels::abi::{EXPERTS, OUTCOME_WORDS};
use super::kernels::{Narrow, Normalize, layout, tile};
use super::launch::{Operand, most_tiles};
use super::load::LoadedModel;
use super::memory::Buffer;
use super::pipelines::Bound;
use super::readback::Readback;
use super::stream::Stream;
use super::tiling::{RowSource, TileSize, Tiling};
use crate::backend::Batch;
use crate::model::Matrix;
use crate::plan::{BufferId, FusedOp, Layout, PassKind, Plan};
use crate::{Error, FinishedStep, Program, WorkspaceId, WorkspaceSize};

const FIRST_ADJUSTMENT_BYTES: usize = 64 << 10;

pub(super) struct Workspace {
    /// One for each launch of the forward pass.
    forward: Vec<Bound>,
    sample: Bound,
    /// One for each launch of a drafter's pass.
    draft: Vec<Bound>,

    buffers: HashMap<Operand, Buffer>,
    /// Logit adjustments and masks. It grows as needed, as few steps have many.
    adjustments: Buffer,
    pub readback: Readback,
    /// For each sample of the step in flight and then each draft token, how many of the likeliest tokens it reports.
    top_counts: Vec<usize>,
    sample_count: usize,
    /// Where its late masks go among the adjustments.
    late_masks: Vec<u64>,
}

/// The most f16 values that one token has as the input of any linear.
fn most_narrowed_values(program: &Program) -> usize {
    let stride = |matrix: &Matrix| Narrow::stride(matrix.cols);
    let slots = program
        .moes
        .iter()
        .map(|moe| moe.routing.top_k * stride(&program.matrices[moe.down.0]));
    program
        .matrices
        .iter()
        .map(stride)
        .chain(slots)
        .fold(0, usize::max)
}

/// Each of a workspace's buffers, with its size in bytes.
pub(super) fn buffer_sizes(
    program: &Program,
    plan: &Plan,
    tiling: Tiling,
    size: WorkspaceSize,
    max_context: usize,
) -> Vec<(Operand, usize)> {
    let mut words = vec![
        (
            Operand::Inputs,
            Inputs::max_words(program, size, max_context),
        ),
        // There are fewer draft tokens than samples.
        (Operand::Outcomes, 2 * size.sequences * OUTCOME_WORDS),
        (
            Operand::Normalized,
            size.tokens()
                * match tiling.on_matrix_cores {
                    true => most_narrowed_values(program) / 2,
                    false => Normalize::stride(widest_normed_input(program, plan)),
                },
        ),
    ];
    for (index, buffer) in plan.buffers.iter().enumerate() {
        let id = BufferId(index);
        if let Layout::Routes(routing) = buffer.layout {
            words.push((Operand::Scratch(id), 2 * size.tokens() * routing.top_k));
            let tile_words = TileSize::ALL.map(|build| {
                let tile_tokens = tiling.tile_tokens(build, RowSource::Experts(routing));
                1 + most_tiles(routing, size.tokens(), tile_tokens) * tile::words(tile_tokens)
            });
            words.push((
                Operand::ExpertTiles(id),
                tile_words.into_iter().fold(0, usize::max),
            ));
        } else {
            words.push((Operand::Scratch(id), buffer.len(size, |rows| rows)));
        }
    }
    words
        .into_iter()
        .map(|(operand, words)| (operand, 4 * words))
        .collect()
}

fn widest_normed_input(program: &Program, plan: &Plan) -> usize {
    let normed = plan.ops.iter().filter_map(|op| match op {
        FusedOp::Linear(linear) => linear.input.norm.map(|_| linear.weight),
        FusedOp::Experts(experts) => experts
            .input
            .norm
            .map(|_| program.moes[experts.moe.0].gate_up),
        _ => None,
    });
    normed
        .map(|matrix| program.matrices[matrix.0].cols)
        .fold(0, usize::max)
}

fn bind_sample(
    loaded: &mut LoadedModel,
    buffers: &HashMap<Operand, Buffer>,
    adjustments: &Buffer,
) -> Result<Bound, Error> {
    let logits = Operand::Scratch(
        loaded
            .plan
            .value(loaded.plan.logits_of(PassKind::Model))
            .buffer,
    );
    let bindings = [
        &buffers[&Operand::Inputs],
        &buffers[&logits],
        adjustments,
        &loaded.last_sampled,
        &buffers[&Operand::Outcomes],
    ];
    loaded
        .pipelines
        .bind(&loaded.allocator.gpu, loaded.launches.sample, bindings)
}

impl Workspace {
    pub fn new(
        loaded: &mut LoadedModel,
        size: WorkspaceSize,
        max_context: usize,
    ) -> Result<Self, Error> {
        let allocator = &loaded.allocator;
        let mut buffers = HashMap::new();
        for (operand, bytes) in buffer_sizes(
            &loaded.program,
            &loaded.plan,
            loaded.tiling,
            size,
            max_context,
        ) {
            buffers.insert(operand, allocator.reserve(bytes)?);
        }
        let mut forward = Vec::new();
        for launch in loaded.launches.forward.iter().chain(&loaded.launches.draft) {
            let bindings = launch.operands.iter().flat_map(|operand| match *operand {
                Operand::Inputs
                | Operand::Outcomes
                | Operand::Normalized
                | Operand::Scratch(_)
                | Operand::ExpertTiles(_) => std::slice::from_ref(&buffers[operand]),
                Operand::Shard(matrix, shard) => {
                    std::slice::from_ref(&loaded.matrices[matrix.0][shard])
                }
                Operand::Vector(vector) => std::slice::from_ref(&loaded.vectors[vector.0]),
                Operand::LastSampled => std::slice::from_ref(&loaded.last_sampled),
                Operand::States => std::slice::from_ref(&loaded.states),
                Operand::Banks(buffer) => &loaded.kv_banks[buffer],
            });
            forward.push(
                loaded
                    .pipelines
                    .bind(&allocator.gpu, launch.kernel, bindings)?,
            );
        }
        let adjustments = allocator.reserve(FIRST_ADJUSTMENT_BYTES)?;
        Ok(Self {
            readback: Readback::new(
                allocator,
                &mut loaded.pipelines,
                buffers[&Operand::Outcomes].bytes,
            )?,
            sample: bind_sample(loaded, &buffers, &adjustments)?,
            draft: forward.split_off(loaded.launches.forward.len()),
            forward,
            buffers,
            sample_count: 0,
            adjustments,
            top_counts: Vec::new(),
            late_masks: Vec::new(),
        })
    }

    /// Records a step on a stream, and submits it. The workspace must be free.
    pub fn submit(
        &mut self,
        loaded: &mut LoadedModel,
        stream: &mut Stream,
        batch: &Batch<'_>,
    ) -> Result<(), Error> {
        let Inputs {
            words,
            adjustments,
            late_masks,
            size,
        } = Inputs::new(&loaded.program, loaded.tiling, batch);
        self.late_masks = late_masks;
        let adjustments: &[u8] = bytemuck::cast_slice(&adjustments);
        let samples = batch.samples.len();
        if adjustments.len() > self.adjustments.bytes {
            let larger = loaded.allocator.reserve(
                adjustments
                    .len()
                    .next_power_of_two()
                    .min(loaded.limits.binding_bytes),
            )?;
            self.sample = bind_sample(loaded, &self.buffers, &larger)?;
            self.adjustments = larger;
        }
        let drafts = batch.draft_passes.iter().flat_map(|pass| &pass.samples);
        self.top_counts = batch
            .samples
            .iter()
            .chain(drafts)
            .map(|sample| sample.params.top_logprobs)
            .collect();
        self.sample_count = samples;
        let gpu = &loaded.allocator.gpu;
        gpu.guard(|| {
            self.submit_draft_passes(loaded, stream, batch);
            gpu.queue.write_buffer(
                &self.buffers[&Operand::Inputs].raw,
                0,
                bytemuck::cast_slice(&words),
            );
            if !adjustments.is_empty() {
                gpu.queue
                    .write_buffer(&self.adjustments.raw, 0, adjustments);
            }
            let encoder = stream.encoder(gpu);
            let outcomes = &self.buffers[&Operand::Outcomes];
            encoder.clear_buffer(&outcomes.raw, 4 * EXPERTS as u64, Some(4));
            let kernels = |pass: &mut wgpu::ComputePass<'_>| {
                for (bound, launch) in self.forward.iter().zip(&loaded.launches.forward) {
                    bound.dispatch(pass, launch.grid(loaded.tiling, size));
                }
                if self.late_masks.is_empty() {
                    self.sample.dispatch(pass, [samples, 1]);
                }
            };
            self.readback.record_kernels(gpu, encoder, kernels);
            match self.late_masks.is_empty() {
                true => self.submit_with_outcomes(gpu, stream),
                false => stream.flush(gpu),
            }
            Ok(())
        })
        .map_err(Error::into_fatal)
    }

    /// Each pass is a submission of its own, as all of them read their inputs from one buffer.
    fn submit_draft_passes(&self, loaded: &LoadedModel, stream: &mut Stream, batch: &Batch<'_>) {
        let gpu = &loaded.allocator.gpu;
        let mut first_outcome = batch.samples.len();
        for batch in &batch.draft_passes {
            let Inputs {
                mut words, size, ..
            } = Inputs::new(&loaded.program, loaded.tiling, batch);
            words[layout::FIRST_OUTCOME] = first_outcome as u32;
            first_outcome += size.samples;
            gpu.queue.write_buffer(
                &self.buffers[&Operand::Inputs].raw,
                0,
                bytemuck::cast_slice(&words),
            );
            let mut pass = stream.encoder(gpu).begin_compute_pass(&Default::default());
            for (bound, launch) in self.draft.iter().zip(&loaded.launches.draft) {
                bound.dispatch(&mut pass, launch.grid(loaded.tiling, size));
            }
            drop(pass);
            stream.flush(gpu);
        }
    }

    /// Submits the sampling of a step whose masks were late.
    pub fn bind_masks(
        &mut self,
        gpu: &Gpu,
        stream: &mut Stream,
        masks: &[&[u32]],
    ) -> Result<(), Error> {
        gpu.guard(|| {
            for (&offset, mask) in self.late_masks.iter().zip(masks) {
                gpu.queue
                    .write_buffer(&self.adjustments.raw, offset, bytemuck::cast_slice(mask));
            }
            let mut pass = stream.encoder(gpu).begin_compute_pass(&Default::default());
            self.sample.dispatch(&mut pass, [self.sample_count, 1]);
            drop(pass);
            self.submit_with_outcomes(gpu, stream);
            Ok(())
        })
        .map_err(Error::into_fatal)
    }

    fn submit_with_outcomes(&mut self, gpu: &Gpu, stream: &mut Stream) {
        let bytes = 4 * self.top_counts.len().max(1) * OUTCOME_WORDS;
        let outcomes = &self.buffers[&Operand::Outcomes];
        self.readback
            .record_copy(stream.encoder(gpu), outcomes, bytes);
        stream.submit(gpu, &self.readback);
    }

    /// Reads the step in flight, which has ended. `id` is this workspace's.
    pub fn collect(
        &mut self,
        id: WorkspaceId,
        loaded: &LoadedModel,
    ) -> Result<FinishedStep, Error> {
        self.readback.read(&loaded.allocator.gpu, |bytes| {
            let words: Vec<u32> = bytemuck::pod_collect_to_vec(bytes);
            let outcomes = words.chunks(OUTCOME_WORDS).zip(&self.top_counts);
            let mut sampled =
                Vec::from_iter(outcomes.map(|(words, &top_count)| read_outcome(words, top_count)));
            FinishedStep {
                workspace: id,
                drafts: sampled.split_off(self.sample_count),
                sampled,
                experts: words[EXPERTS] as usize,
            }
        })
    }
}
