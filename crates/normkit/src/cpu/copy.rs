//! The yardstick: copying memory as fast as this engine's threads can.

use super::driver::Stores;
use super::kernel::{STREAMS, TURN_BYTES};
use super::simd::{CACHE_LINE, Isa, OnIsa, dispatch, stream_lines};
use super::{Engine, MOST_PARTS};
use crate::problem::{Result, ensure};

const TASK_BYTES: usize = 128 * 1024;

impl Engine {
    /// Copies `from` to `to` on the engine's threads, bypassing the cache where a norm of that size
    /// would. No norm is faster than this, so benchmarks time it as their floor.
    ///
    /// ```
    /// let mut copy = [0; 3];
    /// normkit::Engine::new().copy(&[1, 2, 3], &mut copy)?;
    /// assert_eq!(copy, [1, 2, 3]);
    /// # Ok::<(), normkit::Error>(())
    /// ```
    pub fn copy(&mut self, from: &[u8], to: &mut [u8]) -> Result<()> {
        let (len, found) = (from.len(), to.len());
        ensure!(found == len, "to", "{len} bytes", "{found}");
        let step = len.div_ceil(MOST_PARTS).next_multiple_of(CACHE_LINE).max(TASK_BYTES);
        let level = self.level;
        self.for_each(from.chunks(step).zip(to.chunks_mut(step)), |(from, to)| {
            if Stores::of(len.saturating_mul(2), false) == Stores::Streamed {
                dispatch(level, Stream { from, to })
            } else {
                to.copy_from_slice(from)
            }
        });
        Ok(())
    }
}

struct Stream<'a> {
    from: &'a [u8],
    to: &'a mut [u8],
}

impl OnIsa for Stream<'_> {
    fn run<S: Isa>(self, isa: S) {
        let head = self.to.as_ptr().align_offset(CACHE_LINE).min(self.to.len());
        self.to[..head].copy_from_slice(&self.from[..head]);
        let (lines, tail) = self.from[head..].as_chunks::<CACHE_LINE>();
        let (targets, tail_target) = self.to[head..].as_chunks_mut::<CACHE_LINE>();
        tail_target.copy_from_slice(tail);
        isa.vectorize(
            #[inline(always)]
            || {
                let turn = TURN_BYTES / CACHE_LINE;
                let streams = if S::PREFETCHES { 1 } else { STREAMS };
                let share = lines.len().div_ceil(streams).next_multiple_of(turn);
                for first in (0..share).step_by(turn) {
                    for start in (first..lines.len()).step_by(share) {
                        let end = lines.len().min(start + turn);
                        stream_lines(isa, &lines[start..end], &mut targets[start..end]);
                    }
                }
            },
        );
    }
}
