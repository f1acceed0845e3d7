//! The GPU engine, on candle's CUDA buffers and stream.

use std::ptr;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut};
use candle_core::cuda::{CudaStorage, CudaStorageSlice};
use candle_core::{CudaDevice, Result};
use normkit::Error;
use normkit::backend::Owner;
use normkit_gpu::cuda::Device;
use normkit_gpu::{Block, Gpu};

use super::storage::Location;
use crate::error::IntoCandle;

/// The engine's side of a device.
pub fn open(device: &CudaDevice) -> Result<&'static Device> {
    Device::get(device.cuda_stream().context().ordinal()).candle()
}

/// All of a device's tensors share its stream, which orders their uses.
fn address<T>(slice: &CudaSlice<T>) -> usize {
    slice.device_ptr(slice.stream()).0 as usize
}

pub fn locate(storage: &CudaStorage) -> Result<Location> {
    let (start, len) = match &storage.slice {
        CudaStorageSlice::F32(slice) => (address(slice), slice.len()),
        CudaStorageSlice::F64(slice) => (address(slice), slice.len()),
        CudaStorageSlice::F16(slice) => (address(slice), slice.len()),
        CudaStorageSlice::BF16(slice) => (address(slice), slice.len()),
        CudaStorageSlice::U8(slice) => (address(slice), slice.len()),
        CudaStorageSlice::I64(slice) => (address(slice), slice.len()),
        _ => unreachable!("a call checks its types first"),
    };
    Ok((ptr::without_provenance_mut(start), len, Some(open(&storage.device)? as &Owner)))
}

/// Records the event that a copy on another stream waits for. The pass has been queued.
pub fn mark_written(storage: &mut CudaStorage) {
    fn mark<T>(slice: &mut CudaSlice<T>) {
        let stream = slice.stream().clone();
        drop(slice.device_ptr_mut(&stream));
    }
    match &mut storage.slice {
        CudaStorageSlice::F32(slice) => mark(slice),
        CudaStorageSlice::F64(slice) => mark(slice),
        CudaStorageSlice::F16(slice) => mark(slice),
        CudaStorageSlice::BF16(slice) => mark(slice),
        _ => unreachable!("a call checks its types first"),
    }
}

/// Runs `pass` on the device's stream, with working memory from there.
pub fn on_stream<T>(device: &CudaDevice, pass: impl FnOnce(&Gpu) -> T) -> Result<T> {
    let stream = device.cuda_stream();
    let allocate = |bytes: usize| {
        // SAFETY: a pass writes its working memory before it reads it.
        let memory = unsafe { stream.alloc::<u8>(bytes) };
        let memory = memory.map_err(|_| Error::OutOfMemory { bytes })?;
        Ok(Block { address: address(&memory), owner: Arc::new(memory) })
    };
    // SAFETY: the stream is the device's, and its allocations are aligned and freed in its order.
    Ok(pass(&unsafe {
        open(device)?.on_stream(stream.cu_stream().cast(), &allocate, &|compile| compile())
    }))
}
