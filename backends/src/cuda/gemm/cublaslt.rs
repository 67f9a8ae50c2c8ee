//! GEMMs through cuBLASLt, with no workspace, so that it cannot split a sum.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{self, cudaDataType_t as DataType};

use crate::Error;
use crate::cuda::abi::EpilogueKind;
use crate::cuda::driver::{Address, Stream};
use crate::model::WeightFormat;

/// How many of the heuristic's suggestions to consider.
const CANDIDATES: usize = 4;

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        Self::DeviceFailed(format!("{:?}", error.0))
    }
}

/// `[tokens, rows] = [tokens, cols] x [rows, cols]ᵀ`, from bf16.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) struct GemmShape {
    pub rows: usize,
    pub cols: usize,
    pub tokens: usize,
    pub epilogue: EpilogueKind,
    /// cuBLASLt takes only bf16.
    pub format: WeightFormat,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) enum Precision {
    Bf16,
    F32,
}

impl GemmShape {
    /// What cuBLASLt must store for the epilogue.
    pub fn output(self) -> Precision {
        if self.epilogue == EpilogueKind::Wide {
            Precision::F32
        } else {
            Precision::Bf16
        }
    }
}

/// Where a GEMM's three matrices are.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct Operands {
    pub weight: Address,
    pub input: Address,
    pub out: Address,
}

/// A cuBLASLt object and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Result<(), CublasError>);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, is paired with its own destructor, and is not used again.
        let _ = unsafe { self.1(self.0) };
    }
}

pub(in crate::cuda) struct Blas {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Its default allows no workspace.
    preference: Owned<sys::cublasLtMatmulPreferenceOpaque_t>,
    handle: Owned<sys::cublasLtContext>,
}

/// One way to compute one GEMM.
pub(in crate::cuda) struct Algorithm {
    /// Of the weight, the input and the output.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Blas {
    /// `None` if the library is not installed.
    pub fn new() -> Result<Option<Self>, Error> {
        // SAFETY: this only tries to load NVIDIA's library.
        if !unsafe { sys::is_culib_present() } {
            return Ok(None);
        }
        let operation = result::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            DataType::CUDA_R_32F,
        )?;
        let operation = Owned(operation, result::destroy_matmul_desc);
        let which = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        let transposed = 1_i32;
        // SAFETY: the descriptor is live, and this attribute is a 32-bit `cublasOperation_t`.
        unsafe {
            result::set_matmul_desc_attribute(operation.0, which, (&raw const transposed).cast(), 4)
        }?;
        Ok(Some(Self {
            operation,
            preference: Owned(result::create_matmul_pref()?, result::destroy_matmul_pref),
            handle: Owned(result::create_handle()?, result::destroy_handle),
        }))
    }

    /// Algorithms for `shape`, the likely fastest first. There may be none.
    pub fn candidates(&self, shape: GemmShape) -> Result<Vec<Algorithm>, Error> {
        let layouts = || -> Result<_, Error> {
            // cuBLASLt is column-major, so each of our rows is one of its columns.
            let layout = |kind, width: usize, count: usize| {
                let layout =
                    result::create_matrix_layout(kind, width as u64, count as u64, width as i64);
                layout.map(|layout| Owned(layout, result::destroy_matrix_layout))
            };
            let output = match shape.output() {
                Precision::Bf16 => DataType::CUDA_R_16BF,
                Precision::F32 => DataType::CUDA_R_32F,
            };
            Ok([
                layout(DataType::CUDA_R_16BF, shape.cols, shape.rows)?,
                layout(DataType::CUDA_R_16BF, shape.cols, shape.tokens)?,
                layout(output, shape.rows, shape.tokens)?,
            ])
        };
        let [weight, input, out] = layouts()?;
        let mut count = 0;
        // SAFETY: all objects are live, and the results are plain data with room for the request.
        // A refusal leaves the count at zero.
        let found = unsafe {
            let mut found: [sys::cublasLtMatmulHeuristicResult_t; CANDIDATES] = std::mem::zeroed();
            sys::cublasLtMatmulAlgoGetHeuristic(
                self.handle.0,
                self.operation.0,
                weight.0,
                input.0,
                out.0,
                out.0,
                self.preference.0,
                CANDIDATES as i32,
                found.as_mut_ptr(),
                &raw mut count,
            );
            found
        };
        let usable = found[..count as usize]
            .iter()
            .filter(|found| found.workspaceSize == 0);
        usable
            .map(|found| {
                Ok(Algorithm {
                    layouts: layouts()?,
                    algorithm: found.algo,
                })
            })
            .collect()
    }

    /// # Safety
    /// The operands must have the algorithm's sizes, and stay allocated until the GEMM has ended.
    pub unsafe fn multiply(
        &self,
        algorithm: &Algorithm,
        operands: Operands,
        stream: &Stream,
    ) -> Result<(), Error> {
        let [weight, input, out] = &algorithm.layouts;
        let one = 1.0_f32;
        let zero = 0.0_f32;
        // SAFETY: all objects are live; the operands are the caller's to vouch for.
        unsafe {
            result::matmul(
                self.handle.0,
                self.operation.0,
                (&raw const one).cast(),
                (&raw const zero).cast(),
                operands.weight as *const c_void,
                weight.0,
                operands.input as *const c_void,
                input.0,
                operands.out as *const c_void,
                out.0,
                operands.out as *mut c_void,
                out.0,
                &algorithm.algorithm,
                null_mut(),
                0,
                stream.raw().cast(),
            )
        }?;
        Ok(())
    }
}
