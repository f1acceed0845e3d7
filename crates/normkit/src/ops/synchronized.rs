//! BatchNorm over a batch that several ranks share.

use super::saved::Origin;
use super::{Backward, Collective, Family, Forward, Norm};
use crate::cpu::{Engine, Flow, Gradients, Normalizer};
use crate::math::Moments;
use crate::problem::{Result, ensure};

/// Synchronised BatchNorm. Each rank has a norm over its own shard, which may be empty.
///
/// | Pass | On each rank | Among the ranks | On each rank |
/// |---|---|---|---|
/// | [`forward_across`](Self::forward_across) | [`statistics`](Self::statistics) | [`Moments::merge_across`] | [`Forward::measured`] |
/// | [`backward_across`](Self::backward_across) | [`gradient_sums`](Self::gradient_sums) | [`Collective::all_sum`] | [`backward_from_sums`](Self::backward_from_sums) |
impl Norm<'_> {
    /// Runs the forward pass on the statistics of all ranks, with one gather, and returns how many
    /// values a channel they had. If the collective fails, nothing has changed.
    ///
    /// ```
    /// use normkit::{Collective, Engine, Forward, Norm, Result};
    ///
    /// /// Two ranks that hold the same data.
    /// struct Twins;
    ///
    /// impl Collective for Twins {
    ///     fn ranks(&self) -> usize {
    ///         2
    ///     }
    ///
    ///     fn all_gather(&mut self, part: &[f64], gathered: &mut [f64]) -> Result<()> {
    ///         gathered.copy_from_slice(&part.repeat(2));
    ///         Ok(())
    ///     }
    /// }
    ///
    /// let (norm, mut y) = (Norm::sparse(2, 1)?.eps(0.0), [0.0f32; 2]);
    /// let call = Forward::new(&[1.0f32, 3.0], &mut y);
    /// assert_eq!(norm.forward_across(&mut Engine::new(), call, &mut Twins)?, 4);
    /// assert_eq!(y, [-1.0, 1.0]);
    /// # Ok::<(), normkit::Error>(())
    /// ```
    pub fn forward_across(
        &self,
        engine: &mut Engine,
        call: Forward<'_>,
        collective: &mut dyn Collective,
    ) -> Result<u64> {
        self.require("collective", &[Family::Batch])?;
        let origin = self.check_forward(&call)?;
        ensure!(origin == Origin::Input, "collective", "statistics to measure", "given ones");
        let mut moments = vec![Moments::default(); self.statistic_count()];
        self.statistics(engine, call.x.unwrap_or(call.y.as_input()), &mut moments)?;
        Moments::merge_across(&mut moments, collective)?;
        self.forward(engine, call.measured(&moments))?;
        Ok(moments.first().map_or(0, |channel| channel.count() as u64))
    }

    /// Runs the backward pass of [`forward_across`](Self::forward_across), with one sum among the
    /// ranks. Every rank must call it, whichever gradients it wants, since the others need its sums.
    ///
    /// The parameters' gradients are this rank's share, for the caller to add up like those of any
    /// layer. They are written even if the collective then fails.
    pub fn backward_across(
        &self,
        engine: &mut Engine,
        mut call: Backward<'_>,
        collective: &mut dyn Collective,
    ) -> Result<()> {
        let mut sums = vec![0.0; 2 * self.parameter_count()];
        self.check_shared(&mut call, &sums)?;
        let Backward { tensors, mut gradients, saved } = call;
        let (dx, dresidual) = (gradients.dx.take(), gradients.dresidual.take());
        let first = Backward { tensors, gradients, saved };
        self.run_shared(engine, first, Flow::Reported(&mut sums))?;
        collective.all_sum(&mut sums)?;
        let gradients = Gradients { dx, dresidual, ..Gradients::default() };
        self.run_shared(engine, Backward { tensors, gradients, saved }, Flow::Given(&sums))
    }

    /// Writes what the other ranks need of this shard: each channel's sum of the gradient of `xh`,
    /// and then each channel's sum of that gradient times `xh`. `call` may ask for any gradient but
    /// the input's.
    pub fn gradient_sums(
        &self,
        engine: &mut Engine,
        mut call: Backward<'_>,
        sums: &mut [f64],
    ) -> Result<()> {
        self.check_shared(&mut call, sums)?;
        ensure!(call.gradients.dx.is_none(), "dx", "none before the sums are added up", "one");
        self.run_shared(engine, call, Flow::Reported(sums))
    }

    /// Runs the backward pass given the total of all ranks' [`gradient_sums`](Self::gradient_sums).
    pub fn backward_from_sums(
        &self,
        engine: &mut Engine,
        mut call: Backward<'_>,
        sums: &[f64],
    ) -> Result<()> {
        self.check_shared(&mut call, sums)?;
        self.run_shared(engine, call, Flow::Given(sums))
    }

    fn check_shared(&self, call: &mut Backward<'_>, sums: &[f64]) -> Result<()> {
        self.require("sums", &[Family::Batch])?;
        let origin = self.check_record(&mut call.tensors, call.saved)?;
        ensure!(origin == Origin::Measured, "saved", "a pass on merged moments", "another kind");
        self.check_moments(call.saved.moments())?;
        let (expected, found) = (2 * self.parameter_count(), sums.len());
        ensure!(found == expected, "sums", "{expected} values", "{found}");
        self.problem.check()?;
        self.check_backward(&call.tensors, &call.gradients)
    }

    fn run_shared(&self, engine: &mut Engine, call: Backward<'_>, flow: Flow<'_>) -> Result<()> {
        let normalizer = Normalizer::Moments(call.saved.moments());
        engine.backward(&self.problem, call.tensors, call.gradients, normalizer, flow)
    }
}
