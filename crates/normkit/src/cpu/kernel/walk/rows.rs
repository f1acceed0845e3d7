//! The walks that finish each row before the next, and may sum it.

use super::{CHAIN, Walker};
use crate::cpu::kernel::place::Place;
use crate::cpu::kernel::recent::flush_columns;
use crate::cpu::kernel::row::Row;
use crate::cpu::kernel::variant::{Variant, option};
use crate::cpu::kernel::{Kernel, RowSums, Walk};
use crate::cpu::simd::{CACHE_LINE, Isa, Storage, opaque};
use crate::problem::Element;

/// A row shorter than this is not worth dividing into streams.
const LONG_ROW_BYTES: usize = 8192;

impl<K: Kernel, V: Variant, S: Isa, T: Storage, const N: usize> Walker<'_, K, V, S, T, N> {
    /// For rows of a few vectors, where the other loops would spend most of their time starting.
    /// It does not interleave, and streams only whole vectors.
    #[inline(always)]
    pub(super) fn short_rows(&self) {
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
    pub(super) fn sum_rows(&self) {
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
}
