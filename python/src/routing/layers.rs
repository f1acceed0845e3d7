//! Calls to PyTorch's own layers and functions.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString};

use super::norm::{Norm, journal};
use super::route::Call;
use super::trust::{Places, agreed, is_unobserved};
use super::views::Viewed;
use super::waiting::{Output, Waiting};
use crate::array::Object;
use crate::error::{Result, bad_value};
use crate::lookup::{intern, python};
use crate::torch::api::Torch;
use crate::torch::direct::unless_refused;
use crate::torch::module::{Module, Table};

/// The comments say what a layer's `helper` is.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The class of its waiting values.
    Norm,
    /// What reads its settings.
    Activation,
    /// The same, for one that has slopes.
    Prelu,
    Identity,
    Dropout,
    /// A function of x, the weight and the bias; or the name of such a method; or `None`.
    Linear,
    Pool,
}

impl Role {
    pub fn named(name: &str) -> Result<Self> {
        Ok(match name {
            "norm" => Self::Norm,
            "activation" => Self::Activation,
            "prelu" => Self::Prelu,
            "identity" => Self::Identity,
            "dropout" => Self::Dropout,
            "linear" => Self::Linear,
            "pool" => Self::Pool,
            _ => return Err(bad_value("role", "that of a layer", name)),
        })
    }
}

pub struct Layer {
    pub role: Role,
    /// Everything that a call goes through.
    pub places: Py<Places>,
    pub helper: Py<PyAny>,
}

pub fn call_layer<'py>(layer: &Layer, call: Call<'_, 'py>) -> Result<Object<'py>> {
    let (py, callee) = (call.py(), call.callee.clone());
    if !call.has_only_value() {
        return if layer.role == Role::Norm { call.once() } else { call.plainly() };
    }
    let (module, helper, torch) = (Module::new(&callee)?, layer.helper.bind(py), Torch::get(py)?);
    let is_own =
        || -> Result<bool> { Ok(layer.places.get().are_trusted(py)? && module.is_plain()?) };
    // Nothing can tell whether such a layer is called as written.
    let is_bare = || -> Result<bool> { Ok(is_own()? && is_unobserved(py)?) };
    match layer.role {
        Role::Norm if agreed(py, is_bare()?)? => return Ok(helper.call1((&callee, call.value))?),
        Role::Norm => return call.once(),
        Role::Activation | Role::Prelu if takes_activation(&call.value) => {
            if agreed(py, is_bare()?)?
                && let Some(fused) = unless_refused(py, helper.call1((&callee,)))?
            {
                let slopes = (layer.role == Role::Prelu)
                    .then(|| module.get(Table::Parameters, intern!(py, "weight")));
                let (activation, step) = ((fused, slopes.transpose()?), call.step()?);
                return match call.value.cast::<Norm>() {
                    Ok(norm) => Norm::run(norm, Some(activation), Some(step)),
                    Err(_) => {
                        Ok(call.value.call_method1(intern!(py, "run"), (activation, step))?)
                    }
                };
            }
        }
        Role::Identity | Role::Dropout if layer.role == Role::Identity || is_idle(&module)? => {
            // A layer that is to fold waits under observers too.
            let is_waiting = call.value.is_instance_of::<Waiting>();
            let skips = if is_waiting {
                agreed(py, is_own()?)?
            } else {
                torch.is_tensor(&call.value) && is_bare()?
            };
            return if skips { Ok(call.value) } else { call.plainly() };
        }
        _ => {}
    }
    let call = call.forced()?;
    if layer.role == Role::Linear
        && module.own.contains(python!(py, "_convert.folded", "MARK"))?
        && (!agreed(py, is_unobserved(py)?)?
            || journal(python!(py, "_convert.running.waiting", "Norm"))?.is_some())
    {
        return call.pass_to(
            python!(py, "_convert.folded", "call_marked"),
            &[&callee, layer.places.bind(py)],
        );
    }
    if !(torch.is_tensor(&call.value) && is_bare()?) {
        return call.plainly();
    }
    if layer.role != Role::Linear {
        return Ok(callee.call_method1(intern!(py, "forward"), (call.value,))?);
    }
    let y = run_linear(&module, helper, call.value)?;
    if torch.is_tensor(&y) {
        Ok(Bound::new(py, Output::new(y.unbind()))?.into_any())
    } else {
        Ok(y)
    }
}

fn takes_activation(value: &Object) -> bool {
    value.is_instance_of::<Norm>() || value.is_exact_instance_of::<Viewed>()
}

/// Whether `dropout` leaves its input as it is, with these arguments after it.
#[pyfunction]
#[pyo3(signature = (p = None, training = None, inplace = None))]
pub fn is_idle_dropout(
    p: Option<&Object>,
    training: Option<&Object>,
    inplace: Option<&Object>,
) -> bool {
    let _ = inplace;
    let p = p.filter(|p| p.is_instance_of::<PyFloat>() || p.is_instance_of::<PyInt>());
    let is_off = training.is_some_and(|training| training.is(PyBool::new(training.py(), false)));
    p.and_then(|p| p.extract::<f64>().ok())
        .is_some_and(|p| p == 0.0 || (is_off && (0.0..=1.0).contains(&p)))
}

fn is_idle(dropout: &Module) -> Result<bool> {
    let py = dropout.object.py();
    let (p, training) =
        (dropout.setting(intern!(py, "p"))?, dropout.setting(intern!(py, "training"))?);
    Ok(is_idle_dropout(Some(&p), Some(&training), None))
}

/// The layer's `forward`, without its two calls of `Module.__getattr__`.
fn run_linear<'py>(
    layer: &Module<'_, 'py>,
    helper: &Object<'py>,
    x: Object<'py>,
) -> Result<Object<'py>> {
    let py = x.py();
    let parameter = |name: &Bound<'py, PyString>| layer.shown(Table::Parameters, name);
    match (parameter(intern!(py, "weight"))?, parameter(intern!(py, "bias"))?) {
        (Some(weight), Some(bias)) if !helper.is_none() => match helper.cast::<PyString>() {
            Ok(name) => Ok(layer.object.call_method1(name, (x, weight, bias))?),
            Err(_) => Ok(helper.call1((x, weight, bias))?),
        },
        _ => Ok(layer.object.call_method1(intern!(py, "forward"), (x,))?),
    }
}

/// `known` is the function's entry in `known.FUNCTIONS`.
pub fn call_function<'py>(known: &Object<'py>, call: Call<'_, 'py>) -> Result<Object<'py>> {
    let py = call.py();
    let (role, places, name, _): (Object, Bound<Places>, Object, Object) = known.extract()?;
    if role.eq(intern!(py, "norm"))? {
        if !agreed(py, places.get().are_trusted(py)? && is_unobserved(py)?)? {
            return Ok(python!(py, "_convert.running.norms", "call_function_once")
                .call1((call.step()?, call.forced()?.value))?);
        }
        let waiting = python!(py, "_convert.running.norms", "FUNCTIONS").get_item(name)?;
        let norm = waiting.call1((call.step()?, call.value))?;
        if let Some(journal) = journal(&norm)? {
            journal.call_method1(intern!(py, "begun"), (&norm,))?;
        }
        return Ok(norm);
    }
    if Waiting::is_pending(&call.value) || role.eq(intern!(py, "cat"))? {
        return Ok(python!(py, "_convert.running.functions", "call_function").call1((
            known,
            call.step()?,
            call.value,
        ))?);
    }
    call.plainly()
}
