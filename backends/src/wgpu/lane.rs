//! The buffers that one step in flight borrows, with the forward pass bound to them.

use super::inputs::{Inputs, read_outcome};
use super::kernels::tile;
use super::kernels::wire::{EXPERTS, OUTCOME_WORDS};
use super::launch::{Operand, REGISTERS, Register, most_tiles};
use super::load::Loaded;
use super::memory::{Buffer, Readback};
use super::pipelines::Bound;
use crate::model::padded;
use crate::{Error, LaneShape, Row, Sampled};

const FIRST_ADJUSTMENT_BYTES: usize = 64 << 10;

pub(super) struct Lane {
    /// One for each launch of the plan.
    forward: Vec<Bound>,
    sample: Bound,
    /// One for each [`Register`].
    registers: Vec<Buffer>,
    /// It grows as needed, as few steps have many.
    adjustments: Buffer,
    readback: Readback,
    /// Of the step in flight.
    top_counts: Vec<usize>,
}

/// The bytes of each [`Register`].
pub(super) fn register_bytes(
    program: &crate::Program,
    shape: LaneShape,
    max_context: usize,
) -> [usize; REGISTERS] {
    let widths = program.widths();
    let tokens = shape.tokens();
    let hidden = program.hidden_size;
    let words = [
        Inputs::max_words(program, shape, max_context),
        tokens * hidden,
        tokens * widths.branch,
        tokens * widths.projected,
        tokens * widths.input,
        tokens * widths.input,
        tokens * widths.input.max(widths.chosen * widths.expert),
        tokens * widths.chosen * 2,
        program
            .routing
            .map_or(0, |routing| 1 + most_tiles(routing, tokens) * tile::WORDS),
        tokens * widths.chosen * hidden,
        shape.rows * padded(program.vocab_size),
        shape.rows * OUTCOME_WORDS,
    ];
    words.map(|words| 4 * words)
}

fn bind_sample(
    loaded: &mut Loaded,
    registers: &[Buffer],
    adjustments: &Buffer,
) -> Result<Bound, Error> {
    let [inputs, logits, outcomes] = [Register::Inputs, Register::Logits, Register::Outcomes]
        .map(|register| &registers[register as usize]);
    let buffers = [inputs, logits, adjustments, &loaded.last_sampled, outcomes];
    loaded
        .pipelines
        .bind(&loaded.allocator.gpu, loaded.plan.sample, buffers)
}

impl Lane {
    pub fn new(loaded: &mut Loaded, shape: LaneShape, max_context: usize) -> Result<Self, Error> {
        let allocator = &loaded.allocator;
        let registers = register_bytes(&loaded.program, shape, max_context).into_iter();
        let registers = registers
            .map(|bytes| allocator.reserve(bytes))
            .collect::<Result<Vec<_>, _>>()?;
        let mut forward = Vec::new();
        for launch in &loaded.plan.launches {
            let buffers = launch.operands.iter().flat_map(|operand| match *operand {
                Operand::Lane(register) => std::slice::from_ref(&registers[register as usize]),
                Operand::Shard(matrix, shard) => {
                    std::slice::from_ref(&loaded.matrices[matrix.0][shard])
                }
                Operand::Vector(vector) => std::slice::from_ref(&loaded.vectors[vector.0]),
                Operand::LastSampled => std::slice::from_ref(&loaded.last_sampled),
                Operand::Banks(buffer) => &loaded.kv_banks[buffer],
            });
            forward.push(
                loaded
                    .pipelines
                    .bind(&allocator.gpu, launch.kernel, buffers)?,
            );
        }
        let adjustments = allocator.reserve(FIRST_ADJUSTMENT_BYTES)?;
        Ok(Self {
            readback: Readback::new(&allocator.gpu, registers[Register::Outcomes as usize].bytes)?,
            sample: bind_sample(loaded, &registers, &adjustments)?,
            forward,
            registers,
            adjustments,
            top_counts: Vec::new(),
        })
    }

    /// Records a step on an encoder of its own, and submits that. The lane must be free.
    pub fn submit(&mut self, loaded: &mut Loaded, rows: &[Row<'_>]) -> Result<(), Error> {
        let Inputs {
            words,
            adjustments,
            tokens,
            top_counts,
        } = Inputs::new(&loaded.program, rows);
        let adjustments: &[u8] = bytemuck::cast_slice(&adjustments);
        let draws = top_counts.len();
        if adjustments.len() > self.adjustments.bytes {
            let larger = loaded.allocator.reserve(
                adjustments
                    .len()
                    .next_power_of_two()
                    .min(loaded.limits.binding_bytes),
            )?;
            self.sample = bind_sample(loaded, &self.registers, &larger)?;
            self.adjustments = larger;
        }
        self.top_counts = top_counts;
        let gpu = &loaded.allocator.gpu;
        gpu.guard(|| {
            gpu.queue.write_buffer(
                &self.registers[Register::Inputs as usize].raw,
                0,
                bytemuck::cast_slice(&words),
            );
            if !adjustments.is_empty() {
                gpu.queue
                    .write_buffer(&self.adjustments.raw, 0, adjustments);
            }
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            let outcomes = &self.registers[Register::Outcomes as usize];
            encoder.clear_buffer(&outcomes.raw, 4 * EXPERTS as u64, Some(4));
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (bound, launch) in self.forward.iter().zip(&loaded.plan.launches) {
                bound.dispatch(&mut pass, launch.grid(tokens, draws));
            }
            self.sample.dispatch(&mut pass, [draws, 1]);
            drop(pass);
            self.readback
                .submit(gpu, encoder, outcomes, 4 * draws.max(1) * OUTCOME_WORDS);
            Ok(())
        })
        .map_err(Error::into_fatal)
    }

    /// Waits for the step in flight, and gives its draws and its count of distinct experts.
    pub fn collect(&mut self, loaded: &Loaded) -> Result<(Vec<Option<Sampled>>, usize), Error> {
        let results = self.readback.take(&loaded.allocator.gpu, true, |bytes| {
            let words: Vec<u32> = bytemuck::pod_collect_to_vec(bytes);
            let outcomes = words.chunks(OUTCOME_WORDS).zip(&self.top_counts);
            (
                outcomes
                    .map(|(words, &top_count)| read_outcome(words, top_count))
                    .collect(),
                words[EXPERTS] as usize,
            )
        });
        Ok(results?.expect("it waited"))
    }
}
