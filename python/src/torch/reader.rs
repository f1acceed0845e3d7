//! Reading the norm that a model's layer or call stands for, as it is now.

use normkit::Operand;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyTuple};

use super::direct::unless_refused;
use super::entry::{Activation, Described, Fused, Tracking};
use super::kind::Kind;
use super::module::{Module, Table};
use super::sketch::Sketch;
use crate::array::Object;
use crate::error::Result;
use crate::lookup::{intern, python};

enum Source {
    Layer(Layer),
    /// What gives each function's arguments as a tuple.
    Function(Py<PyDict>),
    Tuple,
    /// A tuple with the names of a module's weight and bias in their places.
    Names(Py<PyTuple>),
}

struct Layer {
    kind: Kind,
    /// The least and the most that it takes as a batch.
    ranks: (usize, usize),
    is_synchronised: bool,
}

/// Runs norms of one form on the engine, as `entry` says.
#[pyclass(frozen, module = "normkit._native")]
pub struct Reader(Source);

#[pymethods]
impl Reader {
    #[staticmethod]
    fn of_layers(kind: Kind, ranks: (usize, usize), is_synchronised: bool) -> Self {
        Self(Source::Layer(Layer { kind, ranks, is_synchronised }))
    }

    #[staticmethod]
    fn of_functions(functions: Py<PyDict>) -> Self {
        Self(Source::Function(functions))
    }

    #[staticmethod]
    fn of_tuples() -> Self {
        Self(Source::Tuple)
    }

    #[staticmethod]
    fn of_names(norm: Py<PyTuple>) -> Self {
        Self(Source::Names(norm))
    }

    #[pyo3(signature = (
        norm, x, activation = None, residual = None, *,
        overwrite = false, scale = None, shift = None, branch = None, gate = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn __call__<'py>(
        &self,
        norm: &Object<'py>,
        x: &Object<'py>,
        activation: Option<Activation<'py>>,
        residual: Option<Object<'py>>,
        overwrite: bool,
        scale: Option<Object<'py>>,
        shift: Option<Object<'py>>,
        branch: Option<Object<'py>>,
        gate: Option<Object<'py>>,
    ) -> Result<Option<Object<'py>>> {
        let spent = overwrite.then_some(Operand::X);
        self.run(norm, x, &Fused { activation, residual, scale, shift, branch, gate, spent })
    }
}

impl Reader {
    pub fn run<'py>(
        &self,
        norm: &Object<'py>,
        x: &Object<'py>,
        fused: &Fused<'py>,
    ) -> Result<Option<Object<'py>>> {
        let Some(sketch) = Sketch::of(x)?.filter(Sketch::may_be_served) else { return Ok(None) };
        let described = match &self.0 {
            Source::Layer(layer) => layer.read(&Module::new(norm)?, &sketch)?,
            Source::Function(functions) => read_function(functions.bind(x.py()), norm)?,
            Source::Tuple => read_tuple(norm.cast()?)?,
            Source::Names(names) => read_names(names.bind(x.py()), &Module::new(norm)?)?,
        };
        described.map_or(Ok(None), |described| described.run(x, &sketch, fused))
    }
}

impl Layer {
    fn read<'py>(&self, module: &Module<'_, 'py>, x: &Sketch) -> Result<Option<Described<'py>>> {
        let (py, kind) = (module.object.py(), self.kind);
        if !(self.ranks.0..=self.ranks.1).contains(&x.shape.len()) {
            return Ok(None);
        }
        let none = || py.None().into_bound(py);
        let (mut size, mut tracking) = (none(), None);
        match kind {
            Kind::Layer | Kind::Rms => size = module.setting(intern!(py, "normalized_shape"))?,
            Kind::Group => size = module.setting(intern!(py, "num_groups"))?,
            Kind::Batch | Kind::Instance => match self.tracking(module, x)? {
                None => return Ok(None),
                found => tracking = found,
            },
        }
        let parameter = |name| module.get(Table::Parameters, name);
        let weight = parameter(intern!(py, "weight"))?;
        let bias = if kind == Kind::Rms { none() } else { parameter(intern!(py, "bias"))? };
        let eps = module.setting(intern!(py, "eps"))?;
        Ok(Some(Described { kind, weight, bias, eps, size, tracking, rows: None, keeps_x: None }))
    }

    fn tracking<'py>(&self, module: &Module<'_, 'py>, x: &Sketch) -> Result<Option<Tracking<'py>>> {
        let py = module.object.py();
        let (none, buffer) = (|| py.None().into_bound(py), |name| module.get(Table::Buffers, name));
        let mut training = module.setting(intern!(py, "training"))?.is_truthy()?;
        let tracks = || module.setting(intern!(py, "track_running_stats"))?.is_truthy();
        let mut state =
            [buffer(intern!(py, "running_mean"))?, buffer(intern!(py, "running_var"))?, none()];
        if self.kind == Kind::Instance {
            if module.setting(intern!(py, "num_features"))?.ne(x.shape[1])? {
                return Ok(None);
            }
            training = training || !tracks()?;
        } else if !training {
            training = state[0].is_none() && state[1].is_none();
        } else if self.is_synchronised
            && python!(py, "_exchange", "is_distributed").call0()?.is_truthy()?
        {
            return Ok(None);
        } else if tracks()? {
            state[2] = buffer(intern!(py, "num_batches_tracked"))?;
            if state[0].is_none() || (self.is_synchronised && state[2].is_none()) {
                return Ok(None);
            }
        } else {
            state = [none(), none(), none()];
        }
        let momentum = training.then(|| module.setting(intern!(py, "momentum"))).transpose()?;
        let momentum = momentum
            .filter(|momentum| !(momentum.is_none() && state[2].is_none()))
            .unwrap_or_else(|| PyFloat::new(py, 0.0).into_any());
        Ok(Some(Tracking { training, momentum, state }))
    }
}

/// `call` is a function, and its arguments after the input.
fn read_function<'py>(
    functions: &Bound<'py, PyDict>,
    call: &Object<'py>,
) -> Result<Option<Described<'py>>> {
    let (function, args, kwargs): (Object, Bound<PyTuple>, Bound<PyDict>) = call.extract()?;
    let read =
        functions.get_item(function)?.ok_or_else(|| PyKeyError::new_err("no norm of PyTorch's"))?;
    unless_refused(call.py(), read.call(args, Some(&kwargs)))?
        .map_or(Ok(None), |norm| read_tuple(norm.cast()?))
}

fn read_names<'py>(
    names: &Bound<'py, PyTuple>,
    module: &Module<'_, 'py>,
) -> Result<Option<Described<'py>>> {
    let Some(mut norm) = read_tuple(names)? else { return Ok(None) };
    for vector in [&mut norm.weight, &mut norm.bias].into_iter().filter(|name| !name.is_none()) {
        let Some(found) = module.find(vector)? else { return Ok(None) };
        *vector = found;
    }
    Ok(Some(norm))
}

/// The tuple has the first five fields of `Described`. Then come whether it trains, the momentum
/// and the running statistics; or else, perhaps, its `rows`. A hand-written norm ends with `keeps_x`.
fn read_tuple<'py>(norm: &Bound<'py, PyTuple>) -> Result<Option<Described<'py>>> {
    let (py, item) = (norm.py(), |index| norm.get_item(index));
    let (kind, mut tracking, mut rows) = (item(0)?.extract()?, None, None);
    if matches!(kind, Kind::Batch | Kind::Instance) {
        let (Ok(training), momentum) = (item(5)?.cast_into::<PyBool>(), item(6)?) else {
            return Ok(None);
        };
        if momentum.is_none() {
            return Ok(None);
        }
        let state = [item(7)?, item(8)?, py.None().into_bound(py)];
        tracking = Some(Tracking { training: training.is_true(), momentum, state });
    } else if norm.len() > 5 {
        rows = Some([item(5)?, item(6)?, item(7)?]);
    }
    let keeps_x = norm.len() > if tracking.is_some() { 9 } else { 8 };
    Ok(Some(Described {
        keeps_x: keeps_x.then(|| item(norm.len() - 1)?.is_truthy()).transpose()?,
        kind,
        weight: item(1)?,
        bias: item(2)?,
        eps: item(3)?,
        size: item(4)?,
        tracking,
        rows,
    }))
}
