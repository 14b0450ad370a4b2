//! Memory on the device. A job takes nearly all of its own at once, so it fits or is declined early.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};

use crate::arguments::{Address, Draws, Matrix, padded};
use crate::driver::Driver;

/// A buffer that the host writes or reads. No kernel may be using it meanwhile.
pub struct Buffer {
    bytes: CudaSlice<u8>,
    copier: Arc<CudaStream>,
}

/// Keeps alive the buffers that are known only by their addresses.
pub struct Arena {
    driver: Arc<Driver>,
    buffers: Vec<Buffer>,
}

impl Buffer {
    /// So many zeros of type `T`.
    pub fn zeros<T>(driver: &Driver, count: usize) -> Result<Self> {
        let bytes = driver.stream.alloc_zeros((count * size_of::<T>()).max(1))?;
        // The other stream must not get ahead of the allocation.
        driver.stream.synchronize()?;
        Ok(Self { bytes, copier: driver.copier.clone() })
    }

    pub fn of<T: Pod>(driver: &Driver, values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeros::<T>(driver, values.len())?;
        buffer.write(values)?;
        Ok(buffer)
    }

    pub fn address(&self) -> Address {
        self.bytes.device_ptr(self.bytes.stream()).0
    }

    /// Replaces its first values.
    pub fn write<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.copier.memcpy_htod(bytemuck::cast_slice::<T, u8>(values), &mut self.bytes)?;
        Ok(self.copier.synchronize()?)
    }

    pub fn read<T: Pod>(&self, range: Range<usize>, out: &mut [T]) -> Result<()> {
        let bytes = self.bytes.slice(range.start * size_of::<T>()..range.end * size_of::<T>());
        self.copier.memcpy_dtoh(&bytes, bytemuck::cast_slice_mut::<T, u8>(out))?;
        Ok(self.copier.synchronize()?)
    }

    /// Zeroes the values from `first` on, in the order of the kernels.
    pub fn queue_zeros<T>(&mut self, first: usize) -> Result<()> {
        let stream = self.bytes.stream().clone();
        Ok(stream.memset_zeros(&mut self.bytes.slice_mut(first * size_of::<T>()..))?)
    }
}

impl Arena {
    pub fn new(driver: Arc<Driver>) -> Self {
        Self { driver, buffers: Vec::new() }
    }

    /// So many 32-bit zeros, or no address for none.
    pub fn zeros(&mut self, count: usize) -> Result<Address> {
        Ok(if count == 0 { 0 } else { self.keep(Buffer::zeros::<u32>(&self.driver, count)?) })
    }

    pub fn copy<T: Pod>(&mut self, values: &[T]) -> Result<Address> {
        Ok(self.keep(Buffer::of(&self.driver, values)?))
    }

    pub fn matrix(&mut self, rows: usize, columns: usize) -> Result<Matrix> {
        Ok(Matrix::new(self.zeros(rows * padded(columns))?, rows, columns))
    }

    pub fn draws(&mut self, samples: usize, words: usize) -> Result<Draws> {
        let words_per_sample = padded(words) as u64;
        Ok(Draws { words: self.zeros(samples * padded(words))?, words_per_sample })
    }

    fn keep(&mut self, buffer: Buffer) -> Address {
        let address = buffer.address();
        self.buffers.push(buffer);
        address
    }
}

/// Freed memory goes back to the system only when its stream is next waited for.
impl Drop for Arena {
    fn drop(&mut self) {
        self.buffers.clear();
        // If the device has failed, its next use will say so.
        let _ = self.driver.stream.synchronize();
    }
}
