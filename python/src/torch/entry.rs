//! How converted models reach the engine.
//!
//! A call computes what PyTorch's own code would, fused with what follows it. For anything that the
//! engine does not take, or on which PyTorch would raise, it changes nothing and returns `None`, and
//! the caller runs the original code. The caller has seen that nothing observes it.

use normkit::{DType, Operand};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyString, PyTuple};
use smallvec::SmallVec;

use super::api::python;
use super::direct::{self, unless_refused};
use super::observers::is_grad_enabled;
use super::settings::spec_of;
use super::sketch::Sketch;
use crate::array::Object;
use crate::passes::Given;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Batch,
    Instance,
    Group,
    Layer,
    Rms,
}

impl Kind {
    fn name(self, py: Python<'_>) -> &Bound<'_, PyString> {
        match self {
            Self::Batch => intern!(py, "batch"),
            Self::Instance => intern!(py, "instance"),
            Self::Group => intern!(py, "group"),
            Self::Layer => intern!(py, "layer"),
            Self::Rms => intern!(py, "rms"),
        }
    }
}

impl FromPyObject<'_, '_> for Kind {
    type Error = PyErr;

    fn extract(name: Borrowed<PyAny>) -> PyResult<Self> {
        let (py, name) = (name.py(), name.cast::<PyString>()?);
        let kinds = [Self::Layer, Self::Rms, Self::Batch, Self::Group, Self::Instance];
        let found = kinds.into_iter().find(|kind| kind.name(py).as_any().eq(name).unwrap_or(false));
        found.ok_or_else(|| PyValueError::new_err("kind: expected one of PyTorch's norms"))
    }
}

/// A norm as PyTorch's functions take it.
pub struct Described<'py> {
    pub kind: Kind,
    pub weight: Object<'py>,
    pub bias: Object<'py>,
    pub eps: Object<'py>,
    /// The number of groups, or the normalised shape.
    pub size: Object<'py>,
    pub tracking: Option<Tracking<'py>>,
    /// The `axis`, `weight_offset` and `eps_is_floor` of a hand-written layer or RMS norm.
    pub rows: Option<[Object<'py>; 3]>,
}

pub struct Tracking<'py> {
    pub training: bool,
    pub momentum: Object<'py>,
    /// The running mean, the running variance and the counter.
    pub state: [Object<'py>; 3],
}

/// What is fused with a norm.
#[derive(Default)]
pub struct Fused<'py> {
    pub activation: Option<Activation<'py>>,
    pub residual: Option<Object<'py>>,
    pub scale: Option<Object<'py>>,
    pub shift: Option<Object<'py>>,
    pub branch: Option<Object<'py>>,
    pub gate: Option<Object<'py>>,
    /// An input that nothing reads again, so that an output may take its memory.
    pub spent: Option<Operand>,
}

/// The fields of `_activation.Resolved`.
pub type Activation<'py> = (Object<'py>, Option<Object<'py>>);

impl<'py> Fused<'py> {
    /// Those that the engine takes after the slopes, in its order.
    pub fn parts(&self) -> [(Operand, &Option<Object<'py>>); 4] {
        use Operand::{Branch, Gate, Scale, Shift};
        [(Scale, &self.scale), (Shift, &self.shift), (Branch, &self.branch), (Gate, &self.gate)]
    }

    /// Whether the result would have the type and the shape of x.
    fn suits(&self, x: &Sketch) -> PyResult<bool> {
        let residual = (Operand::Residual, &self.residual);
        for (operand, part) in self.parts().into_iter().chain([residual]) {
            let Some(part) = part else { continue };
            let Some(part) = Sketch::of(part)? else { return Ok(false) };
            let is_narrower = operand != Operand::Residual && part.dtype.size() < x.dtype.size();
            if !(part.dtype == x.dtype || is_narrower)
                || (operand.is_like_x() && part.shape != x.shape)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl<'py> Described<'py> {
    /// Returns y or, with a branch, `(y, total)`.
    pub fn run(
        &self,
        x: &Object<'py>,
        sketch: &Sketch,
        fused: &Fused<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let py = x.py();
        if !(self.takes(sketch)? && fused.suits(sketch)?) {
            return Ok(None);
        }
        // Over one axis, the output keeps x's layout.
        let has_axis = self.rows.as_ref().is_some_and(|[axis, ..]| !axis.is_none());
        let Some(x) = (if has_axis { Some(x.clone()) } else { laid_out(x, sketch, self.kind)? })
        else {
            return Ok(None);
        };
        let (activation, slopes) = fused.activation.clone().unzip();
        let (settings, grad_enabled) = (self.settings(activation)?, is_grad_enabled(py)?);
        let mut residual = fused.residual.clone();
        if let Some(residual) = residual.as_mut().filter(|_| grad_enabled) {
            let spec = unless_refused(py, spec_of(&settings))?;
            if spec.is_none_or(|spec| spec.get().core.activation.backward_needs_residual()) {
                // The backward pass keeps the residual, which the model is free to change.
                *residual = residual.call_method0(intern!(py, "clone"))?;
            }
        }
        let first = [
            Some(x),
            Some(self.weight.clone()),
            Some(self.bias.clone()),
            residual,
            slopes.flatten(),
        ];
        let mut inputs = SmallVec::<[_; 9]>::from_iter(first);
        if fused.parts().iter().any(|(_, part)| part.is_some()) {
            inputs.extend(fused.parts().map(|(_, part)| part.clone()));
        }
        let inputs = PyTuple::new(py, inputs)?;
        let names = [Operand::RunningMean, Operand::RunningVar, Operand::Counter];
        let state =
            self.tracking.iter().flat_map(|tracking| names.into_iter().zip(&tracking.state));

        let mut given = Given::new(inputs.iter_borrowed(), None)?;
        given.arrays.extend(
            state.clone().filter(|(_, at)| !at.is_none()).map(|(name, at)| (name, at.clone())),
        );
        given.spent = fused.spent;
        if let Some(result) = direct::run(&settings, &inputs, &mut given, grad_enabled)? {
            return Ok(Some(result));
        }
        let state = state.map(|(operand, tensor)| (operand.name(), tensor)).into_py_dict(py)?;
        python!(py, "_entry", "run_generally")
            .call1((settings, inputs, state))?
            .extract()
            .map_err(Into::into)
    }

    /// Whether PyTorch would take such an x beside these tensors.
    fn takes(&self, x: &Sketch) -> PyResult<bool> {
        let count = x.len();
        let mut vectors = [None, None];
        vectors[0] = [&self.weight, &self.bias].into_iter().find(|vector| !vector.is_none());
        if let Some(Tracking { training, state: [mean, ..], .. }) = &self.tracking {
            vectors[1] = Some(mean).filter(|mean| !mean.is_none());
            let has_single_values = match (self.kind, &x.shape[..]) {
                (Kind::Batch, [_, channels, ..]) => count == *channels,
                (_, [samples, channels, ..]) => count == samples * channels,
                _ => true,
            };
            if *training && (has_single_values || !self.eps.is_truthy()?) {
                return Ok(false);
            }
        }
        let mut common = None;
        for vector in vectors.into_iter().flatten() {
            match Sketch::of(vector)? {
                Some(vector) if *common.get_or_insert(vector.dtype) == vector.dtype => {}
                _ => return Ok(false),
            }
        }
        let is_alike = common
            .is_none_or(|dtype| dtype == x.dtype || (dtype == DType::F32 && x.dtype.size() == 2));
        Ok(is_alike && count != 0 && !(self.kind == Kind::Group && self.size.eq(count)?))
    }

    /// The first fields of `_description.Settings`.
    fn settings(&self, activation: Option<Object<'py>>) -> PyResult<Bound<'py, PyTuple>> {
        let py = self.eps.py();
        let (kind, eps, size) = (self.kind.name(py), &self.eps, &self.size);
        match (&self.tracking, &self.rows) {
            (Some(Tracking { training, momentum, .. }), _) => {
                (kind, eps, activation, size, training, momentum).into_pyobject(py)
            }
            (_, Some([axis, offset, is_floor])) => {
                (kind, eps, activation, size, true, py.None(), axis, offset, is_floor)
                    .into_pyobject(py)
            }
            _ => (kind, eps, activation, size).into_pyobject(py),
        }
    }
}

/// x in the layout that PyTorch's output would have, unless the engine cannot give that.
///
/// Later code may depend on that layout, through `view` or through dropout's draws.
fn laid_out<'py>(x: &Object<'py>, sketch: &Sketch, kind: Kind) -> PyResult<Option<Object<'py>>> {
    let (py, rank) = (x.py(), sketch.shape.len());
    let may_be_last = matches!(rank, 4 | 5);
    let keeps_last =
        may_be_last && (kind == Kind::Batch || (kind == Kind::Group && sketch.is_on_cpu()));
    if sketch.is_contiguous() || (keeps_last && sketch.is_channels_last()) {
        return Ok(Some(x.clone()));
    }
    let is_last = may_be_last && sketch.is_ordered_channels_last();
    if kind == Kind::Rms && (is_last || !sketch.is_on_cpu()) {
        return Ok(None);
    }
    let format = match (keeps_last && is_last, rank) {
        (true, 4) => "channels_last",
        (true, _) => "channels_last_3d",
        _ => "contiguous_format",
    };
    let format = [("memory_format", py.import("torch")?.getattr(format)?)].into_py_dict(py)?;
    x.call_method(intern!(py, "contiguous"), (), Some(&format)).map(Some)
}

/// x in the layout of the output of PyTorch's norm, if it is a tensor that the engine can take.
#[pyfunction]
pub fn prepare<'py>(x: Object<'py>, kind: Kind) -> PyResult<Object<'py>> {
    let prepared = Sketch::of(&x)?.map(|sketch| laid_out(&x, &sketch, kind)).transpose()?;
    Ok(prepared.flatten().unwrap_or(x))
}
