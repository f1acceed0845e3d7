//! The core's `Spec` as a Python class, with what a call does to its state.

use normkit::backend::{Stored, check_decay, ensure};
use normkit::{
    Activation, Error, Estimator, Kind, Momentum, Noise, Operand, Plan, Summary, Update,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::array::{Array, Object, Shape};
use crate::error::{Result, bad_value, count, extract, or_none};
use crate::lookup::intern;
use crate::outline::Outline;
use crate::passes::{Given, forward};

/// What a call computes. It is checked when it is made, and never changes.
#[pyclass(frozen, module = "normkit._native")]
pub struct Spec {
    pub core: normkit::Spec,
    /// What a call in training does to any state.
    updating: Update,
    /// Sparse BatchNorm's input is a matrix.
    is_sparse: bool,
    sizes: Shape,

    #[pyo3(get)]
    kind: Py<PyString>,
    #[pyo3(get)]
    eps: Option<f64>,
    #[pyo3(get)]
    activation: Option<Py<PyAny>>,
    #[pyo3(get)]
    training: bool,
    #[pyo3(get)]
    momentum: Option<f64>,
    #[pyo3(get)]
    num_groups: Option<usize>,
    #[pyo3(get)]
    axis: Option<isize>,
    #[pyo3(get)]
    channel_axis: isize,
    #[pyo3(get)]
    slot_dim: Option<usize>,
    per_step: bool,
    #[pyo3(get)]
    weight_offset: f64,
    #[pyo3(get)]
    eps_is_floor: bool,
    noise: Option<(f64, u64)>,
}

#[pymethods]
impl Spec {
    #[new]
    #[pyo3(signature = (
        kind, *, eps = None, activation = None, training = None, momentum = None, num_groups = None,
        normalized_shape = None, axis = None, channel_axis = None, slot_dim = None, per_step = None,
        weight_offset = None, eps_is_floor = None, noise = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        kind: Bound<PyString>,
        eps: Option<&Object>,
        activation: Option<&Object>,
        training: Option<&Object>,
        momentum: Option<&Object>,
        num_groups: Option<&Object>,
        normalized_shape: Option<&Object>,
        axis: Option<&Object>,
        channel_axis: Option<&Object>,
        slot_dim: Option<&Object>,
        per_step: Option<&Object>,
        weight_offset: Option<&Object>,
        eps_is_floor: Option<&Object>,
        noise: Option<&Object>,
    ) -> Result<Self> {
        let number = |name, given: Option<&Object>| {
            given.map(|at| extract(name, "a number", at)).transpose()
        };
        let integer = |name, given: Option<&Object>| {
            given.map(|at| extract(name, "an integer", at)).transpose()
        };
        let flag = |given: Option<&Object>, default| given.map_or(Ok(default), |at| at.is_truthy());
        let mut spec = Self {
            core: normkit::Spec::new(Kind::Batch),
            updating: Update::Nothing,
            is_sparse: false,
            sizes: normalized_shape.map(read_sizes).transpose()?.unwrap_or_default(),
            kind: kind.clone().unbind(),
            eps: number("eps", eps)?,
            activation: activation.map(|activation| activation.clone().unbind()),
            training: flag(training, true)?,
            momentum: number(if kind == "data" { "decay" } else { "momentum" }, momentum)?,
            num_groups: num_groups.map(|at| count("num_groups", at)).transpose()?,
            axis: integer("axis", axis)?,
            channel_axis: integer("channel_axis", channel_axis)?.unwrap_or(1),
            slot_dim: slot_dim.map(|at| count("slot_dim", at)).transpose()?,
            per_step: flag(per_step, false)?,
            weight_offset: number("weight_offset", weight_offset)?.unwrap_or(0.0),
            eps_is_floor: flag(eps_is_floor, false)?,
            noise: noise
                .map(|at| extract("noise", "a number and a seed from 0 up", at))
                .transpose()?,
        };
        spec.resolve(kind.to_str()?, activation.map(read_activation).transpose()?)?;
        Ok(spec)
    }

    #[getter]
    fn normalized_shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        (!self.sizes.is_empty()).then(|| PyTuple::new(py, &self.sizes)).transpose()
    }

    /// Raises what a forward pass would, for operands given as their sizes and type.
    #[pyo3(signature = (**operands))]
    fn check<'py>(this: &Bound<'py, Self>, operands: Option<&Bound<'py, PyDict>>) -> Result<()> {
        let given = Given::new(std::iter::empty(), operands)?;
        or_none(forward(&Outline::default(), this, &given)).map(drop)
    }
}

impl Spec {
    /// Turns the arguments into the core's spec.
    fn resolve(&mut self, name: &str, activation: Option<Activation>) -> Result<()> {
        let Self { slot_dim, per_step, momentum, .. } = *self;
        let kind = match name {
            "batch" | "sparse" => Kind::Batch,
            "folded" => Kind::Folded,
            "data" => Kind::Data { slot_dim, per_step },
            "group" => Kind::Group { groups: self.num_groups.unwrap_or(0), strided: false },
            "instance" => Kind::Instance,
            "layer" | "rms" if self.axis.is_some() => Kind::Channel,
            "layer" | "rms" => Kind::Layer { axes: self.sizes.len() },
            _ => {
                return Err(bad_value(
                    "kind",
                    "batch, sparse, folded, data, group, instance, layer or rms",
                    name,
                ));
            }
        };
        self.is_sparse = name == "sparse";
        self.updating = match (kind, momentum) {
            (Kind::Data { .. }, decay) => {
                Update::Summary(check_decay(decay.unwrap_or(Summary::DECAY))?)
            }
            (Kind::Batch | Kind::Instance, _) => {
                let weighted = if self.is_sparse { Momentum::Old } else { Momentum::New };
                let momentum = momentum.map_or(Momentum::Cumulative { batches_seen: 0 }, weighted);
                momentum.check()?;
                Update::Running(momentum, Estimator::Unbiased)
            }
            _ => Update::Nothing,
        };
        let has_rows = matches!(kind, Kind::Layer { .. } | Kind::Channel);
        for (option, is_given, applies) in [
            ("momentum", momentum.is_some(), self.updating != Update::Nothing),
            ("num_groups", self.num_groups.is_some(), name == "group"),
            ("normalized_shape", !self.sizes.is_empty(), has_rows),
            ("axis", self.axis.is_some(), has_rows),
            ("channel_axis", self.channel_axis != 1, !has_rows),
            ("slot_dim", slot_dim.is_some(), name == "data"),
            ("per_step", per_step, name == "data"),
        ] {
            ensure!(applies || !is_given, option, "its default for {name} norm", "another value");
        }
        let mut core = normkit::Spec::new(kind);
        (core.eps, core.remove_mean) = (self.eps.unwrap_or(core.eps), name != "rms");
        core.channel_axis = self.axis.unwrap_or(self.channel_axis);
        core.activation = activation.unwrap_or_default();
        core.noise = self.noise.map(|(strength, seed)| Noise { strength, seed });
        (core.weight_offset, core.eps_is_floor) = (self.weight_offset, self.eps_is_floor);
        self.core = core;
        Ok(core.check()?)
    }

    pub fn plan(&self, x: &Array) -> Result<Plan> {
        let Some(Stored::Float(dtype)) = x.stored else {
            return Err(x.wrong_type("x", Operand::X.types()));
        };
        let (mut core, sizes, shape) = (self.core, &self.sizes, &x.shape[..]);
        if self.eps.is_none() && !core.remove_mean {
            core.eps = normkit::Spec::rms_eps(dtype);
        }
        let wrong_sizes = |which| {
            let expected = format!("{which} of the input's shape {shape:?}");
            Err(bad_value("normalized_shape", expected, format!("{sizes:?}")))
        };
        if matches!(core.kind, Kind::Layer { axes } if axes == 0 || !shape.ends_with(sizes)) {
            return wrong_sizes("the last axes");
        }
        if self.is_sparse && shape.len() != 2 {
            return Err(bad_value("x", "2 axes", format!("the shape {shape:?}")));
        }
        let plan = Plan::new(core, shape, &x.strides).map_err(|error| match error {
            Error::Invalid { argument: "groups", expected, found } => {
                bad_value("num_groups", expected, found)
            }
            Error::Invalid { argument: "shape", expected, found } => {
                bad_value("x", expected, found)
            }
            error => error.into(),
        })?;
        if core.kind == Kind::Channel && sizes[..] != [shape[plan.channel_axis()]] {
            return wrong_sizes("the size on `axis`");
        }
        Ok(plan)
    }

    /// Whether a call changes the state that it is given.
    pub fn may_update(&self) -> bool {
        self.training && self.updating != Update::Nothing
    }

    /// What a call with the operands that it `has` does to its state.
    pub fn update(&self, has: impl Fn(Operand) -> bool) -> Result<Update> {
        let has_running = || has(Operand::RunningMean) || has(Operand::RunningVar);
        match self.updating {
            Update::Running(..) if !has_running() && !self.training => {
                Err(bad_value("running_mean", "a value a channel", "None"))
            }
            Update::Running(..) if !has_running() => Ok(Update::Nothing),
            _ if !self.training || has(Operand::Increment) => Ok(Update::Nothing),
            Update::Running(Momentum::Cumulative { .. }, _) if !has(Operand::Counter) => {
                Err(bad_value("momentum", "0 to 1", "None"))
            }
            update => Ok(update),
        }
    }
}

fn read_sizes(sizes: &Object) -> Result<Shape> {
    let size = |size: Object| count("normalized_shape", &size);
    if let Ok(tuple) = sizes.cast::<PyTuple>() {
        tuple.iter().map(size).collect()
    } else if sizes.hasattr(intern!(sizes.py(), "__len__"))? {
        sizes.try_iter()?.map(|item| size(item?)).collect()
    } else {
        Ok(Shape::from_elem(size(sizes.clone())?, 1))
    }
}

fn read_activation(activation: &Object) -> Result<Activation> {
    let (name, alpha, beta): (Object, f64, f64) =
        extract("activation", "a name and two numbers", activation)?;
    Ok(Activation::named(name.extract()?, [Some(alpha), Some(beta)])?)
}
