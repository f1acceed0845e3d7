//! The `Spec` for a tuple of `_description.Settings`, which is made and checked once.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyTuple};
use smallvec::SmallVec;

use crate::error::Result;
use crate::lookup::python;
use crate::spec::Spec;

const MOST_SPECS: usize = 1024;

/// Numbers by their values, and strings and singletons by their addresses.
type Key = SmallVec<[u64; 32]>;

/// The settings keep the strings of their key alive.
type Made = (Py<Spec>, Py<PyTuple>);

static SPECS: Mutex<BTreeMap<Key, Made>> = Mutex::new(BTreeMap::new());

/// Returns false for a value that could change, or that is not worth a key.
fn spell(key: &mut Key, value: Borrowed<PyAny>, depth: u8) -> bool {
    // No object has these addresses.
    const FLOAT: u64 = 0;
    const INTEGER: u64 = 1;
    const TUPLE: u64 = 2;
    if value.is_none()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyString>()
    {
        key.push(value.as_ptr() as u64);
    } else if let Some(integer) =
        value.cast_exact::<PyInt>().ok().and_then(|at| at.extract::<i64>().ok())
    {
        key.extend_from_slice(&[INTEGER, integer as u64]);
    } else if let (Ok(tuple), 1..) = (value.cast::<PyTuple>(), depth) {
        key.extend_from_slice(&[TUPLE, tuple.len() as u64]);
        return tuple.iter_borrowed().all(|item| spell(key, item, depth - 1));
    } else if let Ok(float) = value.cast::<PyFloat>() {
        key.extend_from_slice(&[FLOAT, float.value().to_bits()]);
    } else {
        return false;
    }
    true
}

#[pyfunction]
#[pyo3(signature = (*settings))]
pub fn spec_of<'py>(settings: &Bound<'py, PyTuple>) -> Result<Bound<'py, Spec>> {
    let (py, mut key) = (settings.py(), Key::new());
    let specs = || SPECS.lock().expect("nothing panics under the lock");
    let has_key = spell(&mut key, settings.as_any().as_borrowed(), 2);
    if has_key && let Some((spec, _)) = specs().get(&key) {
        return Ok(spec.bind(py).clone());
    }
    let spec: Bound<Spec> = python!(py, "_description", "new_spec").call1(settings)?.cast_into()?;
    if has_key {
        let mut specs = specs();
        // Freeing an object may run Python, so the lock goes first.
        let forgotten = (specs.len() >= MOST_SPECS).then(|| std::mem::take(&mut *specs));
        let replaced = specs.insert(key, (spec.clone().unbind(), settings.clone().unbind()));
        drop((specs, forgotten, replaced));
    }
    Ok(spec)
}
