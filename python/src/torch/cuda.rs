//! PyTorch's CUDA tensors: the passes run on their device's current stream, in PyTorch's memory.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::PathBuf;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dlpk::sys::{DLDevice, DLDeviceType};
use normkit::backend::Owner;
use normkit::{DType, Error, Operands};
use normkit_gpu::cuda::{Device, add_search_path, prefer_version};
use normkit_gpu::{Block, Collective, Gpu, Tensor};
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use super::api::{Torch, private};
use crate::array::{Array, Host, Object, Pass};
use crate::collective::Exchange;
use crate::error::{Result, Stop, decline_if};
use crate::lookup::{intern, python};

/// The functions that only CUDA calls use, looked up at the first.
struct Functions {
    /// It allocates on the current device.
    empty_strided: Py<PyAny>,
    byte_type: Py<PyAny>,
    exchange_device: Py<PyAny>,
    restore_device: Py<PyAny>,
}

impl Functions {
    fn get(py: Python) -> PyResult<&'static Self> {
        static FUNCTIONS: PyOnceLock<Functions> = PyOnceLock::new();
        FUNCTIONS.get_or_try_init(py, || {
            let find =
                |module: &str, name: &str| py.import(module)?.getattr(name).map(Bound::unbind);
            // PyTorch's wheel brings NVRTC in this package, or on Windows beside its own libraries.
            if let Ok(nvidia) = find("nvidia", "__path__") {
                for root in nvidia.bind(py).try_iter()? {
                    add_search_path(root?.extract::<PathBuf>()?);
                }
            }
            add_search_path(
                find("torch", "__file__")?.extract::<PathBuf>(py)?.with_file_name("lib"),
            );
            let version = find("torch.version", "cuda")?.extract::<Option<String>>(py)?;
            if let Some(major) = version.and_then(|all| all.split('.').next()?.parse().ok()) {
                prefer_version(major);
            }
            Ok(Self {
                empty_strided: private(py, "empty_strided_cuda")?,
                byte_type: find("torch", "uint8")?,
                exchange_device: private(py, "exchange_device")?,
                restore_device: private(py, "restore_device")?,
            })
        })
    }
}

/// The device with this number. If it cannot be used, every call declines, and the first says why.
pub fn open(py: Python, ordinal: i32) -> Result<&'static Device> {
    fn known() -> MutexGuard<'static, BTreeMap<i32, Option<&'static Device>>> {
        static KNOWN: Mutex<BTreeMap<i32, Option<&Device>>> = Mutex::new(BTreeMap::new());
        KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
    }
    if let Some(device) = known().get(&ordinal) {
        return device.ok_or(Stop::Declined);
    }
    Functions::get(py)?;
    let outcome = py.detach(|| Device::get(ordinal as usize));
    // Memory may be free again at the next call.
    decline_if(matches!(outcome, Err(Error::OutOfMemory { .. })))?;
    let is_first = known().insert(ordinal, outcome.as_ref().ok().copied()).is_none();
    if let (Err(error), true) = (&outcome, is_first) {
        let message = format!("normkit leaves cuda:{ordinal} to PyTorch's own operators: {error}");
        let message = CString::new(message).map_err(PyErr::from)?;
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &message, 1)?;
    }
    outcome.map_err(|_| Stop::Declined)
}

/// One device, which is PyTorch's current one for as long as this lives.
pub struct Cuda<'py> {
    torch: &'static Torch,
    functions: &'static Functions,
    device: &'static Device,
    ordinal: i32,
    previous: Object<'py>,
}

impl Drop for Cuda<'_> {
    fn drop(&mut self) {
        // The device was current before, so only a lost context could refuse it.
        let _ = self.functions.restore_device.call1(self.previous.py(), (&self.previous,));
    }
}

impl<'py> Cuda<'py> {
    /// Enters the device of a call's input, or declines if that is no CUDA device.
    pub fn enter(torch: &'static Torch, x: &Object<'py>) -> Result<Self> {
        let (py, ordinal) = (x.py(), Cell::new(0));
        torch.describe(x, |device| {
            ordinal.set(device.device_id);
            decline_if(device.device_type != DLDeviceType::kDLCUDA).map(|()| None)
        })?;
        let (functions, ordinal) = (Functions::get(py)?, ordinal.get());
        Ok(Self {
            torch,
            functions,
            device: open(py, ordinal)?,
            ordinal,
            previous: functions.exchange_device.bind(py).call1((ordinal,))?,
        })
    }

    fn on_stream(&self, pass: impl FnOnce(&Gpu) -> normkit::Result<()>) -> Result<()> {
        let (py, mut stream) = (self.previous.py(), ptr::null_mut());
        let current_stream = self.torch.current_stream.ok_or(Stop::Declined)?;
        // SAFETY: it writes only `stream`, and this thread is attached to the interpreter.
        if unsafe { current_stream(DLDeviceType::kDLCUDA, self.ordinal, &raw mut stream) } != 0 {
            return Err(PyErr::fetch(py).into());
        }
        let Functions { empty_strided, byte_type, .. } = self.functions;
        let allocate = |bytes: usize| {
            let block = |py: Python| -> PyResult<Block> {
                let tensor = empty_strided.call1(py, ((bytes,), (1,), byte_type))?;
                let address = tensor.call_method0(py, intern!(py, "data_ptr"))?.extract(py)?;
                Ok(Block { owner: Arc::new(tensor), address })
            };
            // PyTorch's own error is the one that callers catch, so it is left for below.
            Python::attach(|py| block(py).map_err(|error| error.restore(py)))
                .map_err(|()| Error::OutOfMemory { bytes })
        };
        let compiling =
            |compile: &mut (dyn FnMut() + Send)| Python::attach(|py| py.detach(compile));
        // SAFETY: the stream is this device's, and PyTorch aligns memory to 512 bytes and reuses it
        // only in the order of that stream.
        match pass(&unsafe { self.device.on_stream(stream, &allocate, &compiling) }) {
            Ok(()) => Ok(()),
            Err(error @ Error::OutOfMemory { bytes: 0 }) if !PyErr::occurred(py) => {
                let class = py.import("torch")?.getattr("OutOfMemoryError")?;
                Err(PyErr::from_value(class.call1((format!("CUDA out of memory. {error}"),))?)
                    .into())
            }
            Err(error) => Err(PyErr::take(py).map_or_else(|| error.into(), Stop::from)),
        }
    }
}

impl<'py> Host<'py> for Cuda<'py> {
    const HAS_AUTOGRAD: bool = true;

    fn read(&self, _: &'static str, object: &Object<'py>) -> Result<Array<'py>> {
        self.torch.describe(object, |DLDevice { device_type, device_id }| {
            decline_if((device_type, device_id) != (DLDeviceType::kDLCUDA, self.ordinal))?;
            Ok(Some(self.device as &Owner))
        })
    }

    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>> {
        self.torch.empty_by(&self.functions.empty_strided, like, strides, None)
    }

    fn empty_as(&self, like: &Array<'py>, strides: &[isize], dtype: DType) -> Result<Array<'py>> {
        self.torch.empty_by(&self.functions.empty_strided, like, strides, Some(dtype))
    }

    fn widens(&self, spec: &Object<'py>, x: &Array<'py>) -> Result<bool> {
        let py = spec.py();
        let ask = || {
            let kind = spec.getattr(intern!(py, "kind"))?;
            python!(py, "_decomposition", "autocast_widens")
                .call1((kind, intern!(py, "cuda")))?
                .is_truthy()
        };
        Ok(x.stored.is_some_and(|stored| stored.size() == 2) && ask()?)
    }

    fn assign(&self, destination: &Object<'py>, source: &Object<'py>) -> Result<()> {
        self.torch.assign(destination, source)
    }

    fn mark_changed(&self, arrays: &[Object<'py>]) -> Result<()> {
        self.torch.mark_changed(arrays)
    }

    fn run(
        &self,
        py: Python<'py>,
        operands: &mut Operands,
        pass: Pass,
        exchange: Option<&Exchange>,
    ) -> Result<()> {
        let mut ranks = exchange.map(|exchange| Ranks::new(py, exchange)).transpose()?;
        let ranks = ranks.as_mut().map(|ranks| ranks as &mut dyn Collective);
        self.on_stream(|gpu| match pass {
            Pass::Forward(saved) => gpu.run_forward(operands, saved, ranks),
            Pass::Backward(saved) => gpu.run_backward(operands, saved, ranks),
            Pass::Repeat(saved) => gpu.run_repeat(operands, saved),
        })
    }
}

/// An exchange of tables that lie in tensors of bytes.
struct Ranks<'a> {
    exchange: &'a Exchange,
    notes: [f64; 2],
}

impl<'a> Ranks<'a> {
    fn new(py: Python, exchange: &'a Exchange) -> PyResult<Self> {
        let notes = exchange.object.getattr(py, intern!(py, "engine_flags"))?.extract(py)?;
        Ok(Self { exchange, notes })
    }

    fn call(&self, method: &str, tables: &[&Tensor]) -> normkit::Result<()> {
        let call = |py: Python| {
            let describe = |table: &&Tensor| {
                let memory = table.block().owner.downcast_ref::<Py<PyAny>>();
                let memory = memory.expect("a block of the call's allocator");
                (memory.clone_ref(py), table.len(), table.dtype() == DType::F64)
            };
            let arguments = PyTuple::new(py, tables.iter().map(describe))?;
            self.exchange.object.call_method1(py, method, arguments).map(drop)
        };
        // As for an allocation, the exception is left for `Cuda::on_stream`.
        Python::attach(|py| call(py).map_err(|error| error.restore(py)))
            .map_err(|()| Error::Collective(method.into()))
    }
}

impl Collective for Ranks<'_> {
    fn ranks(&self) -> usize {
        self.exchange.ranks
    }

    fn notes(&self) -> [f64; 2] {
        self.notes
    }

    fn all_gather(&mut self, part: &Tensor, gathered: &mut Tensor) -> normkit::Result<()> {
        self.call("gather_resident", &[part, gathered])
    }

    fn all_sum(&mut self, values: &mut Tensor) -> normkit::Result<()> {
        self.call("sum_resident", &[values])
    }
}
