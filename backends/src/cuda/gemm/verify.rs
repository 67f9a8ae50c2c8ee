//! Checks a cuBLASLt algorithm against the fused kernel, bit for bit.

use super::cublaslt::{Algorithm, Blas};
use super::{Call, GemmShape, Gemms, Operands, Precision};
use crate::Error;
use crate::cuda::abi::{Epilogue, EpilogueKind};
use crate::cuda::driver::{Allocator, Buffer, Mapped, Stream};
use crate::cuda::jit::Kernels;

/// Random operands for one matrix shape, and the fused kernel's results for them.
pub(in crate::cuda) struct GemmVerifier<'a> {
    kernels: &'a Kernels,
    stream: &'a Stream,
    weight: Buffer,
    /// Inputs and their expected results: one plain, and one that cancels to rounding error.
    cases: Vec<(Buffer, Buffer)>,
    got: Buffer,
    differs: Mapped<u32>,
}

impl<'a> GemmVerifier<'a> {
    const GRID: [usize; 3] = [1024, 1, 1];

    pub fn new(
        fused: &Gemms,
        shape: GemmShape,
        allocator: &'a Allocator,
        kernels: &'a Kernels,
    ) -> Result<Self, Error> {
        let GemmShape {
            rows, cols, tokens, ..
        } = shape;
        let stream = &allocator.stream;
        let random = |count: usize, seed: u32, mirror: f32| -> Result<Buffer, Error> {
            let buffer = allocator.reserve(count * cols * 2)?;
            let len = (count * cols) as u64;
            // SAFETY: these are the arguments of `fill`, and the buffer holds `len` values.
            unsafe {
                kernels.fill.launch(
                    stream,
                    Self::GRID,
                    &[&buffer.address, &len, &(cols as u32), &seed, &mirror],
                )
            }?;
            stream.synchronize().map(|()| buffer)
        };
        let weight = random(rows, 1, 1.0)?;
        let count = allocator.upload(&[tokens as u32])?;
        let mut cases = Vec::new();
        for (seed, mirror) in [(2, 0.0), (3, -1.0)] {
            let input = random(tokens, seed, mirror)?;
            let expected = allocator.reserve(tokens * rows * 4)?;
            let call = Call {
                shape,
                operands: Operands {
                    weight: weight.address,
                    input: input.address,
                    out: 0,
                },
                count: count.address,
                epilogue: Epilogue::new(EpilogueKind::Wide, expected.address, rows, rows),
            };
            // SAFETY: the buffers were sized for this shape, and with no algorithms `out` is unused.
            unsafe { fused.launch(kernels, stream, &call) }?;
            stream.synchronize()?;
            cases.push((input, expected));
        }
        let got = allocator.reserve(tokens * rows * 4)?;
        let differs = Mapped::zeroed(1)?;
        Ok(Self {
            kernels,
            stream,
            weight,
            cases,
            got,
            differs,
        })
    }

    /// The first of cuBLASLt's suggestions that gives the expected bits in every case.
    pub fn first_exact(
        &mut self,
        blas: &Blas,
        shape: GemmShape,
    ) -> Result<Option<Algorithm>, Error> {
        let len = (shape.tokens * shape.rows) as u64;
        let rounded = u32::from(shape.output() == Precision::Bf16);
        for algorithm in blas.candidates(shape)? {
            self.differs.values()[0] = 0;
            let weight = self.weight.address;
            let out = self.got.address;
            let differs = self.differs.address();
            for (input, expected) in &self.cases {
                // SAFETY: the buffers were sized for at least this many tokens, and these are the
                // arguments of `compare`.
                unsafe {
                    blas.multiply(
                        &algorithm,
                        Operands {
                            weight,
                            input: input.address,
                            out,
                        },
                        self.stream,
                    )?;
                    self.kernels.compare.launch(
                        self.stream,
                        Self::GRID,
                        &[&expected.address, &out, &len, &rounded, &differs],
                    )?;
                }
            }
            self.stream.synchronize()?;
            if self.differs.values()[0] == 0 {
                return Ok(Some(algorithm));
            }
        }
        Ok(None)
    }
}
