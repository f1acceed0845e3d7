//! candle's storage as the core's inputs and outputs.

use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor, Var};
use normkit::backend::Owner;
use normkit::{Input, Operand, Operands, Output, Plan, Strided};

use crate::call::{stored, strides};
use crate::error::{IntoCandle, require};

/// Evaluates the body with `$values` as the vector in a storage of one of the four types.
macro_rules! with_values {
    ($storage:expr, $values:ident => $body:expr) => {
        match $storage {
            CpuStorage::F32($values) => $body,
            CpuStorage::F64($values) => $body,
            CpuStorage::F16($values) => $body,
            CpuStorage::BF16($values) => $body,
            _ => unreachable!("a call checks its types first"),
        }
    };
}

/// Where a storage starts, how many values it has, and on which device unless the CPU.
pub type Location = (*mut u8, usize, Option<&'static Owner>);

#[inline]
fn locate(storage: &Storage) -> Result<Location> {
    fn on_cpu<T>(values: &[T]) -> Location {
        (values.as_ptr().cast_mut().cast(), values.len(), None)
    }
    Ok(match storage {
        Storage::Cpu(CpuStorage::U8(bytes)) => on_cpu(bytes),
        Storage::Cpu(CpuStorage::I64(offsets)) => on_cpu(offsets),
        Storage::Cpu(storage) => with_values!(storage, values => on_cpu(values)),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => super::cuda::locate(storage)?,
        _ => unreachable!("a call checks its devices first"),
    })
}

/// candle does not see to it that a tensor lies within its storage, of `len` values.
#[inline]
fn check_within(name: &'static str, tensor: &Tensor, len: usize) -> Result<()> {
    let reach = |last: usize, (&size, &step): (&usize, &usize)| {
        last.saturating_add(size.saturating_sub(1).saturating_mul(step))
    };
    let layout = tensor.layout();
    let last = layout.dims().iter().zip(layout.stride()).fold(layout.start_offset(), reach);
    let fits = last < len || tensor.dims().contains(&0);
    require!(fits, name, "a layout within its {len} values", "{layout:?}");
    Ok(())
}

/// Binds a tensor to be read, if the engine can walk it where it lies.
///
/// # Safety
///
/// `storage` is the tensor's, and stays alive and unchanged until the pass has run.
#[inline]
pub unsafe fn bind(
    operands: &mut Operands,
    operand: Operand,
    tensor: &Tensor,
    storage: &Storage,
) -> Result<bool> {
    let (stored, (start, len, device)) = (stored(operand, tensor.dtype())?, locate(storage)?);
    check_within(operand.name(), tensor, len)?;
    let data = start.wrapping_add(tensor.layout().start_offset() * stored.size());
    let tensor = Strided { data, stored, shape: tensor.dims(), strides: &strides(tensor), device };
    // SAFETY: the caller's promise, and the layout lies within the storage.
    unsafe { operands.bind(operand, tensor) }.candle()
}

/// The storage of a tensor to be.
pub struct Buffer {
    storage: Storage,
    shape: Shape,
}

impl Buffer {
    /// Uninitialised memory for a dense tensor, of a type that the engine has.
    #[inline]
    pub fn new(shape: Shape, dtype: DType, device: &Device) -> Result<Self> {
        if let Device::Cuda(device) = device {
            // SAFETY: nothing reads it before `written`.
            let storage = Storage::Cuda(unsafe { device.alloc_uninit(&shape, dtype) }?);
            return Ok(Self { storage, shape });
        }
        let len = shape.elem_count();
        let storage = match dtype {
            DType::F32 => room(len).map(CpuStorage::F32),
            DType::F64 => room(len).map(CpuStorage::F64),
            DType::F16 => room(len).map(CpuStorage::F16),
            _ => room(len).map(CpuStorage::BF16),
        };
        Ok(Self { storage: Storage::Cpu(storage.candle()?), shape })
    }

    /// Room for an operand with the size and type of `model`. If its axes follow those of x, it has
    /// them all, in memory order.
    #[inline]
    pub fn like(plan: &Plan, operand: Operand, model: &Tensor) -> Result<Self> {
        let (dims, rank) = (model.dims(), plan.shape().len());
        let size = |place| {
            (plan.axis_at(place) + dims.len()).checked_sub(rank).map_or(1, |axis| dims[axis])
        };
        let shape: Vec<_> =
            if operand.follows_x() { (0..rank).map(size).collect() } else { dims.into() };
        Self::new(shape.into(), model.dtype(), model.device())
    }

    /// A copy of a variable, which starts where its storage does and has no gaps.
    pub fn copy_of(operand: Operand, variable: &Var) -> Result<Self> {
        let (storage, layout) = variable.storage_and_layout();
        check_within(operand.name(), variable, locate(&storage)?.1)?;
        Ok(Self { storage: storage.try_clone(layout)?, shape: variable.shape().clone() })
    }

    #[inline]
    pub fn output(&mut self) -> Result<Output<'_>> {
        let (len, stored) = (self.shape.elem_count(), stored(Operand::Y, self.storage.dtype())?);
        let (start, device) = match &mut self.storage {
            Storage::Cpu(storage) => {
                (with_values!(storage, values => values.as_mut_ptr().cast()), None)
            }
            storage => locate(storage).map(|(start, _, device)| (start, device))?,
        };
        // SAFETY: it has room for `len` values and is borrowed exclusively. The engine reads only
        // running statistics, and those are copies.
        Ok(unsafe { Output::from_input(Input::on(device, start, len, stored)) })
    }

    /// # Safety
    ///
    /// It is a copy, or was an output of a pass that succeeded.
    pub unsafe fn written(mut self) -> Written {
        if let Storage::Cpu(storage) = &mut self.storage {
            // SAFETY: the caller's promise.
            with_values!(storage, values => unsafe { values.set_len(self.shape.elem_count()) });
        }
        #[cfg(feature = "cuda")]
        if let Storage::Cuda(storage) = &mut self.storage {
            super::cuda::mark_written(storage);
        }
        Written(self.storage, self.shape)
    }
}

/// A result of the engine.
pub struct Written(pub Storage, pub Shape);

impl From<Written> for Tensor {
    fn from(Written(storage, shape): Written) -> Self {
        Self::from_storage(storage, shape, BackpropOp::none(), false)
    }
}

fn room<T>(len: usize) -> normkit::Result<Vec<T>> {
    let mut values = Vec::<T>::new();
    let bytes = len.saturating_mul(size_of::<T>());
    values.try_reserve_exact(len).map_err(|_| normkit::Error::OutOfMemory { bytes })?;
    // Faulting a large output in by small pages takes several times as long as the pass.
    #[cfg(target_os = "linux")]
    if bytes >= 4 << 20 {
        const HUGE_PAGE: usize = 2 << 20;
        let start = values.as_mut_ptr().cast::<libc::c_void>();
        let first = start.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        let end = (start.addr() + bytes) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies within the allocation, and the advice changes no contents.
        unsafe { libc::madvise(first, end - first.addr(), libc::MADV_HUGEPAGE) };
    }
    Ok(values)
}
