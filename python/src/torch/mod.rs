//! PyTorch tensors, read through DLPack's C exchange table.

mod pool;

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::slice;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::thread::LocalKey;

use dlpk::sys::{DLDataType, DLDataTypeCode, DLDeviceType, DLPackExchangeAPI, DLTensor};
use normkit::{DType, Engine};
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use self::pool::Pool;
use crate::array::{Array, Host, Object, Scalar, Strides};
use crate::backward::{Each, backward};
use crate::call::{Call, Field};
use crate::error::{Result, Stop, bad_value, to_python};
use crate::forward::forward;
use crate::plan::Record;
use crate::threads::ForkSafe;

static TORCH: OnceLock<Torch> = OnceLock::new();
static POOL_OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static ENGINE: RefCell<Engine> = {
        let pool = TORCH.get().expect("loaded before any pass").pool;
        Engine::new().with_executor(ForkSafe { pool, owner: &POOL_OWNER }).into()
    };
}

/// The parts of PyTorch that calls use, looked up once.
struct Torch {
    describe: unsafe extern "C" fn(*mut std::ffi::c_void, *mut DLTensor) -> i32,
    pool: Pool,
    plain_types: [Py<PyAny>; 2],
    /// Each returns a true value while something must see every operator that runs.
    observers: [Py<PyAny>; 3],
    has_function_mode: Py<PyAny>,
    pre_dispatch_modes: Py<PyAny>,
    forward_ad: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    is_neg: Py<PyAny>,
    empty_like: Py<PyAny>,
    increment_version: Py<PyAny>,
}

impl Torch {
    fn get(py: Python) -> PyResult<&'static Self> {
        if let Some(torch) = TORCH.get() {
            return Ok(torch);
        }
        // Loading runs Python code, which must not happen while other threads wait on the cell.
        let torch = Self::load(py)?;
        Ok(TORCH.get_or_init(|| torch))
    }

    fn load(py: Python) -> PyResult<Self> {
        let torch = py.import("torch")?.into_any();
        let find = |path: &str| {
            path.split('.')
                .try_fold(torch.clone(), |owner, name| owner.getattr(name))
                .map(Bound::unbind)
        };
        let capsule = find("Tensor.__dlpack_c_exchange_api__")?.into_bound(py);
        let table = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
        // SAFETY: a capsule of that name holds the table, which lives as long as the process.
        let table = unsafe { table.cast::<DLPackExchangeAPI>().as_ref() };
        let (1, Some(describe)) =
            (table.header.version.major, table.dltensor_from_py_object_no_sync)
        else {
            return Err(PyImportError::new_err("normkit needs DLPack 1 from PyTorch"));
        };
        let package: PathBuf = torch.getattr("__path__")?.get_item(0)?.extract()?;
        let pool = Pool::load(&package).map_err(|error| {
            PyImportError::new_err(format!("normkit cannot reach PyTorch's threads: {error:?}"))
        })?;
        Ok(Self {
            describe,
            pool,
            plain_types: [find("Tensor")?, find("nn.Parameter")?],
            observers: [
                find("_C._are_functorch_transforms_active")?,
                find("_C._len_torch_dispatch_stack")?,
                find("_C._is_tracing")?,
            ],
            has_function_mode: find("_C._is_torch_function_mode_enabled")?,
            pre_dispatch_modes: find("_ops._len_torch_dispatch_stack_pre_dispatch")?,
            forward_ad: find("autograd.forward_ad")?,
            is_grad_enabled: find("is_grad_enabled")?,
            is_neg: find("Tensor.is_neg")?,
            empty_like: find("empty_like")?,
            increment_version: find("_C._increment_version")?,
        })
    }

    /// Declines under a transform, a dispatch mode, a tracer or forward-mode differentiation.
    fn require_eager(&self, py: Python) -> Result<()> {
        let holds = |question: &Py<PyAny>| question.bind(py).call0()?.is_truthy();
        let mut observed = holds(&self.has_function_mode)? && holds(&self.pre_dispatch_modes)?;
        for observer in &self.observers {
            observed |= holds(observer)?;
        }
        let dual_level: i64 =
            self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?.extract()?;
        if observed || dual_level >= 0 { Err(Stop::Declined) } else { Ok(()) }
    }

    fn is_plain_type(&self, object: &Object) -> bool {
        let class = object.get_type_ptr().cast();
        self.plain_types.iter().any(|plain| plain.as_ptr() == class)
    }

    /// Whether autograd must record the call.
    fn needs_gradient<'py>(&self, call: &Call<'_, 'py>) -> Result<bool> {
        use Field::{
            Bias, Mask, Offsets, Out, Residual, RunningMean, RunningVar, Slopes, Weight, X,
        };
        let py = call.0.py();
        if !self.is_grad_enabled.bind(py).call0()?.is_truthy()? {
            return Ok(false);
        }
        let tracked = |tensor: &Object<'py>| -> PyResult<bool> {
            Ok(self.is_plain_type(tensor)
                && tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?)
        };
        let any_tracked = |fields: &[Field]| {
            fields
                .iter()
                .try_fold(false, |any, &field| PyResult::Ok(any || tracked(&call.get(field))?))
        };
        // The engine takes statistics as constants.
        let mut learns_statistics = any_tracked(&[RunningMean, RunningVar])?;
        if let Ok(summary) = call.get(Field::Summary).cast::<PyTuple>() {
            for part in summary.iter() {
                learns_statistics |= tracked(&part)?;
            }
        }
        if learns_statistics {
            return Err(Stop::Declined);
        }
        if !any_tracked(&[X, Weight, Bias, Residual, Slopes, Out])? {
            return Ok(false);
        }
        // Autograd would refuse to save these, but only once the statistics had been updated.
        for field in [X, Weight, Bias, Slopes, Mask, Offsets, Residual] {
            let tensor = call.get(field);
            if self.is_plain_type(&tensor)
                && tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()?
            {
                let name = format!("{field:?}").to_lowercase();
                return Err(bad_value(
                    &name,
                    "a tensor that autograd can save",
                    "one made in inference mode",
                ));
            }
        }
        Ok(true)
    }

    /// Describes the memory of a tensor of a plain type.
    fn describe<'py>(&self, name: &'static str, object: Object<'py>) -> Result<Array<'py>> {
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
        let array = Array {
            name,
            object,
            data,
            scalar,
            shape: axes(tensor.shape).iter().map(|&size| size as usize).collect(),
            strides: axes(tensor.strides).iter().map(|&stride| stride as isize).collect(),
            plain: data.addr().is_multiple_of(scalar.size()),
            writable: true,
        };
        let has_memory = !data.is_null() || array.len() == 0;
        let on_cpu = tensor.device.device_type == DLDeviceType::kDLCPU;
        if on_cpu && has_memory { Ok(array) } else { Err(Stop::Declined) }
    }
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

impl<'py> Host<'py> for Torch {
    const SHARES_GRADIENTS: bool = true;
    const ENGINE: &'static LocalKey<RefCell<Engine>> = &ENGINE;

    fn read(&self, name: &'static str, object: &Object<'py>) -> Result<Array<'py>> {
        if !self.is_plain_type(object) {
            return Err(Stop::Declined);
        }
        let mut array = self.describe(name, object.clone())?;
        array.plain &= !self.is_neg.bind(object.py()).call1((object,))?.is_truthy()?;
        Ok(array)
    }

    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>> {
        let py = like.object.py();
        // `empty_like` is the quicker call, but it also copies a tensor's negative bit.
        let object = if like.plain && like.strides == Strides::from_slice(strides) {
            self.empty_like.bind(py).call1((&like.object,))?
        } else {
            let layout = (PyTuple::new(py, &like.shape)?, PyTuple::new(py, strides)?);
            like.object.call_method1(intern!(py, "new_empty_strided"), layout)?
        };
        let array = self.describe(like.name, object)?;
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

/// Returns the output, or the output and a record if autograd needs one, or `None` to decline.
#[pyfunction]
pub fn torch_forward<'py>(call: &Bound<'py, PyTuple>) -> PyResult<Option<Object<'py>>> {
    let (py, call) = (call.py(), Call(call));
    let torch = Torch::get(py)?;
    let run = || {
        torch.require_eager(py)?;
        Ok(match forward(torch, &call, torch.needs_gradient(&call)?)? {
            (y, None) => y,
            recorded => recorded.into_bound_py_any(py)?,
        })
    };
    to_python(run())
}

/// Returns the gradients, or `None` to decline.
#[pyfunction]
pub fn torch_backward<'py>(
    record: &Record,
    tensors: &Bound<'py, PyTuple>,
    dy: &Object<'py>,
    wanted: Each<bool>,
) -> PyResult<Option<Each<Option<Object<'py>>>>> {
    let py = dy.py();
    let (torch, no_out) = (Torch::get(py)?, py.None().into_bound(py));
    let run = |()| backward(torch, record, &Call(tensors), dy, wanted, &no_out);
    to_python(torch.require_eager(py).and_then(run))
}
