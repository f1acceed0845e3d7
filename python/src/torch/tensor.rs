//! PyTorch tensors, read through DLPack's C exchange table.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::atomic::AtomicU32;

use dlpk::sys::{DLDevice, DLDeviceType, DLTensor};
use normkit::backend::{Owner, Stored};
use normkit::{DType, Engine, Operands};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use super::api::{TORCH, Torch};
use crate::array::{Array, Host, Object, Pass};
use crate::collective::Exchange;
use crate::error::{Result, Stop};
use crate::lookup::intern;
use crate::threads::{ForkSafe, run_on};

static POOL_OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static ENGINE: RefCell<Engine> = {
        let pool = TORCH.get().expect("loaded before any pass").pool;
        Engine::new().with_executor(ForkSafe { pool, owner: &POOL_OWNER }).into()
    };
}

/// Faulting a large fresh output in by small pages takes several times as long as the pass.
#[cfg(target_os = "linux")]
fn advise_huge_pages(array: &Array) {
    const HUGE_PAGE: usize = 2 << 20;
    let (bytes, skipped) =
        (array.len() * array.stored.map_or(0, Stored::size), array.data.align_offset(HUGE_PAGE));
    if bytes >= 2 * HUGE_PAGE {
        let whole_pages = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies within the tensor, and the advice changes no contents.
        unsafe { libc::madvise(array.data.add(skipped).cast(), whole_pages, libc::MADV_HUGEPAGE) };
    }
}

/// Collecting would check for room at each value.
#[inline]
fn converted<T: Copy>(values: &[i64], convert: impl Fn(i64) -> T) -> SmallVec<[T; 6]> {
    if values.len() > 6 {
        return values.iter().copied().map(convert).collect();
    }
    let all = std::array::from_fn(|axis| convert(values.get(axis).copied().unwrap_or(0)));
    SmallVec::from_buf_and_len(all, values.len())
}

impl Torch {
    /// Describes a tensor, if `locate` knows its device: as the CPU (`None`), or as a GPU.
    #[inline(always)]
    pub fn describe<'py>(
        &self,
        object: &Object<'py>,
        locate: impl FnOnce(DLDevice) -> Result<Option<&'static Owner>>,
    ) -> Result<Array<'py>> {
        if !self.is_plain_type(object) {
            return Err(Stop::Declined);
        }
        let negated = self.is_neg.bind(object.py()).call1((object,))?.is_truthy()?;
        self.describe_memory(object.clone(), !negated, locate)
    }

    #[inline(always)]
    pub(super) fn describe_memory<'py>(
        &self,
        object: Object<'py>,
        plain: bool,
        locate: impl FnOnce(DLDevice) -> Result<Option<&'static Owner>>,
    ) -> Result<Array<'py>> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the object is a tensor, and this thread is attached to the interpreter.
        if unsafe { (self.describe)(object.as_ptr().cast(), tensor.as_mut_ptr()) } != 0 {
            // It has no strided memory: it is sparse, nested, batched or on the meta device.
            drop(PyErr::take(object.py()));
            return Err(Stop::Declined);
        }
        // SAFETY: the call succeeded, so it filled the description.
        let tensor: DLTensor = unsafe { tensor.assume_init() };
        let axes = |values: *mut i64| match tensor.ndim {
            0 => &[][..],
            // SAFETY: sizes and strides have `ndim` entries, which last until Python runs again.
            rank => unsafe { slice::from_raw_parts(values, rank as usize) },
        };
        if tensor.data.is_null() && !axes(tensor.shape).contains(&0) {
            return Err(Stop::Declined);
        }
        Ok(Array {
            object,
            data: tensor.data.cast::<u8>().wrapping_add(tensor.byte_offset as usize),
            device: locate(tensor.device)?,
            stored: Stored::from_dlpack(tensor.dtype.code as u8, tensor.dtype.bits),
            shape: converted(axes(tensor.shape), |size| size as usize),
            strides: converted(axes(tensor.strides), |stride| stride as isize),
            plain,
            writable: true,
        })
    }

    /// A fresh tensor from `allocate`, which takes sizes, strides and a type: by default, that of
    /// `like`.
    #[inline(always)]
    pub fn empty_by<'py>(
        &self,
        allocate: &Py<PyAny>,
        like: &Array<'py>,
        strides: &[isize],
        dtype: Option<DType>,
    ) -> Result<Array<'py>> {
        let py = like.object.py();
        let dtype = match dtype.map(Stored::Float).or(like.stored) {
            Some(Stored::Float(dtype)) => self.float_type(dtype).bind(py).clone(),
            _ => like.object.getattr(intern!(py, "dtype"))?,
        };
        let arguments = (PyTuple::new(py, &like.shape)?, PyTuple::new(py, strides)?, dtype);
        self.describe_memory(allocate.bind(py).call1(arguments)?, true, |_| Ok(like.device))
    }
}

impl<'py> Host<'py> for Torch {
    const HAS_AUTOGRAD: bool = true;

    fn read(&self, _: &'static str, object: &Object<'py>) -> Result<Array<'py>> {
        self.describe(object, |device| match device.device_type {
            DLDeviceType::kDLCPU => Ok(None),
            _ => Err(Stop::Declined),
        })
    }

    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>> {
        let array = self.empty_by(&self.empty_strided, like, strides, None)?;
        #[cfg(target_os = "linux")]
        advise_huge_pages(&array);
        Ok(array)
    }

    fn assign(&self, destination: &Object<'py>, source: &Object<'py>) -> Result<()> {
        let py = source.py();
        let detached = |tensor: &Object<'py>| tensor.call_method0(intern!(py, "detach"));
        detached(destination)?.call_method1(intern!(py, "copy_"), (detached(source)?,))?;
        Ok(())
    }

    fn mark_changed(&self, arrays: &[Object<'py>]) -> Result<()> {
        let py = arrays[0].py();
        self.increment_version.bind(py).call1((PyTuple::new(py, arrays)?,))?;
        Ok(())
    }

    fn run(
        &self,
        py: Python<'py>,
        operands: &mut Operands,
        pass: Pass,
        exchange: Option<&Exchange>,
    ) -> Result<()> {
        run_on(&ENGINE, py, operands, pass, exchange)
    }
}
