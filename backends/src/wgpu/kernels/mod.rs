//! The CubeCL kernels, and their way to WGSL.
//!
//! Each is built for one shape of model. Linears and attention have several builds with one order of summation,
//! and `tiling.rs` says which a step takes. Only the linear on matrix cores uses subgroups or f16, and none uses f64.
//! bf16 values are packed in u32, and activations are f32.

// CubeCL's macro expands to plain index loops and long argument lists, and knows few std methods.
#![allow(
    clippy::too_many_arguments,
    clippy::needless_range_loop,
    clippy::assign_op_pattern,
    clippy::collapsible_if,
    clippy::manual_div_ceil,
    clippy::manual_is_multiple_of
)]

pub(super) mod abi;
mod attention;
mod delta_net;
mod drafter;
mod elementwise;
mod linear;
mod pages;
mod qk_norm_rope;
mod ranks;
mod route;
mod sample;
mod state;
mod weights;

use cubecl::ir::AddressType;
use cubecl::prelude::*;
use cubecl::wgpu::WgslCompiler;
use cubecl::{Compiler, ExecutionMode};

use crate::Error;
use crate::model::Activation;
pub(super) use attention::{Attention, TILE_QUERIES};
pub(super) use delta_net::DeltaNet;
pub(super) use drafter::{BlockConv, CopyState, PickDrafts, Tap};
pub(super) use elementwise::{AddNorm, Lookup, PerLayerEmbedding, SigmoidGate};
pub(super) use linear::{
    ExpertGroup, Linear, MATRIX_SIDE, MAX_SLICED_TOKENS, Narrow, Normalize, Output, Qkv,
    SUBGROUP_THREADS,
};
pub(super) use pages::{LayerKv, PageCopy, Pool};
pub(super) use qk_norm_rope::QkNormRope;
pub(super) use route::{SortByExpert, TopK, tile};
pub(super) use sample::Sample;
pub(super) use state::LayerState;
pub(super) use weights::{PANEL_ROWS, RowFormat};

/// The most threads in any workgroup.
pub(super) const MAX_THREADS: u32 = 256;

/// Four words, such as eight bf16 values.
type Packed = Vector<u32, Const<4>>;
type Floats = Vector<f32, Const<4>>;

/// Where things are in a step's inputs, which are one array of words.
pub(super) mod layout {
    pub const TOKEN_COUNT: usize = 0;
    pub const SAMPLE_COUNT: usize = 1;
    /// Holds the place of the first sample's record.
    pub const SAMPLES: usize = 2;
    /// Holds the place of a list of the tokens that attend one at a time.
    pub const SINGLE_QUERIES: usize = 3;
    /// Holds the place of a list of the tiles of all other tokens, each as its first token and its length.
    pub const QUERY_TILES: usize = 4;
    /// Holds the index of the first sample's outcome.
    pub const FIRST_OUTCOME: usize = 5;
    /// Holds the place of the first sequence's record of its recurrent state.
    pub const STATES: usize = 6;
    /// The first token's record.
    pub const TOKENS: usize = 7;

    /// A token's record. `TABLES` holds the place of a list with two places for each layer group:
    /// where its table would begin with no pages skipped, and where it does. `COS_SIN` holds that of its `(cos, sin)` pairs for every rope.
    pub const ID: usize = 0;
    pub const SLOT: usize = 1;
    pub const POSITION: usize = 2;
    pub const TABLES: usize = 3;
    pub const COS_SIN: usize = 4;
    pub const RESULT_SLOT: usize = 5;
    pub const QUERY_POSITION: usize = 6;
    pub const BLOCK_OFFSET: usize = 7;
    pub const BLOCK_REST: usize = 8;
    pub const STATE_ROW: usize = 9;
    /// Where the pairs of bf16 lie that take the place of its embedding, or `NONE`.
    pub const IMAGE_ROW: usize = 10;
    pub const SEQUENCE: usize = 11;
    pub const TOKEN_WORDS: usize = 12;

    /// As an id, it stands for the sampled token in its slot.
    pub const NONE: u32 = u32::MAX;
}

#[cube]
fn token_field(inputs: &Array<u32>, token: usize, #[comptime] field: usize) -> u32 {
    inputs[layout::TOKENS + token * layout::TOKEN_WORDS + field]
}

#[cube]
fn token_id(inputs: &Array<u32>, last_sampled: &Array<u32>, token: usize) -> u32 {
    let mut id = token_field(inputs, token, layout::ID);
    if id == layout::NONE {
        id = last_sampled[token_field(inputs, token, layout::SLOT) as usize];
    }
    id
}

/// The number 1, which a compiler cannot know. The first word of the inputs, or of the experts' tiles, is a count that is never zero.
#[cube]
fn opaque_one(inputs: &Array<u32>) -> f32 {
    f32::cast_from(inputs[0].min(1u32))
}

/// What the `index`th term of a sum is multiplied by, in a chain of multiply-adds that no compiler regroups. Metal may regroup
/// plain additions, and Mesa neighbouring products with the same factor.
#[cube]
fn one_for_term(one: f32, #[comptime] index: usize) -> f32 {
    if comptime!(index % 2 == 0) {
        one
    } else {
        one * one
    }
}

/// An integer that is larger for a higher value.
#[cube]
fn ordered(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(
        bits > 0x8000_0000u32,
        bits ^ layout::NONE,
        bits | 0x8000_0000u32,
    )
}

#[cube]
fn activate(x: f32, #[comptime] activation: Activation) -> f32 {
    let inner = x * fma(
        comptime!(activation.coefficients()[1]) * x,
        x,
        f32::new(comptime!(activation.coefficients()[0])),
    );
    // The bound keeps the exponential finite, as Metal's fast arithmetic assumes.
    x / (1.0 + (-inner).min(80.0).exp())
}

#[cube]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).min(80.0).exp())
}

/// The `index`th of eight.
#[cube]
fn unpack(values: Packed, #[comptime] index: usize) -> f32 {
    let word = values[comptime!(index / 2)];
    if comptime!(index % 2 == 0) {
        f32::reinterpret(word << 16)
    } else {
        f32::reinterpret(word & 0xffff_0000u32)
    }
}

/// Rounds to the nearest bf16, with ties to even. A NaN stays one.
#[cube]
fn round(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(
        (bits & 0x7fff_ffffu32) > 0x7f80_0000u32,
        0x7fc0u32,
        (bits + 0x7fffu32 + ((bits >> 16) & 1u32)) >> 16,
    )
}

#[cube]
fn echo(from: &Array<u32>, to: &mut Array<u32>) {
    to[0] = from[0];
}

/// One build of one kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    Embed(Lookup),
    PerLayerEmbedding(PerLayerEmbedding),
    AddNorm(AddNorm),
    QkNormRope(QkNormRope),
    TopK(TopK),
    SortByExpert(SortByExpert),
    Normalize(Normalize),
    Narrow(Narrow),
    Linear(Linear),
    Attention(Attention),
    DeltaNet(DeltaNet),
    KeepInputs(LayerState),
    TokenShift(LayerState),
    SigmoidGate(SigmoidGate),
    Sample(Sample),
    Tap(Tap),
    BlockConv(BlockConv),
    CopyState(CopyState),
    PickDrafts(PickDrafts),
    PageCopy(PageCopy),
    /// Copies one word from its first binding to its second.
    Echo,
}

pub(super) struct Shader {
    pub source: String,
    /// For each binding, whether the kernel writes to it.
    pub writes: Vec<bool>,
}

/// Declares a kernel's buffers, in the order of their bindings.
struct Bindings {
    builder: KernelBuilder,
    writes: Vec<bool>,
}

impl Bindings {
    fn array<T: CubePrimitive>(&mut self, is_written: bool) -> NativeExpand<Array<T>> {
        self.writes.push(is_written);
        let item = T::as_type(&self.builder.scope);
        if is_written {
            self.builder.output_array(item)
        } else {
            self.builder.input_array(item)
        }
        .into()
    }

    fn read<T: CubePrimitive>(&mut self) -> NativeExpand<Array<T>> {
        self.array(false)
    }

    fn write<T: CubePrimitive>(&mut self) -> NativeExpand<Array<T>> {
        self.array(true)
    }

    fn banks<T: CubePrimitive>(
        &mut self,
        pool: Pool,
        is_written: bool,
    ) -> SequenceExpand<Array<T>> {
        self.arrays(pool.banks, is_written)
    }

    fn arrays<T: CubePrimitive>(
        &mut self,
        count: usize,
        is_written: bool,
    ) -> SequenceExpand<Array<T>> {
        let mut arrays = Sequence::<Array<T>>::__expand_new(&mut self.builder.scope);
        for _ in 0..count {
            let array = self.array(is_written);
            arrays.__expand_push_method(&mut self.builder.scope, array);
        }
        arrays
    }
}

impl Kernel {
    pub const ENTRY: &str = "run";

    pub fn shader(self) -> Result<Shader, Error> {
        let mut bindings = Bindings {
            builder: KernelBuilder::new(),
            writes: Vec::new(),
        };
        AddressType::U32.register(&mut bindings.builder.scope);
        let threads = match self {
            Self::Embed(table) => table.define_embed(&mut bindings),
            Self::PerLayerEmbedding(kernel) => kernel.define(&mut bindings),
            Self::AddNorm(kernel) => kernel.define(&mut bindings),
            Self::QkNormRope(kernel) => kernel.define(&mut bindings),
            Self::TopK(kernel) => kernel.define(&mut bindings),
            Self::SortByExpert(kernel) => kernel.define(&mut bindings),
            Self::Normalize(kernel) => kernel.define(&mut bindings),
            Self::Narrow(kernel) => kernel.define(&mut bindings),
            Self::Linear(kernel) => kernel.define(&mut bindings),
            Self::Attention(kernel) => kernel.define(&mut bindings),
            Self::DeltaNet(kernel) => kernel.define(&mut bindings),
            Self::TokenShift(layer) => layer.define_token_shift(&mut bindings),
            Self::KeepInputs(layer) => layer.define_keep_inputs(&mut bindings),
            Self::SigmoidGate(kernel) => kernel.define(&mut bindings),
            Self::Sample(kernel) => kernel.define(&mut bindings),
            Self::Tap(kernel) => kernel.define(&mut bindings),
            Self::BlockConv(kernel) => kernel.define(&mut bindings),
            Self::CopyState(kernel) => kernel.define(&mut bindings),
            Self::PickDrafts(kernel) => kernel.define(&mut bindings),
            Self::PageCopy(kernel) => kernel.define(&mut bindings),
            Self::Echo => {
                let from = bindings.read();
                let to = bindings.write();
                echo::expand(&mut bindings.builder.scope, from, to);
                1
            }
        };
        let Bindings { builder, writes } = bindings;
        let settings = KernelSettings::default()
            .cube_dim(CubeDim::new_1d(threads as u32))
            .kernel_name(Self::ENTRY);
        let options = Default::default();
        let addresses = AddressType::U32.unsigned_type();
        let compiled = WgslCompiler::default().compile(
            builder.build(settings),
            &options,
            ExecutionMode::Unchecked,
            addresses,
        );
        let mut source = compiled
            .map_err(|cause| Error::DeviceFailed(format!("cannot build {self:?}: {cause}")))?
            .to_string();
        // CubeCL declares every buffer writable, which would put a barrier on each weight.
        for (index, _) in writes.iter().enumerate().filter(|(_, writes)| !**writes) {
            source = source.replace(
                &format!("read_write> buffer_{index}_global:"),
                &format!("read> buffer_{index}_global:"),
            );
        }
        Ok(Shader {
            source: linear::uncomment(source),
            writes,
        })
    }
}
