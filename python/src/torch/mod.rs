//! The passes on PyTorch tensors, and when they must leave a call to Python.

mod api;
#[cfg(feature = "cuda")]
mod cuda;
mod pool;
mod tensor;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{IntoPyObjectExt, intern};

use self::api::Torch;
use crate::array::Object;
use crate::backward::{Each, backward};
use crate::call::{Call, Field};
use crate::error::{Result, Stop, bad_value, to_python};
use crate::forward::forward;
use crate::plan::Record;

fn decline_if(condition: bool) -> Result<()> {
    if condition { Err(Stop::Declined) } else { Ok(()) }
}

impl Torch {
    /// Declines under a transform, a dispatch mode, a tracer or forward-mode differentiation.
    fn require_eager(&self, py: Python) -> Result<()> {
        let holds = |question: &Py<PyAny>| question.bind(py).call0()?.is_truthy();
        decline_if(holds(&self.has_function_mode)? && holds(&self.pre_dispatch_modes)?)?;
        self.observers.iter().try_for_each(|observer| decline_if(holds(observer)?))?;
        let dual_level = self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?;
        decline_if(dual_level.extract::<i64>()? >= 0)
    }

    /// Declines a call that Python must first change: to promote its types, or because
    /// checkpointing is recomputing it and it must not update the running statistics again.
    fn require_final(&self, call: &Call) -> Result<()> {
        let (py, x, residual) = (call.py(), call.get(Field::X), call.get(Field::Residual));
        if self.is_plain_type(&residual) && self.is_plain_type(&x) {
            let dtype = intern!(py, "dtype");
            decline_if(!x.getattr(dtype)?.is(residual.getattr(dtype)?))?;
        }
        let tracks = !call.get(Field::RunningMean).is_none() && call.flag(Field::Training)?;
        decline_if(tracks && self.graph_task.bind(py).call0()?.extract::<i64>()? != -1)
    }

    fn requires_grad(&self, tensor: &Object) -> PyResult<bool> {
        let flag = intern!(tensor.py(), "requires_grad");
        Ok(self.is_plain_type(tensor) && tensor.getattr(flag)?.is_truthy()?)
    }

    /// Whether autograd must record the call.
    fn needs_gradient(&self, call: &Call) -> Result<bool> {
        use Field::{
            Bias, Mask, Offsets, Out, Residual, RunningMean, RunningVar, Slopes, Weight, X,
        };
        let py = call.py();
        if !self.is_grad_enabled.bind(py).call0()?.is_truthy()? {
            return Ok(false);
        }
        let any_requires_grad = |fields: &[Field]| {
            let check = |any, &field| PyResult::Ok(any || self.requires_grad(&call.get(field))?);
            fields.iter().try_fold(false, check)
        };
        // The engine takes statistics as constants.
        decline_if(any_requires_grad(&[RunningMean, RunningVar])?)?;
        if let Ok(summary) = call.get(Field::Summary).cast::<PyTuple>() {
            summary.iter().try_for_each(|part| decline_if(self.requires_grad(&part)?))?;
        }
        if !any_requires_grad(&[X, Weight, Bias, Residual, Slopes, Out])? {
            return Ok(false);
        }
        if [RunningMean, Field::Summary, Out].iter().all(|&field| call.get(field).is_none()) {
            return Ok(true);
        }
        // Autograd would refuse these too, but only once the call had changed something.
        for field in [X, Weight, Bias, Slopes, Mask, Offsets, Residual, Out] {
            let (tensor, question) = (call.get(field), intern!(py, "is_inference"));
            if self.is_plain_type(&tensor) && tensor.call_method0(question)?.is_truthy()? {
                let (name, found) =
                    (format!("{field:?}").to_lowercase(), "one made in inference mode");
                return Err(bad_value(&name, "a tensor that autograd can use", found));
            }
        }
        Ok(true)
    }
}

/// Returns the output, or the output and a record if autograd needs one, or `None` to decline.
#[pyfunction]
#[pyo3(signature = (call, /))]
pub fn torch_forward<'py>(call: &Bound<'py, PyTuple>) -> PyResult<Option<Object<'py>>> {
    let (py, call) = (call.py(), Call::new(call));
    let torch = Torch::get(py)?;
    let run = || {
        torch.require_eager(py)?;
        torch.require_final(&call)?;
        let save = torch.needs_gradient(&call)?;
        let outcome = match forward(torch, &call, save) {
            #[cfg(feature = "cuda")]
            Err(Stop::Declined) => {
                cuda::Cuda::enter(torch, &call)?.forward_unless_widened(&call, save)
            }
            outcome => outcome,
        };
        Ok(match outcome? {
            (y, None) => y,
            recorded => recorded.into_bound_py_any(py)?,
        })
    };
    to_python(run())
}

/// Returns the gradients, or `None` to decline. With `constant`, the caller takes them as constants,
/// which nothing need see computed, and no other rank takes part.
#[pyfunction]
#[pyo3(signature = (record, tensors, dy, wanted, constant = false))]
pub fn torch_backward<'py>(
    record: &Record,
    tensors: &Bound<'py, PyTuple>,
    dy: &Object<'py>,
    wanted: Each<bool>,
    constant: bool,
) -> PyResult<Option<Each<Option<Object<'py>>>>> {
    let py = dy.py();
    let (torch, no_out) = (Torch::get(py)?, py.None().into_bound(py));
    let run = || {
        if !constant {
            torch.require_eager(py)?;
            decline_if(torch.is_grad_enabled.bind(py).call0()?.is_truthy()?)?;
        }
        let (tensors, exchange) =
            (Call::new(tensors), record.plan.exchange.as_ref().filter(|_| !constant));
        #[cfg(feature = "cuda")]
        if record.saved.is_on_device() {
            let device = cuda::Cuda::enter(torch, &tensors)?;
            return backward(&device, record, &tensors, dy, wanted, &no_out, exchange);
        }
        backward(torch, record, &tensors, dy, wanted, &no_out, exchange)
    };
    to_python(run())
}
