//! Finds the tensors that hold a weight in each format, and checks their types and shapes.

use safetensors::Dtype;

use super::Checkpoint;
use super::integer::{BitOrder, IntegerTensor, Offsets, PackedMatrix};
use super::quantization::{Packing, refuse_format};
use super::tensor::{Fp8Tensor, StoredTensor, TransposedTensor};
use crate::Error;
use crate::model::gguf::BlockTensor;

pub(super) const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];
const FP8_SCALES: [Dtype; 4] = [Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::F8_E8M0];
/// The blocks of FP8 weights whose config names none.
const USUAL_BLOCK: [usize; 2] = [128, 128];
const WORDS: [Dtype; 2] = [Dtype::U32, Dtype::I32];

/// A weight as the config calls for it.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    name: &'a str,
    /// Its shape without the columns: the rows, after the number of experts if it stacks them.
    leading: &'a [usize],
    cols: usize,
}

impl Wanted<'_> {
    fn rows(self) -> usize {
        self.leading.iter().product()
    }

    fn with_last(self, last: usize) -> Vec<usize> {
        [self.leading, &[last]].concat()
    }

    /// The name of another tensor of the same module.
    fn sibling(self, tensor: &str) -> String {
        format!(
            "{}{tensor}",
            self.name.strip_suffix("weight").unwrap_or(self.name)
        )
    }
}

/// The 32-bit words that hold `count` codes.
fn words(count: usize, bits: usize) -> usize {
    (count * bits).div_ceil(32)
}

impl Checkpoint {
    /// Maps the weight that has this name and shape when it is not quantised.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor, Error> {
        let (&cols, leading) = shape.split_last().expect("no tensor is a scalar");
        let wanted = Wanted {
            name,
            leading,
            cols,
        };
        // Only gpt-oss's experts have a bias under this name.
        if self.has(&format!("{name}_bias")) {
            return self.gpt_oss_experts(wanted);
        }
        let packing = self
            .quantization
            .packing
            .filter(|_| self.has(&wanted.sibling("qweight")));
        let integer = match (self.entries.get(name).map(|entry| entry.dtype), packing) {
            (Some(Dtype::F8_E4M3), _) => return self.fp8(wanted).map(StoredTensor::Fp8),
            (Some(Dtype::U32), _) => self.mlx(wanted),
            (Some(Dtype::I8), _) => self.compressed_bytes(wanted),
            (None, Some(packing)) => self.awq_or_gptq(wanted, packing),
            (None, None) if self.has(&wanted.sibling("weight_packed")) => {
                self.compressed_packed(wanted)
            }
            (None, None) if self.has(&wanted.sibling("qweight")) => {
                return Err(Error::file(
                    &self.folder,
                    "its weights are packed as by AWQ or GPTQ, but config.json has no quantization_config that says which",
                ));
            }
            _ => return self.floats(name, shape, &FLOATS).map(StoredTensor::Float),
        };
        integer.map(StoredTensor::Integer)
    }

    /// They are in MXFP4, or else floats with each expert's matrix transposed.
    fn gpt_oss_experts(&self, wanted: Wanted<'_>) -> Result<StoredTensor, Error> {
        const BLOCK_COLS: usize = 32;
        let Wanted {
            name,
            leading,
            cols,
        } = wanted;
        let blocks = format!("{name}_blocks");
        if self.has(&blocks) {
            let shape = wanted.with_last(cols / BLOCK_COLS);
            let scales = self.checked_entry(&format!("{name}_scales"), &shape, &[Dtype::U8])?;
            let blocks = self.checked_entry(
                &blocks,
                &[shape, vec![BLOCK_COLS / 2]].concat(),
                &[Dtype::U8],
            )?;
            return Ok(StoredTensor::Blocks(BlockTensor::mxfp4(
                blocks.map()?,
                scales.map()?,
                cols,
            )));
        }
        let (&rows, experts) = leading.split_last().unwrap_or((&1, &[]));
        Ok(StoredTensor::Transposed(TransposedTensor {
            values: self.floats(name, &[experts, &[cols, rows]].concat(), &FLOATS)?,
            shape: [rows, cols],
        }))
    }

    /// The size of a tensor's first or last dimension.
    fn extent(&self, name: &str, is_last: bool) -> Result<usize, Error> {
        let shape = &self.entry(name)?.shape;
        Ok(if is_last { shape.last() } else { shape.first() }
            .copied()
            .unwrap_or(1))
    }

    /// The bits of each of `cols` codes that take so many words.
    fn bits_of(stored_words: usize, cols: usize) -> Result<usize, Error> {
        match stored_words.saturating_mul(32) / cols {
            bits @ 1..=8 => Ok(bits),
            bits => Err(refuse_format(&format!("{bits}-bit integer"))),
        }
    }

    /// The size of the groups of a row that has so many scales.
    fn group_size(&self, name: &str, cols: usize, groups: usize) -> Result<usize, Error> {
        match groups > 0 && cols.is_multiple_of(groups) {
            true => Ok(cols / groups),
            false => Err(Error::file(
                &self.folder,
                format!(
                    "{name} has {groups} groups for {cols} columns, and only groups of equal size are read"
                ),
            )),
        }
    }

    fn packed(
        &self,
        name: &str,
        shape: &[usize],
        bits: usize,
        order: BitOrder,
    ) -> Result<PackedMatrix, Error> {
        let dtypes: &[Dtype] = if order == BitOrder::SignedBytes {
            &[Dtype::I8]
        } else {
            &WORDS
        };
        let entry = self.checked_entry(name, shape, dtypes)?;
        Ok(PackedMatrix {
            bytes: entry.map()?,
            bits,
            order,
            row_bytes: shape[shape.len() - 1] * entry.dtype.bitsize() / 8,
        })
    }

    /// A symmetric weight that is stored row by row, with the scales in the tensor `scales`.
    fn by_rows(
        &self,
        wanted: Wanted<'_>,
        codes: PackedMatrix,
        scales: &str,
    ) -> Result<IntegerTensor, Error> {
        let scales = wanted.sibling(scales);
        let groups = self.extent(&scales, true)?;
        Ok(IntegerTensor {
            codes,
            scales: self.floats(&scales, &wanted.with_last(groups), &FLOATS)?,
            offsets: Offsets::Symmetric,
            is_transposed: false,
            rows: wanted.rows(),
            cols: wanted.cols,
            group_size: self.group_size(&scales, wanted.cols, groups)?,
            group_of_column: self.group_of_column(
                &wanted.sibling("weight_g_idx"),
                wanted.cols,
                groups,
            )?,
        })
    }

    fn packed_rows(&self, wanted: Wanted<'_>, name: &str) -> Result<PackedMatrix, Error> {
        let bits = Self::bits_of(self.extent(name, true)?, wanted.cols)?;
        self.packed(
            name,
            &wanted.with_last(words(wanted.cols, bits)),
            bits,
            BitOrder::AlongRows,
        )
    }

    fn mlx(&self, wanted: Wanted<'_>) -> Result<IntegerTensor, Error> {
        let mut tensor = self.by_rows(wanted, self.packed_rows(wanted, wanted.name)?, "scales")?;
        let shape = wanted.with_last(wanted.cols / tensor.group_size);
        tensor.offsets =
            Offsets::Biases(self.floats(&wanted.sibling("biases"), &shape, &FLOATS)?);
        Ok(tensor)
    }

    /// compressed-tensors' `pack-quantized`.
    fn compressed_packed(&self, wanted: Wanted<'_>) -> Result<IntegerTensor, Error> {
        let codes = self.packed_rows(wanted, &wanted.sibling("weight_packed"))?;
        let mut tensor = self.by_rows(wanted, codes, "weight_scale")?;
        let bits = tensor.codes.bits;
        let shape = [words(wanted.rows(), bits), wanted.cols / tensor.group_size];
        tensor.offsets =
            self.compressed_zero_points(wanted, &shape, bits, BitOrder::DownColumns)?;
        Ok(tensor)
    }

    /// compressed-tensors' `int-quantized`.
    fn compressed_bytes(&self, wanted: Wanted<'_>) -> Result<IntegerTensor, Error> {
        let codes = self.packed(
            wanted.name,
            &wanted.with_last(wanted.cols),
            8,
            BitOrder::SignedBytes,
        )?;
        let shape = wanted.with_last(self.extent(&wanted.sibling("weight_scale"), true)?);
        let offsets = self.compressed_zero_points(wanted, &shape, 8, BitOrder::SignedBytes)?;
        Ok(IntegerTensor {
            offsets,
            ..self.by_rows(wanted, codes, "weight_scale")?
        })
    }

    fn compressed_zero_points(
        &self,
        wanted: Wanted<'_>,
        shape: &[usize],
        bits: usize,
        order: BitOrder,
    ) -> Result<Offsets, Error> {
        let name = wanted.sibling("weight_zero_point");
        Ok(
            match self.has(&name) || self.quantization.needs_zero_points {
                true => Offsets::ZeroPoints {
                    stored: self.packed(&name, shape, bits, order)?,
                    offset: 0,
                },
                false => Offsets::Symmetric,
            },
        )
    }

    fn awq_or_gptq(&self, wanted: Wanted<'_>, packing: Packing) -> Result<IntegerTensor, Error> {
        let [qweight, qzeros, scales] =
            ["qweight", "qzeros", "scales"].map(|tensor| wanted.sibling(tensor));
        let rows = wanted.rows();
        let cols = wanted.cols;
        let groups = self.extent(&scales, false)?;
        let group_size = self.group_size(&scales, cols, groups)?;
        let scales = self.floats(&scales, &[groups, rows], &FLOATS)?;
        let (codes, zeros_order, offset) = match packing {
            Packing::Awq => (
                self.packed(&qweight, &[cols, words(rows, 4)], 4, BitOrder::Awq)?,
                BitOrder::Awq,
                0,
            ),
            Packing::Gptq { zero_offset } => {
                let bits = Self::bits_of(self.extent(&qweight, false)?, cols)?;
                (
                    self.packed(
                        &qweight,
                        &[words(cols, bits), rows],
                        bits,
                        BitOrder::DownColumns,
                    )?,
                    BitOrder::AlongRows,
                    zero_offset,
                )
            }
        };
        let stored = self.packed(
            &qzeros,
            &[groups, words(rows, codes.bits)],
            codes.bits,
            zeros_order,
        )?;
        Ok(IntegerTensor {
            codes,
            scales,
            offsets: Offsets::ZeroPoints { stored, offset },
            is_transposed: true,
            rows,
            cols,
            group_size,
            group_of_column: self.group_of_column(&wanted.sibling("g_idx"), cols, groups)?,
        })
    }

    /// The tensor `name`, unless it is absent or has the groups in their plain order.
    fn group_of_column(
        &self,
        name: &str,
        cols: usize,
        groups: usize,
    ) -> Result<Option<Vec<usize>>, Error> {
        if !self.has(name) && !self.quantization.needs_group_index {
            return Ok(None);
        }
        let bytes = self.checked_entry(name, &[cols], &WORDS)?.map()?;
        let indices = Vec::from_iter(
            bytes
                .as_chunks()
                .0
                .iter()
                .map(|word| u32::from_le_bytes(*word) as usize),
        );
        if indices.iter().any(|group| *group >= groups) {
            return Err(Error::file(
                &self.folder,
                format!("{name} names a group that has no scale"),
            ));
        }
        let group_size = self.group_size(name, cols, groups)?;
        let is_plain = indices
            .iter()
            .enumerate()
            .all(|(col, group)| *group == col / group_size);
        Ok((!is_plain).then_some(indices))
    }

    fn fp8(&self, wanted: Wanted<'_>) -> Result<Fp8Tensor, Error> {
        // Despite its name, the first is a factor too.
        let names = ["_scale_inv", "_scale"].map(|suffix| format!("{}{suffix}", wanted.name));
        let name = names
            .iter()
            .find(|name| self.has(name))
            .unwrap_or(&names[usize::from(self.quantization.block.is_none())]);
        let stored_shape = &self.entry(name)?.shape;
        let (&rows, experts) = wanted.leading.split_last().unwrap_or((&1, &[]));
        let (shape, block, scales_shape) = match stored_shape[..] {
            [] | [1] => (
                [wanted.rows(), wanted.cols],
                [wanted.rows(), wanted.cols],
                stored_shape.clone(),
            ),
            [_] => (
                [wanted.rows(), wanted.cols],
                [1, wanted.cols],
                vec![wanted.rows()],
            ),
            [.., down, across] => {
                let shape = [rows, wanted.cols];
                let counts =
                    |block: &[usize; 2]| [0, 1].map(|axis| shape[axis].div_ceil(block[axis]));
                let declared = self.quantization.block;
                let block = match [down, across] {
                    [1, 1] => shape,
                    [_, 1] if down == rows => [1, wanted.cols],
                    _ if down == rows && declared.is_none() => {
                        [1, self.group_size(name, wanted.cols, across)?]
                    }
                    _ if declared.is_none() && counts(&USUAL_BLOCK) == [down, across] => {
                        USUAL_BLOCK
                    }
                    _ => declared.unwrap_or([1, wanted.cols]),
                };
                (shape, block, [experts, &counts(&block)].concat())
            }
        };
        Ok(Fp8Tensor {
            values: self.floats(
                wanted.name,
                &wanted.with_last(wanted.cols),
                &[Dtype::F8_E4M3],
            )?,
            scales: self.floats(name, &scales_shape, &FP8_SCALES)?,
            shape,
            block,
        })
    }
}
