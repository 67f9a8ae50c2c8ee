//! Chooses the build of quantized.cu for a GEMM. No choice changes a bit of output.

use super::compile::KernelSource;
use super::linear_tile::STATIC_SHARED_BYTES;
use crate::cuda::abi::EpilogueKind;
use crate::cuda::driver::Chip;
use crate::cuda::gemm::GemmShape;
use crate::cuda::gemm::quantized::{LINE_BYTES, Records, SLAB_ROWS};
use crate::model::{Fp8Scales, ScalePrecision, WeightFormat};

/// The stages begin at a multiple of this.
const ALIGNMENT: usize = 1024;
/// Up to this many tokens, reading the weights is what takes time.
const FEW_TOKENS: usize = 64;

/// The parameters of quantized.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) struct QuantizedTile {
    pub records: Records,
    epilogue: EpilogueKind,
    is_hopper: bool,
    size: TileSize,
    pub lines: usize,
    stages: usize,
    /// The blocks that share a multiprocessor.
    pub resident_blocks: usize,
    prefetched_lines: usize,
    /// Whether lanes copy the inputs. If not, TMA does.
    pub gathered: bool,
    grouped: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct TileSize {
    warpgroups: usize,
    /// The slabs of each warpgroup.
    group_slabs: usize,
    tokens: usize,
}

impl TileSize {
    fn new(warpgroups: usize, group_slabs: usize, tokens: usize) -> Self {
        Self {
            warpgroups,
            group_slabs,
            tokens,
        }
    }

    fn slabs(self) -> usize {
        self.warpgroups * self.group_slabs
    }

    /// The registers of a thread that hold sums. Block scales need a second set.
    fn sums(self, format: WeightFormat) -> usize {
        let sets = 1 + usize::from(format == WeightFormat::Fp8(Fp8Scales::Block));
        sets * self.group_slabs * self.tokens / 2
    }

    fn line_bytes(self, records: Records) -> usize {
        self.tokens * LINE_BYTES + self.slabs() * records.slab_line_bytes()
    }

    /// The sizes to choose from, whose sums fit the registers.
    fn candidates(chip: Chip, format: WeightFormat) -> impl Iterator<Item = Self> {
        let mut sizes = Vec::from([8, 16, 32, 64].map(|tokens| Self::new(1, 1, tokens)));
        if chip.is_hopper {
            sizes.extend([96, 128, 192, 256].map(|tokens| Self::new(1, 1, tokens)));
            sizes.extend([96, 128, 192, 256].map(|tokens| Self::new(2, 1, tokens)));
            sizes.extend([96, 128].map(|tokens| Self::new(3, 1, tokens)));
        } else {
            // Each warp reads all inputs of its tile, so it should have more features to use them for.
            sizes.extend([Self::new(2, 1, 64), Self::new(2, 2, 64)]);
        }
        let most_sums = move |size: &Self| match size.warpgroups {
            1 | 2 if chip.is_hopper => 128,
            _ => 64,
        };
        sizes
            .into_iter()
            .filter(move |size| size.sums(format) <= most_sums(size))
    }

    /// An estimate of the cycles that each line of `shape` takes: the tensor cores' in every wave, and L2's. It is fitted to an H100.
    fn cost(self, chip: Chip, records: Records, shape: GemmShape) -> usize {
        let tiles =
            shape.rows.div_ceil(SLAB_ROWS * self.slabs()) * shape.tokens.div_ceil(self.tokens);
        let multiplying =
            tiles.div_ceil(chip.multiprocessors) * self.slabs() * (2 * self.tokens + 20);
        multiplying + tiles * self.line_bytes(records) / (200 * chip.multiprocessors)
    }
}

impl QuantizedTile {
    pub(super) fn choose(chip: Chip, shape: GemmShape) -> Self {
        let records = Records::new(chip, shape.format);
        let slabs = shape.rows / SLAB_ROWS;
        let fitted = |size, resident_blocks, kilobytes| {
            let tile = Self::fitted(
                chip,
                records,
                shape.epilogue,
                size,
                resident_blocks,
                kilobytes,
            );
            Self {
                // TMA would fill up a row's last line from the next row.
                gathered: !chip.is_hopper
                    || !(records.is_native_fp8 || shape.cols.is_multiple_of(records.line_cols())),
                ..tile
            }
        };
        if shape.tokens <= FEW_TOKENS && slabs > chip.multiprocessors {
            let size = |warpgroups| TileSize::new(warpgroups, 1, shape.tokens.next_power_of_two());
            // Converting codes takes more warps than reading FP8 does.
            let (tile, prefetched_lines) = match chip.is_hopper && !records.is_native_fp8 {
                true => (
                    fitted(size(slabs.div_ceil(chip.multiprocessors).min(4)), 1, 204),
                    16,
                ),
                false => (fitted(size(1), 2, 104), 8),
            };
            return Self {
                prefetched_lines,
                ..tile
            };
        }
        // Smaller tiles than these cannot hide the conversion of their weights.
        let fewest_tokens = match records.is_native_fp8 {
            true => shape.tokens.min(64),
            false => shape.tokens.min(32),
        };
        let size = TileSize::candidates(chip, shape.format)
            .filter(|size| size.tokens >= fewest_tokens)
            .min_by_key(|size| size.cost(chip, records, shape))
            .expect("64 tokens are always a candidate");
        if shape.tokens > FEW_TOKENS {
            return fitted(size, 1, 222);
        }
        // The kernels before and after this one need room to start early.
        let tile = fitted(
            size,
            1,
            if records.is_native_fp8 && shape.tokens <= 16 {
                96
            } else {
                170
            },
        );
        let chunks = shape.cols.div_ceil(tile.lines * records.line_cols());
        Self {
            stages: tile.stages.min(chunks.max(2)),
            ..tile
        }
    }

    /// For all of a layer's experts, which get `tokens_each` tokens on average.
    pub(super) fn for_experts(
        chip: Chip,
        format: WeightFormat,
        epilogue: EpilogueKind,
        tokens_each: usize,
    ) -> Self {
        let records = Records::new(chip, format);
        let tokens = match tokens_each {
            0..=4 => 8,
            5..=10 => 16,
            11..=24 => 32,
            49.. if records.is_native_fp8 && records.group() == 0 => 128,
            _ => 64,
        };
        // Gathering the inputs is slow, so many features should share them.
        let widest = TileSize::new(2, 2, tokens);
        let tile = match tokens {
            0..=32 => Self::fitted(
                chip,
                records,
                epilogue,
                TileSize::new(
                    1 + usize::from(!records.is_native_fp8 && chip.is_hopper),
                    1,
                    tokens,
                ),
                2,
                104,
            ),
            _ if chip.is_hopper || widest.sums(format) <= 64 => {
                Self::fitted(chip, records, epilogue, widest, 1, 216)
            }
            _ => Self::fitted(chip, records, epilogue, TileSize::new(2, 1, tokens), 1, 216),
        };
        Self {
            grouped: true,
            ..tile
        }
    }

    /// Cuts up to `kilobytes` of shared memory into stages that are as long as they can be, while there are four.
    fn fitted(
        chip: Chip,
        records: Records,
        epilogue: EpilogueKind,
        size: TileSize,
        resident_blocks: usize,
        kilobytes: usize,
    ) -> Self {
        let budget = (kilobytes << 10)
            .min(chip.shared_bytes / resident_blocks - ALIGNMENT - STATIC_SHARED_BYTES);
        let all_lines = budget / size.line_bytes(records);
        let lines = 1 << (all_lines / 4).clamp(1, 8).ilog2();
        Self {
            records,
            epilogue,
            is_hopper: chip.is_hopper,
            size,
            lines,
            stages: all_lines / lines,
            resident_blocks,
            prefetched_lines: 0,
            gathered: true,
            grouped: false,
        }
    }

    pub fn features(self) -> usize {
        SLAB_ROWS * self.size.slabs()
    }

    pub fn tokens(self) -> usize {
        self.size.tokens
    }

    /// The registers that a consumer thread takes over from the producers, or 0 if an even share is enough.
    fn consumer_registers(self) -> usize {
        match (self.size.warpgroups, self.size.sums(self.records.format)) {
            _ if !self.is_hopper || self.resident_blocks > 1 => 0,
            (2, 64..) => 224,
            (3, 48..) => 152,
            _ => 0,
        }
    }

    pub fn threads(self) -> usize {
        let producers = match self.consumer_registers() {
            0 if self.gathered && self.size.tokens >= 64 => 96,
            0 => 64,
            _ => 128,
        };
        128 * self.size.warpgroups + producers
    }

    pub fn shared_bytes(self) -> usize {
        self.stages * self.lines * self.size.line_bytes(self.records) + ALIGNMENT
    }

    pub(super) fn source(self) -> KernelSource {
        let format = self.records.format;
        let has_f16_scales =
            matches!(format, WeightFormat::Affine(quant) if quant.scales == ScalePrecision::F16);
        // For eight tokens mma is a little faster, and has the same bits.
        let uses_wgmma =
            self.is_hopper && (self.records.is_native_fp8 || self.size.tokens > 8 || self.grouped);
        KernelSource {
            name: "quantized",
            source: concat!(
                include_str!("../kernels/barriers.cuh"),
                include_str!("../kernels/hopper.cuh"),
                include_str!("../kernels/records.cuh"),
                include_str!("../kernels/ring.cuh"),
                include_str!("../kernels/tile_output.cuh"),
                "#line 1\n",
                include_str!("../kernels/quantized.cu")
            ),
            defines: vec![
                ("BITS", format.bits()),
                ("GROUP", self.records.group()),
                ("FP8", matches!(format, WeightFormat::Fp8(_)).into()),
                ("F16_SCALES", has_f16_scales.into()),
                (
                    "LEVELS",
                    match format {
                        WeightFormat::Affine(quant) => quant.levels as usize,
                        _ => 0,
                    },
                ),
                ("EPILOGUE", self.epilogue as usize),
                ("WGMMA", uses_wgmma.into()),
                ("BULK", self.is_hopper.into()),
                ("WARPGROUPS", self.size.warpgroups),
                ("GROUP_SLABS", self.size.group_slabs),
                ("TOKENS", self.size.tokens),
                ("LINES", self.lines),
                ("STAGES", self.stages),
                ("RESIDENT_BLOCKS", self.resident_blocks),
                ("CONSUMER_REGISTERS", self.consumer_registers()),
                ("PREFETCHED_LINES", self.prefetched_lines),
                ("GATHERED", self.gathered.into()),
                ("GROUPED", self.grouped.into()),
            ],
        }
    }
}
