//! PyTorch tensors, read through DLPack's C exchange table.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::thread::LocalKey;
use std::{ptr, slice};

use dlpk::sys::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLTensor};
use normkit::backend::Owner;
use normkit::{DType, Engine};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::api::{TORCH, Torch};
use crate::array::{Array, Description, Host, Object, Scalar, Strides};
use crate::error::{Result, Stop};
use crate::threads::ForkSafe;

static POOL_OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static ENGINE: RefCell<Engine> = {
        let pool = TORCH.get().expect("loaded before any pass").pool;
        Engine::new().with_executor(ForkSafe { pool, owner: &POOL_OWNER }).into()
    };
}

fn scalar(dtype: DLDataType) -> Scalar {
    match (dtype.code, dtype.bits) {
        (DLDataTypeCode::kDLFloat, 16) => Scalar::Float(DType::F16),
        (DLDataTypeCode::kDLFloat, 32) => Scalar::Float(DType::F32),
        (DLDataTypeCode::kDLFloat, 64) => Scalar::Float(DType::F64),
        (DLDataTypeCode::kDLBfloat, 16) => Scalar::Float(DType::BF16),
        (DLDataTypeCode::kDLBool, 8) => Scalar::Bool,
        (DLDataTypeCode::kDLInt, 32) => Scalar::Int32,
        (DLDataTypeCode::kDLInt, 64) => Scalar::Int64,
        _ => Scalar::Other,
    }
}

/// Faulting a large fresh output in by small pages takes several times as long as the pass.
#[cfg(target_os = "linux")]
fn advise_huge_pages(array: &Array) {
    const HUGE_PAGE: usize = 2 << 20;
    let (bytes, skipped) = (array.len() * array.scalar.size(), array.data.align_offset(HUGE_PAGE));
    if bytes >= 2 * HUGE_PAGE {
        let whole_pages = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies within the tensor, and the advice changes no contents.
        unsafe { libc::madvise(array.data.add(skipped).cast(), whole_pages, libc::MADV_HUGEPAGE) };
    }
}

impl Torch {
    /// Describes a tensor, if `locate` knows its device: as the CPU (`None`), or as a GPU.
    pub fn describe<'py>(
        &self,
        name: &'static str,
        object: &Object<'py>,
        locate: impl FnOnce(DLDevice) -> Result<Option<&'static Owner>>,
    ) -> Result<Array<'py>> {
        if !self.is_plain_type(object) {
            return Err(Stop::Declined);
        }
        let negated = self.is_neg.bind(object.py()).call1((object,))?.is_truthy()?;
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
        let data = tensor.data.cast::<u8>().wrapping_add(tensor.byte_offset as usize);
        let scalar = scalar(tensor.dtype);
        let array = Array::new(Description {
            name,
            object: object.clone(),
            data,
            device: locate(tensor.device)?,
            scalar,
            shape: axes(tensor.shape).iter().map(|&size| size as usize).collect(),
            strides: axes(tensor.strides).iter().map(|&stride| stride as isize).collect(),
            plain: !negated && data.addr().is_multiple_of(scalar.size()),
            writable: true,
        });
        let has_memory = !data.is_null() || array.len() == 0;
        if has_memory { Ok(array) } else { Err(Stop::Declined) }
    }

    /// A fresh tensor from `allocate`, which takes sizes, strides and a type.
    pub fn empty_by<'py>(
        &self,
        allocate: &Py<PyAny>,
        like: &Array<'py>,
        strides: &[isize],
    ) -> Result<Array<'py>> {
        let py = like.object.py();
        let dtype = like.object.getattr(intern!(py, "dtype"))?;
        let arguments = (PyTuple::new(py, &like.shape)?, PyTuple::new(py, strides)?, dtype);
        let object = allocate.bind(py).call1(arguments)?;
        let address = self.data_ptr.bind(py).call1((&object,))?.extract()?;
        Ok(Array::new(Description {
            object,
            data: ptr::with_exposed_provenance_mut(address),
            shape: like.shape.clone(),
            strides: Strides::from_slice(strides),
            plain: true,
            ..**like
        }))
    }
}

impl<'py> Host<'py> for Torch {
    const SHARES_GRADIENTS: bool = true;
    const ENGINE: &'static LocalKey<RefCell<Engine>> = &ENGINE;

    fn read(&self, name: &'static str, object: &Object<'py>) -> Result<Array<'py>> {
        self.describe(name, object, |device| match device.device_type {
            DLDeviceType::kDLCPU => Ok(None),
            _ => Err(Stop::Declined),
        })
    }

    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>> {
        let array = self.empty_by(&self.empty_strided, like, strides)?;
        #[cfg(target_os = "linux")]
        advise_huge_pages(&array);
        Ok(array)
    }

    fn assign(&self, destination: &Array<'py>, source: &Array<'py>) -> Result<()> {
        let py = source.object.py();
        let detached = |array: &Array<'py>| array.object.call_method0(intern!(py, "detach"));
        detached(destination)?.call_method1(intern!(py, "copy_"), (detached(source)?,))?;
        Ok(())
    }

    fn mark_changed(&self, array: &Array<'py>) -> Result<()> {
        self.increment_version.bind(array.object.py()).call1(((&array.object,),))?;
        Ok(())
    }
}
