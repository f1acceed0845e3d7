//! Looking up PyTorch's functions, since nothing links against it.

use std::path::PathBuf;
use std::sync::OnceLock;

use dlpk::sys::{DLPackExchangeAPI, DLTensor};
use normkit::DType;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::pool::Pool;
use crate::array::Object;
use crate::error::Result;

pub static TORCH: OnceLock<Torch> = OnceLock::new();

/// The parts of PyTorch that calls use, looked up once.
pub struct Torch {
    pub describe: unsafe extern "C" fn(*mut std::ffi::c_void, *mut DLTensor) -> i32,
    #[cfg(feature = "cuda")]
    pub current_stream: dlpk::sys::DLPackCurrentWorkStream,
    pub pool: Pool,
    pub plain_types: [Py<PyAny>; 2],
    float_types: [Py<PyAny>; 4],
    pub is_neg: Py<PyAny>,
    pub empty_strided: Py<PyAny>,
    pub increment_version: Py<PyAny>,
}

/// Something that PyTorch keeps private, from the one module that knows where.
pub fn private(py: Python, name: &str) -> Result<Py<PyAny>> {
    Ok(py.import("normkit.torch._private")?.getattr(name).map(Bound::unbind)?)
}

impl Torch {
    #[inline]
    pub fn get(py: Python) -> Result<&'static Self> {
        TORCH.get().map_or_else(|| Self::load(py), Ok)
    }

    #[cold]
    fn load(py: Python) -> Result<&'static Self> {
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
            return Err(PyImportError::new_err("normkit needs DLPack 1 from PyTorch").into());
        };
        let package: PathBuf = torch.getattr("__path__")?.get_item(0)?.extract()?;
        let pool = Pool::load(&package).map_err(|error| {
            PyImportError::new_err(format!("normkit cannot reach PyTorch's threads: {error:?}"))
        })?;
        // Loading runs Python code, which must not happen while other threads wait on the cell.
        let loaded = Self {
            describe,
            #[cfg(feature = "cuda")]
            current_stream: table.current_work_stream,
            pool,
            plain_types: [find("Tensor")?, find("nn.Parameter")?],
            float_types: [find("float32")?, find("float64")?, find("float16")?, find("bfloat16")?],
            is_neg: find("Tensor.is_neg")?,
            empty_strided: private(py, "empty_strided_cpu")?,
            increment_version: private(py, "increment_version")?,
        };
        Ok(TORCH.get_or_init(|| loaded))
    }

    pub fn float_type(&self, dtype: DType) -> &Py<PyAny> {
        let [single, double, half, brain] = &self.float_types;
        match dtype {
            DType::F32 => single,
            DType::F64 => double,
            DType::F16 => half,
            DType::BF16 => brain,
        }
    }

    /// Whether its class is exactly `Tensor`.
    pub fn is_tensor(&self, object: &Object) -> bool {
        self.plain_types[0].as_ptr() == object.get_type_ptr().cast()
    }

    /// Whether this is a tensor whose operators no subclass overrides.
    pub fn is_plain_type(&self, object: &Object) -> bool {
        let class = object.get_type_ptr().cast();
        self.plain_types.iter().any(|plain| plain.as_ptr() == class)
    }
}
