//! One pack's position in a tile, and all access to memory from there.

use std::mem::transmute_copy;

use super::job::{Affine, Grid, Job, Memory, Statistic, Walk};
use super::recent::add_to_recent;
use super::row::Row;
use super::variant::Variant;
use super::{Kernel, RowSums};
use crate::cpu::simd::{
    CACHE_LINE, Isa, Pack, PackMask, Storage, each, load, load_first, opaque, prefetch,
    store_first, stream_whole, vectorized,
};

/// The pack that `T` is computed in.
pub type Values<S, T, const N: usize> = Pack<S, <T as Storage>::Real, N>;

/// A layer, a row and a column of a tile, or a distance in each.
pub type Point = [usize; 3];

/// The index at which a pack's row starts, and the distance from each of its vectors to the next.
type Location = (usize, usize);

/// `N` evenly spaced vectors of a tile. They share a row's coefficients, or else a column's.
///
/// A value of this type proves that the place lies inside a sound [`Job`]. Its methods take the
/// grids and tables of that job, and the variant that the job is walked in.
pub struct Place<'a, S, T: Storage, const N: usize> {
    pub isa: S,
    pub job: &'a Job<T::Real>,
    row: Row<T::Real>,
    column: usize,
    spacing: Point,
    /// The lanes in use. Only a pack of one vector may leave some out.
    count: usize,
    /// Whether its stores bypass the cache.
    stream: bool,
}

impl<'a, S: Isa, T: Storage, const N: usize> Place<'a, S, T, N> {
    const LANES: usize = Values::<S, T, N>::LANES;

    /// # Safety
    ///
    /// The job is sound for the kernel that gets this place, and the pack lies inside its tile.
    #[inline(always)]
    pub unsafe fn new(
        isa: S,
        job: &'a Job<T::Real>,
        row: Row<T::Real>,
        column: usize,
        spacing: Point,
        count: usize,
        stream: bool,
    ) -> Self {
        debug_assert!(row.layer + (N - 1) * spacing[0] < job.layers);
        debug_assert!(row.index + (N - 1) * spacing[1] < job.rows);
        debug_assert!(column + (N - 1) * spacing[2] + count <= job.width);
        Self { isa, job, row, column, spacing, count, stream }
    }

    #[inline]
    fn locate(&self, grid: &Grid) -> Location {
        let start = grid.origin + grid.distance([self.row.layer, self.row.index, 0]);
        (start, grid.distance(self.spacing))
    }

    /// The address of `count` values of one vector. Its row's part is left for the optimiser to hoist.
    #[inline(always)]
    fn address<U, M>(&self, memory: &Memory<M>, (start, step): Location, part: usize) -> *mut U {
        memory.along(start + part * step, self.column, self.count)
    }

    #[inline(always)]
    pub fn splat(&self, value: T::Real) -> Values<S, T, N> {
        Pack::splat(self.isa, value)
    }

    /// Loads from a grid that is present.
    #[inline(always)]
    pub fn load(&self, grid: &Grid) -> Values<S, T, N> {
        vectorized!(self.isa, self.load_from::<T, u8>(&grid.memory, self.locate(grid)))
    }

    #[inline(always)]
    fn load_from<U: Storage<Real = T::Real>, M>(
        &self,
        memory: &Memory<M>,
        at: Location,
    ) -> Values<S, T, N> {
        // SAFETY: the pack lies inside each of the job's grids and tables.
        unsafe {
            if const { N == 1 } {
                let from = self.address(memory, at, 0);
                return Pack(each!(_ => load_first::<S, U>(self.isa, from, self.count)));
            }
            Pack(each!(part => load::<S, U>(self.isa, self.address(memory, at, part))))
        }
    }

    /// Loads from a grid of the arithmetic type that is present.
    #[inline(always)]
    pub fn load_unrounded(&self, grid: &Grid) -> Values<S, T, N> {
        vectorized!(self.isa, self.load_from::<T::Real, u8>(&grid.memory, self.locate(grid)))
    }

    /// The values as they would come back from memory. They go to `grid` if that is present.
    #[inline(always)]
    pub fn round_into(&self, grid: &Grid, values: Values<S, T, N>) -> Values<S, T, N> {
        if const { N == 1 } {
            let rounded = Pack(each!(_ => T::decode(self.isa, T::encode(self.isa, values.0[0]))));
            if grid.is_present() {
                self.store(grid, values);
            }
            return rounded;
        }
        let pairs = self.encode::<T>(values);
        if grid.is_present() {
            self.store_pairs::<T>(grid, pairs, self.stream);
        }
        let raw = Self::split::<T>(pairs);
        Pack(each!(on self.isa, part => T::decode(self.isa, raw[part])))
    }

    /// For a pack of two vectors, only the first pair counts.
    #[inline(always)]
    fn encode<U: Storage<Real = T::Real>>(
        &self,
        Pack(vectors): Values<S, T, N>,
    ) -> [U::Pair<S>; 2] {
        U::encode_pairs(self.isa, [[vectors[0], vectors[1 % N]], [vectors[2 % N], vectors[3 % N]]])
    }

    #[inline(always)]
    fn split<U: Storage>(pairs: [U::Pair<S>; 2]) -> [U::Raw<S>; 4] {
        const { assert!(size_of::<U::Pair<S>>() == 2 * size_of::<U::Raw<S>>()) };
        // SAFETY: the sizes agree, and any bits are a valid `Raw`.
        unsafe { transmute_copy(&pairs) }
    }

    /// Asks for as much of `grid` as the pack covers, from [`Job::ahead`] further on.
    #[inline]
    pub fn prefetch(&self, grid: &Grid) {
        if self.job.ahead != 0 {
            let row =
                grid.memory.start().cast::<T>().wrapping_add(self.locate(grid).0 + self.job.ahead);
            let start = row.wrapping_add(self.column).cast::<u8>();
            let _ = each!(line => if line * CACHE_LINE < N * Self::LANES * size_of::<T>() {
                prefetch::<false>(start.wrapping_add(line * CACHE_LINE));
            });
        }
    }

    /// Asks for each vector of the pack from [`Job::near`] further on in `grid`.
    #[inline]
    pub fn prefetch_near<K: Kernel>(&self, grid: &Grid) {
        let (at, column) = (self.locate(grid), opaque(self.column + self.job.near));
        // The vectors of a kernel that writes are neighbours, and may share a line.
        let _ = each!(part => if K::REDUCES || (part * Self::LANES * size_of::<T>()).is_multiple_of(CACHE_LINE) {
            let row = grid.memory.start().cast::<T>().wrapping_add(at.0 + part * at.1);
            prefetch::<true>(row.wrapping_add(column).cast());
        });
    }

    /// Stores to a grid that is present.
    #[inline(always)]
    pub fn store(&self, grid: &Grid, values: Values<S, T, N>) {
        vectorized!(self.isa, self.store_as::<T>(grid, values, self.stream));
    }

    /// Likewise in the arithmetic type, and into the cache.
    #[inline(always)]
    pub fn store_unrounded(&self, grid: &Grid, values: Values<S, T, N>) {
        vectorized!(self.isa, self.store_as::<T::Real>(grid, values, false));
    }

    #[inline(always)]
    fn store_as<U: Storage<Real = T::Real>>(
        &self,
        grid: &Grid,
        values: Values<S, T, N>,
        stream: bool,
    ) {
        if const { N == 1 } {
            let to = self.address(&grid.memory, self.locate(grid), 0);
            // SAFETY: the vector lies inside the grid, which this thread owns; the walk has aligned it.
            return unsafe { store_first::<S, U>(to, values.0[0], self.count, stream) };
        }
        self.store_pairs::<U>(grid, self.encode::<U>(values), stream);
    }

    #[inline(always)]
    fn store_pairs<U: Storage>(&self, grid: &Grid, pairs: [U::Pair<S>; 2], stream: bool) {
        let at @ (_, step) = self.locate(grid);
        let to = each!(part => self.address::<U, _>(&grid.memory, at, part));
        // SAFETY: the pack lies inside the grid, which this thread owns; the walk has aligned it.
        unsafe {
            if stream {
                let raw = Self::split::<U>(pairs);
                let _ = each!(part => stream_whole::<S, _>(to[part].cast(), raw[part]));
            } else if const { size_of::<U>() == 2 } && step == Self::LANES {
                let _ = each!(part => if part.is_multiple_of(2) {
                    to[part].cast::<U::Pair<S>>().write_unaligned(pairs[part / 2]);
                });
            } else {
                let raw = Self::split::<U>(pairs);
                let _ = each!(part => to[part].cast::<U::Raw<S>>().write_unaligned(raw[part]));
            }
        }
    }

    #[inline(always)]
    pub fn statistic<V: Variant>(&self, which: Statistic) -> Values<S, T, N> {
        if const { !V::WALK.statistics_by_column() } {
            self.splat(self.row.statistics[which as usize])
        } else {
            self.by_column(&self.job.coefficients.statistics[which as usize])
        }
    }

    /// Loads a table that belongs to the parameters.
    #[inline(always)]
    pub fn parameter<V: Variant>(&self, table: &Memory<T::Real>) -> Values<S, T, N> {
        if const { V::WALK.parameters_by_column() } {
            self.by_column(table)
        } else {
            self.by_row(table)
        }
    }

    #[inline(always)]
    pub fn affine<V: Variant>(&self, which: Affine) -> Values<S, T, N> {
        let table = &self.job.coefficients.affine[which as usize];
        if const { !V::WALK.parameters_by_column() } {
            self.splat(self.row.affine[which as usize])
        } else if const { V::ADDS && size_of::<T>() == 2 } && self.job.coefficients.are_stored {
            vectorized!(self.isa, self.load_from::<T, _>(table, (0, self.spacing[2])))
        } else {
            self.by_column(table)
        }
    }

    /// Loads a table of parameters that run across the statistics, even if the walk does not cross.
    #[inline(always)]
    pub fn across_statistics<V: Variant>(&self, table: &Memory<T::Real>) -> Values<S, T, N> {
        if const { V::WALK.statistics_by_column() } {
            self.by_row(table)
        } else {
            self.by_column(table)
        }
    }

    #[inline(always)]
    fn by_row(&self, table: &Memory<T::Real>) -> Values<S, T, N> {
        // SAFETY: the table has an entry for each row.
        let entry = |part: usize| unsafe { *table.at(self.row.index + part * self.spacing[1], 1) };
        Pack(each!(on self.isa, part => Values::<S, T, 1>::splat(self.isa, entry(part)).0[0]))
    }

    #[inline(always)]
    fn by_column(&self, table: &Memory<T::Real>) -> Values<S, T, N> {
        let at = (self.row.layer * self.job.layer_entries, self.spacing[2]);
        vectorized!(self.isa, self.load_from::<T::Real, _>(table, at))
    }

    /// Adds each term to one of its statistic's sums.
    #[inline(always)]
    pub fn add_to_statistic<V: Variant>(
        &self,
        sums: &mut RowSums<S, T::Real>,
        which: usize,
        terms: Values<S, T, N>,
    ) {
        if const { matches!(V::WALK, Walk::Positions) } {
            self.add_to_columns(which, terms);
        } else {
            sums[which] = sums[which] + terms.fold();
        }
    }

    #[inline(always)]
    pub fn add_products_to_statistic<V: Variant>(
        &self,
        sums: &mut RowSums<S, T::Real>,
        which: usize,
        first: Values<S, T, N>,
        second: Values<S, T, N>,
    ) {
        if const { matches!(V::WALK, Walk::Positions) } {
            self.add_to_columns(which, first * second);
        } else {
            sums[which] = sums[which] + first.fold_products(second);
        }
    }

    /// Adds each term to one of its parameter's sums.
    #[inline(always)]
    pub fn add_to_parameter<V: Variant>(
        &self,
        sums: &mut RowSums<S, T::Real>,
        which: usize,
        terms: Values<S, T, N>,
    ) {
        if const { matches!(V::WALK, Walk::Rows) } {
            self.add_to_columns(which, terms);
        } else {
            sums[which] = sums[which] + terms.fold();
        }
    }

    /// For a pack that lies along a row.
    #[inline(always)]
    fn add_to_columns(&self, which: usize, terms: Values<S, T, N>) {
        let (table, step) = (&self.job.sums.recent[which], self.spacing[2]);
        // SAFETY: the pack lies inside a job that has column sums, and starts on a whole vector.
        let _ = each!(on self.isa, part => unsafe {
            add_to_recent(self.isa, table, self.column + part * step, Pack([terms.0[part]]))
        });
    }

    /// `values` with 0 in the lanes that do not count, whatever they held.
    #[inline(always)]
    pub fn masked<V: Variant>(&self, values: Values<S, T, N>) -> Values<S, T, N> {
        // A walk that crosses has no mask.
        if const { V::GENERAL && !V::WALK.crosses() } && self.job.live.is_present() {
            PackMask::from_bits(self.isa, self.read_bits(&self.job.live)).keep(values)
        } else {
            values
        }
    }

    /// Likewise, and with 0 past the end of the row, which matters only to sums.
    #[inline(always)]
    pub fn summed<V: Variant>(&self, values: Values<S, T, N>) -> Values<S, T, N> {
        let values = self.masked::<V>(values);
        if const { N == 1 } && self.count < Self::LANES {
            PackMask::from_bits(self.isa, each!(_ => (1 << self.count) - 1)).keep(values)
        } else {
            values
        }
    }

    /// Each vector's bits from a bit map that is present, lowest first; others may follow them.
    #[inline]
    pub fn read_bits(&self, grid: &Grid) -> [u32; N] {
        let (first, step) = self.locate(grid);
        each!(part => {
            let bit = first + part * step + self.column;
            // SAFETY: the bit lies inside the map, which is padded for this read.
            let word = unsafe { grid.memory.at::<u8>(bit / 8, 4).cast::<u32>().read_unaligned() };
            u32::from_le(word) >> (bit % 8)
        })
    }

    /// Writes each vector's bits to a bit map that is present. A row is written from left to right.
    #[inline]
    pub fn write_bits(&self, grid: &Grid, bits: [u32; N]) {
        let (first, step) = self.locate(grid);
        let _ = each!(part => {
            let (bit, bits) = (first + part * step + self.column, bits[part]);
            let shift = bit % 8;
            let to = grid.memory.at::<u8>(bit / 8, (shift + self.count).div_ceil(8));
            // SAFETY: these bytes belong to the row, which this thread owns.
            unsafe {
                let word = if shift == 0 { bits } else { bits << shift | u32::from(*to) & ((1 << shift) - 1) };
                *to = word as u8;
                if shift + self.count > 8 {
                    *to.add(1) = (word >> 8) as u8;
                }
                if const { Self::LANES > 8 } && shift + self.count > 16 {
                    *to.add(2) = (word >> 16) as u8;
                }
            }
        });
    }
}
