//! The forward pass.

use super::Norm;
use crate::call::{Operand, Operands, Saved, Update};
use crate::cpu::Engine;
use crate::math::{Estimator, Moments, Momentum, Summary};
use crate::problem::{Input, Output, Result, ensure};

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
    /// The operands from `X` on. That one is absent when the output replaces it.
    inputs: [Option<Input<'a>>; 3],
    y: Output<'a>,
    total: Option<Output<'a>>,
    source: Option<Source<'a>>,
    running: Option<([Output<'a>; 2], Update)>,
    counter: Option<&'a mut u64>,
    increment: Option<&'a mut Summary>,
    saved: Option<&'a mut Saved>,
}

#[derive(Debug)]
enum Source<'a> {
    Measured(&'a [Moments]),
    Given([Input<'a>; 2]),
    Summary(Summary<&'a [f64]>),
}

impl<'a> Forward<'a> {
    /// Reads `x` and writes `y`, which has the same shape, layout and type.
    pub fn new(x: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Self {
        Self { inputs: [Some(x.into()), None, None], ..Self::in_place(y) }
    }

    /// Replaces `x` by the output. A backward pass needs `x`, so this is for inference.
    pub fn in_place(x: impl Into<Output<'a>>) -> Self {
        Self {
            inputs: [None; 3],
            y: x.into(),
            total: None,
            source: None,
            running: None,
            counter: None,
            increment: None,
            saved: None,
        }
    }

    /// Adds a tensor like `x` before the activation.
    pub fn residual(mut self, residual: impl Into<Input<'a>>) -> Self {
        self.inputs[1] = Some(residual.into());
        self
    }

    /// Makes layer or RMS norm write `total = x + gate * branch`, and normalise that as it was
    /// stored. Both are tensors like `x`, and [`Norm::gate`] is optional.
    pub fn add(mut self, branch: impl Into<Input<'a>>, total: impl Into<Output<'a>>) -> Self {
        (self.inputs[2], self.total) = (Some(branch.into()), Some(total.into()));
        self
    }

    /// Normalises by a given mean and variance a channel, as batch and instance norm do in
    /// evaluation. The backward pass takes them as constants.
    pub fn given(self, mean: impl Into<Input<'a>>, variance: impl Into<Input<'a>>) -> Self {
        Self { source: Some(Source::Given([mean.into(), variance.into()])), ..self }
    }

    /// Normalises by moments from [`Norm::statistics`], perhaps merged with those of other shards.
    pub fn measured(self, moments: &'a [Moments]) -> Self {
        Self { source: Some(Source::Measured(moments)), ..self }
    }

    /// Normalises by a summary, as DataNorm must.
    pub fn summary(self, summary: &'a Summary<impl AsRef<[f64]>>) -> Self {
        Self { source: Some(Source::Summary(summary.borrowed())), ..self }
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
        let running = ([mean.into(), variance.into()], Update::Running(momentum, estimator));
        Self { running: Some(running), ..self }
    }

    /// Also counts the batch in `batches`, which a cumulative average then goes by.
    pub(crate) fn count(self, batches: &'a mut u64) -> Self {
        Self { counter: Some(batches), ..self }
    }

    /// Also overwrites `increment` with this batch's increment to DataNorm's summary.
    pub fn increment(self, increment: &'a mut Summary) -> Self {
        Self { increment: Some(increment), ..self }
    }

    /// Also keeps what [`Backward`](crate::Backward) needs.
    pub fn save(self, saved: &'a mut Saved) -> Self {
        Self { saved: Some(saved), ..self }
    }

    /// Whether it has any of what a layer supplies.
    pub(crate) fn has_state(&self) -> bool {
        let Self { source, running, increment, saved, .. } = self;
        source.is_some() || running.is_some() || increment.is_some() || saved.is_some()
    }
}

impl Norm<'_> {
    /// Runs the forward pass.
    #[inline]
    pub fn forward(&self, engine: &mut Engine, call: Forward<'_>) -> Result<()> {
        self.with_forward(call, |operands, saved| operands.forward(engine, saved))
    }

    /// Gives a back end's `pass` the operands of a forward pass, and the record to fill.
    #[inline]
    pub fn with_forward<'a, T>(
        &'a self,
        call: Forward<'a>,
        pass: impl FnOnce(&mut Operands<'a>, Option<&mut Saved>) -> Result<T>,
    ) -> Result<T> {
        use Operand::{BatchSize, Counter, Increment, RunningMean, RunningVar, Total, X, Y};
        self.with_operands(|operands| {
            operands.write(Y, call.y).read_from(X, &call.inputs);
            if let Some(total) = call.total {
                operands.write(Total, total);
            }
            if let Some(increment) = call.increment {
                operands.plan().require(Increment)?;
                operands.increment = Some(increment);
            }
            match call.source {
                None => {}
                Some(Source::Measured(moments)) => operands.measured = Some(moments),
                Some(Source::Given(given)) => {
                    ensure!(call.running.is_none(), "running_mean", "`given` or `track`", "both");
                    operands.read_from(RunningMean, &given.map(Some));
                }
                Some(Source::Summary(Summary { batch_size, batch_sum, batch_square_sum })) => {
                    let parts = [batch_size, batch_sum, batch_square_sum];
                    operands.read_from(BatchSize, &parts.map(|part| Some(part.into())));
                }
            }
            if let Some(([mean, variance], update)) = call.running {
                operands.write(RunningMean, mean).write(RunningVar, variance).update = update;
            }
            if let Some(counter) = call.counter {
                operands.write(Counter, Output::of_counter(counter));
            }
            pass(operands, call.saved)
        })
    }
}
