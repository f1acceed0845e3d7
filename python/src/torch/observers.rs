//! Who would see a call. Each question goes to PyTorch through `_private.py`.

use pyo3::prelude::*;

use crate::error::Result;
use crate::lookup::{intern, python};

macro_rules! asks {
    ($py:expr, $name:literal) => {
        python!($py, "_private", $name).call0()?.is_truthy()?
    };
}

/// Whether a dispatch mode, a transform, TorchScript's tracer or forward-mode autograd is on.
fn is_traced(py: Python) -> Result<bool> {
    Ok(asks!(py, "dispatch_modes")
        || asks!(py, "is_transformed")
        || asks!(py, "is_jit_tracing")
        || python!(py, "_private", "dual_level").call0()?.extract::<i64>()? >= 0)
}

/// Whether something must see each operator, so that the engine declines.
#[pyfunction]
pub fn is_intercepted(py: Python) -> Result<bool> {
    Ok(is_traced(py)? || (asks!(py, "has_function_mode") && asks!(py, "pre_dispatch_modes")))
}

/// Whether anything but Dynamo would see the calls that the model's code makes.
#[pyfunction]
pub fn is_watched(py: Python) -> Result<bool> {
    // `torch.fx` replaces this while it traces.
    let call = python!(py, "_private", "Module").getattr(intern!(py, "__call__"))?;
    Ok(is_traced(py)?
        || !call.is(python!(py, "_private", "MODULE_CALL"))
        || (asks!(py, "has_function_mode") && asks!(py, "has_watching_mode")))
}

/// Whether there are hooks on saved tensors, as there are in a checkpoint.
pub fn has_saved_hooks(py: Python) -> Result<bool> {
    Ok(asks!(py, "top_hooks"))
}

/// False for nearly every call that neither is a recomputation nor will have one.
#[pyfunction]
pub fn may_repeat(py: Python) -> Result<bool> {
    Ok(has_saved_hooks(py)?
        || python!(py, "_private", "backward_id").call0()?.extract::<i64>()? != -1
        || !(asks!(py, "has_forward_gradients") || asks!(py, "is_inference_mode_enabled")))
}

pub fn is_grad_enabled(py: Python) -> Result<bool> {
    Ok(asks!(py, "is_grad_enabled"))
}

/// On CUDA.
pub fn is_autocast_enabled(py: Python) -> Result<bool> {
    Ok(asks!(py, "is_autocast_enabled"))
}

/// On either device that has kernels.
pub fn is_any_autocast_enabled(py: Python) -> Result<bool> {
    let on_cpu = python!(py, "_private", "is_autocast_enabled").call1((intern!(py, "cpu"),))?;
    Ok(on_cpu.is_truthy()? || is_autocast_enabled(py)?)
}
