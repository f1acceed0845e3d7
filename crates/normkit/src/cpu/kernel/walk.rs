//! The order in which a kernel visits a tile.
//!
//! Each walk has a fast step of whole packs, and a step of one vector, whole or not, for the edges.
//! Where it can, it reads four far parts of the tile by turns: a processor fetches only so far
//! ahead in each stream, and four streams came in 1.7 times as fast as one (Zen 3).

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use super::job::{Job, SUMS, Walk};
use super::place::{Place, Point, Values};
use super::{Kernel, RowSums};
use crate::cpu::simd::{CACHE_LINE, Isa, Pack, Real, Storage};
use crate::problem::Element;

/// The additions that a sum takes in its own type before it moves to `f64`.
const CHAIN: usize = 32;

pub const STREAMS: usize = 4;

/// How much of one stream is written before the next. Much less breaks up the streaming stores.
pub const TURN_BYTES: usize = 1024;

/// A row shorter than this is not worth dividing into streams.
const LONG_ROW_BYTES: usize = 8192;

/// Moves kernel `K` over a job in packs of `N` vectors.
pub struct Walker<'a, K, S, T: Storage, const N: usize, const SMOOTH: bool> {
    isa: S,
    job: &'a Job<T::Real>,
    walk: Walk,
    /// Whether the stores of the part in hand bypass the cache.
    stream: bool,
    kernel: PhantomData<K>,
}

impl<'a, K: Kernel, S: Isa, T: Storage, const N: usize, const SMOOTH: bool>
    Walker<'a, K, S, T, N, SMOOTH>
{
    const LANES: usize = Values::<S, T, N>::LANES;

    /// # Safety
    ///
    /// The job is sound for `K`, and `WALK` is its walk.
    #[inline(always)]
    pub unsafe fn run<const WALK: u8>(isa: S, job: &'a Job<T::Real>) {
        let walk = const { [Walk::Planes, Walk::Columns, Walk::Rows][WALK as usize] };
        let walker = Self { isa, job, walk, stream: false, kernel: PhantomData };
        if const { N == 1 } {
            walker.short_rows();
        } else if const { !K::REDUCES } {
            walker.write_rows();
        } else if const { WALK == Walk::Columns as u8 } {
            walker.sum_columns();
        } else {
            walker.sum_rows();
        }
    }

    #[inline(always)]
    fn zeros(&self) -> RowSums<S, T::Real> {
        [Pack::splat(self.isa, Default::default()); SUMS]
    }

    /// # Safety
    ///
    /// All of the pack lies inside the tile.
    #[inline(always)]
    unsafe fn pack(&self, point: Point, spacing: Point, sums: &mut RowSums<S, T::Real>) {
        // SAFETY: the caller's promise.
        let at = unsafe {
            Place::new(self.isa, self.job, self.walk, point, spacing, Self::LANES, self.stream)
        };
        at.prefetch_inputs(K::BACKWARD);
        K::step::<S, T, N, SMOOTH>(&at, sums);
    }

    /// Does some columns of a row, a vector at a time.
    ///
    /// # Safety
    ///
    /// They lie inside the tile.
    #[inline(always)]
    unsafe fn edge(
        &self,
        [layer, row]: [usize; 2],
        mut columns: Range<usize>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        while columns.start < columns.end {
            let (point, count) =
                ([layer, row, columns.start], Self::LANES.min(columns.end - columns.start));
            // SAFETY: the caller's promise.
            let at = unsafe {
                Place::new(self.isa, self.job, self.walk, point, [0; 3], count, self.stream)
            };
            K::step::<S, T, 1, SMOOTH>(&at, sums);
            columns.start += count;
        }
    }

    #[inline(always)]
    fn layers(&self) -> usize {
        if self.walk == Walk::Planes { self.job.layers } else { 1 }
    }

    /// For rows of a few vectors, where the other loops would spend most of their time starting.
    /// It neither streams nor interleaves.
    #[inline(always)]
    fn short_rows(&self) {
        let job = self.job;
        let whole = job.width / Self::LANES * Self::LANES;
        for layer in 0..self.layers() {
            for row in 0..job.rows {
                let (mut sums, mut column) = (self.zeros(), 0);
                // SAFETY: each step ends inside the row.
                unsafe {
                    while column < whole {
                        self.pack([layer, row, column], [0; 3], &mut sums);
                        column += Self::LANES;
                    }
                    if whole < job.width {
                        let rest = job.width % Self::LANES;
                        self.edge([layer, row], whole..whole + rest, &mut sums);
                    }
                }
                if K::REDUCES {
                    self.add_to_row(row, sums);
                    self.finish_row(row);
                }
            }
        }
    }

    #[inline(always)]
    fn add_to_row(&self, row: usize, sums: RowSums<S, T::Real>) {
        let totals = self.job.sums.rows;
        // SAFETY: a job that sums rows has an entry for each, which this thread owns.
        unsafe {
            *totals[0].add(row) += sums[0].total().to_f64();
            *totals[1].add(row) += sums[1].total().to_f64();
            if self.job.sums.third {
                *totals[2].add(row) += sums[2].total().to_f64();
            }
        }
    }

    #[inline(always)]
    fn finish_row(&self, row: usize) {
        let job = self.job;
        let sums_columns = K::BACKWARD && self.walk == Walk::Rows && !job.sums.columns[0].is_null();
        if sums_columns && ((row + 1).is_multiple_of(CHAIN) || row + 1 == job.rows) {
            // SAFETY: the job has column sums.
            unsafe { flush_columns(job) };
        }
    }

    /// Goes along rows, since memory takes long runs of stores far faster than short ones.
    #[inline(always)]
    fn write_rows(&self) {
        let (layers, Job { rows, width, interleave, .. }) = (self.layers(), *self.job);
        let turn = if interleave { TURN_BYTES / size_of::<T>() } else { width };
        // One stream's part of the tile, and the way to the next stream.
        let (part, next) = match (layers.div_ceil(STREAMS), rows.div_ceil(STREAMS)) {
            // Without streams, the innermost loop goes down the rows.
            _ if !interleave => ([layers, 1, width], [0, 1, 0]),
            (share, _) if layers >= STREAMS => ([share, rows, width], [share, 0, 0]),
            (_, share) if rows >= STREAMS => ([layers, share, width], [0, share, 0]),
            _ => {
                let share = width.div_ceil(STREAMS).next_multiple_of(turn);
                ([layers, rows, share], [0, 0, share])
            }
        };
        for layer in 0..part[0] {
            for row in 0..part[1] {
                let mut column = 0;
                while column < part[2] {
                    let mut point = [layer, row, column];
                    while point[0] < layers && point[1] < rows && point[2] < width {
                        self.write_turn(point, turn);
                        point = [point[0] + next[0], point[1] + next[1], point[2] + next[2]];
                    }
                    column += turn;
                }
            }
        }
    }

    /// Writes about `len` values from a point inside the tile. Turns end on lines of the output.
    #[inline(always)]
    fn write_turn(&self, [layer, row, column]: Point, len: usize) {
        let (job, mut unused) = (self.job, self.zeros());
        let start = job.output.base.addr()
            + (job.output.origin + job.output.distance([layer, row, 0])) * size_of::<T>();
        let gap = if job.stream { start.wrapping_neg() % CACHE_LINE / size_of::<T>() } else { 0 };
        let last = job.width.min(column + len + gap);
        let mut column = if column == 0 { 0 } else { column + gap };
        // A streamed row starts with the few values before its output is aligned.
        let (head, tail) = if job.stream_ends || !job.stream {
            (gap % Self::LANES, last)
        } else {
            let line = CACHE_LINE / size_of::<T>();
            (gap, gap + job.width.saturating_sub(gap) / line * line)
        };
        while column < last {
            let end = if column < head {
                head
            } else if column < tail {
                tail
            } else {
                last
            }
            .min(last);
            let stream = job.stream && (job.stream_ends || (head..tail).contains(&column));
            let part = Self { stream, ..*self };
            // SAFETY: each step ends by `end`, inside the row.
            unsafe {
                while column + N * Self::LANES <= end {
                    part.pack([layer, row, column], [0, 0, Self::LANES], &mut unused);
                    column += N * Self::LANES;
                }
                part.edge([layer, row], column..end, &mut unused);
            }
            column = end;
        }
    }

    #[inline(always)]
    fn sum_rows(&self) {
        let (job, share) = (self.job, self.layers() / N);
        // Packs reach across `N` layers while there are enough, and then along the rows of the rest.
        for layer in (0..share).chain(share * N..self.layers()) {
            for row in 0..job.rows {
                self.sum_row([layer, row], if layer < share { share } else { 0 });
                self.finish_row(row);
            }
        }
    }

    /// Sums a row of one layer or, unless `layer_step` is 0, of `N` layers.
    #[inline(always)]
    fn sum_row(&self, [layer, row]: [usize; 2], layer_step: usize) {
        let (job, lanes) = (self.job, Self::LANES);
        let packs = job.width / if layer_step > 0 { lanes } else { N * lanes };
        let (spacing, advance, packed, layers) = if layer_step > 0 {
            ([layer_step, 0, 0], lanes, packs * lanes, N)
        } else if self.walk == Walk::Planes && job.width * size_of::<T>() >= LONG_ROW_BYTES {
            ([0, 0, packs * lanes], lanes, packs * lanes * N, 1)
        } else {
            ([0, 0, lanes], N * lanes, packs * lanes * N, 1)
        };
        let (mut column, last) = (0, packs * advance);
        loop {
            let (mut sums, end) = (self.zeros(), last.min(column + CHAIN * advance));
            // SAFETY: the layers exist, and `packs` whole packs fit in their rows.
            unsafe {
                while column < end {
                    self.pack([layer, row, column], spacing, &mut sums);
                    column += advance;
                }
                for part in 0..if column == last && packed < job.width { layers } else { 0 } {
                    self.edge([layer + part * layer_step, row], packed..job.width, &mut sums);
                }
            }
            self.add_to_row(row, sums);
            if column == last {
                return;
            }
        }
    }

    /// Packs reach across `N` rows, which then share each load of a coefficient or a sum.
    #[inline(always)]
    fn sum_columns(&self) {
        let (job, share, mut unused) = (self.job, self.job.rows / N, self.zeros());
        let whole = job.width / Self::LANES * Self::LANES;
        // The last columns of a row are summed one row at a time, so their chains grow faster.
        let chain = if whole == job.width { CHAIN } else { CHAIN / 2 };
        for row in (0..share).chain(share * N..job.rows) {
            let (packed, rows) = if row < share { (whole, N) } else { (0, 1) };
            // SAFETY: the rows exist, each step ends inside them, and the job has column sums.
            unsafe {
                let mut column = 0;
                while column < packed {
                    self.pack([0, row, column], [0, share, 0], &mut unused);
                    column += Self::LANES;
                }
                for part in 0..if packed < job.width { rows } else { 0 } {
                    self.edge([0, row + part * share], packed..job.width, &mut unused);
                }
                if (row + 1) & (chain - 1) == 0 && row + 1 < share {
                    flush_columns(job);
                }
            }
        }
        // SAFETY: the job has column sums.
        unsafe { flush_columns(job) };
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
