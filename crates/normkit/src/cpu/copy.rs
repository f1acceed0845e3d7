//! The yardstick: copying memory as fast as this engine's threads can.

use super::Engine;
use super::driver::STREAM_BYTES;
use super::kernel::{STREAMS, TURN_BYTES};
use super::parallel::{Order, SharedSlice};
use super::simd::{CACHE_LINE, Isa, OnIsa, dispatch, stream_whole};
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
        let step = (len / 64).next_multiple_of(CACHE_LINE).max(TASK_BYTES);
        let (tasks, to, level) = (len.div_ceil(step), SharedSlice::new(to), self.level);
        let workers = if tasks > 1 { self.threads() } else { 1 };
        let crew = self.single.crew(workers);
        crew.share(&*self.executor, tasks, Order::Forward, &|_, task| {
            let range = task * step..len.min((task + 1) * step);
            // SAFETY: each task has its own range.
            let (from, to) = (&from[range.clone()], unsafe { to.part(range) });
            if len < STREAM_BYTES {
                to.copy_from_slice(from)
            } else {
                dispatch(level, Stream { from, to })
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
                        for (line, target) in
                            lines[start..].iter().zip(&mut targets[start..]).take(turn)
                        {
                            // SAFETY: the target is an aligned line, and the crew finishes the streaming.
                            unsafe { stream_whole::<S, _>(target.as_mut_ptr(), *line) };
                        }
                    }
                }
            },
        );
    }
}
