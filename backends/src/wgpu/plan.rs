//! Lists the kernels of a model's forward pass, with their buffers. It needs no device.

use super::kernels::{self, Group, Kernel, Lookup, Output, Place, Pool, Qkv};
use super::launch::Operand::{self, Banks, Lane, LastSampled, Shard};
use super::launch::{Launch, Register};
use super::limits::Limits;
use crate::Error;
use crate::model::*;

/// A kernel that has no use for a vector is bound to the first.
fn vector(id: Option<VectorId>) -> Operand {
    Operand::Vector(id.unwrap_or(VectorId(0)))
}

fn gain(norm: Option<Norm>) -> Operand {
    vector(norm.map(|norm| norm.gain))
}

fn eps(norm: Option<Norm>) -> Option<u32> {
    norm.map(|norm| norm.eps.to_bits())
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
        let mut planner = Planner {
            program,
            limits,
            pool,
            launches: Vec::new(),
        };
        program.ops.iter().try_for_each(|&op| planner.add(op))?;
        Ok(Self {
            launches: planner.launches,
            sample: Kernel::Sample(kernels::Sample {
                vocab_size: program.vocab_size,
                width: padded(program.vocab_size),
            }),
            shuttles: [true, false].map(|into_window| {
                Kernel::Shuttle(kernels::Shuttle {
                    pool,
                    depth: program.kv.depth,
                    into_window,
                })
            }),
        })
    }
}

struct Planner<'a> {
    program: &'a Program,
    limits: Limits,
    pool: Pool,
    launches: Vec<Launch>,
}

impl Planner<'_> {
    fn push(&mut self, kernel: Kernel, operands: impl Into<Vec<Operand>>) {
        self.launches.push(Launch {
            kernel,
            operands: operands.into(),
        });
    }

    fn add(&mut self, op: Op) -> Result<(), Error> {
        use Register::*;
        match op {
            Op::Embed { table, scale } => {
                for (shard, lookup) in self.lookups(table, scale)? {
                    self.push(
                        Kernel::Embed(lookup),
                        [Lane(Inputs), LastSampled, shard, Lane(Residual)],
                    );
                }
            }
            Op::Inject(Inject {
                layer,
                width,
                activation,
                norm,
                table,
                scale,
            }) => {
                for (shard, table) in self.lookups(table, scale)? {
                    let kernel = kernels::Inject {
                        table,
                        layer,
                        width,
                        activation,
                        eps: norm.eps.to_bits(),
                    };
                    self.push(
                        Kernel::Inject(kernel),
                        [
                            Lane(Inputs),
                            LastSampled,
                            shard,
                            Lane(Projected),
                            Lane(Branch),
                            gain(Some(norm)),
                            Lane(Gated),
                        ],
                    );
                }
            }
            Op::Heads { layer } => {
                let Attention {
                    bias,
                    norm,
                    norms_values,
                    ..
                } = self.program.layers[layer];
                let (qkv, banks) = self.qkv(layer);
                let kernel = kernels::Heads {
                    qkv,
                    count: self.program.projected_heads(layer),
                    has_bias: bias.is_some(),
                    norm: eps(norm),
                    norms_values,
                };
                self.push(
                    Kernel::Heads(kernel),
                    [
                        Lane(Inputs),
                        Lane(Branch),
                        vector(bias),
                        gain(norm),
                        Lane(Queries),
                        banks,
                    ],
                );
            }
            Op::Attention { layer } => {
                let Attention { sight, scale, .. } = self.program.layers[layer];
                let (Qkv { place, .. }, banks) = self.qkv(layer);
                self.push(
                    Kernel::Attention(kernels::Attention {
                        place,
                        sight,
                        scale: scale.to_bits(),
                    }),
                    [Lane(Inputs), Lane(Queries), Lane(Attended), banks],
                );
            }
            Op::Linear(linear) => self.linear(linear)?,
            Op::Experts(experts) => self.experts(experts)?,
            Op::Merge(merge) => self.merge(merge),
            Op::Softcap(cap) => {
                for launch in &mut self.launches {
                    if let Kernel::Linear(kernels::Linear {
                        output: Output::Logits(own),
                        ..
                    }) = &mut launch.kernel
                    {
                        *own = Some(cap.to_bits());
                    }
                }
            }
        }
        Ok(())
    }

    fn lookups(&self, table: MatrixId, scale: f32) -> Result<Vec<(Operand, Lookup)>, Error> {
        let matrix = &self.program.matrices[table.0];
        let shards = self.limits.shards(matrix)?.into_iter().enumerate();
        Ok(shards
            .map(|(shard, rows)| {
                (
                    Shard(table, shard),
                    Lookup {
                        first_row: rows.start,
                        rows: rows.len(),
                        format: kernels::RowFormat::of(matrix),
                        scale: scale.to_bits(),
                    },
                )
            })
            .collect())
    }

    fn qkv(&self, layer: usize) -> (Qkv, Operand) {
        let Attention { heads, rope, .. } = self.program.layers[layer];
        let kv = &self.program.kv;
        let KvSite {
            group,
            buffer,
            slot_heads,
        } = kv.sites[layer];
        let turns = self.program.ropes[..rope]
            .iter()
            .map(|rope| 2 * rope.frequencies.len())
            .sum();
        (
            Qkv {
                place: Place {
                    heads,
                    group,
                    slot_heads,
                    dtype: kv.dtype,
                    pool: self.pool,
                },
                turns,
            },
            Banks(buffer),
        )
    }

    fn linear(&mut self, linear: Linear) -> Result<(), Error> {
        let rows = self.program.matrices[linear.weight.0].rows();
        let from = match linear.prologue {
            Prologue::Residual(norm) => (Register::Residual, norm),
            Prologue::Attended => (Register::Attended, None),
            Prologue::Gated => (Register::Gated, None),
        };
        let mut banks = None;
        let to = match linear.epilogue {
            Epilogue::Qkv { layer } => {
                let (qkv, own) = self.qkv(layer);
                banks = Some(own);
                (
                    Output::Qkv(qkv),
                    Register::Queries,
                    qkv.place.heads.query_width(),
                )
            }
            Epilogue::Residual => (Output::Residual, Register::Residual, rows),
            Epilogue::Gate(activation) => (Output::Gate(activation), Register::Gated, rows / 2),
            Epilogue::Branch => (Output::Store, Register::Branch, padded(rows)),
            Epilogue::Projected => (Output::Store, Register::Projected, padded(rows)),
            Epilogue::Logits => (Output::Logits(None), Register::Logits, padded(rows)),
        };
        self.product(linear.weight, from, to, None, banks)
    }

    fn product(
        &mut self,
        weight: MatrixId,
        (from, norm): (Register, Option<Norm>),
        (output, to, width): (Output, Register, usize),
        group: Option<Group>,
        banks: Option<Operand>,
    ) -> Result<(), Error> {
        let matrix = &self.program.matrices[weight.0];
        let (rows, list) = group.map_or((matrix.rows(), Register::Inputs), |group| {
            (matrix.rows() / group.routing.experts, Register::Tiles)
        });
        for (shard, range) in self.limits.shards(matrix)?.into_iter().enumerate() {
            let kernel = kernels::Linear {
                first_row: range.start,
                shard_rows: range.len(),
                rows,
                format: kernels::RowFormat::of(matrix),
                norm: eps(norm),
                output,
                width,
                group,
            };
            let operands = [
                Lane(list),
                Shard(weight, shard),
                Lane(from),
                gain(norm),
                Lane(to),
            ];
            self.push(
                Kernel::Linear(kernel),
                Vec::from_iter(operands.into_iter().chain(banks)),
            );
        }
        Ok(())
    }

    fn experts(&mut self, experts: Experts) -> Result<(), Error> {
        use Register::*;
        let routing = self.program.routing.expect("it has experts");
        let size = self.program.matrices[experts.down.0].cols;
        let choose = kernels::Choose {
            routing,
            has_weights: experts.weights.is_some(),
        };
        self.push(
            Kernel::Choose(choose),
            [Lane(Branch), vector(experts.weights), Lane(Choices)],
        );
        self.push(
            Kernel::Gather(routing),
            [Inputs, Choices, Tiles, Outcomes].map(Lane),
        );
        let group = |slots_per_input| {
            Some(Group {
                routing,
                slots_per_input,
            })
        };
        self.product(
            experts.up,
            (Residual, Some(experts.norm)),
            (Output::Gate(experts.activation), Gated, size),
            group(routing.chosen),
            None,
        )?;
        self.product(
            experts.down,
            (Gated, None),
            (Output::Weighted, Routed, self.program.hidden_size),
            group(1),
            None,
        )
    }

    fn merge(&mut self, Merge { terms, norm, scale }: Merge) {
        let chosen = self.program.widths().chosen;
        let (has_branch, chosen, norms) = match terms {
            Terms::Branch => (true, 0, None),
            Terms::Routed => (false, chosen, None),
            Terms::Both(first, second) => (true, chosen, Some([first, second])),
        };
        let term_norms = norms.map(|norms| norms.map(|norm| norm.eps.to_bits()));
        let kernel = kernels::Merge {
            hidden: self.program.hidden_size,
            has_branch,
            chosen,
            term_norms,
            norm: eps(norm),
            is_scaled: scale.is_some(),
        };
        let [first, second] = [0, 1].map(|term| gain(norms.map(|norms| norms[term])));
        self.push(
            Kernel::Merge(kernel),
            [
                Lane(Register::Branch),
                Lane(Register::Routed),
                first,
                second,
                gain(norm),
                vector(scale),
                Lane(Register::Residual),
            ],
        );
    }
}
