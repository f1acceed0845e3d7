//! Getting the result of a value that may not have been computed.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::Object;

/// The base of the values that wait. Each has `value`, `is_fresh`, `is_shared` and `run`.
#[pyclass(subclass, frozen, module = "normkit._native")]
pub struct Deferred;

#[pymethods]
impl Deferred {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<PyTuple>, _keywords: Option<&Bound<PyDict>>) -> Self {
        Self
    }
}

/// The result of a waiting value, and any other value as it is.
#[pyfunction]
pub fn force(value: Object) -> PyResult<Object> {
    if !value.is_instance_of::<Deferred>() {
        return Ok(value);
    }
    let (py, result) = (value.py(), value.getattr(intern!(value.py(), "value"))?);
    if result.is_none() {
        return value.call_method0(intern!(py, "run"));
    }
    value.setattr(intern!(py, "is_fresh"), false).map(|()| result)
}

/// `value`, for one of several readers.
#[pyfunction]
pub fn share(value: Object) -> PyResult<Object> {
    let is_shared = value.is_instance_of::<Deferred>()
        && value.getattr(intern!(value.py(), "is_shared"))?.is_truthy()?;
    if is_shared { Ok(value) } else { force(value) }
}
