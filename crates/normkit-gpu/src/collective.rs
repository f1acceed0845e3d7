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

    /// Fills `gathered` with every rank's `part`, in rank order.
    fn all_gather(&mut self, part: &Tensor, gathered: &mut Tensor) -> Result<()>;

    /// Replaces `values` by their sums over the ranks.
    fn all_sum(&mut self, values: &mut Tensor) -> Result<()>;
}
