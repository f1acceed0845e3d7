//! The norms that PyTorch has.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::lookup::intern;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Batch,
    Instance,
    Group,
    Layer,
    Rms,
}

impl Kind {
    pub fn name(self, py: Python<'_>) -> &Bound<'_, PyString> {
        match self {
            Self::Batch => intern!(py, "batch"),
            Self::Instance => intern!(py, "instance"),
            Self::Group => intern!(py, "group"),
            Self::Layer => intern!(py, "layer"),
            Self::Rms => intern!(py, "rms"),
        }
    }
}

impl FromPyObject<'_, '_> for Kind {
    type Error = PyErr;

    fn extract(name: Borrowed<PyAny>) -> PyResult<Self> {
        let (py, name) = (name.py(), name.cast::<PyString>()?);
        let kinds = [Self::Layer, Self::Rms, Self::Batch, Self::Group, Self::Instance];
        let found = kinds.into_iter().find(|kind| kind.name(py).as_any().eq(name).unwrap_or(false));
        found.ok_or_else(|| PyValueError::new_err("kind: expected one of PyTorch's norms"))
    }
}
