//! Facts about classes and code, found once.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::Object;
use crate::error::Result;

/// Caches a function by the very object that comes first, and lets that object die.
///
/// Equality would not do, since a converted class equals its original.
#[pyclass(frozen, generic, module = "normkit._native")]
pub struct IdCache {
    function: Py<PyAny>,
    results: Py<PyDict>,
}

#[pymethods]
impl IdCache {
    #[new]
    fn new(function: Object) -> Self {
        Self { results: PyDict::new(function.py()).unbind(), function: function.unbind() }
    }

    #[pyo3(signature = (*arguments))]
    fn __call__<'py>(&self, arguments: &Bound<'py, PyTuple>) -> Result<Object<'py>> {
        self.get(&arguments.get_item(0)?, || Ok(arguments.clone()))
    }
}

impl IdCache {
    pub fn get<'py>(
        &self,
        key: &Object<'py>,
        arguments: impl FnOnce() -> Result<Bound<'py, PyTuple>>,
    ) -> Result<Object<'py>> {
        let found = self.results.bind(key.py()).get_item(key.as_ptr() as usize)?;
        found.map_or_else(|| self.fill(key, &arguments()?), Ok)
    }

    #[cold]
    fn fill<'py>(&self, key: &Object<'py>, arguments: &Bound<'py, PyTuple>) -> Result<Object<'py>> {
        let (py, id) = (key.py(), key.as_ptr() as usize);
        let (result, results) = (self.function.bind(py).call1(arguments)?, self.results.bind(py));
        py.import("weakref")?
            .call_method1("finalize", (key, results.getattr("pop")?, id, py.None()))?;
        Ok(results.set_item(id, &result).map(|()| result)?)
    }
}
