//! The walks whose sums belong to columns.

use std::ops::Range;

use super::{CHAIN, Walker};
use crate::cpu::kernel::recent::{add_to_recent, flush_columns};
use crate::cpu::kernel::variant::{Variant, option};
use crate::cpu::kernel::{Kernel, RowSums};
use crate::cpu::simd::{Isa, Storage, opaque};

impl<K: Kernel, V: Variant, S: Isa, T: Storage, const N: usize> Walker<'_, K, V, S, T, N> {
    /// Packs reach across `N` rows, which then share each load of a coefficient or a sum.
    #[inline(always)]
    pub(super) fn sum_columns(&self, layer: usize) {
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

    /// For rows of a few vectors. It goes down some rows of each, with the sums in registers.
    #[inline(always)]
    pub(super) fn narrow_columns(&self, layer: usize) {
        let job = self.job;
        let (whole, rest) = (job.width / Self::LANES * Self::LANES, job.width % Self::LANES);
        let mut first = 0;
        while first < job.rows {
            let (end, mut column) = (job.rows.min(first + CHAIN), 0);
            // SAFETY: the rows exist, each step ends inside them, and a job that sums has column sums.
            unsafe {
                while column < whole {
                    self.go_down(layer, first..end, column, Self::LANES);
                    column = opaque(column + Self::LANES);
                }
                if rest > 0 {
                    self.go_down(layer, first..end, whole, rest);
                }
                if const { K::REDUCES } && (end == job.rows || end.is_multiple_of(4 * CHAIN)) {
                    flush_columns(self.isa, job, layer);
                }
            }
            first = end;
        }
    }

    /// # Safety
    ///
    /// `count` lanes from `column` lie inside these rows of the tile.
    #[inline(always)]
    unsafe fn go_down(&self, layer: usize, rows: Range<usize>, column: usize, count: usize) {
        let (mut sums, mut row) = (self.zeros(), rows.start);
        // SAFETY: the caller's promise.
        unsafe {
            while row < rows.end {
                self.vector(self.row(layer, row), column, count, &mut sums);
                row = opaque(row + 1);
            }
            if const { K::REDUCES } {
                self.add_to_columns(column, sums);
            }
        }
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
