//! Cuts a model to fit an adapter's bindings, and lists the kernels of its forward pass. It needs no
//! device.

use std::ops::Range;

use super::kernels::{
    Attention, Embed, Kernel, Linear, Output, Pool, Qkv, Sample, Shuttle, TILE_ROWS, TILE_TOKENS,
};
use crate::model::{self, Epilogue, Matrix, MatrixId, Op, Prologue};
use crate::{Error, Program};

/// wgpu's default, which every adapter has.
const MAX_GRID: usize = 65_535;
/// The bindings of the linear that stores KV, besides the banks, and one that Metal takes.
const OTHER_BINDINGS: usize = 6;
const MAX_BANKS: usize = 8;

/// What one kernel can be given.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub binding_bytes: usize,
    pub banks: usize,
}

impl Limits {
    pub fn of(limits: &wgpu::Limits) -> Self {
        // Drivers compute offsets in 32 bits, and some of them with a sign.
        let bytes = limits
            .max_storage_buffer_binding_size
            .min(limits.max_buffer_size)
            .min(i32::MAX as u64);
        let banks = limits.max_storage_buffers_per_shader_stage as usize - OTHER_BINDINGS;
        Self {
            binding_bytes: bytes as usize / 256 * 256,
            banks: banks.min(MAX_BANKS),
        }
    }

    /// How many `what` of `bytes` each fit one binding.
    pub fn fitting(self, bytes: usize, what: &str) -> Result<usize, Error> {
        match self.binding_bytes / bytes {
            0 => Err(Error::Memory(format!(
                "{what} would take {} MiB but this adapter binds at most {} MiB; lower --prefill-chunk or \
                 --max-context, or use a smaller model",
                bytes.div_ceil(1 << 20),
                self.binding_bytes >> 20
            ))),
            count => Ok(count),
        }
    }

    /// The rows of each shard of a matrix, padding included.
    pub fn shards(self, matrix: &Matrix) -> Result<Vec<Range<usize>>, Error> {
        let tiles = self.fitting(2 * TILE_ROWS * matrix.cols, "16 rows of a matrix")?;
        let (step, rows) = (tiles.min(MAX_GRID) * TILE_ROWS, matrix.padded_rows());
        Ok((0..rows)
            .step_by(step)
            .map(|first| first..rows.min(first + step))
            .collect())
    }

    pub fn max_pages(self, program: &Program) -> Result<usize, Error> {
        Ok(self.fitting(2 * program.kv.slot_len, "one page")? * self.banks)
    }

    /// The fewest equal banks that hold `pages`.
    pub fn pool(self, program: &Program, pages: usize) -> Pool {
        let slot_len = program.kv.slot_len;
        let banks = pages.div_ceil(self.binding_bytes / (2 * slot_len));
        Pool {
            banks,
            bank_pages: pages.div_ceil(banks),
            slot_len,
        }
    }
}

/// One of a lane's buffers.
#[derive(Debug, Clone, Copy)]
pub(super) enum Register {
    Inputs,
    Residual,
    Queries,
    Attended,
    Gated,
    Logits,
}

/// What a kernel's binding gets.
#[derive(Debug, Clone, Copy)]
pub(super) enum Operand {
    Lane(Register),
    Shard(MatrixId, usize),
    Gain(usize),
    LastSampled,
    /// All banks of this one of the pool's buffers.
    Banks(usize),
}

pub(super) struct Launch {
    pub kernel: Kernel,
    pub operands: Vec<Operand>,
    /// The rows of its shard, if it has one.
    rows: usize,
}

impl Launch {
    pub fn grid(&self, tokens: usize, draws: usize) -> [usize; 2] {
        match self.kernel {
            Kernel::Linear(Linear { output, .. }) => {
                let count = if output == Output::Logits {
                    draws
                } else {
                    tokens
                };
                [count.div_ceil(TILE_TOKENS), self.rows / TILE_ROWS]
            }
            Kernel::Attention(attention) => [attention.heads.query, tokens],
            _ => [tokens, 1],
        }
    }
}

pub(super) struct Plan {
    /// Up to the logits.
    pub launches: Vec<Launch>,
    pub sample: Kernel,
    /// Into a window, and out of one.
    pub shuttles: [Kernel; 2],
}

impl Plan {
    pub fn new(program: &Program, limits: Limits, pool: Pool) -> Result<Self, Error> {
        use Operand::Lane;
        let mut launches = Vec::new();
        for op in &program.ops {
            match *op {
                Op::Embed(table) => {
                    let matrix = &program.matrices[table.0];
                    for (shard, rows) in limits.shards(matrix)?.into_iter().enumerate() {
                        launches.push(Launch {
                            kernel: Kernel::Embed(Embed {
                                first_row: rows.start,
                                rows: rows.len(),
                                cols: matrix.cols,
                            }),
                            operands: vec![
                                Lane(Register::Inputs),
                                Operand::LastSampled,
                                Operand::Shard(table, shard),
                                Lane(Register::Residual),
                            ],
                            rows: rows.len(),
                        });
                    }
                }
                Op::Linear(linear) => {
                    let shards = limits
                        .shards(&program.matrices[linear.weight.0])?
                        .into_iter()
                        .enumerate();
                    launches.extend(
                        shards.map(|(shard, rows)| plan_linear(program, linear, pool, shard, rows)),
                    );
                }
                Op::Attention { layer } => {
                    let (
                        model::Attention {
                            heads,
                            window,
                            scale,
                            ..
                        },
                        site,
                    ) = (program.layers[layer], program.kv.sites[layer]);
                    launches.push(Launch {
                        kernel: Kernel::Attention(Attention {
                            heads,
                            group: site.group,
                            window,
                            scale: scale.to_bits(),
                            pool,
                        }),
                        operands: vec![
                            Lane(Register::Inputs),
                            Lane(Register::Queries),
                            Lane(Register::Attended),
                            Operand::Banks(site.buffer),
                        ],
                        rows: 0,
                    });
                }
            }
        }
        Ok(Self {
            launches,
            sample: Kernel::Sample(Sample {
                vocab_size: program.vocab_size,
                width: program.padded_vocab(),
            }),
            shuttles: [true, false].map(|into_window| {
                Kernel::Shuttle(Shuttle {
                    pool,
                    depth: program.kv.depth,
                    into_window,
                })
            }),
        })
    }
}

fn plan_linear(
    program: &Program,
    linear: model::Linear,
    pool: Pool,
    shard: usize,
    rows: Range<usize>,
) -> Launch {
    let matrix = &program.matrices[linear.weight.0];
    let (from, norm) = match linear.prologue {
        Prologue::Normed(norm) => (Register::Residual, Some(norm)),
        Prologue::Attended => (Register::Attended, None),
        Prologue::Gated => (Register::Gated, None),
    };
    let mut banks = None;
    let (output, to, width) = match linear.epilogue {
        Epilogue::Qkv { layer } => {
            let (attention, site) = (program.layers[layer], program.kv.sites[layer]);
            let turns = program.ropes[..attention.rope]
                .iter()
                .map(|rope| 2 * rope.frequencies.len())
                .sum();
            banks = Some(Operand::Banks(site.buffer));
            let qkv = Qkv {
                heads: attention.heads,
                group: site.group,
                turns,
                pool,
            };
            (
                Output::Qkv(qkv),
                Register::Queries,
                attention.heads.query_width(),
            )
        }
        Epilogue::Residual => (Output::Residual, Register::Residual, matrix.rows()),
        Epilogue::SiluGate => (Output::SiluGate, Register::Gated, matrix.rows() / 2),
        Epilogue::Logits => (Output::Logits, Register::Logits, program.padded_vocab()),
    };
    let (gain, norm) = (
        norm.map_or(0, |norm| norm.gain),
        norm.map(|norm| norm.eps.to_bits()),
    );
    let operands = [
        Operand::Lane(Register::Inputs),
        Operand::Shard(linear.weight, shard),
        Operand::Lane(from),
        Operand::Gain(gain),
        Operand::Lane(to),
    ];
    Launch {
        kernel: Kernel::Linear(Linear {
            first_row: rows.start,
            rows: matrix.rows(),
            cols: matrix.cols,
            norm,
            output,
            width,
        }),
        operands: operands.into_iter().chain(banks).collect(),
        rows: rows.len(),
    }
}
