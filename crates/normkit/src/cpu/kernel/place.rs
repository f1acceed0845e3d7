//! One pack's position in a tile, and all access to memory from there.

use super::RowSums;
use super::job::{Grid, Job, Walk};
use crate::cpu::simd::{CACHE_LINE, Isa, Pack, PackMask, Storage, each, prefetch, stream_whole};

/// The pack that `T` is computed in.
pub type Values<S, T, const N: usize> = Pack<S, <T as Storage>::Real, N>;

/// A layer, a row and a column of a tile, or a distance in each.
pub type Point = [usize; 3];

/// `N` evenly spaced vectors of a tile. They share a row's coefficients, or else a column's.
///
/// A value of this type proves that the place lies inside a sound [`Job`]. Its methods take the
/// grids and tables of that job.
pub struct Place<'a, S, T: Storage, const N: usize> {
    pub isa: S,
    pub job: &'a Job<T::Real>,
    /// The job's, but known at compile time once the walk is inlined.
    pub walk: Walk,
    layer: usize,
    row: usize,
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
        walk: Walk,
        [layer, row, column]: Point,
        spacing: Point,
        count: usize,
        stream: bool,
    ) -> Self {
        Self { isa, job, walk, layer, row, column, spacing, count, stream }
    }

    #[inline(always)]
    fn index(&self, grid: &Grid, part: usize) -> usize {
        grid.origin
            + grid.distance([self.layer, self.row, self.column])
            + part * grid.distance(self.spacing)
    }

    #[inline(always)]
    fn address(&self, grid: &Grid, part: usize) -> *mut T {
        grid.base.cast::<T>().wrapping_add(self.index(grid, part))
    }

    #[inline(always)]
    pub fn splat(&self, value: T::Real) -> Values<S, T, N> {
        Pack::splat(self.isa, value)
    }

    /// Loads from a grid that is present.
    #[inline(always)]
    pub fn load(&self, grid: &Grid) -> Values<S, T, N> {
        // SAFETY: the pack lies inside the grid.
        Pack(each!(part => unsafe { T::load(self.isa, self.address(grid, part), self.count) }))
    }

    /// Asks for as much of `grid` as the pack covers, from [`Job::ahead`] further on.
    #[inline(always)]
    pub fn prefetch(&self, grid: &Grid) {
        if const { N > 1 } && self.job.ahead != 0 {
            let start = self.address(grid, 0).wrapping_add(self.job.ahead).cast::<u8>();
            for line in 0..(N * Self::LANES * size_of::<T>()).div_ceil(CACHE_LINE) {
                prefetch(start.wrapping_add(line * CACHE_LINE));
            }
        }
    }

    /// Asks for each vector of each input from [`Job::near`] further on.
    #[inline(always)]
    pub fn prefetch_inputs(&self, backward: bool) {
        let job = self.job;
        if const { N == 1 || !S::PREFETCHES } || job.near == 0 {
            return;
        }
        for (grid, read) in [(&job.x, true), (&job.dy, backward), (&job.residual, true)] {
            if read && grid.is_present() {
                let _ =
                    each!(part => prefetch(self.address(grid, part).wrapping_add(job.near).cast()));
            }
        }
    }

    /// Stores to a grid that is present.
    #[inline(always)]
    pub fn store(&self, grid: &Grid, values: Values<S, T, N>) {
        let (vectors, stream) = (values.0, self.stream);
        // SAFETY: the pack lies inside the grid, which this thread owns; the walk has aligned it.
        unsafe {
            if const { N == 1 } {
                return T::store(self.address(grid, 0), vectors[0], self.count, stream);
            }
            let first = T::encode_pair(self.isa, [vectors[0], vectors[1 % N]]);
            let second = if const { N > 2 } {
                T::encode_pair(self.isa, [vectors[2 % N], vectors[3 % N]])
            } else {
                first
            };
            let raw = [first[0], first[1], second[0], second[1]];
            if stream {
                let _ =
                    each!(part => stream_whole::<S, _>(self.address(grid, part).cast(), raw[part]));
            } else {
                let _ = each!(part => self.address(grid, part).cast::<T::Raw<S>>().write_unaligned(raw[part]));
            }
        }
    }

    /// Loads a table that belongs to the statistics.
    #[inline(always)]
    pub fn statistic(&self, table: *const T::Real) -> Values<S, T, N> {
        if self.walk == Walk::Columns { self.by_column(table) } else { self.by_row(table) }
    }

    /// Loads a table that belongs to the parameters.
    #[inline(always)]
    pub fn parameter(&self, table: *const T::Real) -> Values<S, T, N> {
        if self.walk == Walk::Planes { self.by_row(table) } else { self.by_column(table) }
    }

    #[inline(always)]
    fn by_row(&self, table: *const T::Real) -> Values<S, T, N> {
        // SAFETY: the table has an entry for each row.
        self.splat(unsafe { *table.add(self.row) })
    }

    #[inline(always)]
    fn by_column(&self, table: *const T::Real) -> Values<S, T, N> {
        // SAFETY: the table has an entry for each column.
        Pack(each!(part => unsafe {
            <T::Real>::load(self.isa, table.add(self.column + part * self.spacing[2]), self.count)
        }))
    }

    /// Adds the folded terms of a pack to the sum that its statistic belongs to.
    #[inline(always)]
    pub fn add_to_statistic(
        &self,
        sums: &mut RowSums<S, T::Real>,
        which: usize,
        terms: Values<S, T, 1>,
    ) {
        if self.walk == Walk::Columns {
            self.add_to_recent(which, 0, terms);
        } else {
            sums[which] = sums[which] + terms;
        }
    }

    /// Adds each term to its column's sum, in the rows walk.
    #[inline(always)]
    pub fn add_to_columns(&self, which: usize, terms: Values<S, T, N>) {
        let _ = each!(part => self.add_to_recent(which, part, Pack([terms.0[part]])));
    }

    #[inline(always)]
    fn add_to_recent(&self, which: usize, part: usize, terms: Values<S, T, 1>) {
        // Terms past the end of a row are 0, and the next row's load would stall on part of a vector.
        // SAFETY: sums start on whole vectors, the table ends on one, and this thread owns it.
        unsafe {
            let sums = self.job.sums.recent[which].add(self.column + part * self.spacing[2]);
            let sum = Pack([<T::Real>::load(self.isa, sums, Self::LANES)]) + terms;
            <T::Real>::store::<S>(sums, sum.0[0], Self::LANES, false);
        }
    }

    /// The lanes that count, unless all do. Lanes past the end of a row matter only to sums.
    #[inline(always)]
    pub fn live(&self, summing: bool) -> Live<S, T, N> {
        let in_row = (1 << self.count) - 1;
        let bits = if self.job.live.is_present() {
            let bits = self.read_bits(&self.job.live);
            each!(part => bits[part] & in_row)
        } else if summing && self.count < Self::LANES {
            [in_row; N]
        } else {
            return Live(None);
        };
        Live(Some(PackMask::from_bits(self.isa, bits)))
    }

    /// Each vector's bits from a bit map that is present, lowest first; others may follow them.
    #[inline(always)]
    pub fn read_bits(&self, grid: &Grid) -> [u32; N] {
        each!(part => {
            let bit = self.index(grid, part);
            // SAFETY: the bit lies inside the map, which is padded for this read.
            u32::from_le(unsafe { grid.base.add(bit / 8).cast::<u32>().read_unaligned() }) >> (bit % 8)
        })
    }

    /// Writes each vector's bits to a bit map that is present. A row is written from left to right.
    #[inline(always)]
    pub fn write_bits(&self, grid: &Grid, bits: [u32; N]) {
        let _ = each!(part => {
            let (bit, bits) = (self.index(grid, part), bits[part]);
            // SAFETY: these bytes belong to the row, which this thread owns.
            unsafe {
                let (first, shift) = (grid.base.add(bit / 8), bit % 8);
                let word = if shift == 0 { bits } else { bits << shift | u32::from(*first) & ((1 << shift) - 1) };
                *first = word as u8;
                if shift + self.count > 8 {
                    *first.add(1) = (word >> 8) as u8;
                }
                if Self::LANES > 8 && shift + self.count > 16 {
                    *first.add(2) = (word >> 16) as u8;
                }
            }
        });
    }
}

/// Which lanes of a pack count.
#[derive(Clone, Copy)]
pub struct Live<S: Isa, T: Storage, const N: usize>(Option<PackMask<S, T::Real, N>>);

impl<S: Isa, T: Storage, const N: usize> Live<S, T, N> {
    /// `values` with 0 in the other lanes, whatever they held.
    #[inline(always)]
    pub fn keep(&self, values: Values<S, T, N>) -> Values<S, T, N> {
        match self.0 {
            Some(mask) => mask.keep(values),
            None => values,
        }
    }
}
