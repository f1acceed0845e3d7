//! A device and the queue of work on it.

use std::cell::RefCell;
use std::sync::Arc;

use normkit::backend::{Stored, check_decay};
use normkit::{
    Backward, DType, Error, Forward, Input, Norm, Operand, Operands, Output, Result, Saved,
};

use crate::launch::{Block, Launcher, Limits};
use crate::{Collective, Extras, pass};

/// Blocks kept for later calls, beyond those that records hold.
const SPARE_BLOCKS: usize = 16;

/// A GPU. Its calls run in the order that they were made, and return before they have run.
///
/// A bad call returns an error and changes nothing. On one device, a call gives the same bits on
/// every run. The first call of each kind compiles its kernels.
pub struct Gpu<'a> {
    pub(crate) launcher: Box<dyn Launcher + Send + 'a>,
    pub(crate) limits: Limits,
    /// Each with its size. One that nothing else holds is free, since calls run in order.
    blocks: RefCell<Vec<(Block, usize)>>,
}

impl<'a> Gpu<'a> {
    pub(crate) fn new(launcher: impl Launcher + Send + 'a) -> Self {
        Self { limits: launcher.limits(), launcher: Box::new(launcher), blocks: RefCell::default() }
    }

    /// The device's name.
    pub fn name(&self) -> String {
        self.launcher.name()
    }

    /// Queues a forward pass.
    pub fn forward<'b>(
        &self,
        norm: &'b Norm<'b>,
        call: Forward<'b>,
        extras: Extras<'b>,
    ) -> Result<()> {
        norm.with_forward(call, |operands, saved| {
            extras.add_all(operands)?;
            self.run_forward(operands, saved, None)
        })
    }

    /// Queues a backward pass, with the norm, mask and offsets of its forward pass.
    pub fn backward<'b>(
        &self,
        norm: &'b Norm<'b>,
        call: Backward<'b>,
        extras: Extras<'b>,
    ) -> Result<()> {
        norm.with_backward(call, |operands, saved| {
            extras.add_ragged(operands)?;
            self.run_backward(operands, saved, None)
        })
    }

    /// Queues BatchNorm's forward pass on the statistics of all ranks, with one gather. A rank may
    /// have no values, and every rank gets the same bits in its running statistics.
    pub fn forward_across<'b>(
        &self,
        norm: &'b Norm<'b>,
        call: Forward<'b>,
        extras: Extras<'b>,
        collective: &mut dyn Collective,
    ) -> Result<()> {
        norm.with_forward(call, |operands, saved| {
            extras.add_all(operands)?;
            self.run_forward(operands, saved, Some(collective))
        })
    }

    /// Queues the backward pass of [`forward_across`](Self::forward_across), with one sum among the
    /// ranks. All must call it, whichever gradients they want. The parameters' are this rank's share.
    pub fn backward_across<'b>(
        &self,
        norm: &'b Norm<'b>,
        call: Backward<'b>,
        extras: Extras<'b>,
        collective: &mut dyn Collective,
    ) -> Result<()> {
        norm.with_backward(call, |operands, saved| {
            extras.add_ragged(operands)?;
            self.run_backward(operands, saved, Some(collective))
        })
    }

    /// Only measures `x`. For each statistic, `moments` receives the count, the mean as a high and a
    /// low part, and the biased variance: in `f64` for `f64` data, else in `f32`. They may be merged
    /// with those of other shards, and then passed as [`Extras::measured`]. The backward pass of
    /// such a call gives every gradient but the input's, which needs the other shards' sums.
    pub fn statistics<'b>(
        &self,
        norm: &'b Norm<'b>,
        x: impl Into<Input<'b>>,
        moments: impl Into<Output<'b>>,
        extras: Extras<'b>,
    ) -> Result<()> {
        norm.with_operands(|operands| {
            extras.add_ragged(operands.read(Operand::X, x).write(Operand::Moments, moments))?;
            pass::statistics(self, &operands.check_statistics(true)?)
        })
    }

    /// DataNorm's `summary = decay * summary + increment`, but for the columns that it would spoil.
    pub fn absorb<'b>(
        &self,
        summary: [Output<'b>; 3],
        increment: impl Into<Input<'b>>,
        decay: f64,
    ) -> Result<()> {
        let (summary, increment) = (summary.each_ref().map(Output::as_input), increment.into());
        let (columns, stored) = (summary[0].len(), Stored::Float(DType::F64));
        let parts = Operand::SUMMARY.into_iter().zip(summary).map(|part| (part, columns));
        for ((operand, values), len) in
            parts.chain([((Operand::Increment, increment), 3 * columns)])
        {
            if values.stored() != stored {
                return Err(Error::invalid(operand.name(), operand.types(), values.stored()));
            }
            values.check_vector(operand.name(), len)?;
        }
        pass::absorb(self, summary, increment, check_decay(decay)?)
    }

    /// Queues a forward pass on named operands, and with a collective, across its ranks.
    pub fn run_forward(
        &self,
        operands: &mut Operands,
        saved: Option<&mut Saved>,
        collective: Option<&mut dyn Collective>,
    ) -> Result<()> {
        pass::forward(self, &operands.check_forward(true)?, saved, collective)
    }

    /// Queues the backward pass of [`run_forward`](Self::run_forward).
    pub fn run_backward(
        &self,
        operands: &mut Operands,
        saved: &Saved,
        collective: Option<&mut dyn Collective>,
    ) -> Result<()> {
        pass::backward(self, &operands.check_backward(saved, true)?, saved, collective)
    }

    /// Queues a pass that writes the output of the one that filled `saved` again.
    pub fn run_repeat(&self, operands: &mut Operands, saved: &Saved) -> Result<()> {
        pass::repeat(self, &operands.check_repeat(saved, true)?, saved)
    }

    /// Waits until all that was queued has run.
    pub fn synchronize(&self) -> Result<()> {
        self.launcher.synchronize()
    }

    /// Memory for a call's scratch or record, unless it needs none.
    pub(crate) fn workspace(&self, bytes: usize) -> Result<Option<Block>> {
        if bytes == 0 {
            return Ok(None);
        }
        if let Some(block) = self.launcher.borrow(bytes) {
            return block.map(Some);
        }
        let mut blocks = self.blocks.borrow_mut();
        let is_free = |block: &Block| Arc::strong_count(&block.owner) == 1;
        let fits = |size: usize| (bytes..=bytes.saturating_mul(2)).contains(&size);
        if let Some((block, _)) = blocks.iter().find(|(block, size)| is_free(block) && fits(*size))
        {
            return Ok(Some(block.clone()));
        }
        if blocks.iter().filter(|(block, _)| is_free(block)).count() >= SPARE_BLOCKS {
            blocks.retain(|(block, _)| !is_free(block));
        }
        let block = self.launcher.allocate(bytes)?;
        blocks.push((block.clone(), bytes));
        Ok(Some(block))
    }
}
