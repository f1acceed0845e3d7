//! BatchNorm over a batch that several ranks share.

use super::{Backward, Forward, Norm};
use crate::call::{Collective, Operand};
use crate::cpu::{Engine, Flow};
use crate::problem::{Result, ensure};

/// Synchronised BatchNorm. Each rank has a norm over its own shard, which may be empty.
///
/// | Pass | On each rank | Among the ranks | On each rank |
/// |---|---|---|---|
/// | [`forward_across`](Self::forward_across) | [`statistics`](Self::statistics) | [`Moments::merge_across`](crate::Moments::merge_across) | [`Forward::measured`] |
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
        self.with_forward(call, |operands, saved| {
            operands.forward_across(engine, saved, collective)
        })
    }

    /// Runs the backward pass of [`forward_across`](Self::forward_across), with one sum among the
    /// ranks. Every rank must call it, whichever gradients it wants, since the others need its sums.
    ///
    /// The parameters' gradients are this rank's share, for the caller to add up like those of any
    /// layer. They are written even if the collective then fails.
    pub fn backward_across(
        &self,
        engine: &mut Engine,
        call: Backward<'_>,
        collective: &mut dyn Collective,
    ) -> Result<()> {
        self.with_backward(call, |operands, saved| {
            operands.backward_across(engine, saved, collective)
        })
    }

    /// Writes what the other ranks need of this shard: each channel's sum of the gradient of `xh`,
    /// and then each channel's sum of that gradient times `xh`. `call` may ask for any gradient but
    /// the input's.
    pub fn gradient_sums(
        &self,
        engine: &mut Engine,
        call: Backward<'_>,
        sums: &mut [f64],
    ) -> Result<()> {
        self.with_backward(call, |operands, saved| {
            let checked = operands.check_shared(saved, sums)?;
            ensure!(
                checked.get(Operand::Dx).is_none(),
                "dx",
                "none before the sums are added up",
                "one"
            );
            checked.share(engine, saved, checked.gradients(), Flow::Reported(sums))
        })
    }

    /// Runs the backward pass given the total of all ranks' [`gradient_sums`](Self::gradient_sums).
    pub fn backward_from_sums(
        &self,
        engine: &mut Engine,
        call: Backward<'_>,
        sums: &[f64],
    ) -> Result<()> {
        self.with_backward(call, |operands, saved| {
            let checked = operands.check_shared(saved, sums)?;
            checked.share(engine, saved, checked.gradients(), Flow::Given(sums))
        })
    }
}
