//! The yardstick: copying memory as fast as this engine's threads can.

use super::Engine;
use super::driver::STREAM_BYTES;
use super::parallel::{Order, SharedSlice};
use super::simd::{CACHE_LINE, Isa, OnIsa, STREAM_ALIGNMENT, dispatch, prefetch, stream_whole};
use crate::problem::{Result, ensure};

const TASK_BYTES: usize = 128 * 1024;
const AHEAD_BYTES: usize = 2048;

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
        let (tasks, to, level) = (len.div_ceil(TASK_BYTES), SharedSlice::new(to), self.level);
        let workers = if tasks > 1 { self.threads() } else { 1 };
        let crew = self.single.crew(workers);
        crew.share(&*self.executor, tasks, Order::Forward, &|_, task| {
            let range = task * TASK_BYTES..len.min((task + 1) * TASK_BYTES);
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
        let head =
            self.to.as_ptr().align_offset(CACHE_LINE.max(STREAM_ALIGNMENT)).min(self.to.len());
        self.to[..head].copy_from_slice(&self.from[..head]);
        let (lines, tail) = self.from[head..].as_chunks::<CACHE_LINE>();
        let (targets, tail_target) = self.to[head..].as_chunks_mut::<CACHE_LINE>();
        tail_target.copy_from_slice(tail);
        isa.vectorize(
            #[inline(always)]
            || {
                for (line, target) in lines.iter().zip(targets) {
                    prefetch(line.as_ptr().wrapping_add(AHEAD_BYTES));
                    // SAFETY: the target is an aligned line, and the crew finishes the streaming.
                    unsafe { stream_whole::<S, _>(target.as_mut_ptr(), *line) };
                }
            },
        );
    }
}
