//! The passes: from a checked call to a few launches, the same for every back end.

mod backward;
mod call;
mod forward;
mod gradients;
mod sweep;
mod window;

use std::ops::Range;

use normkit::backend::Stored;
use normkit::{Error, Result, Saved};

pub(crate) use backward::backward;
pub(crate) use forward::{absorb, forward, repeat, statistics};

use self::call::Call;
use crate::Gpu;
use crate::kernel::{Form, Role, Source, Variant};
use crate::launch::Block;

/// Parts of one block start at multiples of this.
const ALIGNMENT: usize = 256;

/// What a forward pass leaves on the device for later passes.
#[derive(Debug)]
struct Record {
    device: usize,
    source: Source,
    /// Whether the statistics are those of several ranks.
    shared: bool,
    /// The statistics, the bias and the signs.
    block: Option<Block>,
    statistics: usize,
    /// Where the bias starts and its bytes. PyTorch lets a bias change before the backward pass.
    bias: [usize; 2],
    /// The values that each byte of signs stands for, if there are signs.
    sign_width: Option<usize>,
}

impl Record {
    fn of<'a>(saved: &'a Saved, gpu: &Gpu) -> Result<&'a Self> {
        let record = saved.kept::<Self>().filter(|at| at.device == gpu.launcher.identity());
        record.ok_or_else(|| {
            Error::invalid("saved", "the record of a pass on this device", "another's")
        })
    }

    /// Makes a prepared call read the bias as the forward pass did.
    fn restore_bias<'a>(&'a self, call: &mut Call<'a>, v: &Variant) {
        if self.bias[1] > 0 {
            call.bind_as_bias(Role::Bias, v, self.block.as_ref(), self.bias);
        }
    }
}

impl<'a> Call<'a> {
    /// Binds part of a record, to be reached as the bias is.
    fn bind_as_bias(
        &mut self,
        role: Role,
        v: &Variant,
        block: Option<&'a Block>,
        part: [usize; 2],
    ) {
        let form =
            if self.has_as(Role::Bias, Form::Vectors) { Form::Vectors } else { Form::Values };
        self.bind_part(role, Stored::Float(v.real()), block, part);
        self.reach_as(role, form);
    }
}

/// The memory that a pass on a GPU left in `saved`, and the number of statistics at its start,
/// laid out as [`Gpu::statistics`] says.
pub fn saved_statistics(saved: &Saved) -> Option<(&Block, usize)> {
    let record = saved.kept::<Record>()?;
    record.block.as_ref().map(|block| (block, record.statistics))
}

/// The bytes of that memory that hold the bias as the pass read it, in the statistics' type. Later
/// passes read that copy. A pass with no bias or no values keeps none.
pub fn saved_bias(saved: &Saved) -> Option<Range<usize>> {
    let [start, len] = saved.kept::<Record>()?.bias;
    (len > 0).then_some(start..start + len)
}

/// The bytes in `count` values of this size, up to where the next part of their block starts.
fn part_bytes(count: usize, size: usize) -> usize {
    count.saturating_mul(size).min(isize::MAX as usize / 4).next_multiple_of(ALIGNMENT)
}

/// The same for a table of four numbers an entry.
fn table_bytes(entries: usize, v: &Variant) -> usize {
    part_bytes(entries, 4 * v.real().size())
}
