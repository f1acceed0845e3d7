//! Calls to the model's own modules and functions.
//!
//! Where nothing can tell, they run their rewritten code in the open: a waiting value may go in,
//! and one may come out.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::layers;
use super::route::{Call, Route};
use super::trust::{agreed, is_unobserved};
use super::waiting::{Output, Waiting};
use crate::array::Object;
use crate::cache::IdCache;
use crate::error::Result;
use crate::lookup::{intern, python};
use crate::torch::module::{Module, Table};

/// A class of modules that is not PyTorch's own layer.
pub struct Class {
    /// Whether it may compute a norm itself.
    pub is_norm: bool,
    pub is_folded: bool,
    pub is_converted: bool,
    /// The class that `convert` derived it from.
    pub original: Option<Py<PyAny>>,
}

/// `routes.Opened`, after the code and the defaults that it holds for.
#[derive(Default)]
struct Opened<'py> {
    rewritten: Option<Object<'py>>,
    takes_waiting: bool,
    finder: Option<Object<'py>>,
}

fn is_function(callee: &Object) -> Result<bool> {
    Ok(callee.get_type().is(python!(callee.py(), "_convert.running.routes", "FunctionType")))
}

impl<'py> Opened<'py> {
    /// `module` is the function's first argument, if it is a method.
    fn of(function: &Object<'py>, module: Option<&Object<'py>>) -> Result<Self> {
        let py = function.py();
        if !is_function(function)? {
            return Ok(Self::default());
        }
        let owner = module.map_or(py.None().as_ptr(), |module| module.get_type_ptr().cast());
        let opened = python!(py, "_convert.running.routes", "OPENED").cast::<PyDict>()?;
        let is_current = |entry: &Object| -> Result<bool> {
            let entry = entry.cast::<PyTuple>()?;
            Ok(function.getattr(intern!(py, "__code__"))?.is(entry.get_borrowed_item(0)?)
                && function.getattr(intern!(py, "__defaults__"))?.is(entry.get_borrowed_item(1)?))
        };
        let entry = match opened.get_item((function.as_ptr() as usize, owner as usize))? {
            Some(entry) if is_current(&entry)? => entry,
            _ => {
                python!(py, "_convert.running.routes", "open_function").call1((function, module))?
            }
        };
        let (_, _, rewritten, takes_waiting, finder): (Object, Object, _, _, _) =
            entry.extract()?;
        Ok(Self { rewritten, takes_waiting, finder })
    }

    /// The rewritten function, if it `is_wanted` or has a use for a waiting input.
    fn worth(&self, is_wanted: bool) -> Option<&Object<'py>> {
        self.rewritten.as_ref().filter(|_| is_wanted || self.takes_waiting)
    }

    /// `module` goes before the call's arguments.
    fn enter(
        &self,
        rewritten: &Object<'py>,
        module: Option<&Object<'py>>,
        call: Call<'_, 'py>,
    ) -> Result<Object<'py>> {
        let call = if self.takes_waiting { call } else { call.forced()? };
        match module {
            Some(module) => run_method(rewritten, module, &[module], &call),
            None => call.pass_to(rewritten, &[]),
        }
    }
}

fn run_method<'py>(
    rewritten: &Object<'py>,
    module: &Object<'py>,
    first: &[&Object<'py>],
    call: &Call<'_, 'py>,
) -> Result<Object<'py>> {
    let py = call.py();
    if Module::new(module)?.own.contains(python!(py, "_memory", "FLAG"))? {
        return call.pass_to(python!(py, "_memory", "call"), &[&[rewritten], first].concat());
    }
    call.pass_to(rewritten, first)
}

/// Whether a call to an instance goes through `Module`'s own code.
fn is_called_as_module(kind: &Object) -> Result<bool> {
    let py = kind.py();
    let call = python!(py, "_private", "Module").getattr(intern!(py, "__call__"))?;
    let inner = kind.getattr_opt(python!(py, "_private", "INNER_CALL").cast::<PyString>()?)?;
    let lookup = kind.getattr(intern!(py, "__getattribute__"))?;
    Ok(kind.getattr(intern!(py, "__call__"))?.is(call)
        && lookup.is(python!(py, "_private", "MODULE_GETATTRIBUTE"))
        && inner.map_or(py.None().as_ptr(), |inner| inner.as_ptr())
            == python!(py, "_private", "MODULE_INNER_CALL").as_ptr())
}

pub fn call_module<'py>(class: &Class, call: Call<'_, 'py>) -> Result<Object<'py>> {
    let (py, callee) = (call.py(), call.callee.clone());
    let module = Module::new(&callee)?;
    let is_wanted = class.is_norm
        || class.is_converted
        || module.own.contains(python!(py, "_convert.classes", "KEPT"))?;
    if !is_wanted
        && (call.value.is_exact_instance_of::<Output>() || !call.value.is_instance_of::<Waiting>())
    {
        return call.plainly();
    }
    let kind = class
        .original
        .as_ref()
        .map_or_else(|| callee.get_type().into_any(), |original| original.bind(py).clone());
    let is_plain = is_called_as_module(&kind)? && module.is_plain()?;
    // A layer folds under observers too.
    let is_folding =
        class.is_folded || call.value.get_type().is(python!(py, "_convert.folded", "Linear"));
    if !agreed(py, is_plain && (is_folding || is_unobserved(py)?))? {
        return call.once();
    }
    let opened = Opened::of(&kind.getattr(intern!(py, "forward"))?, Some(&callee))?;
    if let Some(finder) = opened.finder.as_ref().filter(|_| call.has_only_value())
        && (class.is_folded || !is_folding || is_unobserved(py)?)
        && let Some((norm, following)) =
            finder.call1((&callee, &call.value))?.extract::<Option<(Object, Bound<PyTuple>)>>()?
    {
        return following.iter().try_fold(norm, |value, name| {
            let callee = module.get(Table::Children, name.cast()?)?;
            Call { callee, value, rest: &[], keywords: None }.route()
        });
    }
    match opened.worth(is_wanted) {
        Some(rewritten) => opened.enter(rewritten, Some(&callee), call),
        None => call.plainly(),
    }
}

/// `routes.Traits`.
#[derive(Default)]
struct Traits {
    may_rewrite: bool,
    names_norm: bool,
    is_converted: bool,
}

impl Traits {
    fn of(function: &Object) -> Result<Self> {
        let py = function.py();
        if !is_function(function)? {
            return Ok(Self::default());
        }
        let code = function.getattr(intern!(py, "__code__"))?;
        let cache = python!(py, "_convert.running.routes", "traits_of").cast::<IdCache>()?;
        let (may_rewrite, names_norm, is_converted) =
            cache.get().get(&code, || Ok((&code, function).into_pyobject(py)?))?.extract()?;
        Ok(Self { may_rewrite, names_norm, is_converted })
    }

    /// The function that a converted class has given out a rewritten form of.
    fn original<'py>(&self, function: Object<'py>) -> Result<Object<'py>> {
        if self.is_converted {
            Ok(function.getattr(intern!(function.py(), "__wrapped__"))?)
        } else {
            Ok(function)
        }
    }
}

fn is_module(value: &Object) -> Result<bool> {
    Ok(Route::of(value)?.get().is_of_modules())
}

pub fn call_function<'py>(call: Call<'_, 'py>) -> Result<Object<'py>> {
    let (py, function) = (call.py(), call.callee.clone());
    let known = python!(py, "_convert.known", "FUNCTIONS").cast::<PyDict>()?;
    if let Some(known) = known.get_item(function.as_ptr() as usize)? {
        return layers::call_function(&known, call);
    }
    let traits = Traits::of(&function)?;
    if !traits.may_rewrite {
        return call.plainly();
    }
    // A decorator's wrapper calls the method within so.
    if is_module(&call.value)? {
        let Some((value, rest)) = call.rest.split_first() else {
            return call_bare_method(traits.original(function)?, call);
        };
        let inner = Call { callee: traits.original(function)?, value: value.clone(), rest, ..call };
        return call_on(&call.value, inner);
    }
    let mut is_wanted = traits.names_norm;
    for argument in call.rest {
        is_wanted = is_wanted || is_module(argument)?;
    }
    if (is_wanted || call.value.is_instance_of::<Waiting>()) && agreed(py, is_unobserved(py)?)? {
        let opened = Opened::of(&function, None)?;
        if let Some(rewritten) = opened.worth(is_wanted) {
            return opened.enter(rewritten, None, call);
        }
    }
    call.plainly()
}

pub fn call_method<'py>(call: Call<'_, 'py>) -> Result<Object<'py>> {
    let py = call.py();
    let module = call.callee.getattr(intern!(py, "__self__"))?;
    if !is_module(&module)? {
        return call.plainly();
    }
    let function = call.callee.getattr(intern!(py, "__func__"))?;
    call_on(&module, Call { callee: Traits::of(&function)?.original(function)?, ..call })
}

/// The callee is a function that takes `module` first.
fn call_on<'py>(module: &Object<'py>, call: Call<'_, 'py>) -> Result<Object<'py>> {
    let (py, function) = (call.py(), call.callee.clone());
    if agreed(py, is_unobserved(py)?)? {
        if call.has_only_value() && Route::of(module)?.get().is_of_norms() {
            let norm = python!(py, "_convert.running.norms", "of_inherited").call1((
                &function,
                module,
                &call.value,
            ))?;
            if !norm.is_none() {
                return Ok(norm);
            }
        }
        let opened = Opened::of(&function, Some(module))?;
        if let Some(rewritten) = opened.worth(true) {
            return opened.enter(rewritten, Some(module), call);
        }
    }
    call.leave_to(&function, &[module])
}

/// The same where the module is the only argument that has no name.
fn call_bare_method<'py>(function: Object<'py>, call: Call<'_, 'py>) -> Result<Object<'py>> {
    let py = call.py();
    if agreed(py, is_unobserved(py)?)?
        && let Some(rewritten) = Opened::of(&function, Some(&call.value))?.rewritten
    {
        return run_method(&rewritten, &call.value, &[], &call);
    }
    call.leave_to(&function, &[])
}

/// An object that is handed a module may call its norms, as an attention processor does.
pub fn call_object<'py>(call: Call<'_, 'py>) -> Result<Object<'py>> {
    let py = call.py();
    if call.callee.is_callable() && is_module(&call.value)? && agreed(py, is_unobserved(py)?)? {
        let function =
            python!(py, "_convert.running.routes", "call_of").call1((call.callee.get_type(),))?;
        if let Some(rewritten) = Opened::of(&function, None)?.rewritten {
            return call.pass_to(&rewritten, &[&call.callee]);
        }
    }
    call.plainly()
}
