//! The operands that the CPU's builders take as slices.

use normkit::backend::ensure;
use normkit::{Input, Operand, Operands, Output, Result, Update};

/// The arguments that the CPU interface takes as slices, for a call whose memory is on a device.
/// A backward pass reads only the mask and the offsets.
#[derive(Debug, Default)]
pub struct Extras<'a> {
    /// Booleans and their shape, as for [`Norm::mask`](normkit::Norm::mask).
    pub mask: Option<(Input<'a>, &'a [usize])>,
    /// Integers, as for [`Norm::offsets`](normkit::Norm::offsets). Their values cannot be checked:
    /// bad ones give meaningless results, but no access out of bounds.
    pub offsets: Option<Input<'a>>,
    /// DataNorm's summary.
    pub summary: Option<DeviceSummary<'a>>,
    /// Receives DataNorm's increment: three rows of `f64`, in the summary's order.
    pub increment: Option<Output<'a>>,
    /// Moments to normalise by, from [`Gpu::statistics`](crate::Gpu::statistics).
    pub measured: Option<Input<'a>>,
    /// One `i64` that counts the batches that running statistics have seen, but for empty ones.
    /// Cumulative momentum reads it instead of its own `batches_seen`.
    pub counter: Option<Input<'a>>,
}

/// DataNorm's `batch_size`, `batch_sum` and `batch_square_sum`, in `f64`.
#[derive(Debug)]
pub enum DeviceSummary<'a> {
    /// A summary that the pass only reads.
    Fixed([Input<'a>; 3]),
    /// One that then absorbs the batch, with this decay.
    Absorbing([Output<'a>; 3], f64),
}

impl<'a> Extras<'a> {
    pub(crate) fn add_ragged(&self, operands: &mut Operands<'a>) -> Result<()> {
        if let Some((values, shape)) = self.mask {
            operands.read_broadcast(Operand::Mask, values, shape)?;
        }
        if let Some(offsets) = self.offsets {
            operands.read(Operand::Offsets, offsets);
        }
        Ok(())
    }

    pub(crate) fn add_all(self, operands: &mut Operands<'a>) -> Result<()> {
        self.add_ragged(operands)?;
        match self.summary {
            None => {}
            Some(DeviceSummary::Fixed(parts)) => {
                Operand::SUMMARY
                    .into_iter()
                    .zip(parts)
                    .fold(&mut *operands, |all, (at, part)| all.read(at, part));
            }
            Some(DeviceSummary::Absorbing(parts, decay)) => {
                Operand::SUMMARY
                    .into_iter()
                    .zip(parts)
                    .fold(&mut *operands, |all, (at, part)| all.write(at, part));
                operands.update = Update::Summary(decay);
            }
        }
        if let Some(increment) = self.increment {
            operands.write(Operand::Increment, increment);
        }
        if let Some(moments) = self.measured {
            operands.read(Operand::Moments, moments);
        }
        if let Some(counter) =
            self.counter.filter(|_| matches!(operands.update, Update::Running(..)))
        {
            ensure!(counter.owner().is_some(), "counter", "a GPU's memory", "the CPU's");
            // SAFETY: only the device touches it, in the order of its calls, and the check refuses
            // any type but that of a counter.
            operands.write(Operand::Counter, unsafe { Output::from_input(counter) });
        }
        Ok(())
    }
}
