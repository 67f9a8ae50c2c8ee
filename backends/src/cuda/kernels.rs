//! Builds and loads every kernel that a program needs.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::blas::Product;
use super::compile::{Unit, cache_folder};
use super::driver::{Chip, Kernel, Module};
use super::linear_tile::LinearTile;
use super::tiling::{AttentionTile, Phase, padded_sizes};
use crate::model::Op;
use crate::{Error, Program};

/// The threads in a block of rows.cu, of audit.cu and of `summarise`.
pub(super) const BLOCK: usize = 256;
/// The logits that one block of `summarise` reads.
pub(super) const SUMMARY_CHUNK: usize = 4096;

pub(super) struct Kernels {
    pub stage: Kernel,
    pub embed: Kernel,
    pub rope_turns: Kernel,
    pub rms_norm: Kernel,
    pub narrow: Kernel,
    pub inject: Kernel,
    pub softcap: Kernel,
    pub make_up: Kernel,
    /// Each is built only for a program that uses it.
    pub merge: Option<Kernel>,
    pub route: Option<Kernel>,
    /// By head size.
    pub heads: HashMap<usize, Kernel>,
    pub finish: Kernel,
    pub summarise: Kernel,
    pub draw: Kernel,
    pub fill: Kernel,
    pub compare: Kernel,
    pub linear: HashMap<LinearTile, Kernel>,
    pub attention: HashMap<AttentionTile, Kernel>,
    _modules: HashMap<Unit, Module>,
}

/// The builds that one program needs on one chip.
struct Builds {
    rows: Unit,
    sample: Unit,
    audit: Unit,
    merge: Option<Unit>,
    route: Option<Unit>,
    heads: HashMap<usize, Unit>,
    linear: HashSet<LinearTile>,
    attention: HashSet<AttentionTile>,
}

impl Builds {
    fn new(program: &Program, chip: Chip, max_tokens: usize) -> Self {
        let plain = |name, source| Unit {
            name,
            source,
            defines: Vec::new(),
        };
        let linear = program.linears().flat_map(|linear| {
            padded_sizes(max_tokens).map(move |tokens| {
                LinearTile::choose(chip, Product::of(program, linear, tokens, tokens))
            })
        });
        let attention = program.layers.iter().flat_map(|layer| {
            [1, 2]
                .into_iter()
                .chain(padded_sizes(max_tokens))
                .flat_map(move |spans| {
                    [Phase::Decode, Phase::Prefill].map(|phase| {
                        AttentionTile::choose(chip, layer, program.kv.dtype, phase, spans)
                    })
                })
        });
        let grouped = program
            .experts()
            .flat_map(|experts| [experts.up, experts.down])
            .flat_map(|id| {
                let routing = program.routing.expect("it has experts");
                let coding = program.matrices[id.0].coding;
                padded_sizes(max_tokens)
                    .map(move |tokens| LinearTile::for_experts(chip, routing, tokens, coding))
            });
        let with = |unit: Unit, defines: [_; 2]| Unit {
            defines: defines.into(),
            ..unit
        };
        let chosen = ("CHOSEN", program.widths().chosen);
        let merges = program.ops.iter().any(|op| matches!(op, Op::Merge(_)));
        let heads = program.ops.iter().filter_map(|op| match op {
            Op::Heads { layer } => Some(program.layers[*layer].heads.dim),
            _ => None,
        });
        let heads = heads.map(|dim| {
            (
                dim,
                with(
                    plain("heads", include_str!("kernels/heads.cu")),
                    [("HEAD_DIM", dim), ("BITS", program.kv.dtype.bits())],
                ),
            )
        });
        Self {
            heads: heads.collect(),
            merge: merges.then(|| {
                with(
                    plain("merge", include_str!("kernels/merge.cu")),
                    [("HIDDEN", program.hidden_size), chosen],
                )
            }),
            route: program.routing.map(|routing| {
                with(
                    plain("route", include_str!("kernels/route.cu")),
                    [("EXPERTS", routing.experts), chosen],
                )
            }),
            rows: plain("rows", include_str!("kernels/rows.cu")),
            sample: plain("sample", include_str!("kernels/sample.cu")),
            audit: plain("audit", include_str!("kernels/audit.cu")),
            linear: linear.chain(grouped).collect(),
            attention: attention.collect(),
        }
    }

    fn units(&self) -> Vec<Unit> {
        let attention = self.attention.iter().map(|tile| tile.unit());
        let plain = [&self.sample, &self.rows, &self.audit]
            .into_iter()
            .chain(&self.merge)
            .chain(&self.route);
        let plain = plain.chain(self.heads.values()).cloned();
        attention
            .chain(plain)
            .chain(self.linear.iter().map(|tile| tile.unit()))
            .collect()
    }
}

impl Kernels {
    pub fn load(
        program: &Program,
        chip: Chip,
        max_tokens: usize,
        threads: &rayon::ThreadPool,
    ) -> Result<Self, Error> {
        let builds = Builds::new(program, chip, max_tokens);
        let cache = cache_folder();
        let build = |unit: Unit| Ok((unit.cubin(chip.arch, cache.as_deref())?, unit));
        let units = builds.units().into_par_iter().with_max_len(1);
        let cubins: Result<Vec<_>, Error> = threads.install(|| units.map(build).collect());
        let mut modules = HashMap::new();
        for (cubin, unit) in cubins? {
            modules.insert(unit, Module::load(&cubin, chip)?);
        }

        let mut linear = HashMap::new();
        let mut attention = HashMap::new();
        for tile in builds.linear {
            let kernel = modules[&tile.unit()].kernel(c"linear", tile.threads())?;
            linear.insert(
                tile,
                kernel.with_shared_bytes(tile.shared_bytes(usize::MAX))?,
            );
        }
        for tile in builds.attention {
            let kernel = modules[&tile.unit()].kernel(c"attention", tile.threads())?;
            attention.insert(tile, kernel.with_shared_bytes(tile.shared_bytes())?);
        }
        let [rows, sample, audit] =
            [builds.rows, builds.sample, builds.audit].map(|unit| &modules[&unit]);
        let heads = builds
            .heads
            .iter()
            .map(|(&dim, unit)| Ok((dim, modules[unit].kernel(c"heads", 128)?)));
        let experts = program
            .routing
            .map_or(0, |routing| routing.experts.next_multiple_of(32));
        Ok(Self {
            heads: heads.collect::<Result<_, Error>>()?,
            merge: builds
                .merge
                .map(|unit| modules[&unit].kernel(c"merge", 512))
                .transpose()?,
            route: builds
                .route
                .map(|unit| modules[&unit].kernel(c"route", experts))
                .transpose()?,
            narrow: rows.kernel(c"narrow", BLOCK)?,
            inject: rows.kernel(c"inject", BLOCK)?,
            softcap: rows.kernel(c"softcap", BLOCK)?,
            make_up: audit.kernel(c"make_up", BLOCK)?.in_turn(),
            // Later kernels read the step's inputs before they wait, so these two fence them off.
            stage: rows.kernel(c"stage", BLOCK)?.in_turn(),
            embed: rows.kernel(c"embed", BLOCK)?.in_turn(),
            rope_turns: rows.kernel(c"rope_turns", BLOCK)?,
            rms_norm: rows.kernel(c"rms_norm", BLOCK)?,
            finish: rows.kernel(c"finish", BLOCK)?,
            summarise: sample.kernel(c"summarise", BLOCK)?,
            draw: sample.kernel(c"draw", 1024)?,
            fill: audit.kernel(c"fill", BLOCK)?.in_turn(),
            compare: audit.kernel(c"compare", BLOCK)?.in_turn(),
            linear,
            attention,
            _modules: modules,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_builds_every_kernel_for_ampere_and_hopper() {
        let varied = crate::conformance::varied_programs()
            .into_iter()
            .map(|(_, program)| program);
        let programs: Vec<_> = varied
            .chain([crate::conformance::mixed_program()])
            .chain(crate::conformance::wide_programs())
            .chain(
                crate::conformance::coded_programs()
                    .into_iter()
                    .map(|(_, program)| program),
            )
            .collect();
        for (arch, multiprocessors, shared_bytes) in
            [(80, 108, 166_912), (86, 2, 101_376), (90, 132, 232_448)]
        {
            let mut units = HashSet::new();
            for program in &programs {
                let builds = Builds::new(
                    program,
                    Chip {
                        arch,
                        multiprocessors,
                        shared_bytes,
                    },
                    2048,
                );
                assert!(
                    builds
                        .linear
                        .iter()
                        .all(|tile| tile.shared_bytes(usize::MAX) <= shared_bytes)
                );
                assert!(
                    builds
                        .attention
                        .iter()
                        .all(|tile| tile.shared_bytes() <= shared_bytes)
                );
                units.extend(builds.units());
            }
            units
                .par_iter()
                .for_each(|unit| assert!(unit.cubin(arch, None).unwrap().starts_with(b"\x7fELF")));
        }
    }
}
