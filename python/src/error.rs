//! Why a call stopped.
//!
//! Between a model's operators, fetching code takes longer than running it. This error is small and
//! its conversions are cold, so the compiler moves each `?` out of the way, as it cannot for `PyErr`.

use std::fmt::Display;

use normkit::Error;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::{
    PyMemoryError, PyNotImplementedError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;
use pyo3::{CastError, CastIntoError};

pub enum Stop {
    /// The engine cannot serve these tensors, and PyTorch's own operators must.
    Declined,
    /// Likewise, for a sound call of a form that it lacks.
    Unsupported(Box<Error>),
    Raised(Box<PyErr>),
}

pub type Result<T, E = Stop> = std::result::Result<T, E>;

#[cold]
pub fn bad_value(argument: &str, expected: impl Display, found: impl Display) -> Stop {
    PyValueError::new_err(format!("{argument}: expected {expected}, found {found}")).into()
}

#[cold]
pub fn bad_type(argument: &str, expected: impl Display, found: impl Display) -> Stop {
    PyTypeError::new_err(format!("{argument}: expected {expected}, found {found}")).into()
}

pub fn decline_if(condition: bool) -> Result<()> {
    if condition { Err(Stop::Declined) } else { Ok(()) }
}

/// The outcome as Python sees it, where a call that the engine cannot serve gives `None`.
pub fn or_none<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(raised @ Stop::Raised(_)) => Err(raised),
        Err(_) => Ok(None),
    }
}

pub fn extract<'py, T: FromPyObjectOwned<'py>>(
    name: &str,
    expected: &str,
    object: &Bound<'py, PyAny>,
) -> Result<T> {
    object.extract().map_err(|_| bad_type(name, expected, format!("{object:?}")))
}

pub fn count(name: &str, object: &Bound<PyAny>) -> Result<usize> {
    let value: i64 = extract(name, "an integer", object)?;
    value.try_into().map_err(|_| bad_value(name, "an integer of at least 0", value))
}

macro_rules! raises {
    ($($error:ty),*) => {$(
        impl From<$error> for Stop {
            #[cold]
            #[inline(never)]
            fn from(error: $error) -> Self {
                Self::Raised(Box::new(error.into()))
            }
        }
    )*};
}
raises!(PyErr, CastError<'_, '_>, CastIntoError<'_>);

impl From<Stop> for PyErr {
    #[cold]
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Declined => PyNotImplementedError::new_err("the engine cannot read these arrays"),
            Stop::Unsupported(error) => PyNotImplementedError::new_err(error.to_string()),
            Stop::Raised(error) => *error,
        }
    }
}

impl From<Error> for Stop {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported(_) => Self::Unsupported(error.into()),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()).into(),
            Error::Device(message) => PyRuntimeError::new_err(message).into(),
            Error::Invalid { argument: "y", expected, found } => bad_value("out", expected, found),
            _ => PyValueError::new_err(error.to_string()).into(),
        }
    }
}
