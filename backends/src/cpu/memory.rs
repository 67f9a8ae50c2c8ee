//! Flex tensors that kernels read and write in place, from several threads.

use std::marker::PhantomData;

use burn_flex::FlexTensor;
use burn_tensor::TensorData;
use half::bf16;

const CACHE_LINE: usize = 64;

/// A flat bf16 tensor that starts on a cache line. Untouched parts take no physical memory.
pub(super) struct Buffer {
    values: Disjoint<'static, bf16>,
    /// Owns the memory. It is never cloned or read, so `values` is the only way in.
    _tensor: FlexTensor,
}

impl Buffer {
    pub fn zeroed(len: usize) -> Result<Self, crate::Error> {
        let padded = len + CACHE_LINE / 2;
        let values = bytemuck::try_zeroed_vec::<bf16>(padded).map_err(|()| {
            let mib = len >> 19;
            crate::Error::Memory(format!(
                "cannot allocate {mib} MiB; lower --kv-budget or --host-budget"
            ))
        })?;
        let mut tensor = FlexTensor::from_data(TensorData::new(values, [padded]));
        let storage = tensor.storage_mut::<bf16>();
        let offset = storage.as_ptr().align_offset(CACHE_LINE);
        let values = Disjoint {
            start: storage[offset..offset + len].as_mut_ptr(),
            len,
            borrow: PhantomData,
        };
        Ok(Self {
            values,
            _tensor: tensor,
        })
    }

    pub fn shared(&self) -> &Disjoint<'_, bf16> {
        // SAFETY: only the lifetime shrinks, to that of the tensor which owns the memory.
        unsafe { &*std::ptr::from_ref(&self.values).cast() }
    }

    pub fn as_mut_slice(&mut self) -> &mut [bf16] {
        // SAFETY: `&mut self` rules out every other access.
        unsafe { self.values.write(0, self.values.len) }
    }
}

/// A slice that several threads write, each in its own parts.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut [T]`, and its methods make callers rule out overlapping access.
unsafe impl<T: Send> Send for Disjoint<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self {
            start: values.as_mut_ptr(),
            len: values.len(),
            borrow: PhantomData,
        }
    }

    /// The same memory, for writes that are narrower than a `T`.
    pub fn bytes(&self) -> Disjoint<'_, u8>
    where
        T: bytemuck::Pod,
    {
        Disjoint {
            start: self.start.cast(),
            len: self.len * size_of::<T>(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// Nothing may write this range while the result lives.
    #[inline(always)]
    pub unsafe fn read(&self, offset: usize, len: usize) -> &[T] {
        assert!(offset + len <= self.len);
        // SAFETY: the range is in bounds, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), len) }
    }

    /// # Safety
    /// Nothing else may read or write this range while the result lives.
    #[inline(always)]
    #[expect(
        clippy::mut_from_ref,
        reason = "handing out disjoint parts is the type's purpose"
    )]
    pub unsafe fn write(&self, offset: usize, len: usize) -> &mut [T] {
        assert!(offset + len <= self.len);
        // SAFETY: the range is in bounds, and the caller rules out other access.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}
