//! candle's storage as the core's inputs and outputs.

use std::borrow::Cow;

use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, StorageRef, Tensor, Var};
use normkit::{Element, Input, Output};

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

/// An empty storage of `dtype`, or an error if the engine has no such type.
pub fn element_type(name: &'static str, dtype: DType) -> Result<CpuStorage> {
    let known = matches!(dtype, DType::F32 | DType::F64 | DType::F16 | DType::BF16);
    require!(known, name, "F32, F64, F16 or BF16", "{dtype:?}");
    Ok(match dtype {
        DType::F32 => CpuStorage::F32(Vec::new()),
        DType::F64 => CpuStorage::F64(Vec::new()),
        DType::F16 => CpuStorage::F16(Vec::new()),
        _ => CpuStorage::BF16(Vec::new()),
    })
}

/// A tensor that the engine can read where it lies.
#[derive(Clone)]
pub struct Readable<'a> {
    pub tensor: Cow<'a, Tensor>,
    row_stride: Option<usize>,
}

impl<'a> Readable<'a> {
    /// Copies the tensor unless its rows, the axes from `row_axis` on, are dense and evenly apart.
    pub fn new(tensor: Cow<'a, Tensor>, row_axis: usize) -> Result<Self> {
        if tensor.is_contiguous() {
            return Ok(Self { tensor, row_stride: None });
        }
        let row_stride = row_stride(&tensor, row_axis);
        let tensor =
            if row_stride.is_some() { tensor } else { Cow::Owned(tensor.detach().contiguous()?) };
        Ok(Self { tensor, row_stride })
    }

    pub fn vector(vector: &'a Tensor) -> Result<Self> {
        Self::new(Cow::Borrowed(vector), 0)
    }

    pub fn into_owned(self) -> Readable<'static> {
        Readable { tensor: Cow::Owned(self.tensor.into_owned()), row_stride: self.row_stride }
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked { storage: self.tensor.storage_and_layout().0, readable: self }
    }
}

/// The distance between rows, if they are dense, evenly apart and do not overlap.
pub fn row_stride(tensor: &Tensor, row_axis: usize) -> Option<usize> {
    let axes = |range: std::ops::Range<usize>| {
        let axes = range.rev().map(|axis| (tensor.dims()[axis], tensor.stride()[axis]));
        axes.filter(|&(size, _)| size != 1)
    };
    let follow = |next, (size, stride)| (stride == next).then_some(next * size);
    let row_len = axes(row_axis..tensor.rank()).try_fold(1, follow)?;
    let (_, stride) = axes(0..row_axis).next()?;
    axes(0..row_axis).try_fold(stride, follow)?;
    (stride >= row_len && tensor.elem_count() > 0).then_some(stride)
}

/// A tensor that nothing can write for now.
pub struct Locked<'a> {
    storage: StorageRef<'a>,
    readable: &'a Readable<'a>,
}

impl Locked<'_> {
    pub fn input(&self) -> Input<'_> {
        let Readable { tensor, row_stride } = self.readable;
        let start = tensor.layout().start_offset();
        let len = row_stride.is_none().then(|| tensor.elem_count());
        let input = match &*self.storage {
            Storage::Cpu(storage) => with_values!(storage, values => {
                // An empty view may start past the end of its storage.
                let rest = values.get(start..).unwrap_or_default();
                Input::from(&rest[..len.unwrap_or(rest.len())])
            }),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => super::cuda::region(storage, start, len),
            _ => unreachable!("a call checks its devices first"),
        };
        row_stride.iter().copied().fold(input, Input::row_stride)
    }
}

/// The storage of a tensor to be.
pub struct Buffer {
    storage: Storage,
    shape: Shape,
}

impl Buffer {
    /// Uninitialised memory for a dense tensor of the same shape and type.
    pub fn like(tensor: &Tensor) -> Result<Self> {
        let (shape, dtype) = (tensor.shape().clone(), tensor.dtype());
        if let Device::Cuda(device) = tensor.device() {
            // SAFETY: nothing reads it before `written`.
            let storage = Storage::Cuda(unsafe { device.alloc_uninit(&shape, dtype) }?);
            return Ok(Self { storage, shape });
        }
        let mut storage = element_type("x", dtype)?;
        with_values!(&mut storage, values => reserve(values, shape.elem_count())).candle()?;
        Ok(Self { storage: Storage::Cpu(storage), shape })
    }

    /// A copy of a variable, which is always the whole of its storage.
    pub fn copy_of(variable: &Var) -> Result<Self> {
        let (storage, layout) = variable.storage_and_layout();
        Ok(Self { storage: storage.try_clone(layout)?, shape: variable.shape().clone() })
    }

    pub fn output(&mut self) -> Output<'_> {
        fn whole<T: Element>(values: &mut Vec<T>, len: usize) -> Output<'_> {
            // SAFETY: the vector has room for `len` values and is borrowed exclusively. The engine
            // reads only running statistics, and those are copies.
            unsafe { Output::from_raw_parts(values.as_mut_ptr().cast(), len, T::DTYPE) }
        }
        match &mut self.storage {
            Storage::Cpu(storage) => {
                with_values!(storage, values => whole(values, self.shape.elem_count()))
            }
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => {
                // SAFETY: the storage is borrowed exclusively.
                unsafe { Output::from_input(super::cuda::region(storage, 0, None)) }
            }
            _ => unreachable!("a call checks its devices first"),
        }
    }

    /// # Safety
    ///
    /// It is a copy, or was an output of a pass that succeeded.
    pub unsafe fn written(mut self) -> Written {
        if let Storage::Cpu(storage) = &mut self.storage {
            // SAFETY: the caller's promise.
            with_values!(storage, values => unsafe { values.set_len(self.shape.elem_count()) });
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

fn reserve<T>(values: &mut Vec<T>, len: usize) -> normkit::Result<()> {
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
    Ok(())
}
