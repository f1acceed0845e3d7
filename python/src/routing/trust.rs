//! What has been checked since the last code that is not known ran.
//!
//! Only such code can patch a function or enter a mode. So a run of known layers, which is most of
//! a model, pays for those checks once.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::array::Object;

/// A check counts only in the period in which it began.
static PERIOD: AtomicU64 = AtomicU64::new(1);

thread_local! {
    /// The periods in which this thread was seen to have no observer, and no hooks on saved tensors.
    static UNOBSERVED: Cell<u64> = const { Cell::new(0) };
    static UNHOOKED: Cell<u64> = const { Cell::new(0) };
}

/// Says that unknown code has run, or is about to.
#[pyfunction]
pub fn doubt() {
    PERIOD.fetch_add(1, Relaxed);
}

/// Whether `check` holds, unless it `held` in this period already. If so, `note` gets the period.
fn trusted(
    held: u64,
    note: impl FnOnce(u64),
    check: impl FnOnce() -> PyResult<bool>,
) -> PyResult<bool> {
    let period = PERIOD.load(Relaxed);
    let holds = held == period || check()?;
    if holds {
        note(period);
    }
    Ok(holds)
}

/// Attributes, each with its owner, its name and the value that it must have.
#[pyclass(frozen, module = "normkit._native")]
pub struct Places {
    places: Vec<(Py<PyAny>, Py<PyString>, Py<PyAny>)>,
    held: AtomicU64,
}

#[pymethods]
impl Places {
    #[new]
    fn new(places: Vec<(Py<PyAny>, Py<PyString>, Py<PyAny>)>) -> Self {
        Self { places, held: AtomicU64::new(0) }
    }

    /// Whether they have those values now.
    fn hold(&self, py: Python) -> PyResult<bool> {
        for (owner, name, own) in &self.places {
            if !owner.bind(py).getattr(name)?.is(own) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The same, for rewritten code.
    fn are_trusted(&self, py: Python) -> PyResult<bool> {
        trusted(
            self.held.load(Relaxed),
            |period| self.held.store(period, Relaxed),
            || self.hold(py),
        )
    }
}

/// Knows whether anything could tell a call from its fused form. `_private.py` has the arguments.
#[pyclass(frozen, module = "normkit._native")]
pub struct Watch {
    is_observed: Py<PyAny>,
    top_hooks: Py<PyAny>,
    same_route: Py<PyAny>,
    /// The names of a module's own tables of hooks, and of those in `globals` for all modules.
    hooks: Vec<Py<PyString>>,
    globals: Py<PyDict>,
    global_hooks: Vec<Py<PyString>>,
    /// The attributes that would be called in place of the class's `forward`.
    overrides: Vec<Py<PyString>>,
}

#[pymethods]
impl Watch {
    #[new]
    fn new(
        is_observed: Py<PyAny>,
        top_hooks: Py<PyAny>,
        same_route: Py<PyAny>,
        hooks: Vec<Py<PyString>>,
        globals: Py<PyDict>,
        global_hooks: Vec<Py<PyString>>,
        overrides: Vec<Py<PyString>>,
    ) -> Self {
        Self { is_observed, top_hooks, same_route, hooks, globals, global_hooks, overrides }
    }

    fn is_unobserved(&self, py: Python) -> PyResult<bool> {
        let check = || Ok(!self.is_observed.bind(py).call0()?.is_truthy()?);
        trusted(UNOBSERVED.get(), |period| UNOBSERVED.set(period), check)
    }

    /// Whether calling `module` runs only its class's `forward`, with no hook or compiled form.
    fn is_plain(&self, module: &Object) -> PyResult<bool> {
        let own = module.getattr(intern!(module.py(), "__dict__"))?;
        let (own, globals) = (own.cast::<PyDict>()?, self.globals.bind(module.py()));
        for (owner, names) in [(own, &self.hooks), (globals, &self.global_hooks)] {
            for name in names {
                if owner.get_item(name)?.map_or(Ok(true), |table| table.is_truthy())? {
                    return Ok(false);
                }
            }
        }
        for name in &self.overrides {
            if own.get_item(name)?.is_some_and(|found| !found.is_none()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a layer of PyTorch's, whose code goes through `places`, need not be called as written.
    fn is_bare(&self, layer: &Object, places: &Places) -> PyResult<bool> {
        let py = layer.py();
        Ok(places.are_trusted(py)? && self.is_unobserved(py)? && self.is_plain(layer)?)
    }

    /// `same_route(fused)`, which has nothing to say outside a checkpoint.
    fn agreed(&self, py: Python, fused: bool) -> PyResult<bool> {
        let check = || Ok(self.top_hooks.bind(py).call0()?.is_none());
        if trusted(UNHOOKED.get(), |period| UNHOOKED.set(period), check)? {
            return Ok(fused);
        }
        self.same_route.bind(py).call1((fused,))?.is_truthy()
    }
}
