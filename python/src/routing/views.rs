//! Tensor methods on values that may be waiting, and the views that go on waiting.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::norm::Norm;
use super::trust::Places;
use super::waiting::{Step, Waiting, force};
use crate::array::Object;
use crate::error::Result;
use crate::lookup::{intern, python};
use crate::torch::entry::Activation;

/// A waiting value with its axes rearranged.
#[pyclass(extends = Waiting, get_all, module = "normkit._native")]
pub struct Viewed {
    pub inner: Py<PyAny>,
    name: Py<PyString>,
    args: Py<PyTuple>,
}

#[pymethods]
impl Viewed {
    fn view<'py>(&self, tensor: Object<'py>) -> Result<Object<'py>> {
        Ok(tensor.call_method1(&self.name, self.args.bind(tensor.py()))?)
    }

    fn compute<'py>(&self, py: Python<'py>) -> Result<Object<'py>> {
        self.view(force(self.inner.bind(py).clone())?)
    }

    #[pyo3(signature = (activation = None, step = None))]
    fn run<'py>(
        this: &Bound<'py, Self>,
        activation: Option<Activation<'py>>,
        step: Option<Step<'py>>,
    ) -> Result<Object<'py>> {
        let py = this.py();
        // PReLU's slopes lie along an axis, and a flattened copy has a layout of its own.
        let commutes =
            matches!(activation, Some((_, None))) && this.borrow().name.bind(py) != "flatten";
        if !(commutes && Waiting::is_pending(this)) {
            return Waiting::run(this.as_super(), None, step);
        }
        let inner = this.borrow().inner.bind(py).clone();
        let y = this.borrow().view(inner.call_method1(intern!(py, "run"), (activation, step))?)?;
        // An activation's output is no view, and autograd restricts one that was made without it.
        let is_recorded = y.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        let y = if is_recorded { y } else { y.call_method0(intern!(py, "detach"))? };
        this.as_super().borrow_mut().value = Some(y.clone().unbind());
        Ok(y)
    }
}

/// `value.name(*args, **kwargs)`, for a method of `known.METHODS`.
#[pyfunction]
#[pyo3(signature = (value, name, /, *args, **kwargs))]
pub fn method<'py>(
    value: Object<'py>,
    name: Bound<'py, PyString>,
    args: Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Object<'py>> {
    let py = value.py();
    if Waiting::is_pending(&value) {
        let known = python!(py, "_convert.known", "METHODS").get_item(&name)?;
        if known.get_item(1)?.cast::<Places>()?.get().are_trusted(py)? {
            if !python!(py, "_convert.known", "VIEWS").contains(&name)? {
                let fuse = python!(py, "_convert.running.arithmetic", "fuse_method");
                let fused = fuse.call1((
                    &value,
                    known,
                    &args,
                    kwargs.cloned().unwrap_or_else(|| PyDict::new(py)),
                ))?;
                if !fused.is_none() {
                    return Ok(fused);
                }
            } else if kwargs.is_none() && is_viewable(&value)? {
                let viewed =
                    Viewed { inner: value.unbind(), name: name.unbind(), args: args.unbind() };
                return Waiting::pending(py, viewed);
            }
        }
    }
    Ok(force(value)?.call_method(name, args, kwargs)?)
}

fn is_viewable(value: &Object) -> Result<bool> {
    Ok(value.is_instance_of::<Norm>()
        || value.is_exact_instance_of::<Viewed>()
        || value.get_type().is(python!(value.py(), "_convert.folded", "Linear")))
}

/// `value`, which goes on waiting only if it has no running statistics to update.
#[pyfunction]
pub fn stateless(value: Object) -> Result<Object> {
    let (py, mut inner) = (value.py(), value.clone());
    while let Ok(viewed) = inner.clone().cast_into_exact::<Viewed>() {
        inner = viewed.borrow().inner.bind(py).clone();
    }
    let updates = inner.is_instance_of::<Norm>()
        && inner.getattr(intern!(py, "may_update"))?.is_truthy()?
        && inner.call_method0(intern!(py, "updates"))?.is_truthy()?;
    if updates { force(value) } else { Ok(value) }
}
