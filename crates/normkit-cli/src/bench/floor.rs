//! The fewest tensors that a case must move through memory.

use normkit::{Layout, Result};
use normkit_testkit::{Case, Operation};

/// A pass reads each input and writes each output once, if what it must read twice stays in a
/// cache of `cache_bytes` between the two readings.
pub fn tensors_moved(case: &Case, cache_bytes: u64) -> Result<u64> {
    let residual = u64::from(case.residual.is_some());
    let [add, gate] = [case.branch.is_some(), case.modulations[2].is_some()].map(u64::from);
    let (once, read_again, held) = if case.has_backward() {
        (5 + 2 * residual + 3 * add + 2 * gate, 3, 2)
    } else {
        (2 + residual + 2 * add, 1, 1)
    };
    let block_bytes = (block_elements(case)? * case.dtype.size()) as u64;
    let spills = case.uses_own_statistics() && held * block_bytes > cache_bytes;
    Ok(once + if spills { read_again } else { 0 })
}

/// The elements of one group or, where channels interleave, of all groups in the longest sample.
fn block_elements(case: &Case) -> Result<usize> {
    if let Some(offsets) = &case.offsets {
        let longest = offsets.array_windows().map(|[start, end]| end - start).max();
        return Ok(longest.unwrap_or(0) * case.shape[1]);
    }
    let statistics = case.outline()?.statistic_count();
    let interleaved = match case.operation {
        Operation::Layer | Operation::Rms => 1,
        _ if case.layout == Layout::ChannelsFirst => 1,
        Operation::Group => case.groups,
        _ => case.shape[1],
    };
    Ok(case.elements() / (statistics / interleaved))
}
