//! The route of a call that needs no preparation. `_dispatch.py` has the general one.

use normkit::{Kind, Operand};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::api::Torch;
use super::observers::{is_any_autocast_enabled, is_grad_enabled, is_intercepted, may_repeat};
use super::settings::spec_of;
use crate::array::Object;
use crate::error::{Result, Stop, or_none};
use crate::lookup::python;
use crate::passes::Given;

/// `None` for an error about the call: the general route mends what PyTorch allows, and raises the rest.
pub fn unless_refused<T>(py: Python, outcome: Result<T, impl Into<Stop>>) -> Result<Option<T>> {
    match outcome.map_err(Into::into) {
        Err(Stop::Raised(error)) if is_about_call(py, &error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[cold]
fn is_about_call(py: Python, error: &PyErr) -> bool {
    error.is_instance_of::<PyTypeError>(py) || error.is_instance_of::<PyValueError>(py)
}

/// Returns y, or `(y, total)` after an add; or `None` if the call needs the general route.
#[pyfunction]
pub fn run_directly<'py>(
    settings: &Bound<'py, PyTuple>,
    inputs: &Bound<'py, PyTuple>,
    state: &Bound<'py, PyDict>,
) -> Result<Option<Object<'py>>> {
    let py = settings.py();
    if is_intercepted(py)? {
        return Ok(None);
    }
    let mut given = Given::new(inputs.iter_borrowed(), Some(state))?;
    run(settings, inputs, &mut given, is_grad_enabled(py)?, python!(py, "_autograd", "attach"))
}

/// The same, once nothing is known to be watching. `given` has the inputs and the state, and
/// `attach` gives a finished pass its node.
pub fn run<'py>(
    settings: &Bound<'py, PyTuple>,
    inputs: &Bound<'py, PyTuple>,
    given: &mut Given<'py>,
    grad_enabled: bool,
    attach: &Object<'py>,
) -> Result<Option<Object<'py>>> {
    let (py, torch) = (settings.py(), Torch::get(settings.py())?);
    let x = inputs.get_borrowed_item(0)?;
    if !torch.is_plain_type(&x) {
        return Ok(None);
    }
    let Some(spec) = unless_refused(py, spec_of(settings))? else { return Ok(None) };
    // PReLU's slopes lie along axis 1, and autocast narrows its output.
    let has_rows = matches!(spec.get().core.kind, Kind::Layer { .. } | Kind::Channel);
    if given.get(Operand::Slopes).is_some() && (has_rows || is_any_autocast_enabled(py)?) {
        return Ok(None);
    }
    // A recomputation has no say in a call with no graph and no state to update.
    if (grad_enabled || spec.get().may_update()) && may_repeat(py)? {
        return Ok(None);
    }
    given.follows_autocast = true;
    let outputs = or_none(torch.forward(&spec, given, grad_enabled));
    Ok(Some(match unless_refused(py, outputs)?.flatten() {
        None => return Ok(None),
        Some((y, None, None)) => y,
        Some((y, None, Some(total))) => PyTuple::new(py, [y, total])?.into_any(),
        Some(outputs) => attach.call1((super::packed(outputs)?, inputs))?,
    }))
}
