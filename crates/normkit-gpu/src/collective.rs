//! How the ranks of a synchronised BatchNorm reach each other.

use normkit::Result;

use crate::Tensor;

/// Communication among ranks that each have a GPU, which the caller supplies: NCCL, for example.
///
/// It is [`normkit::Collective`] for values that stay on the device. Each operation must run after
/// the work that the [`Gpu`](crate::Gpu) has queued, and before what it queues next.
pub trait Collective {
    /// How many ranks take part, this one included.
    fn ranks(&self) -> usize;

    /// Two numbers of the caller's own, which end this rank's part of the gather.
    fn notes(&self) -> [f64; 2] {
        [0.0; 2]
    }

    /// Fills `gathered` with every rank's `part`, in rank order.
    ///
    /// On CUDA a part is in `f64`. It has each channel's count, mean as a high and a low part, and
    /// centred square sum, and then the [notes](Self::notes). Through wgpu it is in `f32`, and has
    /// variances instead of square sums.
    fn all_gather(&mut self, part: &Tensor, gathered: &mut Tensor) -> Result<()>;

    /// Replaces `values` by their sums over the ranks. They have the type of a part.
    fn all_sum(&mut self, values: &mut Tensor) -> Result<()>;
}
