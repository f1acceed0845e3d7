//! A norm that waits, with the modulation and the add that have followed it so far.

use normkit::Operand;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::trust::{Places, agreed};
use super::waiting::{Output, Step, Sum, Waiting, apply, failed_earlier, force};
use crate::array::Object;
use crate::error::Result;
use crate::lookup::{intern, python};
use crate::torch::api::Torch;
use crate::torch::entry::{Activation, Fused};
use crate::torch::observers::is_autocast_enabled;
use crate::torch::reader::Reader;

/// `running/waiting.py` says what a subclass gives.
#[pyclass(extends = Waiting, subclass, module = "normkit._native")]
pub struct Norm {
    #[pyo3(get)]
    layer: Py<PyAny>,
    /// Its input, which may be a sum that waits too.
    x: Option<Py<PyAny>>,
    owns_input: bool,
    pub absorbed: Absorbed,
}

#[derive(Default)]
pub struct Absorbed {
    pub residual: Option<Py<PyAny>>,
    pub scale: Option<Py<PyAny>>,
    pub shift: Option<Py<PyAny>>,
    /// The model's own code for those.
    pub steps: Vec<Py<PyTuple>>,
}

#[pymethods]
impl Norm {
    #[new]
    fn new(layer: Py<PyAny>, value: Object) -> Result<PyClassInitializer<Self>> {
        let owns_input = Waiting::is_fresh(&value);
        let waits = value.is_exact_instance_of::<Sum>() && Waiting::is_pending(&value);
        let x = Some(if waits { value } else { force(value)? }.unbind());
        let norm = Self { layer, x, owns_input, absorbed: Absorbed::default() };
        Ok(PyClassInitializer::from(Waiting::default()).add_subclass(norm))
    }

    #[getter]
    fn has_absorbed(&self) -> bool {
        !self.absorbed.steps.is_empty()
    }

    fn absorb_scale(&mut self, step: Py<PyTuple>, scale: Py<PyAny>) {
        self.absorbed.scale = Some(scale);
        self.absorbed.steps.push(step);
    }

    pub fn like<'py>(this: &Bound<'py, Self>) -> Result<Option<Object<'py>>> {
        let py = this.py();
        let mut x = this.borrow().x.as_ref().map(|x| x.bind(py).clone());
        if let Some(sum) = x.as_ref().and_then(|x| x.cast_exact::<Sum>().ok()) {
            let first = sum.borrow().like(py).map(|first| first.into_bound(py));
            x = first.or_else(|| Waiting::result(sum.as_super()));
        }
        let torch = Torch::get(py)?;
        let Some(x) = x.filter(|x| torch.is_tensor(x)) else { return Ok(None) };
        let is_on = |name| this.getattr(name)?.is_truthy();
        let is_known = !x.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && is_on(intern!(py, "keeps_type"))?
            && !(is_on(intern!(py, "autocasts"))? && is_autocast_enabled(py)?);
        Ok(is_known.then_some(x))
    }

    #[pyo3(signature = (activation = None, step = None))]
    pub fn run<'py>(
        this: &Bound<'py, Self>,
        activation: Option<Activation<'py>>,
        step: Option<Step<'py>>,
    ) -> Result<Object<'py>> {
        let py = this.py();
        if !Waiting::is_pending(this) {
            return Waiting::run(this.as_super(), None, step);
        }
        let (layer, x, owns_input, absorbed) = {
            let mut norm = this.borrow_mut();
            (
                norm.layer.bind(py).clone(),
                norm.x.take(),
                norm.owns_input,
                std::mem::take(&mut norm.absorbed),
            )
        };
        let x = x.ok_or_else(failed_earlier)?.into_bound(py);
        let bound = |part: Option<Py<PyAny>>| part.map(|part| part.into_bound(py));
        let (residual, scale, shift) =
            (bound(absorbed.residual), bound(absorbed.scale), bound(absorbed.shift));
        let mut fused = Fused { activation, residual, scale, shift, ..Fused::default() };
        let run = Run { norm: this, layer, engine: this.getattr(intern!(py, "engine"))? };

        let y = match run.after_add(&x, &mut fused, step.as_ref())? {
            Some(y) => y,
            None => {
                (fused.branch, fused.gate, fused.spent) =
                    (None, None, owns_input.then_some(Operand::X));
                let x = force(x)?;
                match run.on_engine(&x, &fused, step.as_ref())? {
                    Some(y) => y,
                    None => run.apart(
                        x,
                        absorbed
                            .steps
                            .into_iter()
                            .map(|step| step.into_bound(py))
                            .chain(step)
                            .collect(),
                    )?,
                }
            }
        };
        this.as_super().borrow_mut().value = Some(y.clone().unbind());
        Ok(y)
    }
}

struct Run<'a, 'py> {
    norm: &'a Bound<'py, Norm>,
    layer: Object<'py>,
    engine: Object<'py>,
}

impl<'py> Run<'_, 'py> {
    /// Computes the sum too, if x is one that still waits.
    fn after_add(
        &self,
        x: &Object<'py>,
        fused: &mut Fused<'py>,
        last: Option<&Step<'py>>,
    ) -> Result<Option<Object<'py>>> {
        let bound = |tensor: &Py<PyAny>| tensor.bind(x.py()).clone();
        let Ok(sum) = x.cast_exact::<Sum>() else { return Ok(None) };
        let first = sum.borrow().terms.as_ref().map(|terms| {
            (fused.branch, fused.gate) =
                (Some(bound(&terms.branch)), terms.gate.as_ref().map(bound));
            fused.spent = terms.spent;
            bound(&terms.x)
        });
        let Some(both) = first.map_or(Ok(None), |first| self.on_engine(&first, fused, last))?
        else {
            return Ok(None);
        };
        let (y, total) = both.extract()?;
        Sum::settle(sum, total);
        Ok(Some(y))
    }

    /// `last` is the step that computes the activation.
    fn on_engine(
        &self,
        x: &Object<'py>,
        fused: &Fused<'py>,
        last: Option<&Step<'py>>,
    ) -> Result<Option<Object<'py>>> {
        let py = x.py();
        let result = match self.engine.cast_exact::<Reader>() {
            Ok(reader) => reader.get().run(&self.layer, x, fused)?,
            Err(_) => self.in_python(x, fused)?,
        };
        if let (Some(_), Some(journal)) = (&result, journal(self.norm)?) {
            let has = [&fused.branch, &fused.scale, &fused.residual].map(Option::is_some);
            journal.call_method1(intern!(py, "ran"), (self.norm, has[0], has[1], has[2], last))?;
        }
        Ok(result)
    }

    fn in_python(&self, x: &Object<'py>, fused: &Fused<'py>) -> Result<Option<Object<'py>>> {
        let (py, more) = (x.py(), PyDict::new(x.py()));
        for (operand, part) in fused.parts() {
            part.iter()
                .try_for_each(|part| more.set_item(PyString::intern(py, operand.name()), part))?;
        }
        if fused.spent == Some(Operand::X) {
            more.set_item(intern!(py, "overwrite"), true)?;
        }
        let resolved = python!(py, "_activation", "Resolved");
        let activation = fused.activation.clone().map(|parts| resolved.call1(parts)).transpose()?;
        let result =
            self.engine.call((&self.layer, x, activation, &fused.residual), Some(&more))?;
        Ok(Some(result).filter(|result| !result.is_none()))
    }

    /// The norm alone, and then each step as the model wrote it.
    fn apart(&self, x: Object<'py>, steps: Vec<Step<'py>>) -> Result<Object<'py>> {
        let alone =
            if steps.is_empty() { None } else { self.on_engine(&x, &Fused::default(), None)? };
        let y =
            alone.map_or_else(|| self.norm.call_method1(intern!(x.py(), "original"), (&x,)), Ok)?;
        steps.iter().try_fold(y, |y, step| apply(step, y))
    }
}

/// `value`, which goes on waiting only if a call to `callee` cannot tell.
#[pyfunction]
pub fn before<'py>(value: Object<'py>, callee: Object<'py>) -> Result<Object<'py>> {
    let (py, mut waits) = (value.py(), value.is_exact_instance_of::<Output>());
    if let Some(norm) = value.cast::<Norm>().ok().filter(|norm| Waiting::is_pending(norm)) {
        let follows_add =
            norm.borrow().x.as_ref().is_some_and(|x| x.bind(py).is_exact_instance_of::<Sum>());
        if !follows_add {
            let owns_input = norm.borrow().owns_input && !norm.borrow().has_absorbed();
            let arguments = (callee, norm.call_method0(intern!(py, "statistics"))?, owns_input);
            let is_independent = python!(py, "_convert.running.independence", "is_independent");
            waits = agreed(py, is_independent.call1(arguments)?.is_truthy()?)?;
        }
    }
    if waits { Ok(value) } else { force(value) }
}

/// Whoever wants to hear what runs, while `report` tries an example.
pub fn journal<'py>(norm: &Object<'py>) -> Result<Option<Object<'py>>> {
    Ok(Some(norm.getattr(intern!(norm.py(), "journal"))?).filter(|journal| !journal.is_none()))
}

/// What `norms.finder` gives for a module that computes as one of PyTorch's layers does.
#[pyfunction]
pub fn as_layer<'py>(
    waiting: &Object<'py>,
    places: &Places,
    following: Object<'py>,
    module: Object<'py>,
    value: Object<'py>,
) -> Result<Option<(Object<'py>, Object<'py>)>> {
    let is_known = places.are_trusted(module.py())?;
    is_known.then(|| Ok((waiting.call1((module, value))?, following))).transpose()
}
