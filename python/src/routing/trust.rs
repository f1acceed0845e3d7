//! What has been checked since the last code that is not known ran.
//!
//! Only such code can patch a function or enter a mode. So a run of known layers, which is most of
//! a model, pays for those checks once.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::error::Result;
use crate::lookup::python;
use crate::torch::observers::{has_saved_hooks, is_watched};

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
    check: impl FnOnce() -> Result<bool>,
) -> Result<bool> {
    let period = PERIOD.load(Relaxed);
    let holds = held == period || check()?;
    if holds {
        note(period);
    }
    Ok(holds)
}

/// Attributes, or a dictionary's items, each with its owner, its name and the value that it must have.
#[pyclass(frozen, module = "normkit._native")]
pub struct Places {
    places: Vec<(Py<PyAny>, Py<PyString>, Py<PyAny>)>,
    /// What stands for the value of one that is not there.
    missing: Py<PyAny>,
    held: AtomicU64,
}

#[pymethods]
impl Places {
    #[new]
    fn new(places: Vec<(Py<PyAny>, Py<PyString>, Py<PyAny>)>, missing: Py<PyAny>) -> Self {
        Self { places, missing, held: AtomicU64::new(0) }
    }

    /// Whether they have those values now.
    fn hold(&self, py: Python) -> Result<bool> {
        for (owner, name, own) in &self.places {
            let found = match owner.bind(py).cast_exact::<PyDict>() {
                Ok(table) => table.get_item(name)?,
                Err(_) => owner.bind(py).getattr_opt(name)?,
            };
            if !found.map_or(self.missing.is(own), |found| found.is(own)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The same, for rewritten code.
    pub fn are_trusted(&self, py: Python) -> Result<bool> {
        trusted(
            self.held.load(Relaxed),
            |period| self.held.store(period, Relaxed),
            || self.hold(py),
        )
    }
}

/// Whether no tracer, transform or mode would see the calls that the model's code makes.
#[pyfunction]
pub fn is_unobserved(py: Python) -> Result<bool> {
    trusted(UNOBSERVED.get(), |period| UNOBSERVED.set(period), || Ok(!is_watched(py)?))
}

/// `_checkpoint.same_route(fused)`, which has nothing to say outside a checkpoint.
#[pyfunction]
pub fn agreed(py: Python, fused: bool) -> Result<bool> {
    if trusted(UNHOOKED.get(), |period| UNHOOKED.set(period), || Ok(!has_saved_hooks(py)?))? {
        return Ok(fused);
    }
    Ok(python!(py, "_checkpoint", "same_route").call1((fused,))?.is_truthy()?)
}
