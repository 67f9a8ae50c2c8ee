//! Queues many small copies on the copy engines, which take nothing from the steps that run meanwhile.

use std::ffi::c_void;

use cudarc::driver::sys;

use crate::Error;
use crate::cuda::driver::{Address, Stream};

/// The driver version whose form of `cuMemcpyBatchAsync` is declared here.
const CUDA_13: i32 = 13000;
/// The engines start on one batch while the driver prepares the next.
const BATCH_PIECES: usize = 512;

/// `CUmemcpyAttributes`.
#[repr(C)]
struct Attributes {
    source_order: u32,
    location_hints: [u32; 4],
    flags: u32,
}

/// `CU_MEMCPY_SRC_ACCESS_ORDER_STREAM` and `CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE`.
const ATTRIBUTES: Attributes = Attributes {
    source_order: 1,
    location_hints: [0; 4],
    flags: 1,
};

type CopyBatch = unsafe extern "C" fn(
    to: *const Address,
    from: *const Address,
    sizes: *const usize,
    count: usize,
    attributes: *const Attributes,
    attribute_starts: *const usize,
    attribute_count: usize,
    stream: sys::CUstream,
) -> sys::CUresult;

/// cudarc declares the batch call only when it is built for CUDA 13, so it is looked up at run time.
/// An older driver gets one call for each piece, which is slower.
pub(in crate::cuda) struct Copier(Option<CopyBatch>);

impl Copier {
    pub fn new() -> Result<Self, Error> {
        let mut version = 0;
        let mut address = std::ptr::null_mut::<c_void>();
        // SAFETY: the pointers are to live values, and the function that the driver gives for this
        // name and version has the type `CopyBatch`.
        unsafe {
            sys::cuDriverGetVersion(&raw mut version).result()?;
            if version >= CUDA_13 {
                let name = c"cuMemcpyBatchAsync".as_ptr();
                sys::cuGetProcAddress_v2(name, &raw mut address, CUDA_13, 0, std::ptr::null_mut())
                    .result()?;
            }
            Ok(Self(std::mem::transmute::<*mut c_void, Option<CopyBatch>>(
                address,
            )))
        }
    }

    /// Copies `bytes` from each address of `from` to its peer in `to`, and waits for that.
    ///
    /// # Safety
    /// Each address must have that many bytes of device or pinned memory, and no piece of `to` may
    /// overlap any other piece.
    pub unsafe fn copy(
        &self,
        stream: &Stream,
        from: &[Address],
        to: &[Address],
        bytes: usize,
    ) -> Result<(), Error> {
        let sizes = [bytes; BATCH_PIECES];
        for (from, to) in from.chunks(BATCH_PIECES).zip(to.chunks(BATCH_PIECES)) {
            let count = from.len().min(to.len());
            let stream = stream.raw();
            // SAFETY: each list has `count` entries, and the rest is passed on to the caller.
            unsafe {
                match self.0 {
                    Some(batch) => batch(
                        to.as_ptr(),
                        from.as_ptr(),
                        sizes.as_ptr(),
                        count,
                        &ATTRIBUTES,
                        &0,
                        1,
                        stream,
                    )
                    .result(),
                    None => from.iter().zip(to).try_for_each(|(&from, &to)| {
                        sys::cuMemcpyAsync(to, from, bytes, stream).result()
                    }),
                }?;
            }
        }
        stream.synchronize()
    }
}
