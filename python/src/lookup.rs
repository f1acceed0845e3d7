//! Python objects that are made or found once.
//!
//! PyO3's own forms of these prepare the first use at every use, in the midst of the caller's code.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::array::Object;
use crate::error::Result;

/// A Python string for a literal.
macro_rules! intern {
    ($py:expr, $text:literal) => {{
        static MADE: pyo3::sync::PyOnceLock<Py<pyo3::types::PyString>> =
            pyo3::sync::PyOnceLock::new();
        let py = $py;
        MADE.get(py).unwrap_or_else(|| crate::lookup::make_string(py, &MADE, $text)).bind(py)
    }};
}

/// An attribute of a module of `normkit.torch`.
macro_rules! python {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        let py = $py;
        match FOUND.get(py) {
            Some(found) => found.bind(py),
            None => crate::lookup::import(py, &FOUND, concat!("normkit.torch.", $module), $name)?,
        }
    }};
}

pub(crate) use {intern, python};

#[cold]
#[inline(never)]
pub fn make_string<'a>(
    py: Python,
    cell: &'a PyOnceLock<Py<PyString>>,
    text: &str,
) -> &'a Py<PyString> {
    cell.get_or_init(py, || PyString::intern(py, text).unbind())
}

#[cold]
#[inline(never)]
pub fn import<'a, 'py>(
    py: Python<'py>,
    cell: &'a PyOnceLock<Py<PyAny>>,
    module: &str,
    name: &str,
) -> Result<&'a Object<'py>> {
    Ok(cell.import(py, module, name)?)
}
