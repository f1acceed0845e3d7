//! How converted models reach the engine.
//!
//! A call computes what PyTorch's own code would, fused with what follows it. For anything that the
//! engine does not take, or on which PyTorch would raise, it changes nothing and returns `None`, and
//! the caller runs the original code. The caller has seen that nothing observes it.

use normkit::{DType, Operand};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};
use smallvec::SmallVec;

use super::direct;
use super::kind::Kind;
use super::layout::{self, Format};
use super::observers::is_grad_enabled;
use super::sketch::Sketch;
use crate::array::Object;
use crate::error::Result;
use crate::lookup::python;
use crate::passes::Given;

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
    /// Whether a hand-written norm saves an x that has a gradient.
    pub keeps_x: Option<bool>,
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

    /// Whether PyTorch's operators for these would leave a norm's output in its `format`.
    fn keeps_format(&self, x: &Sketch, format: Option<Format>) -> Result<bool> {
        if !layout::is_ambiguous(x) {
            return Ok(true);
        }
        let residual = self.residual.as_ref().map(Sketch::of).transpose()?.flatten();
        let is_bare = self.activation.is_none() && self.scale.is_none() && residual.is_none();
        let is_contiguous = residual.is_none_or(|residual| residual.is_contiguous());
        Ok(is_bare || (format == Some(Format::Contiguous) && is_contiguous))
    }

    /// Whether the result would have the type and the shape of x.
    fn suits(&self, x: &Sketch) -> Result<bool> {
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
    ) -> Result<Option<Object<'py>>> {
        let py = x.py();
        if !(self.takes(sketch)? && fused.suits(sketch)?) {
            return Ok(None);
        }
        let Some(laid_out) = self.laid_out(x, sketch, fused)? else { return Ok(None) };
        let spent = fused.spent.or((!laid_out.is(x)).then_some(Operand::X));
        let (activation, slopes) = fused.activation.clone().unzip();
        let settings = self.settings(activation)?;
        let attach = self.attach(sketch, spent == Some(Operand::X) && fused.branch.is_none())?;
        let vectors = [&self.weight, &self.bias].map(|vector| Some(vector.clone()));
        let first = [Some(laid_out)].into_iter().chain(vectors);
        let first = first.chain([fused.residual.clone(), slopes.flatten()]);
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
        given.spent = spent;
        if let Some(result) =
            direct::run(&settings, &inputs, &mut given, is_grad_enabled(py)?, attach)?
        {
            return Ok(Some(result));
        }
        let state = state.map(|(operand, tensor)| (operand.name(), tensor)).into_py_dict(py)?;
        python!(py, "_entry", "run_generally")
            .call1((settings, inputs, state, attach))?
            .extract()
            .map_err(Into::into)
    }

    /// The function of `_as_written` for when the model's own code saves x. It cannot change one
    /// that `is_unseen`.
    fn attach(&self, x: &Sketch, is_unseen: bool) -> Result<&'py Object<'py>> {
        let py = self.eps.py();
        // On the CPU, PyTorch's RMS norm is arithmetic on a float32 x.
        let is_arithmetic = self.kind == Kind::Rms && x.is_on_cpu();
        Ok(match self.keeps_x.or(is_arithmetic.then_some(x.dtype.size() > 2)) {
            None => python!(py, "_as_written", "as_operator"),
            Some(_) if is_unseen => python!(py, "_as_written", "always"),
            Some(true) => python!(py, "_as_written", "with_gradient"),
            Some(false) => python!(py, "_as_written", "never"),
        })
    }

    /// x in the layout that the output must have, unless the engine cannot give that.
    fn laid_out(
        &self,
        x: &Object<'py>,
        sketch: &Sketch,
        fused: &Fused,
    ) -> Result<Option<Object<'py>>> {
        let is_arithmetic = self.kind == Kind::Rms || self.keeps_x.is_some();
        let format = layout::of_output(sketch, self.kind);
        if (is_arithmetic && layout::is_misleading(sketch))
            || !fused.keeps_format(sketch, format)?
        {
            return Ok(None);
        }
        if self.rows.is_some() {
            return Ok(Some(x.clone()));
        }
        format.map(|format| layout::convert(x, sketch, format)).transpose()
    }

    /// Whether PyTorch would take such an x beside these tensors.
    fn takes(&self, x: &Sketch) -> Result<bool> {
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
    fn settings(&self, activation: Option<Object<'py>>) -> Result<Bound<'py, PyTuple>> {
        let py = self.eps.py();
        let (kind, eps, size) = (self.kind.name(py), &self.eps, &self.size);
        match (&self.tracking, &self.rows) {
            (Some(Tracking { training, momentum, .. }), _) => {
                Ok((kind, eps, activation, size, training, momentum).into_pyobject(py)?)
            }
            (_, Some([axis, offset, is_floor])) => {
                Ok((kind, eps, activation, size, true, py.None(), axis, offset, is_floor)
                    .into_pyobject(py)?)
            }
            _ => Ok((kind, eps, activation, size).into_pyobject(py)?),
        }
    }
}
