//! Values that have not been computed, because what comes next may fuse with them.
//!
//! Each has one reader, unless it is a `Sum` or has been run, and none leaves rewritten code.

use normkit::Operand;
use pyo3::PyClass;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::Object;
use crate::error::Result;
use crate::lookup::intern;

/// A call on the value before it: a tuple of the callee, the other arguments and the keywords.
pub type Step<'py> = Bound<'py, PyTuple>;

pub fn apply<'py>(step: &Step<'py>, value: Object<'py>) -> Result<Object<'py>> {
    let (callee, args, kwargs): (Object, Bound<PyTuple>, Bound<PyDict>) = step.extract()?;
    let args: Vec<_> = [value].into_iter().chain(args).collect();
    Ok(callee.call(PyTuple::new(step.py(), args)?, Some(&kwargs))?)
}

/// A subclass has `compute`, or a `run` of its own.
#[pyclass(subclass, module = "normkit._native")]
#[derive(Default)]
pub struct Waiting {
    /// The result once it has run, or that of the call which it was fused into.
    #[pyo3(get, set)]
    pub value: Option<Py<PyAny>>,
    /// Whether nothing but this object has seen the tensor.
    pub is_fresh: bool,
}

#[pymethods]
impl Waiting {
    #[new]
    #[pyo3(signature = (*_arguments))]
    fn new(_arguments: &Bound<PyTuple>) -> Self {
        Self::default()
    }

    /// The value or, given a `step` that computes `activation`, the result of that.
    #[pyo3(signature = (activation = None, step = None))]
    pub fn run<'py>(
        this: &Bound<'py, Self>,
        activation: Option<Object<'py>>,
        step: Option<Step<'py>>,
    ) -> Result<Object<'py>> {
        drop(activation);
        let value = match Self::result(this) {
            Some(value) => value,
            None => {
                let value = this.call_method0(intern!(this.py(), "compute"))?;
                this.borrow_mut().value = Some(value.clone().unbind());
                value
            }
        };
        match step {
            Some(step) => apply(&step, value),
            None => Ok(value),
        }
    }

    /// A tensor of the result's shape, type and device, if it still waits and that is known.
    fn like(&self) -> Option<Py<PyAny>> {
        None
    }
}

impl Waiting {
    pub fn pending<T: PyClass<BaseType = Self>>(py: Python, work: T) -> Result<Object> {
        Ok(Bound::new(py, PyClassInitializer::from(Self::default()).add_subclass(work))?.into_any())
    }

    /// The result if it is there, for a reader.
    pub fn result<'py>(this: &Bound<'py, Self>) -> Option<Object<'py>> {
        let mut waiting = this.borrow_mut();
        waiting.is_fresh = false;
        waiting.value.as_ref().map(|value| value.bind(this.py()).clone())
    }

    pub fn is_fresh(value: &Object) -> bool {
        value.cast::<Self>().is_ok_and(|waiting| waiting.borrow().is_fresh)
    }

    /// Whether `value` has yet to be computed.
    pub fn is_pending(value: &Object) -> bool {
        value.cast::<Self>().is_ok_and(|waiting| waiting.borrow().value.is_none())
    }
}

/// What a linear layer or a concatenation has just made, which a norm may overwrite if it is fresh.
#[pyclass(extends = Waiting, module = "normkit._native")]
pub struct Output;

#[pymethods]
impl Output {
    #[new]
    pub fn new(value: Py<PyAny>) -> PyClassInitializer<Self> {
        PyClassInitializer::from(Waiting { value: Some(value), is_fresh: true }).add_subclass(Self)
    }
}

#[pyclass(extends = Waiting, module = "normkit._native")]
pub struct Product {
    pub factors: Option<[Py<PyAny>; 2]>,
}

#[pymethods]
impl Product {
    fn compute<'py>(this: &Bound<'py, Self>) -> Result<Object<'py>> {
        let [left, right] = this.borrow_mut().factors.take().ok_or_else(failed_earlier)?;
        Ok(left.bind(this.py()).mul(right)?)
    }
}

/// `x + gate * branch`, or the same with its sides swapped. It may have several readers.
#[pyclass(extends = Waiting, module = "normkit._native")]
pub struct Sum {
    pub terms: Option<Terms>,
}

pub struct Terms {
    pub sides: [Py<PyAny>; 2],
    pub x: Py<PyAny>,
    pub branch: Py<PyAny>,
    pub gate: Option<Py<PyAny>>,
    /// The term that nothing else has seen, if either.
    pub spent: Option<Operand>,
}

#[pymethods]
impl Sum {
    fn compute<'py>(this: &Bound<'py, Self>) -> Result<Object<'py>> {
        let sides = this
            .borrow()
            .terms
            .as_ref()
            .map(|terms| terms.sides.each_ref().map(|side| side.bind(this.py()).clone()));
        let [left, right] = sides.ok_or_else(failed_earlier)?;
        Ok(Self::settle(this, force(left)?.add(force(right)?)?))
    }

    pub fn like(&self, py: Python) -> Option<Py<PyAny>> {
        self.terms.as_ref().map(|terms| terms.x.clone_ref(py))
    }
}

impl Sum {
    pub fn settle<'py>(this: &Bound<'py, Self>, total: Object<'py>) -> Object<'py> {
        this.as_super().borrow_mut().value = Some(total.clone().unbind());
        // Freeing a tensor may run Python, so the borrow ends first.
        let terms = this.borrow_mut().terms.take();
        drop(terms);
        total
    }
}

#[cold]
pub fn failed_earlier() -> PyErr {
    pyo3::exceptions::PyRuntimeError::new_err("the call that was to make this value has failed")
}

/// The result of a waiting value, and any other value as it is.
#[pyfunction]
pub fn force(value: Object) -> Result<Object> {
    let Ok(waiting) = value.cast::<Waiting>() else { return Ok(value) };
    Ok(Waiting::result(waiting)
        .map_or_else(|| value.call_method0(intern!(value.py(), "run")), Ok)?)
}

/// `value`, for one of several readers.
#[pyfunction]
pub fn share(value: Object) -> Result<Object> {
    if value.is_exact_instance_of::<Sum>() { Ok(value) } else { force(value) }
}
