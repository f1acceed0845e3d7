//! A module's attributes, read from its tables: `Module.__getattr__` takes ten times as long.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};

use crate::array::Object;
use crate::cache::IdCache;
use crate::error::Result;
use crate::lookup::{intern, python};

/// In the order of `_private.TABLES`.
#[derive(Clone, Copy)]
pub enum Table {
    Parameters,
    Buffers,
    Children,
}

pub struct Module<'a, 'py> {
    pub object: &'a Object<'py>,
    pub own: Bound<'py, PyDict>,
}

impl<'a, 'py> Module<'a, 'py> {
    pub fn new(object: &'a Object<'py>) -> Result<Self> {
        // SAFETY: the object is alive, and the call returns a new reference or sets an error.
        let own = unsafe {
            let own = ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut());
            Bound::from_owned_ptr_or_err(object.py(), own)?
        };
        Ok(Self { object, own: own.cast_into()? })
    }

    pub fn setting(&self, name: &Bound<'py, PyString>) -> Result<Object<'py>> {
        Ok(self.own.get_item(name)?.map_or_else(|| self.object.getattr(name), Ok)?)
    }

    /// What one table has under this name, unless the instance hides that.
    pub fn shown(&self, table: Table, name: &Object<'py>) -> Result<Option<Object<'py>>> {
        if self.own.contains(name)? { Ok(None) } else { self.listed(table, name) }
    }

    fn listed(&self, table: Table, name: &Object<'py>) -> Result<Option<Object<'py>>> {
        let tables = python!(name.py(), "_private", "TABLES").cast::<PyTuple>()?;
        let found = self.own.get_item(tables.get_borrowed_item(table as usize)?)?;
        found
            .and_then(|found| found.cast_into_exact::<PyDict>().ok())
            .map_or(Ok(None), |found| Ok(found.get_item(name)?))
    }

    /// An attribute that is usually in this table.
    pub fn get(&self, table: Table, name: &Bound<'py, PyString>) -> Result<Object<'py>> {
        Ok(self.shown(table, name)?.map_or_else(|| self.object.getattr(name), Ok)?)
    }

    /// What the instance itself holds under this name, in the order of Python's search.
    pub fn find(&self, name: &Object<'py>) -> Result<Option<Object<'py>>> {
        let mut found = self.own.get_item(name)?;
        for table in [Table::Parameters, Table::Buffers, Table::Children] {
            found = found.map_or_else(|| self.listed(table, name), |found| Ok(Some(found)))?;
        }
        Ok(found)
    }

    /// Whether calling it runs only its class's `forward`, with no hook or compiled form.
    pub fn is_plain(&self) -> Result<bool> {
        let py = self.object.py();
        let globals = python!(py, "_private", "MODULE_GLOBALS").cast::<PyDict>()?;
        let own_hooks = (&self.own, python!(py, "_private", "HOOKS"));
        for (owner, names) in [own_hooks, (globals, python!(py, "_private", "GLOBAL_HOOKS"))] {
            for name in names.cast::<PyTuple>()?.iter_borrowed() {
                if owner.get_item(name)?.map_or(Ok(true), |table| table.is_truthy())? {
                    return Ok(false);
                }
            }
        }
        for name in python!(py, "_private", "CALL_OVERRIDES").cast::<PyTuple>()?.iter_borrowed() {
            if self.own.get_item(name)?.is_some_and(|found| !found.is_none()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[pyfunction]
pub fn is_plain(module: &Object) -> Result<bool> {
    Module::new(module)?.is_plain()
}

/// What the instance holds under each name, or else `missing`.
#[pyfunction]
pub fn own_attributes<'py>(
    module: &Object<'py>,
    names: &Bound<'py, PyTuple>,
    missing: &Object<'py>,
) -> Result<Bound<'py, PyList>> {
    let (found, module) = (PyList::empty(module.py()), Module::new(module)?);
    for name in names {
        found.append(module.find(&name)?.as_ref().unwrap_or(missing))?;
    }
    Ok(found)
}

/// `owner.name`, which is likely to be a module's child.
///
/// Python would first fail to find it, and then call `Module.__getattr__`.
#[pyfunction]
pub fn child<'py>(owner: &Object<'py>, name: &Bound<'py, PyString>) -> Result<Object<'py>> {
    let (py, kind) = (owner.py(), owner.get_type());
    let namespaces = python!(py, "_scope", "namespaces_of").cast::<IdCache>()?;
    let found = namespaces.get().get(&kind, || Ok((&kind,).into_pyobject(py)?))?;
    if let Some((classes, namespaces)) = found.extract::<Option<(Object, Bound<PyTuple>)>>()?
        && kind.getattr(intern!(py, "__mro__"))?.is(classes)
        && kind.getattr(intern!(py, "__getattr__"))?.is(python!(py, "_private", "MODULE_GETATTR"))
        && kind.getattr(intern!(py, "__getattribute__"))?.is(python!(
            py,
            "_private",
            "MODULE_GETATTRIBUTE"
        ))
        && !namespaces.iter_borrowed().any(|namespace| namespace.contains(name).unwrap_or(true))
        && let Some(found) = Module::new(owner)?.find(name)?
    {
        return Ok(found);
    }
    Ok(owner.getattr(name)?)
}
