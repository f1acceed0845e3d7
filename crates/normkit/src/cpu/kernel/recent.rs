//! The sums of each column's last few rows, which are kept in the arithmetic type.

use std::ops::Range;
use std::slice;

use super::job::{Job, Memory, SUMS, Sums};
use crate::cpu::simd::{Isa, Pack, Real, load, store, vectorized};

/// Adds a whole vector: terms past the end of a row are 0, and the next row's load would stall on a part.
///
/// # Safety
///
/// `table` is one of a sound job's recent sums, and a vector of its tile starts at `column`.
#[inline(always)]
pub unsafe fn add_to_recent<S: Isa, F: Real>(
    isa: S,
    table: &Memory<F>,
    column: usize,
    terms: Pack<S, F, 1>,
) {
    let sums = table.at(column, Pack::<S, F, 1>::LANES);
    // SAFETY: the table ends on a whole vector, and this thread owns it.
    unsafe { store::<S, F>(sums, load::<S, F>(isa, sums) + terms.0[0]) }
}

/// Moves the recent column sums into a layer's `f64` ones.
///
/// # Safety
///
/// The job is sound, and has column sums.
#[inline(always)]
pub unsafe fn flush_columns<S: Isa, F: Real>(isa: S, job: &Job<F>, layer: usize) {
    let Sums { third, recent, columns, .. } = job.sums;
    let entries = layer * job.layer_entries..layer * job.layer_entries + job.width;
    // SAFETY: the caller's promise.
    unsafe { move_sums(isa, recent, columns, SUMS - usize::from(!third), entries) };
}

/// Compiled once, instead of in every loop. It gets copies: any index into the job itself would keep
/// that in memory, to be read again for each pack.
///
/// # Safety
///
/// The first `used` tables of each kind have those entries, the recent ones from 0, and this thread
/// owns them.
#[inline(never)]
unsafe fn move_sums<S: Isa, F: Real>(
    isa: S,
    recent: [Memory<F>; SUMS],
    totals: [Memory<f64>; SUMS],
    used: usize,
    entries: Range<usize>,
) {
    let len = entries.len();
    vectorized!(isa, {
        for (recent, totals) in recent.iter().zip(&totals).take(used) {
            // SAFETY: the caller's promise.
            let (recent, totals) = unsafe {
                (
                    slice::from_raw_parts_mut(recent.at::<F>(0, len), len),
                    slice::from_raw_parts_mut(totals.at::<f64>(entries.start, len), len),
                )
            };
            for (total, recent) in totals.iter_mut().zip(recent) {
                *total += std::mem::take(recent).to_f64();
            }
        }
    });
}
