//! How large to make the units, their rows and their chunks.

use super::Needs;
use crate::cpu::kernel::Walk;
use crate::problem::{Problem, View};

pub const KIB: usize = 1024;
/// The size of unit to aim for: with its gradient it fits any core's second-level cache.
const UNIT_BYTES: usize = 128 * KIB;
/// Where that cache is large, a large input starts fewer units.
const WIDE_UNIT_BYTES: usize = 256 * KIB;
const LEAST_UNIT_BYTES: usize = 16 * KIB;
/// The largest unit that is likely to stay in the last-level cache.
pub const CACHED_BYTES: usize = 2048 * KIB;
/// Narrower strips of a matrix read memory slowly.
const STRIP_BYTES: usize = KIB;
/// Workers that would have nothing else to do take strips down to this width.
pub const SPARE_STRIP_BYTES: usize = 256;
/// Shorter runs of planes read memory slowly too, and pay only where samples are long.
const SHORT_RUN_BYTES: usize = 2 * KIB;
const LONG_SAMPLE_BYTES: usize = 32 * KIB;
/// The most columns or channels whose coefficients stay in the first-level cache.
const TABLE_LEN: usize = 1024;
/// The columns of a long row whose parameters and sums stay in a small second-level cache, and in
/// a large one.
const TILE_WIDTH: usize = 4096;
const WIDE_TILE_WIDTH: usize = 16384;
/// The rows that share the cost of fetching their parameters, and of moving their sums to f64.
const SHARING_ROWS: usize = 8;
/// Planes shorter than this waste lanes, and are walked as columns if enough samples share them.
/// Fewer are enough for the shortest.
pub const SHORT_PLANE: usize = 128;
pub const SHORT_PLANE_ROWS: usize = 8;
/// Narrow rows are joined up to this many columns.
const FOLDED_WIDTH: usize = 256;
/// A multiple of every vector's lanes, and of the bits in a byte.
pub const LANES: usize = 16;
/// The fewest elements worth a task of their own.
pub const PIECE_ELEMENTS: usize = 32 * KIB;
/// In the columns walk, the rows that outweigh the scalar work that a piece does on every column.
pub const PIECE_ROWS: usize = 512;
/// The same two for a pass that keeps no sums.
pub const APPLIED_ELEMENTS: usize = 4 * KIB;
pub const APPLIED_ROWS: usize = 4;
/// The values for each parameter that outweigh one thread's clearing and adding of a chunk's sums.
const CHUNK_USES: usize = 64;
/// Enough tasks to keep a large machine busy.
pub const TASKS: usize = 64;
/// Enough for a worker that starts late to be helped.
pub const TASKS_A_WORKER: usize = 8;

/// Small samples are joined into units of up to this many elements.
const JOINED_ELEMENTS: usize = 16 * KIB;
/// The most vectors in a channels-last sample that is joined. Rows that end within one count twice.
const LAYER_VECTORS: usize = 256;

pub fn unit_channels(problem: &Problem, walk: Walk, outer: usize, needs: Needs) -> usize {
    let (view, axes, size) = (problem.view, problem.view.axes, needs.size);
    if axes.strided_groups || view.has_parameters_for_each_row() {
        return axes.channels;
    }
    let channel_bytes = outer * axes.inner * size;
    // Two threads can share a small input.
    let bytes = view.elements() * size;
    let may_widen = needs.has_large_cache && !needs.keeps_gradient;
    let most = if may_widen { (bytes / 16).clamp(UNIT_BYTES, WIDE_UNIT_BYTES) } else { UNIT_BYTES };
    let cached = (bytes / 2).clamp(LEAST_UNIT_BYTES, most) / channel_bytes;
    let mut step = view.group_size();
    let most = match walk {
        Walk::Planes if takes_whole_samples(&view, outer, cached, needs) => TABLE_LEN,
        Walk::Planes => cached.min(TABLE_LEN),
        Walk::Rows if needs.interleaved == 1 => {
            (cached / 2).clamp(least_rows(axes.channels, channel_bytes, needs), TABLE_LEN / 4)
        }
        // The copies take room too.
        Walk::Rows => {
            step = needs.interleaved;
            (cached / 4).clamp(SHARING_ROWS, TABLE_LEN / 4)
        }
        Walk::Positions => {
            step = LANES;
            cached.clamp(STRIP_BYTES / size, TABLE_LEN / 2)
        }
        Walk::Columns => {
            step = strip_step(problem);
            let narrowest = (STRIP_BYTES / size).div_ceil(axes.inner);
            // Strips pay only while they stay in the second-level cache for a second sweep. The
            // layers around this one share their work out by rows, and so leave those in cache.
            let by_rows = needs.only_applies && outer >= 4 * APPLIED_ROWS;
            if narrowest * channel_bytes <= 2 * UNIT_BYTES && !by_rows {
                cached.max(narrowest).min(TABLE_LEN / 2 / axes.inner)
            } else {
                2 * TABLE_LEN / axes.inner
            }
        }
    };
    if most >= axes.channels {
        return axes.channels;
    }
    // An even number of units shares out better.
    let units = axes.channels.div_ceil(most.max(1)).next_multiple_of(2);
    axes.channels.div_ceil(units).next_multiple_of(step).min(axes.channels)
}

/// Many long rows go in smaller units, if those stay in cache for the second sweep.
fn least_rows(rows: usize, row_bytes: usize, needs: Needs) -> usize {
    let cached = WIDE_UNIT_BYTES / row_bytes;
    let gains = needs.has_large_cache && cached > 0 && rows > 4 * SHARING_ROWS;
    if gains { cached.clamp(2, SHARING_ROWS) } else { SHARING_ROWS }
}

/// The pieces of a row, so that the parameters and sums of each stay in cache.
pub fn tiles(width: usize, needs: Needs) -> usize {
    // Transposed copies take room too.
    let is_wide = needs.has_large_cache && needs.interleaved == 1;
    let tile = if is_wide { WIDE_TILE_WIDTH } else { TILE_WIDTH };
    if width > 2 * tile { width / tile } else { 1 }
}

/// Whether a batch is so large that a unit of `cached` channels would have only a short run of each
/// sample, and gain too little from the cache to make up for that.
fn takes_whole_samples(view: &View, outer: usize, cached: usize, needs: Needs) -> bool {
    let plane = view.axes.inner * needs.size;
    let run = cached.max(1) * plane;
    let is_short = outer > 1 && run < SHORT_RUN_BYTES;
    let pays = run >= SHORT_RUN_BYTES / 4
        && view.axes.channels * plane >= LONG_SAMPLE_BYTES
        && outer <= 2 * CACHED_BYTES / SHORT_RUN_BYTES;
    // Its `g` would no longer fit in the scratch.
    let keeps = needs.keeps_gradient && cached > 0;
    is_short && !pays && !keeps
}

/// The fewest channels that are whole groups or slots, and whole vectors.
pub fn strip_step(problem: &Problem) -> usize {
    let step = problem.slot_dim.unwrap_or(problem.view.group_size());
    step * (LANES >> (step * problem.view.axes.inner).trailing_zeros().min(LANES.ilog2()))
}

/// The samples to join, so that they outweigh the work of starting a unit.
pub fn unit_samples(problem: &Problem, walk: Walk, needs: Needs) -> usize {
    let (view, axes) = (problem.view, problem.view.axes);
    if view.has_parameters_for_each_row() {
        // A sample's parameters and sums are fetched once for all the samples of a unit.
        let cached = UNIT_BYTES / needs.size / view.parameters();
        let samples = cached
            .min(TABLE_LEN / 2 / axes.channels)
            .max(SHARING_ROWS)
            .min(axes.samples.div_ceil(2));
        return if needs.measures_gaps { 1 } else { samples };
    }
    let is_regular = view.offsets.is_none() && !axes.strided_groups && !problem.is_ragged();
    // A row of positions has one weight in all layers.
    let shares_weights = walk == Walk::Positions && needs.modulated;
    if axes.samples == 1 || !is_regular || shares_weights {
        return 1;
    }
    let (outer, width) = (axes.total_outer / axes.samples, axes.channels * axes.inner);
    let fold = layer_fold(walk, width, outer, needs);
    let weight = if (fold * width).is_multiple_of(LANES) { 1 } else { 2 };
    let vectors = outer / fold * width.div_ceil(LANES);
    let can_layer = walk.crosses() || (walk == Walk::Columns && weight * vectors <= LAYER_VECTORS);
    if !(can_layer || is_one_row(&view, walk, needs)) {
        return 1;
    }
    let copies = if walk == Walk::Rows { TABLE_LEN / view.parameters() } else { axes.samples };
    let most = (TABLE_LEN / 2 / axes.channels).min(JOINED_ELEMENTS / (outer * width));
    most.min(copies).clamp(1, axes.samples)
}

/// Whether neighbouring samples together are one longer row.
pub fn is_one_row(view: &View, walk: Walk, needs: Needs) -> bool {
    // In the columns walk, each sample's signs start on a byte of their own.
    let continuous = needs.dense && !(needs.has_signs && walk == Walk::Columns);
    view.axes.total_outer == view.axes.samples && continuous && !walk.crosses()
}

pub fn chunks(view: &View, bands: usize, chunk_bytes: usize, budget: usize) -> usize {
    let wanted = bands.min(4 * TASKS).min(view.elements().div_ceil(PIECE_ELEMENTS / 2));
    let Some(affordable) = budget.checked_div(chunk_bytes) else { return wanted };
    let uses = view.elements() / view.parameters();
    // A few threads are worth more memory and more sums.
    wanted.min(floor_power_of_two(affordable.min(uses / CHUNK_USES).max((uses / 16).min(4))))
}

/// The rows to join so that they fill whole packs, or else vectors, and outweigh the work of
/// starting a row.
pub fn fold(width: usize, rows: usize) -> usize {
    let wanted = FOLDED_WIDTH.div_ceil(width).min(rows / 64).max(1);
    let filling =
        |lanes: usize| wanted.next_multiple_of(lanes >> width.trailing_zeros().min(lanes.ilog2()));
    let [packs, vectors] = [filling(4 * LANES), filling(LANES)];
    match () {
        _ if packs * width <= TABLE_LEN * 2 / 3 && rows >= 64 * packs => packs,
        _ if vectors * width <= 2 * TABLE_LEN && rows >= 4 * vectors => vectors,
        _ => 1,
    }
}

/// The same for samples that are layers, up to about one vector.
pub fn layer_fold(walk: Walk, width: usize, rows: usize, needs: Needs) -> usize {
    // In a walk that crosses, a row has one weight.
    if walk.crosses() || 2 * width > LANES {
        return 1;
    }
    // Each joined row's signs must start on a byte.
    let step = if needs.has_signs { 8 >> width.trailing_zeros() } else { 1 };
    let folds = (step..=(LANES / width).max(step).min(rows)).step_by(step);
    // In vectors. Rows left over cost about two more, and copying a coefficient most of one.
    let cost = |&fold: &usize| {
        let joined = rows / fold + 2 * usize::from(!rows.is_multiple_of(fold));
        joined * (fold * width).div_ceil(LANES) + fold * (width - 1) * 2 / 3
    };
    [1].into_iter().chain(folds).min_by_key(cost).unwrap_or(1)
}

pub fn floor_power_of_two(value: usize) -> usize {
    1 << value.max(1).ilog2()
}
