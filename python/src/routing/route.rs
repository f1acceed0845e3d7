//! A call in rewritten code, and the way that it takes by the class of its callee.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;

use super::entering::{self, Class};
use super::layers::{self, Layer, Role};
use super::trust::{Places, doubt};
use super::waiting::force;
use crate::array::Object;
use crate::cache::IdCache;
use crate::error::Result;
use crate::lookup::python;

/// `callee(value, *rest, **keywords)`, where the value may be waiting.
#[derive(Clone)]
pub struct Call<'a, 'py> {
    pub callee: Object<'py>,
    pub value: Object<'py>,
    pub rest: &'a [Object<'py>],
    pub keywords: Option<&'a Bound<'py, PyDict>>,
}

impl<'py> Call<'_, 'py> {
    pub fn py(&self) -> Python<'py> {
        self.callee.py()
    }

    pub fn has_only_value(&self) -> bool {
        self.rest.is_empty() && self.keywords.is_none_or(|keywords| keywords.is_empty())
    }

    /// Calls `function` with the `first` arguments, and then with all of these.
    pub fn pass_to(&self, function: &Object<'py>, first: &[&Object<'py>]) -> Result<Object<'py>> {
        let all = first.iter().copied().chain([&self.value]).chain(self.rest);
        Ok(function
            .call(PyTuple::new(self.py(), SmallVec::<[_; 8]>::from_iter(all))?, self.keywords)?)
    }

    pub fn forced(self) -> Result<Self> {
        Ok(Self { value: force(self.value)?, ..self })
    }

    /// The same for code that is not known, which gets no waiting value.
    pub fn leave_to(self, function: &Object<'py>, first: &[&Object<'py>]) -> Result<Object<'py>> {
        let call = self.forced()?;
        doubt();
        call.pass_to(function, first)
    }

    /// The call as the model wrote it.
    pub fn plainly(self) -> Result<Object<'py>> {
        let callee = self.callee.clone();
        self.leave_to(&callee, &[])
    }

    /// The same for a norm, which in a recomputation must not update its state again.
    pub fn once(self) -> Result<Object<'py>> {
        self.pass_to(python!(self.py(), "_convert.running.norms", "call_once"), &[&self.callee; 2])
    }

    /// The callee, and the other arguments.
    pub fn step(&self) -> Result<Bound<'py, PyTuple>> {
        let keywords = self.keywords.cloned().unwrap_or_else(|| PyDict::new(self.py()));
        Ok((&self.callee, PyTuple::new(self.py(), self.rest)?, keywords)
            .into_pyobject(self.py())?)
    }

    pub fn route(self) -> Result<Object<'py>> {
        match &Route::of(&self.callee)?.get().0 {
            Way::Layer(layer) => layers::call_layer(layer, self),
            Way::Module(class) => entering::call_module(class, self),
            Way::Function => entering::call_function(self),
            Way::Method => entering::call_method(self),
            Way::Object => entering::call_object(self),
        }
    }
}

enum Way {
    Layer(Layer),
    Module(Class),
    Function,
    Method,
    Object,
}

/// What `running/routes.py` has found out about a class of callees.
#[pyclass(frozen, module = "normkit._native")]
pub struct Route(Way);

#[pymethods]
impl Route {
    #[staticmethod]
    fn of_layers(role: &str, places: Py<Places>, helper: Py<PyAny>) -> Result<Self> {
        Ok(Self(Way::Layer(Layer { role: Role::named(role)?, places, helper })))
    }

    #[staticmethod]
    fn of_modules(
        is_norm: bool,
        is_folded: bool,
        is_converted: bool,
        original: Option<Py<PyAny>>,
    ) -> Self {
        Self(Way::Module(Class { is_norm, is_folded, is_converted, original }))
    }

    #[classattr]
    const FUNCTIONS: Self = Self(Way::Function);
    #[classattr]
    const METHODS: Self = Self(Way::Method);
    #[classattr]
    const OBJECTS: Self = Self(Way::Object);
}

impl Route {
    pub fn of<'py>(callee: &Object<'py>) -> Result<Bound<'py, Self>> {
        let (py, kind) = (callee.py(), callee.get_type());
        let routes = python!(py, "_convert.running.routes", "route_of").cast::<IdCache>()?;
        Ok(routes.get().get(&kind, || Ok((&kind,).into_pyobject(py)?))?.cast_into()?)
    }

    pub fn is_of_modules(&self) -> bool {
        matches!(self.0, Way::Layer(_) | Way::Module(_))
    }

    /// Whether the class may compute a norm itself.
    pub fn is_of_norms(&self) -> bool {
        matches!(
            self.0,
            Way::Layer(Layer { role: Role::Norm, .. }) | Way::Module(Class { is_norm: true, .. })
        )
    }
}

fn with_call<'py>(
    arguments: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
    way: fn(Call<'_, 'py>) -> Result<Object<'py>>,
) -> Result<Object<'py>> {
    let callee = arguments.get_item(0)?;
    if arguments.len() == 1 {
        doubt();
        return Ok(callee.call((), keywords)?);
    }
    let rest: SmallVec<[_; 6]> = arguments.iter().skip(2).collect();
    way(Call { callee, value: arguments.get_item(1)?, rest: &rest, keywords })
}

/// `callee(*args, **kwargs)`. The first argument and the result may be waiting.
#[pyfunction]
#[pyo3(signature = (*arguments, **keywords), text_signature = "(callee, /, *args, **kwargs)")]
pub fn call<'py>(
    arguments: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> Result<Object<'py>> {
    with_call(arguments, keywords, |call| call.route())
}

/// The same as the model wrote it.
#[pyfunction]
#[pyo3(signature = (*arguments, **keywords), text_signature = "(callee, /, *args, **kwargs)")]
pub fn call_plainly<'py>(
    arguments: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> Result<Object<'py>> {
    with_call(arguments, keywords, |call| call.plainly())
}
