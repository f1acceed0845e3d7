//! The forward pass.

use std::mem;

use super::saved::{Identity, Origin, SavedCall};
use super::{Family, Norm, Saved};
use crate::cpu::{Engine, ForwardTensors, Normalizer, vectorized};
use crate::math::{Counting, Estimator, Moments, Momentum, Running, Summary};
use crate::problem::{DType, Input, Output, Problem, Result, ensure, try_resize};

/// The buffers of one forward pass. Unless told otherwise it uses the input's own statistics.
///
/// ```
/// use normkit::{Engine, Estimator, Forward, Layout, Momentum, Norm};
///
/// let (mut engine, norm) = (Engine::new(), Norm::batch(&[2, 1], Layout::ChannelsLast)?);
/// let (mut mean, mut variance) = ([0.0f32], [1.0f32]);
/// let (mut x, mut y) = ([0.0f32, 2.0], [0.0f32; 2]);
///
/// let training = Forward::new(&x, &mut y)
///     .track(&mut mean, &mut variance, Momentum::New(0.1), Estimator::Unbiased);
/// norm.forward(&mut engine, training)?;
/// assert_eq!((mean, variance), ([0.1], [1.1]));
///
/// norm.forward(&mut engine, Forward::in_place(&mut x).given(&mean, &variance))?;
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Forward<'a> {
    /// None when the output replaces the input.
    pub(super) x: Option<Input<'a>>,
    pub(super) y: Output<'a>,
    pub(super) residual: Option<Input<'a>>,
    pub(super) source: Source<'a>,
    pub(super) running: Option<Running<'a>>,
    pub(super) increment: Option<&'a mut Summary>,
    pub(super) saved: Option<&'a mut Saved>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Source<'a> {
    Input,
    Measured(&'a [Moments]),
    Given { mean: Input<'a>, variance: Input<'a> },
    Summary(Summary<&'a [f64]>),
}

impl<'a> Forward<'a> {
    /// Reads `x` and writes `y`, which has the same shape, layout and type.
    pub fn new(x: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self { x: Some(x.into()), ..Self::in_place(y) }
    }

    /// Replaces `x` by the output. A backward pass needs `x`, so this is for inference.
    pub fn in_place(x: impl Into<Output<'a>>) -> Self {
        Self {
            x: None,
            y: x.into(),
            residual: None,
            source: Source::Input,
            running: None,
            increment: None,
            saved: None,
        }
    }

    /// Adds a tensor like `x` before the activation.
    pub fn residual(self, residual: impl Into<Input<'a>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// Normalises by a given mean and variance a channel, as batch and instance norm do in
    /// evaluation. The backward pass takes them as constants.
    pub fn given(self, mean: impl Into<Input<'a>>, variance: impl Into<Input<'a>>) -> Self {
        Self { source: Source::Given { mean: mean.into(), variance: variance.into() }, ..self }
    }

    /// Normalises by moments from [`Norm::statistics`], perhaps merged with those of other shards.
    pub fn measured(self, moments: &'a [Moments]) -> Self {
        Self { source: Source::Measured(moments), ..self }
    }

    /// Normalises by a summary, as DataNorm must.
    pub fn summary(self, summary: &'a Summary<impl AsRef<[f64]>>) -> Self {
        Self { source: Source::Summary(summary.borrowed()), ..self }
    }

    /// Also updates the running statistics of batch or instance norm.
    ///
    /// A channel with no values, or whose statistics are not finite, keeps both. With one value it
    /// keeps its variance.
    pub fn track(
        self,
        mean: impl Into<Output<'a>>,
        variance: impl Into<Output<'a>>,
        momentum: Momentum,
        estimator: Estimator,
    ) -> Self {
        let running = Running { mean: mean.into(), variance: variance.into(), momentum, estimator };
        Self { running: Some(running), ..self }
    }

    /// Also overwrites `increment` with this batch's increment to DataNorm's summary.
    pub fn increment(self, increment: &'a mut Summary) -> Self {
        Self { increment: Some(increment), ..self }
    }

    /// Also keeps what [`Backward`](crate::Backward) needs.
    pub fn save(self, saved: &'a mut Saved) -> Self {
        Self { saved: Some(saved), ..self }
    }
}

impl<'a> Norm<'a> {
    /// Runs the forward pass.
    pub fn forward(&self, engine: &mut Engine, mut call: Forward<'_>) -> Result<()> {
        let origin = self.check_forward(&call)?;
        let [mut moments, mut batch] = mem::take(&mut engine.spare_moments);
        let outcome = self.run_forward(engine, &mut call, origin, &mut moments, &mut batch);
        engine.spare_moments = [moments, batch];
        outcome
    }

    pub(super) fn check_forward(&self, call: &Forward<'_>) -> Result<Origin> {
        use Family::{Batch, Data, Folded, Instance};
        let (view, y) = (&self.problem.view, call.y.as_input());
        let x = call.x.unwrap_or(y);
        self.problem.check()?;
        for (name, tensor) in [("x", Some(x)), ("y", Some(y)), ("residual", call.residual)] {
            tensor.map_or(Ok(()), |tensor| tensor.check_tensor(name, view, x.dtype()))?;
        }
        if call.increment.is_some() {
            self.require("increment", &[Data])?;
        }
        let origin = match call.source {
            Source::Input if self.family == Folded => Origin::Nowhere,
            Source::Input => {
                ensure!(self.family != Data, "summary", "one for DataNorm", "none");
                Origin::Input
            }
            Source::Measured(moments) => {
                self.check_stage(moments)?;
                Origin::Measured
            }
            Source::Given { mean, variance } => {
                self.require("running_mean", &[Batch, Instance])?;
                mean.check_vector("running_mean", view.parameters())?;
                variance.check_vector("running_var", view.parameters())?;
                Origin::Constants
            }
            Source::Summary(_) => {
                self.require("summary", &[Data])?;
                let eps = self.problem.eps;
                ensure!(eps <= 1e-3, "eps", "0 to 0.001 for DataNorm", "{eps}");
                Origin::Constants
            }
        };
        if let Some(running) = &call.running {
            self.require("running_mean", &[Batch, Instance])?;
            ensure!(origin != Origin::Constants, "running_mean", "`given` or `track`", "both");
            running.check(view.parameters())?;
        }
        Ok(origin)
    }

    fn run_forward(
        &self,
        engine: &mut Engine,
        call: &mut Forward<'_>,
        origin: Origin,
        spare: &mut Vec<Moments>,
        batch: &mut Vec<Moments>,
    ) -> Result<()> {
        let problem = self.problem_for(origin);
        let wanted = call.saved.is_some() || call.running.is_some();
        let kept = origin == Origin::Constants || (wanted && origin != Origin::Nowhere);
        let count = if kept { problem.view.statistics() } else { 0 };
        if let Source::Summary(summary) = call.source {
            vectorized!(engine.level(), summary.check(count))?;
        }
        // From here on only memory can run out, which leaves the record empty.
        let (moments, signs, record) = match call.saved.as_deref_mut() {
            Some(Saved { moments, signs, call, device }) => {
                *device = None;
                (moments, Some(signs), call)
            }
            None => (spare, None, &mut None),
        };
        *record = None;
        try_resize(moments, count)?;
        match call.source {
            Source::Measured(measured) if kept => moments.copy_from_slice(measured),
            Source::Given { mean, variance } => {
                mean.zip_into(moments, |slot, mean| *slot = Moments::new(1.0, mean, 0.0));
                variance.zip_into(moments, |slot, variance| slot.square_sum = variance);
            }
            Source::Summary(summary) => vectorized!(engine.level(), summary.to_moments(moments)),
            _ => {}
        }
        let mut batch_out = None;
        if let Some(increment) = &mut call.increment {
            try_resize(batch, moments.len())?;
            increment.resize(moments.len())?;
            batch_out = Some(&mut batch[..]);
        }
        let (normalizer, measured) = match (origin, call.source) {
            (Origin::Nowhere, _) => (Normalizer::Nothing, None),
            (Origin::Input, _) => (Normalizer::Own, kept.then_some(&mut moments[..])),
            (_, Source::Measured(measured)) => (Normalizer::Moments(measured), None),
            _ => (Normalizer::Moments(moments), batch_out),
        };

        let y = call.y.as_input();
        let residual = call.residual;
        let keeps_signs = residual.is_some() && problem.activation.has_two_slopes();
        let signs = signs.filter(|_| keeps_signs);
        let tensors = ForwardTensors { x: call.x.unwrap_or(y), y: Some(&call.y), residual, signs };
        engine.forward(&problem, tensors, normalizer, measured)?;

        if let Some(running) = &mut call.running {
            vectorized!(engine.level(), running.update(moments, problem.remove_mean));
        }
        if let Some(increment) = &mut call.increment {
            let (counting, eps) = (self.counting(), self.problem.eps);
            vectorized!(engine.level(), increment.set_increment(batch, moments, counting, eps));
        }
        let identity = self.identity(y.dtype());
        *record = Some(SavedCall { identity, origin, residual: residual.is_some() });
        Ok(())
    }

    /// The problem as the engine sees it once the origin of the statistics is known.
    pub(super) fn problem_for(&self, origin: Origin) -> Problem<'a> {
        let mut problem = self.problem.clone();
        if origin == Origin::Constants {
            problem.view = problem.view.pooled();
            problem.unbiased = false;
        }
        if self.family == Family::Data {
            (problem.eps, problem.remove_mean) = (0.0, true);
        }
        problem
    }

    pub(super) fn identity(&self, dtype: DType) -> Identity {
        let Problem { view, activation, .. } = self.problem;
        Identity { axes: view.axes, dtype, activation, ragged: self.problem.is_ragged() }
    }

    pub(super) fn check_moments(&self, moments: &[Moments]) -> Result<()> {
        let (expected, found) = (self.statistic_count(), moments.len());
        ensure!(found == expected, "moments", "{expected} values", "{found}");
        Ok(())
    }

    pub(super) fn counting(&self) -> Counting {
        match (self.problem.slot_dim, self.per_step) {
            (Some(_), _) => Counting::Slots,
            (None, true) => Counting::Steps,
            (None, false) => Counting::Rows,
        }
    }
}
