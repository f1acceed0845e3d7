//! The walk of a kernel that only writes, which may stream its stores.

use std::ops::Range;

use super::Walker;
use crate::cpu::kernel::place::Point;
use crate::cpu::kernel::turns::Turns;
use crate::cpu::kernel::variant::Variant;
use crate::cpu::kernel::{Job, Kernel};
use crate::cpu::simd::{CACHE_LINE, Isa, Storage, opaque};

impl<K: Kernel, V: Variant, S: Isa, T: Storage, const N: usize> Walker<'_, K, V, S, T, N> {
    #[inline(always)]
    pub(super) fn write_rows(&self) {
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
}
