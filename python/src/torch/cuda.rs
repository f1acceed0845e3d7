//! PyTorch's CUDA tensors: the passes run on their device's current stream, in PyTorch's memory.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;
use std::thread::LocalKey;

use dlpk::sys::{DLDevice, DLDeviceType};
use normkit::backend::Owner;
use normkit::{Backward, DType, Engine, Error, Forward, Norm};
use normkit_gpu::Extras;
use normkit_gpu::cuda::{Device, add_search_path};
use normkit_gpu::{Block, Collective, Gpu, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use super::api::Torch;
use super::decline_if;
use crate::array::{Array, Host, Object, Scalar};
use crate::call::{Call, Field};
use crate::collective::Exchange;
use crate::error::{Result, Stop};
use crate::forward::forward;
use crate::plan::Record;

/// The functions that only CUDA calls use, looked up at the first.
struct Functions {
    /// It allocates on the current device.
    empty_strided: Py<PyAny>,
    byte_type: Py<PyAny>,
    exchange_device: Py<PyAny>,
    restore_device: Py<PyAny>,
    autocast_widens: Py<PyAny>,
}

impl Functions {
    fn get(py: Python) -> PyResult<&'static Self> {
        static FUNCTIONS: PyOnceLock<Functions> = PyOnceLock::new();
        FUNCTIONS.get_or_try_init(py, || {
            let find =
                |module: &str, name: &str| py.import(module)?.getattr(name).map(Bound::unbind);
            // PyTorch's wheel brings NVRTC and the headers in this package.
            if let Ok(nvidia) = find("nvidia", "__path__") {
                for root in nvidia.bind(py).try_iter()? {
                    add_search_path(root?.extract::<PathBuf>()?);
                }
            }
            let guards = find("torch._C", "_dynamo")?.getattr(py, "guards")?;
            Ok(Self {
                empty_strided: guards.getattr(py, "_empty_strided_cuda")?,
                byte_type: find("torch", "uint8")?,
                exchange_device: find("torch.cuda", "_exchange_device")?,
                restore_device: find("torch.cuda", "_maybe_exchange_device")?,
                autocast_widens: find("normkit.torch._decomposition", "autocast_widens")?,
            })
        })
    }
}

/// One device, which is PyTorch's current one for as long as this lives.
pub struct Cuda<'py> {
    torch: &'static Torch,
    functions: &'static Functions,
    device: &'static Device,
    ordinal: i32,
    x_is_half: bool,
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
    pub fn enter(torch: &'static Torch, call: &Call<'_, 'py>) -> Result<Self> {
        let (py, ordinal) = (call.py(), Cell::new(0));
        let x = torch.describe("x", &call.get(Field::X), |device| {
            ordinal.set(device.device_id);
            decline_if(device.device_type != DLDeviceType::kDLCUDA).map(|()| None)
        })?;
        let (functions, ordinal) = (Functions::get(py)?, ordinal.get());
        Ok(Self {
            torch,
            functions,
            device: Device::get(ordinal as usize)?,
            ordinal,
            x_is_half: matches!(x.scalar, Scalar::Float(DType::F16 | DType::BF16)),
            previous: functions.exchange_device.bind(py).call1((ordinal,))?,
        })
    }

    /// Declines a call whose input Python must first widen, as autocast would.
    pub fn forward_unless_widened(
        &self,
        call: &Call<'_, 'py>,
        save: bool,
    ) -> Result<(Object<'py>, Option<Record>)> {
        let question = (call.get(Field::Kind), intern!(call.py(), "cuda"));
        let widens = self.functions.autocast_widens.bind(call.py());
        decline_if(self.x_is_half && widens.call1(question)?.is_truthy()?)?;
        forward(self, call, save)
    }

    fn run(&self, pass: impl FnOnce(&Gpu) -> normkit::Result<()>) -> Result<()> {
        let (py, mut stream) = (self.previous.py(), ptr::null_mut());
        let current_stream = self.torch.current_stream.ok_or(Stop::Declined)?;
        // SAFETY: it writes only `stream`, and this thread is attached to the interpreter.
        if unsafe { current_stream(DLDeviceType::kDLCUDA, self.ordinal, &raw mut stream) } != 0 {
            return Err(PyErr::fetch(py).into());
        }
        let (Functions { empty_strided, byte_type, .. }, data_ptr) =
            (self.functions, &self.torch.data_ptr);
        let allocate = |bytes: usize| {
            let block = |py: Python| -> PyResult<Block> {
                let tensor = empty_strided.call1(py, ((bytes,), (1,), byte_type))?;
                let address = data_ptr.call1(py, (&tensor,))?.extract(py)?;
                Ok(Block { owner: Arc::new(tensor), address })
            };
            // PyTorch's own error is the one that callers catch, so it is left for below.
            Python::attach(|py| block(py).map_err(|error| error.restore(py)))
                .map_err(|()| Error::OutOfMemory { bytes })
        };
        // SAFETY: the stream is this device's, and PyTorch aligns memory to 512 bytes and reuses it
        // only in the order of that stream.
        match pass(&unsafe { self.device.on_stream(stream, &allocate) }) {
            Ok(()) => Ok(()),
            Err(Error::Unsupported(_)) => Err(Stop::Declined),
            Err(error) => Err(PyErr::take(py).map_or_else(|| error.into(), Stop::from)),
        }
    }
}

impl<'py> Host<'py> for Cuda<'py> {
    const SHARES_GRADIENTS: bool = Torch::SHARES_GRADIENTS;
    const ENGINE: &'static LocalKey<RefCell<Engine>> = Torch::ENGINE;

    fn read(&self, name: &'static str, object: &Object<'py>) -> Result<Array<'py>> {
        self.torch.describe(name, object, |DLDevice { device_type, device_id }| {
            decline_if((device_type, device_id) != (DLDeviceType::kDLCUDA, self.ordinal))?;
            Ok(Some(self.device as &Owner))
        })
    }

    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>> {
        self.torch.empty_by(&self.functions.empty_strided, like, strides)
    }

    fn assign(&self, destination: &Array<'py>, source: &Array<'py>) -> Result<()> {
        self.torch.assign(destination, source)
    }

    fn mark_changed(&self, array: &Array<'py>) -> Result<()> {
        self.torch.mark_changed(array)
    }

    fn forward<'a>(
        &self,
        _: &Array<'py>,
        norm: &Norm<'a>,
        pass: Forward<'a>,
        extras: Extras<'a>,
        exchange: Option<&Exchange>,
    ) -> Result<Option<u64>> {
        self.run(|gpu| match exchange {
            None => gpu.forward(norm, pass, extras),
            Some(exchange) => gpu.forward_across(norm, pass, extras, &mut Ranks(exchange)),
        })?;
        Ok(None)
    }

    fn backward<'a>(
        &self,
        _: &Array<'py>,
        norm: &Norm<'a>,
        pass: Backward<'a>,
        extras: Extras<'a>,
        exchange: Option<&Exchange>,
    ) -> Result<()> {
        self.run(|gpu| match exchange {
            None => gpu.backward(norm, pass, extras),
            Some(exchange) => gpu.backward_across(norm, pass, extras, &mut Ranks(exchange)),
        })
    }
}

/// An exchange of tables that lie in tensors of bytes.
struct Ranks<'a>(&'a Exchange);

impl Ranks<'_> {
    fn call(&self, method: &str, tables: &[&Tensor]) -> normkit::Result<()> {
        let call = |py: Python| {
            let describe = |table: &&Tensor| {
                let memory = table.block().owner.downcast_ref::<Py<PyAny>>();
                let memory = memory.expect("a block of the call's allocator");
                (memory.clone_ref(py), table.len(), table.dtype() == DType::F64)
            };
            let arguments = PyTuple::new(py, tables.iter().map(describe))?;
            self.0.object.call_method1(py, method, arguments).map(drop)
        };
        // As for an allocation, the exception is left for `Cuda::run`.
        Python::attach(|py| call(py).map_err(|error| error.restore(py)))
            .map_err(|()| Error::Collective(method.into()))
    }
}

impl Collective for Ranks<'_> {
    fn ranks(&self) -> usize {
        self.0.ranks
    }

    fn all_gather(&mut self, part: &Tensor, gathered: &mut Tensor) -> normkit::Result<()> {
        self.call("gather_resident", &[part, gathered])
    }

    fn all_sum(&mut self, values: &mut Tensor) -> normkit::Result<()> {
        self.call("sum_resident", &[values])
    }
}
