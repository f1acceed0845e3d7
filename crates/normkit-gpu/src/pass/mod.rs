//! The passes: from a checked call to a few launches, the same for every back end.

mod backward;
mod call;
mod forward;
mod gradients;
mod sweep;
mod window;

use normkit::{Error, Result, Saved};

pub(crate) use backward::backward;
pub(crate) use forward::{absorb, forward, repeat, statistics};

use crate::Gpu;
use crate::kernel::{Source, Variant};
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
    /// The statistics, and then the signs.
    block: Option<Block>,
    statistics: usize,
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
}

/// The memory that a pass on a GPU left in `saved`, and the number of statistics at its start,
/// laid out as [`Gpu::statistics`] says.
pub fn saved_statistics(saved: &Saved) -> Option<(&Block, usize)> {
    let record = saved.kept::<Record>()?;
    record.block.as_ref().map(|block| (block, record.statistics))
}

/// The bytes in `count` values of this size, up to where the next part of their block starts.
fn part_bytes(count: usize, size: usize) -> usize {
    count.saturating_mul(size).min(isize::MAX as usize / 4).next_multiple_of(ALIGNMENT)
}

/// The same for a table of four numbers an entry.
fn table_bytes(entries: usize, v: &Variant) -> usize {
    part_bytes(entries, 4 * v.real().size())
}
