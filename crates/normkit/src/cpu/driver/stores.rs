//! How large tensors come from memory and go to it.

use crate::cpu::cache;
use crate::cpu::kernel::{Grid, Job, STREAMS, TURN_BYTES, Walk};
use crate::cpu::schedule::Needs;
use crate::cpu::simd::{CACHE_LINE, SimdLevel};
use crate::problem::View;

/// Where a pass expects its fresh outputs to lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    /// So do its inputs, and nothing is prefetched.
    Cached,
    /// Partly in memory. Asking for them early gains up to two thirds, and costs up to a quarter in cache.
    Prefetched,
    /// They would mostly have left the cache before their use, so they bypass it.
    Streamed,
}

impl Stores {
    #[inline]
    pub(super) fn of_pass(view: &View, needs: Needs, is_training: bool) -> Self {
        // The kernels of a transposed problem see only copies.
        let tensors = if needs.interleaved > 1 { 0 } else { needs.tensors };
        Self::of((view.elements() * needs.size).saturating_mul(tensors), is_training)
    }

    /// For a pass that touches this much. In training, other data takes more of the cache.
    pub fn of(bytes_touched: usize, is_training: bool) -> Self {
        let [prefetched, streamed] = if is_training { [2, 8] } else { [8, 12] };
        let reaches = |sixteenths: usize| {
            let of = |cache: usize| bytes_touched >= cache / 16 * sixteenths;
            // A small pass does not even ask.
            of(cache::LEAST_BYTES) && of(cache::last_level_bytes())
        };
        match () {
            _ if !reaches(prefetched) => Self::Cached,
            _ if !reaches(streamed) => Self::Prefetched,
            _ => Self::Streamed,
        }
    }
}

/// How far ahead a pass prefetches, unless its stores are cached.
const PREFETCH_BYTES: usize = 2048;
/// The rows walk has one stream in each tensor, where the others have several.
const PREFETCH_BYTES_IN_ROWS: usize = 4096;

/// That in elements. Past the end of a short run may lie another unit's values.
pub fn prefetch_distance<F>(job: &Job<F>, size: usize) -> usize {
    let bytes = if job.walk == Walk::Rows { PREFETCH_BYTES_IN_ROWS } else { PREFETCH_BYTES };
    let ahead = bytes / size;
    let (run, stride) = match job.walk {
        Walk::Columns | Walk::Positions => (job.width, job.x.row_stride.max(job.dy.row_stride)),
        Walk::Planes if job.layers > 1 => {
            (job.rows * job.width, job.x.layer_stride.max(job.dy.layer_stride))
        }
        _ => return ahead,
    };
    if run < stride.min(2 * ahead) { ahead.div_ceil(run) * stride } else { ahead }
}

/// A shorter row spends too much on its ends, where it streams only part of a line.
const STREAMED_ROW_BYTES: usize = 512;
/// The same where its ends cannot stream, and so wait for memory.
const STREAMED_ODD_ROW_BYTES: usize = 8192;

/// In place, the lines are in the cache already.
pub fn is_fresh<F>(job: &Job<F>) -> bool {
    job.output.is_present() && job.output.memory.start() != job.x.memory.start()
}

/// Sets whether a job of `size`-byte elements streams and interleaves. `cached` says that its
/// inputs were just read.
pub fn plan_large_output<F>(job: &mut Job<F>, level: SimdLevel, size: usize, cached: bool) {
    let Job { layers, rows, width, output, .. } = *job;
    // The start, and the strides in use, past a multiple of `alignment`.
    let phase = |grid: &Grid, alignment: usize| {
        let layer_stride = if layers > 1 { grid.layer_stride } else { 0 };
        let row_stride = if rows > 1 { grid.row_stride } else { 0 };
        [grid.memory.start().addr() + grid.origin * size, layer_stride * size, row_stride * size]
            .map(|bytes| bytes & (alignment - 1))
    };
    // A vector of `f32` is stored in half the bytes as a half type.
    let vector = level.vector_bytes() * size / size_of::<F>();
    let seamless = phase(&output, vector) == [0; 3] && width == output.row_stride;
    let mut others = job.crossing.outputs().into_iter().chain([&job.dresidual]);
    let alike = others.all(|at| !at.is_present() || phase(at, vector) == phase(&output, vector));
    // No store of two bytes streams, and a line that gets stores of both kinds is very slow.
    job.stream_ends = phase(&output, 4) == [0; 3] && (width * size).is_multiple_of(4);
    let shortest = if job.stream_ends { STREAMED_ROW_BYTES } else { STREAMED_ODD_ROW_BYTES };
    job.stream = is_fresh(job) && alike && (seamless || width * size >= shortest);
    job.stream_is_aligned = seamless && (width * size).is_multiple_of(vector);

    // Two inputs make two streams already, and data in cache needs none. Turns halved the rate of
    // Zen 5, where prefetching does their work.
    let gains =
        level != SimdLevel::Avx512 && (layers >= STREAMS || !(cached || job.dy.is_present()));
    // A streamed line that two turns share would go to memory in two parts.
    let long_rows = width * size >= 8 * TURN_BYTES && !job.signs.is_present();
    let whole_lines = !job.stream || long_rows || phase(&output, CACHE_LINE) == [0; 3];
    job.interleave = gains && whole_lines && width * size >= TURN_BYTES;
}
