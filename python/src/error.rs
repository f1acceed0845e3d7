//! Why a call stopped before it changed anything.

use std::fmt::Display;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

pub enum Stop {
    /// The engine cannot serve these tensors, and PyTorch's own operators must.
    Declined,
    Raised(PyErr),
}

pub type Result<T> = std::result::Result<T, Stop>;

pub fn bad_value(argument: &str, expected: impl Display, found: impl Display) -> Stop {
    PyValueError::new_err(format!("{argument}: expected {expected}, found {found}")).into()
}

pub fn bad_type(argument: &str, expected: impl Display, found: impl Display) -> Stop {
    PyTypeError::new_err(format!("{argument}: expected {expected}, found {found}")).into()
}

/// The outcome as Python sees it, where a declined call gives `None`.
pub fn to_python<T>(outcome: Result<T>) -> PyResult<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(Stop::Declined) => Ok(None),
        Err(Stop::Raised(error)) => Err(error),
    }
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

impl From<normkit::Error> for Stop {
    fn from(error: normkit::Error) -> Self {
        Self::Raised(match error {
            normkit::Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
            normkit::Error::Device(message) => PyRuntimeError::new_err(message),
            _ => PyValueError::new_err(error.to_string()),
        })
    }
}
