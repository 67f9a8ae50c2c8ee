//! Describes matrices to TMA, which copies boxes of them into shared memory in swizzled lines of 128 bytes.

use std::ffi::c_void;

use cudarc::driver::sys::{self, CUtensorMapDataType as DataType};

use super::Address;
use crate::Error;

pub(in crate::cuda) type TensorMap = [u64; 16];

/// A matrix of bf16, in warpgroup.cu's boxes of `box_rows` rows and one line.
pub(in crate::cuda) fn tensor_map(
    address: Address,
    [rows, cols]: [usize; 2],
    box_rows: usize,
) -> Result<TensorMap, Error> {
    encode(
        DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        address,
        [cols, rows],
        [2, 2 * cols],
        [64, box_rows],
    )
}

/// A matrix whose rows are whole lines, in quantized.cu's boxes of `[lines, rows]`.
pub(in crate::cuda) fn line_map(
    address: Address,
    [lines, rows]: [usize; 2],
    [box_lines, box_rows]: [usize; 2],
) -> Result<TensorMap, Error> {
    encode(
        DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        address,
        [128, rows, lines],
        [1, 128 * lines, 128],
        [128, box_rows, box_lines],
    )
}

/// The innermost dimension comes first, and strides are in bytes.
fn encode<const RANK: usize>(
    element: DataType,
    address: Address,
    sizes: [usize; RANK],
    strides: [usize; RANK],
    box_sizes: [usize; RANK],
) -> Result<TensorMap, Error> {
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: the arrays have the lengths that the rank asks for, and the address is only recorded.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &raw mut map,
            element,
            RANK as u32,
            address as *mut c_void,
            sizes.map(|size| size as u64).as_ptr(),
            strides.map(|stride| stride as u64)[1..].as_ptr(),
            box_sizes.map(|size| size as u32).as_ptr(),
            [1; RANK].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .result()?;
    Ok(map.opaque)
}
