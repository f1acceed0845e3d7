//! The order in which a kernel visits a tile.
//!
//! Each walk has a fast step of whole packs, and a step of one vector, whole or not, for the edges.
//! Where it can, it reads four far parts of the tile by turns: a processor fetches only so far
//! ahead in each stream, and four streams came in 1.7 times as fast as one (Zen 3).

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use super::job::{Job, Walk};
use super::place::{Place, Point, Values};
use super::recent::{add_to_recent, flush_columns};
use super::row::Row;
use super::turns::Turns;
use super::variant::{self, SMOOTH, Variant, option};
use super::{Kernel, RowSums};
use crate::cpu::simd::{CACHE_LINE, Isa, Pack, Real, Storage, align_frame, opaque};
use crate::problem::Element;

/// The additions that a sum takes in its own type before it moves to `f64`.
const CHAIN: usize = 32;

/// A row shorter than this is not worth dividing into streams.
const LONG_ROW_BYTES: usize = 8192;

/// A job that its kernel may run.
#[derive(Clone, Copy)]
pub struct SoundJob<'a, F>(&'a Job<F>);

impl<'a, F: Real> SoundJob<'a, F> {
    /// # Safety
    ///
    /// It goes to one kernel, with its tensors' type. Every buffer in `job` that the kernel uses
    /// covers the tile as [`Job`] describes, and no other thread touches what the kernel writes.
    pub unsafe fn new(job: &'a Job<F>) -> Self {
        Self(job)
    }

    /// Moves kernel `K` over the tile in packs of `N` vectors.
    #[inline(always)]
    pub(super) fn walk<K: Kernel, V: Variant, S: Isa, T: Storage<Real = F>, const N: usize>(
        self,
        isa: S,
    ) {
        debug_assert!(
            V::WALK == K::WALKS[self.walk as usize]
                && (N > 1 || !self.stream || self.stream_is_aligned)
        );
        debug_assert!(V::GENERAL || V::KIND == variant::fastest::<K, F>(self.0));
        // The other loops spill no vectors, and can use the register that this takes.
        if const { V::SMOOTH || V::GENERAL || Pack::<S, F, 1>::LANES < 16 } {
            align_frame();
        }
        // The optimiser can see that no store changes a copy.
        let job = &{ *self.0 };
        let walker = Walker::<K, V, S, T, N> { isa, job, stream: false, kernel: PhantomData };
        if const { N == 1 } {
            Walker { stream: !K::REDUCES && job.stream, ..walker }.short_rows();
        } else if const { !K::REDUCES } {
            walker.write_rows();
        } else if const { matches!(V::WALK, Walk::Columns) } {
            for layer in 0..job.layers {
                walker.sum_columns(layer);
            }
        } else {
            walker.sum_rows();
        }
    }
}

impl<F> Deref for SoundJob<'_, F> {
    type Target = Job<F>;

    fn deref(&self) -> &Job<F> {
        self.0
    }
}

struct Walker<'a, K, V, S, T: Storage, const N: usize> {
    isa: S,
    job: &'a Job<T::Real>,
    /// Whether the stores of the part in hand bypass the cache.
    stream: bool,
    kernel: PhantomData<(K, V)>,
}

impl<K: Kernel, V: Variant, S: Isa, T: Storage, const N: usize> Walker<'_, K, V, S, T, N> {
    const LANES: usize = Values::<S, T, N>::LANES;
    const PREFETCHES: bool = S::PREFETCHES || !K::REDUCES;

    #[inline(always)]
    fn zeros(&self) -> RowSums<S, T::Real> {
        // The optimiser drops an addition to this zero, and not to the other.
        let zero = Pack::splat(self.isa, T::Real::from_f64(-0.0));
        [zero, zero, zero]
    }

    /// # Safety
    ///
    /// The tile has it.
    #[inline(always)]
    unsafe fn row(&self, layer: usize, index: usize) -> Row<T::Real> {
        // SAFETY: the caller's promise.
        unsafe { Row::read::<K, V>(self.job, layer, index) }
    }

    /// # Safety
    ///
    /// All of the pack lies inside the tile.
    #[inline(always)]
    unsafe fn pack(
        &self,
        row: Row<T::Real>,
        column: usize,
        spacing: Point,
        sums: &mut RowSums<S, T::Real>,
    ) {
        // SAFETY: the caller's promise.
        let at = unsafe {
            Place::new(self.isa, self.job, row, column, spacing, Self::LANES, self.stream)
        };
        if const { N > 1 && Self::PREFETCHES } && self.job.near != 0 {
            self.prefetch(&at);
        }
        K::step::<V, S, T, N>(&at, sums);
    }

    #[inline(always)]
    fn prefetch<const M: usize>(&self, at: &Place<'_, S, T, M>) {
        let (job, crossing) = (self.job, &self.job.crossing);
        let has_branch = const { K::ADDS || V::ADDS } && crossing.branch.is_present();
        if const { !K::REDUCES } {
            at.prefetch(if K::BACKWARD { &job.dy } else { &job.x });
            if const { !K::BACKWARD } && has_branch {
                at.prefetch(&crossing.branch);
            }
        }
        if const { S::PREFETCHES } {
            if option!(job.x.is_present(), or true) {
                at.prefetch_near::<K>(&job.x);
            }
            if const { K::BACKWARD } {
                at.prefetch_near::<K>(&job.dy);
            }
            if option!(job.residual.is_present(), or V::RESIDUAL && !K::BACKWARD) {
                at.prefetch_near::<K>(&job.residual);
            }
            if const { K::REDUCES } && has_branch {
                at.prefetch_near::<K>(&crossing.branch);
            }
            if const { K::BACKWARD && V::ADDS } && crossing.dtotal.is_present() {
                at.prefetch_near::<K>(&crossing.dtotal);
            }
            // The general smooth loop is bound by arithmetic, and this cost it a fifth.
            if const { V::KIND != SMOOTH } && job.prefetches_outputs {
                self.prefetch_outputs(at);
            }
        }
    }

    /// A store that misses the cache holds up the loads of coefficients behind it.
    #[inline(always)]
    fn prefetch_outputs<const M: usize>(&self, at: &Place<'_, S, T, M>) {
        let job = self.job;
        if const { !K::REDUCES } {
            at.prefetch_near::<K>(&job.output);
        }
        if const { !K::REDUCES && K::BACKWARD }
            && option!(job.dresidual.is_present(), or V::RESIDUAL)
        {
            at.prefetch_near::<K>(&job.dresidual);
        }
        if const { K::ADDS || (V::ADDS && !K::REDUCES && !K::BACKWARD) }
            && job.crossing.total.is_present()
        {
            at.prefetch_near::<K>(&job.crossing.total);
        }
    }

    /// Does the first `count` lanes of one vector.
    ///
    /// # Safety
    ///
    /// They lie inside the tile.
    #[inline(always)]
    unsafe fn vector(
        &self,
        row: Row<T::Real>,
        column: usize,
        count: usize,
        sums: &mut RowSums<S, T::Real>,
    ) {
        // SAFETY: the caller's promise.
        let at = unsafe { Place::new(self.isa, self.job, row, column, [0; 3], count, self.stream) };
        // Leaving out two lines in eighteen cost a large pass two fifths of its speed.
        if const { N > 1 && Self::PREFETCHES } && self.job.near != 0 {
            self.prefetch(&at);
        }
        K::step::<V, S, T, 1>(&at, sums);
    }

    /// Does some columns of a row, a vector at a time.
    ///
    /// # Safety
    ///
    /// They lie inside the tile.
    #[inline(always)]
    unsafe fn edge(
        &self,
        row: Row<T::Real>,
        columns: Range<usize>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        // The last vector has a step of its own, so that all rows share the work on its mask.
        let (mut column, rest) = (columns.start, (columns.end - columns.start) % Self::LANES);
        let whole = columns.end - rest;
        // SAFETY: the caller's promise.
        unsafe {
            while column < whole {
                self.vector(row, column, Self::LANES, sums);
                column = opaque(column + Self::LANES);
            }
            if rest > 0 {
                self.vector(row, whole, rest, sums);
            }
        }
    }

    /// For rows of a few vectors, where the other loops would spend most of their time starting.
    /// It does not interleave, and streams only whole vectors.
    #[inline(always)]
    fn short_rows(&self) {
        let job = self.job;
        for layer in 0..self.job.layers {
            for row in 0..job.rows {
                // SAFETY: the tile has the row.
                let (row, mut sums, mut line) = (unsafe { self.row(layer, row) }, self.zeros(), 0);
                // SAFETY: each step ends inside the row.
                unsafe {
                    while const { Self::PREFETCHES } && job.near != 0 && line < job.width {
                        self.prefetch::<N>(&Place::new(self.isa, job, row, line, [0; 3], 1, false));
                        line += CACHE_LINE / size_of::<T>();
                    }
                    self.edge(row, 0..job.width, &mut sums);
                }
                if const { K::REDUCES } {
                    self.add_to_row(row.entry, sums);
                    self.finish_row(layer, row.index);
                }
            }
        }
    }

    #[inline(always)]
    fn add_to_row(&self, entry: usize, sums: RowSums<S, T::Real>) {
        let totals = &self.job.sums.rows;
        if const { V::WALK.crosses() } && !totals[0].is_present() {
            return;
        }
        // SAFETY: a job that sums rows has an entry for each, which this thread owns.
        unsafe {
            *totals[0].at::<f64>(entry, 1) += sums[0].total().to_f64();
            *totals[1].at::<f64>(entry, 1) += sums[1].total().to_f64();
            if option!(self.job.sums.third) {
                *totals[2].at::<f64>(entry, 1) += sums[2].total().to_f64();
            }
        }
    }

    #[inline(always)]
    fn finish_row(&self, layer: usize, row: usize) {
        let job = self.job;
        if const { K::BACKWARD && V::WALK.crosses() }
            && job.sums.columns[0].is_present()
            && ((row + 1).is_multiple_of(CHAIN) || row + 1 == job.rows)
        {
            // SAFETY: the job has column sums.
            unsafe { flush_columns(self.isa, job, layer) };
        }
    }

    #[inline(always)]
    fn write_rows(&self) {
        let Job { rows, width, interleave, stream, stream_is_aligned, .. } = *self.job;
        let are_alike = !stream || stream_is_aligned;
        let turns =
            Turns::new([self.job.layers, rows, width], size_of::<T>(), interleave, are_alike);
        let Turns { rows, len, .. } = turns;
        for point in turns {
            self.write_turn(point, rows, len);
        }
    }

    /// Writes about `len` values of some rows, from a point inside the tile. Turns end on lines of the
    /// output.
    #[inline(always)]
    fn write_turn(&self, [layer, row, column]: Point, rows: usize, len: usize) {
        let job = self.job;
        let start = job.output.memory.start().addr()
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
            // SAFETY: the rows exist, and these columns lie inside them.
            unsafe { Self { stream, ..*self }.write_part(layer, row..row + rows, column..end) };
            column = end;
        }
    }

    /// # Safety
    ///
    /// It lies inside the tile.
    #[inline(always)]
    unsafe fn write_part(&self, layer: usize, rows: Range<usize>, columns: Range<usize>) {
        let packed = columns.end - (columns.end - columns.start) % (N * Self::LANES);
        for row in rows {
            let (mut column, mut unused) = (columns.start, self.zeros());
            // SAFETY: the caller's promise.
            unsafe {
                let row = self.row(layer, row);
                while column < packed {
                    self.pack(row, column, [0, 0, Self::LANES], &mut unused);
                    column = opaque(column + N * Self::LANES);
                }
                self.edge(row, packed..columns.end, &mut unused);
            }
        }
    }

    #[inline(always)]
    fn sum_rows(&self) {
        let job = self.job;
        let are_apart = const { V::WALK.crosses() } || (!K::ACTIVATES && job.walk == Walk::Rows);
        let share = if are_apart { 0 } else { job.layers / N };
        // Packs reach across `N` layers while there are enough, and then along the rows of the rest.
        for layer in (0..share).chain(share * N..self.job.layers) {
            for row in 0..job.rows {
                self.sum_row([layer, row], if layer < share { share } else { 0 });
                self.finish_row(layer, row);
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
        } else if const { matches!(V::WALK, Walk::Planes) }
            && job.width * size_of::<T>() >= LONG_ROW_BYTES
        {
            ([0, 0, packs * lanes], lanes, packs * lanes * N, 1)
        } else {
            ([0, 0, lanes], N * lanes, packs * lanes * N, 1)
        };
        let (mut column, last) = (0, packs * advance);
        loop {
            let (mut sums, end) = (self.zeros(), last.min(column + CHAIN * advance));
            // SAFETY: the layers exist, and `packs` whole packs fit in their rows.
            let entry = unsafe {
                let row = self.row(layer, row);
                while column < end {
                    self.pack(row, column, spacing, &mut sums);
                    column = opaque(column + advance);
                }
                for part in 0..if column == last && packed < job.width { layers } else { 0 } {
                    self.edge(
                        Row { layer: layer + part * layer_step, ..row },
                        packed..job.width,
                        &mut sums,
                    );
                }
                row.entry
            };
            self.add_to_row(entry, sums);
            if column == last {
                return;
            }
        }
    }

    /// Packs reach across `N` rows, which then share each load of a coefficient or a sum.
    #[inline(always)]
    fn sum_columns(&self, layer: usize) {
        let (job, share) = (self.job, self.job.rows / N);
        let (whole, rest) = (job.width / Self::LANES * Self::LANES, job.width % Self::LANES);
        for row in (0..share).chain(share * N..job.rows) {
            let (packed, rows) = if row < share { (whole, N) } else { (0, 1) };
            // SAFETY: the rows exist, each step ends inside them, and the job has column sums.
            unsafe {
                let mut column = 0;
                while column < packed {
                    let mut sums = self.zeros();
                    self.pack(self.row(layer, row), column, [0, share, 0], &mut sums);
                    self.add_to_columns(column, sums);
                    column = opaque(column + Self::LANES);
                }
                for column in (packed..whole).step_by(Self::LANES) {
                    let mut sums = self.zeros();
                    self.vector(self.row(layer, row), column, Self::LANES, &mut sums);
                    self.add_to_columns(column, sums);
                }
                if rest > 0 {
                    let mut sums = self.zeros();
                    for part in 0..rows {
                        self.vector(self.row(layer, row + part * share), whole, rest, &mut sums);
                    }
                    self.add_to_columns(whole, sums);
                }
                if (row + 1).is_multiple_of(CHAIN) && row + 1 < share {
                    flush_columns(self.isa, job, layer);
                }
            }
        }
        // SAFETY: the job has column sums.
        unsafe { flush_columns(self.isa, job, layer) };
    }

    /// # Safety
    ///
    /// A vector of the tile starts at `column`, and the job has column sums.
    #[inline(always)]
    unsafe fn add_to_columns(&self, column: usize, [first, second, third]: RowSums<S, T::Real>) {
        let [to_first, to_second, to_third] = &self.job.sums.recent;
        // SAFETY: the caller's promise.
        unsafe {
            add_to_recent(self.isa, to_first, column, first);
            add_to_recent(self.isa, to_second, column, second);
            if option!(self.job.sums.third) {
                add_to_recent(self.isa, to_third, column, third);
            }
        }
    }
}
