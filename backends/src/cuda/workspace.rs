//! What one step in flight has to itself: inputs, scratch buffers, results and CUDA graphs.

use std::collections::{HashMap, VecDeque};

use super::abi::{ExpertTile, Summary};
use super::driver::{Allocator, Buffer, Event, Graph, Mapped};
use super::gemm::quantized::LINE_BYTES;
use super::inputs::{GraphKey, Inputs};
use super::jit::SUMMARY_CHUNK;
use super::padding::padded_tokens;
use crate::model::{Routing, WeightFormat};
use crate::plan::{BufferId, Epilogue, Layout, PassKind, Plan};
use crate::{Error, Program, WorkspaceSize};

/// The most graphs of one workspace. Each holds memory on the device and on the host.
const MAX_GRAPHS: usize = 16;

pub(super) struct Workspace {
    pub graphs: GraphCache,
    /// One for each of the drafter's passes.
    pub draft_graphs: Vec<GraphCache>,
    pub scratch: Scratch,
    pub ended: Event,
}

/// The least recently used graph is first.
#[derive(Default)]
pub(super) struct GraphCache(VecDeque<(GraphKey, Graph)>);

impl GraphCache {
    /// Returns `None` if the capture fails, as it does when another thread synchronises the whole
    /// device meanwhile. A real fault shows again when the kernels are launched one by one.
    pub fn get_or_capture(
        &mut self,
        key: GraphKey,
        capture: impl FnOnce() -> Result<Graph, Error>,
    ) -> Option<&Graph> {
        let entry = match self.0.iter().position(|(other, _)| *other == key) {
            Some(index) => self.0.remove(index)?,
            None => match capture() {
                Ok(graph) => (key, graph),
                Err(cause) => {
                    tracing::debug!(%cause, "a graph capture failed");
                    return None;
                }
            },
        };
        if self.0.len() == MAX_GRAPHS {
            self.0.pop_front();
        }
        self.0.push_back(entry);
        self.0.back().map(|(_, graph)| graph)
    }
}

pub(super) struct Scratch {
    pub inputs: Inputs,
    pub draft_inputs: Vec<Inputs>,
    /// The plan's buffers, with room for a padded number of rows.
    pub buffers: Vec<Buffer>,
    pub routes: HashMap<BufferId, Routes>,
    /// Where cuBLASLt leaves its output for the epilogue kernel.
    pub gemm_output: Buffer,
    /// One input of a linear in FP8, and the scale of each of its rows.
    pub fp8_codes: Buffer,
    pub fp8_scales: Buffer,
    /// For each RoPE, `[tokens, head_dim / 2, (cos, sin)]`.
    pub cos_sin: Vec<Buffer>,
    /// The results of attention's KV splits, and the counts of the blocks that have finished them.
    pub partials: Buffer,
    pub arrivals: Buffer,
    pub summaries: Buffer,

    /// The distinct experts that have run in the step's layers so far, and that count when the step has ended.
    pub experts_so_far: Buffer,
    pub distinct_experts: Mapped<u32>,
}

/// The output of the routing kernel. `route.cu` describes the buffers.
pub(super) struct Routes {
    pub weights: Buffer,
    pub members: Buffer,
    pub tallies: Buffer,
    pub tiles: Buffer,
    pub max_tokens: usize,
}

impl Routes {
    fn new(allocator: &Allocator, routing: Routing, max_tokens: usize) -> Result<Self, Error> {
        let slots = max_tokens * routing.top_k;
        Ok(Self {
            weights: allocator.zeroed(slots * 4)?,
            members: allocator.zeroed(routing.num_experts * max_tokens * 4)?,
            tallies: allocator.zeroed((routing.num_experts + 1) * 4)?,
            tiles: allocator.zeroed((1 + slots) * size_of::<ExpertTile>())?,
            max_tokens,
        })
    }
}

impl Workspace {
    pub fn new(
        allocator: &Allocator,
        program: &Program,
        plan: &Plan,
        size: WorkspaceSize,
        max_context: usize,
    ) -> Result<Self, Error> {
        let tokens = padded_tokens(size.tokens());
        let samples = padded_tokens(size.sequences);
        let inputs = Inputs::new(allocator, size, &program.kv, max_context, PassKind::Model)?;
        let draft_passes = 0..program
            .drafter_info()
            .map_or(0, |drafter| drafter.max_passes());
        let draft_size = WorkspaceSize {
            prefill_tokens: 0,
            ..size
        };
        let draft_inputs = draft_passes.clone().map(|_| {
            Inputs::new(
                allocator,
                draft_size,
                &program.kv,
                max_context,
                PassKind::Drafter,
            )
        });

        let mut buffers = Vec::new();
        let mut routes = HashMap::new();
        for (index, buffer) in plan.buffers.iter().enumerate() {
            let element_bytes = match buffer.layout {
                Layout::Residual | Layout::Padded => 4,
                Layout::GemmInput | Layout::ExpertSlots(_) => 2,
                Layout::Routes(routing) => {
                    routes.insert(BufferId(index), Routes::new(allocator, routing, tokens)?);
                    0
                }
            };
            buffers.push(allocator.zeroed(buffer.len(size, padded_tokens) * element_bytes)?);
        }

        let heads = || program.attention_layers().map(|layer| layer.heads);
        let query_width = heads().map(|heads| heads.query_width()).max().unwrap_or(0);
        let query_heads = heads().map(|heads| heads.query).max().unwrap_or(0);
        let with_epilogue = plan
            .linears()
            .filter(|linear| !matches!(linear.epilogue, Epilogue::Store { .. }));
        let gemm_width = with_epilogue
            .map(|linear| program.matrices[linear.weight.0].padded_rows())
            .max();
        let mut fp8_rows = 0;
        let mut fp8_bytes = 0;
        for (index, matrix) in program.matrices.iter().enumerate() {
            if matches!(matrix.format, WeightFormat::Fp8(_)) {
                let moe = program.moes.iter().find(|moe| moe.down.0 == index);
                let rows = tokens * moe.map_or(1, |moe| moe.routing.top_k);
                fp8_rows = fp8_rows.max(rows);
                fp8_bytes = fp8_bytes.max(rows * matrix.cols.next_multiple_of(LINE_BYTES));
            }
        }
        let cos_sin = program
            .ropes
            .iter()
            .map(|rope| allocator.zeroed(tokens * rope.frequencies.len() * 8));
        let scratch = Scratch {
            buffers,
            routes,
            gemm_output: allocator.zeroed(tokens * gemm_width.unwrap_or(0) * 2)?,
            fp8_codes: allocator.zeroed(fp8_bytes)?,
            fp8_scales: allocator.zeroed(fp8_rows * 4)?,
            cos_sin: cos_sin.collect::<Result<_, _>>()?,
            partials: allocator
                .zeroed(inputs.max_partials * (query_width + 4 * query_heads) * 4)?,
            arrivals: allocator.zeroed(samples * query_heads * 4)?,
            summaries: allocator.zeroed(
                samples * program.vocab_size.div_ceil(SUMMARY_CHUNK) * size_of::<Summary>(),
            )?,
            draft_inputs: draft_inputs.collect::<Result<_, _>>()?,
            experts_so_far: allocator.zeroed(4)?,
            distinct_experts: Mapped::zeroed(1)?,
            inputs,
        };
        Ok(Self {
            graphs: GraphCache::default(),
            draft_graphs: draft_passes.map(|_| GraphCache::default()).collect(),
            scratch,
            ended: Event::new()?,
        })
    }
}
