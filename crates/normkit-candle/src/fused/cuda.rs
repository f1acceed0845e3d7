//! The GPU engine, on candle's CUDA buffers and stream.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use candle_core::cuda::{CudaStorage, CudaStorageSlice};
use candle_core::{CudaDevice, Result, Storage, Tensor};
use normkit::{Backward, Error, Forward, Norm, Summary};
use normkit_gpu::cuda::Device;
use normkit_gpu::{Block, DeviceSummary, Extras, Gpu, Stored};

use super::Summarizing;
use super::plan::Plan;
use super::storage::Buffer;
use crate::composed::check_summary;
use crate::error::IntoCandle;

/// The engine's side of a device.
pub fn open(device: &CudaDevice) -> Result<&'static Device> {
    Device::get(device.cuda_stream().context().ordinal()).candle()
}

/// All of a device's tensors share its stream, which orders their uses.
fn address<T>(slice: &CudaSlice<T>) -> usize {
    slice.device_ptr(slice.stream()).0 as usize
}

/// The values of a storage from `start` on, or only `len` of them.
pub fn region(storage: &CudaStorage, start: usize, len: Option<usize>) -> normkit::Input<'_> {
    use normkit::DType::{BF16, F16, F32, F64};
    let (base, total, stored) = match &storage.slice {
        CudaStorageSlice::F32(slice) => (address(slice), slice.len(), Stored::Float(F32)),
        CudaStorageSlice::F64(slice) => (address(slice), slice.len(), Stored::Float(F64)),
        CudaStorageSlice::F16(slice) => (address(slice), slice.len(), Stored::Float(F16)),
        CudaStorageSlice::BF16(slice) => (address(slice), slice.len(), Stored::Float(BF16)),
        CudaStorageSlice::U8(slice) => (address(slice), slice.len(), Stored::Bool),
        CudaStorageSlice::I64(slice) => (address(slice), slice.len(), Stored::Int64),
        _ => unreachable!("a call checks its types first"),
    };
    let start = start.min(total);
    let len = len.unwrap_or(usize::MAX).min(total - start);
    let device = open(&storage.device).expect("a call opens its device first");
    // SAFETY: the values lie within the storage, which is freed in the order of its stream.
    unsafe { device.region(base + start * stored.size(), len, stored) }
}

/// Runs `pass` with the plan's mask and offsets on the device.
fn run(
    plan: &Plan,
    norm: &Norm,
    pass: impl FnOnce(&Gpu, Extras<'_>) -> normkit::Result<()>,
) -> Result<()> {
    let on_device = |offsets: &[usize]| {
        // The GPU could not refuse bad ones.
        let _ = norm.clone().offsets(offsets).candle()?;
        Tensor::from_iter(offsets.iter().map(|&offset| offset as i64), plan.x.tensor.device())
    };
    let offsets = plan.offsets.as_deref().map(on_device).transpose()?;
    let locks = [&plan.mask, &offsets].map(|at| at.as_ref().map(Tensor::storage_and_layout));
    let [mask, offsets] = locks.each_ref().map(|lock| {
        let (storage, layout) = lock.as_ref()?;
        let Storage::Cuda(storage) = &**storage else { unreachable!("a call checks its devices") };
        let values = region(storage, layout.start_offset(), Some(layout.shape().elem_count()));
        Some((values, layout.dims()))
    });
    let extras = Extras { mask, offsets: offsets.map(|(values, _)| values), ..Extras::default() };

    let device = plan.x.tensor.device().as_cuda_device()?;
    let stream = device.cuda_stream();
    let allocate = |bytes: usize| {
        // SAFETY: a pass writes its working memory before it reads it.
        let memory = unsafe { stream.alloc::<u8>(bytes) };
        let memory = memory.map_err(|_| Error::OutOfMemory { bytes })?;
        Ok(Block { address: address(&memory), owner: Arc::new(memory) })
    };
    // SAFETY: the stream is the device's, and its allocations are aligned and freed in its order.
    pass(&unsafe { open(device)?.on_stream(stream.cu_stream().cast(), &allocate) }, extras).candle()
}

pub fn forward(plan: &Plan, norm: Norm, pass: Forward, summarizing: Summarizing) -> Result<()> {
    let Some((summary, increment)) = summarizing else {
        return run(plan, &norm, |gpu, extras| gpu.forward(&norm, pass, extras));
    };
    check_summary(&plan.recipe, plan.x.tensor.rank(), summary)?;
    let rows = [&summary.batch_size[..], &summary.batch_sum, &summary.batch_square_sum];
    let (columns, device) = (summary.batch_size.len(), plan.x.tensor.device());
    let table = Tensor::from_vec(rows.concat(), (3, columns), device)?;
    let mut sums = increment.is_some().then(|| Buffer::like(&table)).transpose()?;
    let (storage, _) = table.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { unreachable!("made on the device") };
    let row = |row| region(storage, row * columns, Some(columns));
    run(plan, &norm, |gpu, extras| {
        let summary = Some(DeviceSummary::Fixed([0, 1, 2].map(row)));
        let increment = sums.as_mut().map(Buffer::output);
        gpu.forward(&norm, pass, Extras { summary, increment, ..extras })
    })?;
    if let Some((increment, sums)) = increment.zip(sums) {
        // SAFETY: the pass succeeded.
        let sums = Tensor::from(unsafe { sums.written() });
        let [batch_size, batch_sum, batch_square_sum] =
            sums.to_vec2()?.try_into().expect("three rows");
        *increment = Summary { batch_size, batch_sum, batch_square_sum };
    }
    Ok(())
}

pub fn backward(plan: &Plan, norm: Norm, pass: Backward) -> Result<()> {
    run(plan, &norm, |gpu, extras| gpu.backward(&norm, pass, extras))
}
