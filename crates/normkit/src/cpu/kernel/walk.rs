//! The order in which a kernel visits a tile.
//!
//! Each walk has a fast step of whole packs, and a step of one vector, whole or not, for the edges.

use std::slice;

use super::job::{Job, SUMS, Walk};
use super::place::{Place, Values};
use super::{Kernel, RowSums};
use crate::cpu::simd::{Isa, Pack, Real, STREAM_ALIGNMENT, Storage};
use crate::problem::Element;

/// The additions that a sum takes in its own type before it moves to `f64`.
const CHAIN: usize = 32;

/// # Safety
///
/// The job is sound for `K`, and `WALK` is its walk.
#[inline(always)]
pub unsafe fn walk<
    K: Kernel,
    S: Isa,
    T: Storage,
    const WALK: u8,
    const N: usize,
    const SMOOTH: bool,
>(
    isa: S,
    job: &Job<T::Real>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        // Stores go along rows, since memory takes one stream of them far faster than several.
        if const { K::REDUCES && WALK == Walk::Columns as u8 } {
            down_columns::<K, S, T, N, SMOOTH>(isa, job);
        } else {
            let walk = const { [Walk::Planes, Walk::Columns, Walk::Rows][WALK as usize] };
            along_rows::<K, S, T, N, SMOOTH>(isa, job, walk);
        }
    }
}

#[inline(always)]
fn zeros<S: Isa, F: Real>(isa: S) -> RowSums<S, F> {
    [Pack::splat(isa, F::default()); SUMS]
}

#[inline(always)]
unsafe fn along_rows<K: Kernel, S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
    isa: S,
    job: &Job<T::Real>,
    walk: Walk,
) {
    let lanes = Values::<S, T, N>::LANES;
    let sums_columns = K::REDUCES && walk == Walk::Rows && !job.sums.columns[0].is_null();
    for layer in 0..if walk == Walk::Planes { job.layers } else { 1 } {
        for row in 0..job.rows {
            // The first stretch of a streamed row ends where the output is aligned.
            let head = if K::REDUCES { 0 } else { unaligned_head::<T>(job, layer, row) };
            let mut column = 0;
            while column < job.width {
                let stretch = if K::REDUCES { CHAIN * N * lanes } else { job.width };
                let end = job.width.min(if column < head { head } else { column + stretch });
                let mut sums = zeros(isa);
                while column + N * lanes <= end {
                    // SAFETY: the pack ends inside the row.
                    let at = unsafe { Place::new(isa, job, walk, [layer, row, column], lanes) };
                    K::step::<S, T, N, SMOOTH>(&at, &mut sums);
                    column += N * lanes;
                }
                while column < end {
                    let count = lanes.min(end - column);
                    // SAFETY: the lanes in use end inside the row.
                    let at = unsafe { Place::new(isa, job, walk, [layer, row, column], count) };
                    K::step::<S, T, 1, SMOOTH>(&at, &mut sums);
                    column += count;
                }
                if K::REDUCES {
                    // SAFETY: the tables have an entry for each row, and this thread owns them.
                    unsafe {
                        *job.sums.rows[0].add(row) += sums[0].total().to_f64();
                        *job.sums.rows[1].add(row) += sums[1].total().to_f64();
                        if job.sums.third {
                            *job.sums.rows[2].add(row) += sums[2].total().to_f64();
                        }
                    }
                }
            }
            if sums_columns && ((row + 1) % CHAIN == 0 || row + 1 == job.rows) {
                // SAFETY: the job has column sums.
                unsafe { flush_columns(job) };
            }
        }
    }
}

#[inline(always)]
fn unaligned_head<T: Storage>(job: &Job<T::Real>, layer: usize, row: usize) -> usize {
    if !job.stream {
        return 0;
    }
    let start = job.output.base.addr() + job.output.index(layer, row, 0) * size_of::<T>();
    start.wrapping_neg() % STREAM_ALIGNMENT / size_of::<T>()
}

#[inline(always)]
unsafe fn down_columns<K: Kernel, S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
    isa: S,
    job: &Job<T::Real>,
) {
    let (lanes, mut unused) = (Values::<S, T, N>::LANES, zeros(isa));
    let mut first = 0;
    while first < job.rows {
        let rows = N.min(job.rows - first);
        let mut packed = 0;
        while rows == N && packed + lanes <= job.width {
            // SAFETY: `N` rows follow, and the vector ends inside them.
            let at = unsafe { Place::stacked(isa, job, [first, packed], lanes) };
            K::step::<S, T, N, SMOOTH>(&at, &mut unused);
            packed += lanes;
        }
        while packed < job.width {
            let count = lanes.min(job.width - packed);
            for row in first..first + rows {
                // SAFETY: the lanes in use end inside the row.
                let at = unsafe { Place::stacked(isa, job, [row, packed], count) };
                K::step::<S, T, 1, SMOOTH>(&at, &mut unused);
            }
            packed += count;
        }
        first += rows;
        // The last columns of a row are summed one row at a time, so their chains are longer.
        let chain = if job.width % lanes == 0 { CHAIN * N } else { CHAIN * 2 };
        if first & (chain - 1) == 0 || first == job.rows {
            // SAFETY: a reducing job in this walk has column sums.
            unsafe { flush_columns(job) };
        }
    }
}

/// Moves the recent column sums into the `f64` ones.
#[inline(always)]
unsafe fn flush_columns<F: Real>(job: &Job<F>) {
    for which in 0..SUMS - usize::from(!job.sums.third) {
        // SAFETY: both tables have an entry for each column, and this thread owns them.
        let (recent, totals) = unsafe {
            (
                slice::from_raw_parts_mut(job.sums.recent[which], job.width),
                slice::from_raw_parts_mut(job.sums.columns[which], job.width),
            )
        };
        for (total, recent) in totals.iter_mut().zip(recent) {
            *total += std::mem::take(recent).to_f64();
        }
    }
}
