//! How a problem is cut up: a pure function of its shape.
//!
//! A *unit* is some whole groups of one sample, small enough to stay in cache between its two
//! passes where the shape allows. A *piece* is a range of a unit's positions. Sums are taken piece
//! by piece and merged in order, so the threads have no say in the result.

use std::ops::Range;

use super::kernel::Walk;
use super::parallel::even_part;
use crate::problem::{Problem, Strides, View};

const KIB: usize = 1024;
/// The size of unit to aim for: with its gradient it fits any core's second-level cache.
const UNIT_BYTES: usize = 128 * KIB;
const LEAST_UNIT_BYTES: usize = 16 * KIB;
/// The largest unit that is likely to stay in the last-level cache.
const CACHED_BYTES: usize = 2048 * KIB;
/// Narrower strips of a matrix read memory slowly.
const STRIP_BYTES: usize = KIB;
/// Workers that would have nothing else to do take strips down to this width.
const SPARE_STRIP_BYTES: usize = 256;
/// The most columns or channels whose coefficients stay in the first-level cache.
const TABLE_LEN: usize = 1024;
/// The columns of a long row whose parameters and sums stay in the second-level cache.
const TILE_WIDTH: usize = 4096;
/// Planes shorter than this waste lanes, and are walked as columns if enough samples share them.
/// Fewer are enough for the shortest.
const SHORT_PLANE: usize = 128;
const SHORT_PLANE_ROWS: usize = 8;
/// Narrow rows are joined up to this many columns.
const FOLDED_WIDTH: usize = 256;
/// A multiple of every vector's lanes, and of the bits in a byte.
pub const LANES: usize = 16;
/// The fewest elements worth a task of their own.
const PIECE_ELEMENTS: usize = 32 * KIB;
/// In the columns walk, the rows that outweigh the scalar work that a piece does on every column.
const PIECE_ROWS: usize = 512;
/// The same two for a pass that keeps no sums.
const APPLIED_ELEMENTS: usize = 4 * KIB;
const APPLIED_ROWS: usize = 4;
/// The values for each parameter that outweigh one thread's clearing and adding of a chunk's sums.
const CHUNK_USES: usize = 64;
/// Enough tasks to keep a large machine busy.
const TASKS: usize = 64;
/// Enough for a worker that starts late to be helped.
const TASKS_A_WORKER: usize = 8;

/// Small samples are joined into units of up to this many elements.
const JOINED_ELEMENTS: usize = 8 * KIB;
/// The most vectors in a channels-last sample that is joined. Rows that end within one count twice.
const LAYER_VECTORS: usize = 128;

/// What a schedule must know of a pass, beside its problem.
#[derive(Clone, Copy)]
pub struct Needs {
    /// The bytes in an element.
    pub size: usize,
    /// The sums kept for each parameter.
    pub parameter_sums: usize,
    /// Without a sweep that reduces, there are no groups to keep in cache.
    pub only_applies: bool,
    /// Whether each sample of each tensor follows the last without a gap.
    pub dense: bool,
    pub has_signs: bool,
    /// Whether each sample has parameters of its own.
    pub modulated: bool,
    /// Whether it also has parameter sums of its own.
    pub sums_by_sample: bool,
    /// Whether the second sweep would gain by getting `g` from the first.
    pub keeps_gradient: bool,
}

#[derive(Clone, Debug)]
pub struct Schedule<'a> {
    pub view: View<'a>,
    pub walk: Walk,
    /// Samples or, in a walk that crosses, runs of a sample's statistics. Units that differ in band
    /// share parameters.
    bands: usize,
    /// The units in a sample.
    across: usize,
    /// The units side by side in one band.
    pub blocks: usize,
    /// The channels in each unit but the last.
    pub unit_channels: usize,
    /// The same before the schedule was [fitted](Self::fit), for choices that can change a result.
    pub planned_channels: usize,
    /// The samples in each unit but the last. The channels of later ones continue the numbering of
    /// the first, and have copies of its parameters.
    pub unit_samples: usize,
    /// Whether those samples are the layers of a tile, instead of one longer row.
    pub layers_samples: bool,
    /// How many rows of a dense matrix the columns walk joins into one.
    pub fold: usize,
    pub pieces: usize,
    /// Whether pieces divide `inner` instead of `outer`.
    splits_inner: bool,
    /// Runs of bands. One task does a chunk's bands in order, into parameter sums of its own.
    pub chunks: usize,
    /// Equal runs of chunks whose sums are kept apart: the samples, or all as one.
    pub batches: usize,
    /// The most batches whose sums are held at a time.
    pub batches_at_once: usize,
    /// Whether each unit is followed in memory by the next, and the cache can hold both.
    pub chains_units: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    pub sample: usize,
    pub chunk: usize,
    pub channels: Range<usize>,
    /// Its groups, numbered over all samples.
    pub statistics: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct Piece {
    pub outer: Range<usize>,
    pub inner: Range<usize>,
}

impl<'a> Schedule<'a> {
    /// For a problem with some elements.
    pub fn new(problem: &Problem<'a>, needs: Needs) -> Self {
        let Needs { size, parameter_sums, only_applies, .. } = needs;
        let (view, axes) = (problem.view, problem.view.axes);
        let outer = axes.total_outer.div_ceil(axes.samples);
        let is_shared = outer >= SHORT_PLANE_ROWS || (outer > 1 && axes.inner < 4 * outer);
        let short = axes.inner < SHORT_PLANE && is_shared;
        let walk = match axes.parameter_strides {
            Strides { inner: 1.., .. } => Walk::Rows,
            Strides { outer: 1.., .. } => Walk::Positions,
            _ if axes.inner == 1 || short => Walk::Columns,
            _ => Walk::Planes,
        };
        // Sizing units by one sample gives such a pass long runs of memory.
        let held = if only_applies && walk == Walk::Planes { 1 } else { outer };
        let unit_channels = unit_channels(problem, walk, held, needs);
        let across = axes.channels.div_ceil(unit_channels);
        let unit_samples = if across == 1 { unit_samples(problem, walk, needs) } else { 1 };
        let layers_samples =
            unit_samples > 1 && walk == Walk::Columns && !is_one_row(&view, walk, needs);
        let unit_channels = unit_channels * unit_samples;
        let (bands, blocks) = match walk {
            Walk::Rows | Walk::Positions => (axes.samples * across, 1),
            _ => (axes.samples.div_ceil(unit_samples), across),
        };
        let fold = match walk {
            _ if layers_samples => layer_fold(view.row_len(), outer, needs),
            Walk::Columns if blocks == 1 => fold(view.row_len(), outer),
            _ => 1,
        };

        // Partial results take a share of the input's size, or a little where that is small.
        let budget = (view.elements() / 64 * size).max(256 * KIB);
        let chunk_bytes = view.parameters() * unit_samples * parameter_sums * size_of::<f64>();
        let batches = if needs.sums_by_sample { axes.samples } else { 1 };
        let best = chunks(&view, bands, chunk_bytes, budget);
        let each = (best / batches).max(1);
        let (chunks, batches_at_once) =
            (batches * each, (best.max(budget / chunk_bytes.max(1)) / each).min(batches));

        let elements = unit_channels * outer * axes.inner;
        let wanted = TASKS.div_ceil(chunks * blocks).max(elements * size / CACHED_BYTES * 2);
        let affordable = budget / 2 / (axes.samples * axes.channels) / size_of::<[f64; 4]>();
        let mut pieces = wanted.min(elements / PIECE_ELEMENTS).min(affordable);
        if walk == Walk::Rows {
            // A task takes the same columns of every unit in its chunk.
            let for_tasks = TASKS.div_ceil(chunks).min(view.elements() / chunks / PIECE_ELEMENTS);
            let for_tables = if axes.inner > 2 * TILE_WIDTH { axes.inner / TILE_WIDTH } else { 1 };
            pieces = for_tasks.max(for_tables).min(affordable).min(axes.inner / KIB);
        } else if only_applies && parameter_sums == 0 {
            let most =
                if walk.statistics_by_column() { outer / fold / APPLIED_ROWS } else { wanted };
            pieces = wanted.min(elements / APPLIED_ELEMENTS).min(most);
        } else if walk.statistics_by_column() {
            // A few threads are worth shorter pieces.
            let rows = outer / fold;
            pieces = pieces.min((rows / PIECE_ROWS).max((4 * rows / PIECE_ROWS).min(4)));
        }
        let pieces = floor_power_of_two(pieces);
        let splits_inner =
            !walk.statistics_by_column() && outer < 4 * pieces && axes.inner >= KIB * pieces;
        let pieces = if splits_inner { pieces } else { pieces.min(outer) };

        let adjacent = blocks > 1 || (bands > 1 && walk != Walk::Columns);
        let chains_units = adjacent && elements * size <= CACHED_BYTES;
        Self {
            view,
            walk,
            bands,
            across,
            blocks,
            unit_channels,
            planned_channels: unit_channels,
            unit_samples,
            layers_samples,
            fold,
            pieces,
            splits_inner,
            chunks,
            batches,
            batches_at_once,
            chains_units,
        }
    }

    /// Cuts it more coarsely or more finely for `workers`, where no sum depends on that.
    pub fn fit(&mut self, problem: &Problem, needs: Needs, workers: usize) {
        let (axes, tasks) = (self.view.axes, self.tasks());
        if needs.only_applies && needs.parameter_sums == 0 && self.walk != Walk::Rows {
            self.pieces = self.pieces.min(floor_power_of_two(TASKS_A_WORKER * workers / tasks));
        }
        // A column's sums do not depend on its neighbours, unless rows are joined.
        let are_apart = self.walk == Walk::Columns && self.fold * self.unit_samples == 1;
        if workers > tasks * self.pieces && are_apart && !axes.strided_groups {
            let wanted = self.unit_channels.div_ceil(workers.div_ceil(tasks * self.pieces));
            let least = SPARE_STRIP_BYTES / needs.size / axes.inner;
            let channels = wanted.max(least).next_multiple_of(strip_step(problem));
            self.unit_channels = self.unit_channels.min(channels);
            self.across = axes.channels.div_ceil(self.unit_channels);
            self.blocks = self.across;
        }
    }

    /// The parameters and their copies.
    pub fn parameters(&self) -> usize {
        self.view.parameters() * self.unit_samples
    }

    /// The most elements in a unit, unless samples differ in length.
    pub fn unit_elements(&self) -> usize {
        let axes = self.view.axes;
        self.unit_channels * axes.inner * (axes.total_outer / axes.samples)
    }

    pub fn tasks(&self) -> usize {
        self.chunks * self.blocks
    }

    /// The units of a task, in order.
    pub fn units(&self, task: usize) -> impl Iterator<Item = Unit> {
        let (axes, group_size) = (self.view.axes, self.view.group_size());
        let (chunk, block) = (task / self.blocks, task % self.blocks);
        let (bands, chunks) = (self.bands / self.batches, self.chunks / self.batches);
        even_part(bands, chunks, chunk % chunks).map(move |band| {
            let band = chunk / chunks * bands + band;
            let (sample, index) = if self.walk.crosses() {
                (band / self.across, band % self.across)
            } else {
                (band * self.unit_samples, block)
            };
            let start = index * self.unit_channels;
            let samples = self.unit_samples.min(axes.samples - sample);
            let channels = start..(samples * axes.channels).min(start + self.unit_channels);
            let first = sample * axes.groups;
            let statistics = first + channels.start / group_size..first + channels.end / group_size;
            Unit { sample, chunk, channels, statistics }
        })
    }

    /// It may be empty.
    pub fn piece(&self, unit: &Unit, index: usize) -> Piece {
        let cut = |whole: Range<usize>, step: usize| {
            let steps = even_part(whole.len().div_ceil(step), self.pieces, index);
            let at = |steps: usize| whole.end.min(whole.start + steps * step);
            at(steps.start)..at(steps.end)
        };
        let (outer, inner) = (self.view.outer(unit.sample), 0..self.view.axes.inner);
        match (self.pieces, self.splits_inner) {
            (1, _) => Piece { outer, inner },
            (_, true) => Piece { outer, inner: cut(inner, 4 * LANES) },
            (_, false) => Piece { outer: cut(outer, self.fold), inner },
        }
    }

    /// In a walk that crosses, the parameters that a piece covers.
    pub fn parameters_of(&self, unit: &Unit, piece: &Piece) -> Range<usize> {
        if self.walk == Walk::Rows {
            return piece.inner.clone();
        }
        let first = unit.sample * self.view.parameters();
        piece.outer.start - first..piece.outer.end - first
    }

    /// The longest `inner` of any piece.
    pub fn piece_width(&self) -> usize {
        let inner = self.view.axes.inner;
        if self.splits_inner { inner.div_ceil(self.pieces) + 4 * LANES } else { inner }
    }

    /// Whether `workers` do better to share each unit's pieces, at the price of a second parallel
    /// pass that finds less in the cache. The result is the same.
    pub fn shares_pieces(&self, workers: usize) -> bool {
        let tasks = self.tasks();
        let uneven = self.view.offsets.is_some() && tasks < 4 * workers;
        self.pieces > 1
            && workers > 1
            && (uneven || tasks.next_multiple_of(workers) * 4 > tasks * 5)
    }
}

fn unit_channels(problem: &Problem, walk: Walk, outer: usize, needs: Needs) -> usize {
    let (view, axes, size) = (problem.view, problem.view.axes, needs.size);
    if axes.strided_groups {
        return axes.channels;
    }
    let channel_bytes = outer * axes.inner * size;
    // Two threads can share a small input.
    let cached = (view.elements() * size / 2).clamp(LEAST_UNIT_BYTES, UNIT_BYTES) / channel_bytes;
    let mut step = view.group_size();
    let most = match walk {
        Walk::Planes => cached.min(TABLE_LEN),
        // Several rows share the cost of fetching their parameters, and of moving their sums to f64.
        Walk::Rows => (cached / 2).clamp(8, TABLE_LEN / 4),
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

/// The fewest channels that are whole groups or slots, and whole vectors.
fn strip_step(problem: &Problem) -> usize {
    let step = problem.slot_dim.unwrap_or(problem.view.group_size());
    step * (LANES >> (step * problem.view.axes.inner).trailing_zeros().min(LANES.ilog2()))
}

/// The samples to join, so that they outweigh the work of starting a unit.
fn unit_samples(problem: &Problem, walk: Walk, needs: Needs) -> usize {
    let (view, axes) = (problem.view, problem.view.axes);
    let is_regular = view.offsets.is_none() && !axes.strided_groups && !problem.is_ragged();
    if axes.samples == 1 || !is_regular || needs.modulated || walk.crosses() {
        return 1;
    }
    let (outer, width) = (axes.total_outer / axes.samples, view.row_len());
    let fold = layer_fold(width, outer, needs);
    let weight = if (fold * width).is_multiple_of(LANES) { 1 } else { 2 };
    let vectors = outer / fold * width.div_ceil(LANES);
    let can_layer = walk == Walk::Columns && weight * vectors <= LAYER_VECTORS;
    if !(can_layer || is_one_row(&view, walk, needs)) {
        return 1;
    }
    (TABLE_LEN / 2 / axes.channels).min(JOINED_ELEMENTS / (outer * width)).clamp(1, axes.samples)
}

/// Whether neighbouring samples together are one longer row.
fn is_one_row(view: &View, walk: Walk, needs: Needs) -> bool {
    // In the columns walk, each sample's signs start on a byte of their own.
    let continuous = needs.dense && !(needs.has_signs && walk == Walk::Columns);
    view.axes.total_outer == view.axes.samples && continuous
}

fn chunks(view: &View, bands: usize, chunk_bytes: usize, budget: usize) -> usize {
    let wanted = bands.min(4 * TASKS).min(view.elements().div_ceil(PIECE_ELEMENTS / 2));
    let Some(affordable) = budget.checked_div(chunk_bytes) else { return wanted };
    let uses = view.elements() / view.parameters();
    // A few threads are worth more memory and more sums.
    wanted.min(floor_power_of_two(affordable.min(uses / CHUNK_USES).max((uses / 16).min(4))))
}

/// The rows to join so that they fill whole packs, or else vectors, and outweigh the work of
/// starting a row.
fn fold(width: usize, rows: usize) -> usize {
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

/// The same for samples that are layers, which can leave no row over: the most that fit in a vector.
fn layer_fold(width: usize, rows: usize, needs: Needs) -> usize {
    // Each row's signs must start on a byte.
    let most = if needs.has_signs { 1 } else { LANES / width };
    (2..=most).rfind(|&fold| rows.is_multiple_of(fold)).unwrap_or(1)
}

fn floor_power_of_two(value: usize) -> usize {
    1 << value.max(1).ilog2()
}
