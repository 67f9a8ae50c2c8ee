//! Compiles and loads every kernel that a plan needs.

mod attention_tile;
mod compile;
mod linear_tile;
mod quantized_tile;
mod recurrent;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::driver::{Chip, Kernel, Module};
use super::gemm::GemmShape;
use super::padding::padded_sizes;
use crate::model::{LayerId, Routing};
use crate::plan::{AddNorm, FusedOp, Plan};
use crate::{AttentionWindow, Error, Program};
pub(super) use attention_tile::{AttentionTile, Phase, SPAN_TOKENS, SPLIT_KEYS, uses_kv_splits};
use compile::KernelSource;
pub(super) use compile::cache_folder;
pub(super) use compile::nvrtc_version;
pub(super) use linear_tile::{LinearTile, is_best_fused};
pub(super) use quantized_tile::QuantizedTile;
pub(super) use recurrent::{DeltaTile, OUTPUT_THREADS};

/// The threads in a block of elementwise.cu, of random.cu, of token_shift.cu and of `summarize`.
pub(super) const BLOCK: usize = 256;
/// The logits that one block of `summarize` reads.
pub(super) const SUMMARY_CHUNK: usize = 4096;

macro_rules! source {
    ($name:literal $(, $define:literal = $value:expr)*) => {
        KernelSource {
            name: $name,
            source: include_str!(concat!("../kernels/", $name, ".cu")),
            defines: vec![$(($define, $value)),*],
        }
    };
}

pub(super) struct Kernels {
    pub stage: Kernel,
    pub embed: Kernel,
    pub rope_cos_sin: Kernel,
    pub rms_norm: Kernel,
    pub to_bf16: Kernel,
    pub to_fp8: Kernel,
    pub per_layer_embedding: Kernel,
    pub softcap: Kernel,
    pub sigmoid_gate: Kernel,
    pub finish: Kernel,
    pub summarize: Kernel,
    pub sample_token: Kernel,
    pub block_conv: Kernel,
    pub copy_state: Kernel,
    pub pick_drafts: Kernel,
    pub random_init: Kernel,
    pub fill: Kernel,
    pub compare: Kernel,
    specialized: HashMap<Specialization, Kernel>,
    _modules: HashMap<KernelSource, Module>,
}

/// A kernel that is compiled for particular sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Specialization {
    Linear(LinearTile),
    Attention(AttentionTile),
    QkNormRope { head_dim: usize, kv_bits: usize },
    DeltaRule(DeltaTile),
    DeltaOutput(DeltaTile),
    TokenShift { slot_words: usize },
    KeepInputs { slot_words: usize },
    Route(Routing),
    AddNorm { width: usize, top_k: usize },
}

impl Specialization {
    pub fn qk_norm_rope(program: &Program, layer: LayerId) -> Self {
        Self::QkNormRope {
            head_dim: program.attention(layer).heads.dim,
            kv_bits: program.kv.dtype.bits(),
        }
    }

    pub fn add_norm(program: &Program, plan: &Plan, add: &AddNorm) -> Self {
        Self::AddNorm {
            width: plan.value(add.output).stride,
            top_k: add
                .routed
                .map_or(0, |routed| program.moes[routed.moe.0].routing.top_k),
        }
    }

    /// All that steps of up to `max_tokens` tokens can need.
    fn all(program: &Program, plan: &Plan, chip: Chip, max_tokens: usize) -> HashSet<Self> {
        let mut all = HashSet::new();
        for op in &plan.ops {
            match *op {
                FusedOp::Linear(ref linear) => {
                    for (section, _) in linear.sections(program) {
                        for tokens in padded_sizes(max_tokens) {
                            all.insert(Self::Linear(LinearTile::choose(
                                chip,
                                GemmShape::of(program, &section, tokens),
                            )));
                        }
                    }
                }
                FusedOp::Attention { layer, .. } => {
                    for spans in [1, 2].into_iter().chain(padded_sizes(max_tokens)) {
                        let phases = [Phase::Decode, Phase::Prefill].into_iter().chain(
                            (program.attention(layer).window == AttentionWindow::Full)
                                .then_some(Phase::SharedPrefix),
                        );
                        for phase in phases {
                            all.insert(Self::Attention(AttentionTile::choose(
                                chip,
                                program.attention(layer),
                                program.kv.dtype,
                                phase,
                                spans,
                            )));
                        }
                    }
                }
                FusedOp::Experts(experts) => {
                    let moe = program.moes[experts.moe.0];
                    all.insert(Self::Route(moe.routing));
                    for tokens in padded_sizes(max_tokens) {
                        for matrix in [moe.gate_up, moe.down] {
                            all.insert(Self::Linear(LinearTile::for_experts(
                                chip, program, &moe, matrix, tokens,
                            )));
                        }
                    }
                }
                FusedOp::DeltaNet { op, .. } => {
                    for sequences in [0, max_tokens] {
                        let tile = DeltaTile::choose(
                            chip,
                            program,
                            program.delta_net(op.layer).heads,
                            sequences,
                            false,
                        );
                        all.extend([Self::DeltaRule(tile), Self::DeltaOutput(tile)]);
                    }
                }
                FusedOp::TokenShift { .. } => {
                    let slot_words = program.kv.slot_words();
                    all.extend([
                        Self::TokenShift { slot_words },
                        Self::KeepInputs { slot_words },
                    ]);
                }
                FusedOp::QkNormRope { layer, .. } => {
                    all.insert(Self::qk_norm_rope(program, layer));
                }
                FusedOp::AddNorm(ref add) => {
                    all.insert(Self::add_norm(program, plan, add));
                }
                _ => {}
            }
        }
        all
    }

    fn source(self) -> KernelSource {
        match self {
            Self::Linear(tile) => tile.source(),
            Self::Attention(tile) => tile.source(),
            Self::TokenShift { slot_words } | Self::KeepInputs { slot_words } => {
                recurrent::token_shift_source(slot_words)
            }
            Self::DeltaRule(tile) | Self::DeltaOutput(tile) => tile.source(),
            Self::QkNormRope { head_dim, kv_bits } => {
                source!("qk_norm_rope", "HEAD_DIM" = head_dim, "BITS" = kv_bits)
            }
            Self::Route(routing) => source!(
                "route",
                "EXPERTS" = routing.num_experts,
                "TOP_K" = routing.top_k
            ),
            Self::AddNorm { width, top_k } => {
                source!("add_norm", "HIDDEN" = width, "TOP_K" = top_k)
            }
        }
    }

    fn kernel(self, module: &Module) -> Result<Kernel, Error> {
        match self {
            Self::Linear(tile) => module
                .kernel(c"linear", tile.threads())?
                .with_shared_bytes(tile.shared_bytes(usize::MAX)),
            Self::Attention(tile) => module
                .kernel(c"attention", tile.threads())?
                .with_shared_bytes(tile.shared_bytes()),
            Self::DeltaRule(tile) => module.kernel(c"delta_rule", tile.threads()),
            Self::DeltaOutput(_) => module.kernel(c"delta_output", OUTPUT_THREADS),
            Self::TokenShift { .. } => module.kernel(c"token_shift", BLOCK),
            Self::KeepInputs { .. } => module.kernel(c"keep_inputs", BLOCK),
            Self::QkNormRope { .. } => module.kernel(c"qk_norm_rope", 128),
            Self::Route(routing) => {
                module.kernel(c"route", routing.num_experts.next_multiple_of(32))
            }
            Self::AddNorm { .. } => module.kernel(c"add_norm", 512),
        }
    }
}

/// The files whose kernels serve every model.
fn common_sources() -> [KernelSource; 3] {
    let sample = KernelSource {
        source: concat!(
            include_str!("../kernels/sample.cu"),
            "#line 1\n",
            include_str!("../kernels/drafter.cu")
        ),
        ..source!("sample")
    };
    [source!("elementwise"), sample, source!("random")]
}

impl Kernels {
    pub fn load(
        program: &Program,
        plan: &Plan,
        chip: Chip,
        max_tokens: usize,
        threads: &rayon::ThreadPool,
    ) -> Result<Self, Error> {
        let specializations = Specialization::all(program, plan, chip, max_tokens);
        let mut sources = Vec::from_iter(
            specializations
                .iter()
                .map(|kernel| kernel.source())
                .chain(common_sources()),
        );
        // Attention takes the longest to compile, so it should start first.
        sources.sort_by_key(|source| source.name != "attention");
        let cache = cache_folder();
        let compile =
            |source: KernelSource| Ok((source.cubin(chip.arch, cache.as_deref())?, source));
        let sources = sources.into_par_iter().with_max_len(1);
        let cubins: Result<Vec<_>, Error> = threads.install(|| sources.map(compile).collect());
        let mut modules = HashMap::new();
        for (cubin, source) in cubins? {
            if let Entry::Vacant(entry) = modules.entry(source) {
                entry.insert(Module::load(&cubin, chip)?);
            }
        }

        let mut specialized = HashMap::new();
        for specialization in specializations {
            specialized.insert(
                specialization,
                specialization.kernel(&modules[&specialization.source()])?,
            );
        }
        let [elementwise, sample, random] = common_sources().map(|source| &modules[&source]);
        Ok(Self {
            // Later kernels read the step's inputs before they wait, so these two must not overlap with earlier ones.
            stage: elementwise.kernel(c"stage", BLOCK)?.without_early_start(),
            embed: elementwise.kernel(c"embed", BLOCK)?.without_early_start(),
            rope_cos_sin: elementwise.kernel(c"rope_cos_sin", BLOCK)?,
            rms_norm: elementwise.kernel(c"rms_norm", BLOCK)?,
            to_bf16: elementwise.kernel(c"to_bf16", BLOCK)?,
            to_fp8: elementwise.kernel(c"to_fp8", BLOCK)?,
            per_layer_embedding: elementwise.kernel(c"per_layer_embedding", BLOCK)?,
            softcap: elementwise.kernel(c"softcap", BLOCK)?,
            sigmoid_gate: elementwise.kernel(c"sigmoid_gate", BLOCK)?,
            finish: elementwise.kernel(c"finish", BLOCK)?,
            summarize: sample.kernel(c"summarize", BLOCK)?,
            sample_token: sample.kernel(c"sample_token", 1024)?,
            block_conv: sample.kernel(c"block_conv", BLOCK)?,
            copy_state: sample.kernel(c"copy_state", BLOCK)?,
            pick_drafts: sample.kernel(c"pick_drafts", 32 * crate::MAX_TOP_LOGPROBS)?,
            random_init: random.kernel(c"random_init", BLOCK)?.without_early_start(),
            fill: random.kernel(c"fill", BLOCK)?.without_early_start(),
            compare: random.kernel(c"compare", BLOCK)?.without_early_start(),
            specialized,
            _modules: modules,
        })
    }

    pub fn get(&self, specialization: Specialization) -> Kernel {
        self.specialized[&specialization]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::{
        gpt_oss_programs, mixed_program, mtp_program, quantized_programs, recurrent_programs,
        varied_programs, wide_programs,
    };
    use crate::cuda::{TARGET, abi};

    const CHIPS: [Chip; 3] = [
        Chip {
            arch: 80,
            is_hopper: false,
            multiprocessors: 108,
            shared_bytes: 166_912,
        },
        Chip {
            arch: 86,
            is_hopper: false,
            multiprocessors: 2,
            shared_bytes: 101_376,
        },
        Chip {
            arch: 90,
            is_hopper: true,
            multiprocessors: 132,
            shared_bytes: 232_448,
        },
    ];

    /// The sources of all kernels that the conformance suite's programs need.
    fn all_sources(chip: Chip) -> HashSet<KernelSource> {
        let named = varied_programs()
            .into_iter()
            .chain(quantized_programs())
            .chain(recurrent_programs())
            .chain(gpt_oss_programs());
        let programs = named
            .map(|(_, program)| program)
            .chain([mixed_program(), mtp_program()])
            .chain(wide_programs());
        let mut sources = HashSet::from(common_sources());
        for program in programs {
            let plan = Plan::new(&program, TARGET).unwrap();
            for kernel in Specialization::all(&program, &plan, chip, 2048) {
                match kernel {
                    Specialization::Linear(tile) => {
                        assert!(tile.shared_bytes(usize::MAX) <= chip.shared_bytes)
                    }
                    Specialization::Attention(tile) => {
                        assert!(tile.shared_bytes() <= chip.shared_bytes)
                    }
                    _ => {}
                }
                sources.insert(kernel.source());
            }
        }
        sources
    }

    #[test]
    fn every_shared_struct_is_checked_in_some_kernel() {
        let sources = all_sources(CHIPS[2]);
        for layout in abi::LAYOUTS {
            assert!(
                sources
                    .iter()
                    .any(|source| layout.is_declared_in(&source.text())),
                "{}",
                layout.name
            );
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_builds_every_kernel_for_ampere_and_hopper() {
        // The small chip's kernels differ from the large Ampere's only in their tiles, which must fit its shared memory.
        let [ampere, small, hopper] = CHIPS;
        assert!(!all_sources(small).is_empty());
        for chip in [ampere, hopper] {
            all_sources(chip).par_iter().for_each(|source| {
                assert!(
                    source
                        .cubin(chip.arch, None)
                        .unwrap()
                        .starts_with(b"\x7fELF")
                )
            });
        }
    }
}
