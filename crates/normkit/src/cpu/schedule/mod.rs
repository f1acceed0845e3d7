//! How a problem is cut up. Every cut that could change a result depends on its shape and the
//! instruction set alone.
//!
//! A *unit* is some whole groups of one sample, small enough to stay in cache between its two
//! passes where the shape allows. A *piece* is a range of a unit's positions. Sums are taken piece
//! by piece and merged in order, so the threads have no say in the result.

mod sizes;

use std::ops::Range;

pub use self::sizes::LANES;
use self::sizes::{
    APPLIED_ELEMENTS, APPLIED_ROWS, CACHED_BYTES, KIB, PIECE_ELEMENTS, PIECE_ROWS, SHORT_PLANE,
    SHORT_PLANE_ROWS, SPARE_STRIP_BYTES, TASKS, TASKS_A_WORKER, chunks, floor_power_of_two, fold,
    is_one_row, layer_fold, strip_step, tiles, unit_channels, unit_samples,
};
use super::kernel::Walk;
use super::parallel::even_part;
use crate::problem::{Problem, Strides, View};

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
    /// Whether the pass measures an `x` with gaps, whose samples then cannot be one run of rows.
    pub measures_gaps: bool,
    pub has_signs: bool,
    /// Whether each sample has parameters of its own.
    pub modulated: bool,
    /// If it also has parameter sums of its own, the totals a parameter that those are gathered into.
    pub totals_by_sample: Option<usize>,
    /// Whether the second sweep would gain by getting `g` from the first.
    pub keeps_gradient: bool,
    /// Whether a core's second-level cache is likely to hold a megabyte.
    pub has_large_cache: bool,
    /// How many rows lie interleaved in memory, and so must be in one unit. Usually 1.
    pub interleaved: usize,
    /// How many tensors the pass reads or writes.
    pub tensors: usize,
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
    /// the first. They have copies of its parameters, unless a walk that crosses lets them share those.
    pub unit_samples: usize,
    /// Whether those samples are the layers of a tile, instead of one longer row.
    pub layers_samples: bool,
    /// The parameters and their copies.
    pub parameters: usize,
    /// How many rows of a dense matrix the columns walk joins into one.
    pub fold: usize,
    pub pieces: usize,
    /// Whether pieces divide `inner` instead of `outer`.
    splits_inner: bool,
    /// Runs of bands. One task does a chunk's bands in order, into parameter sums of its own.
    pub chunks: usize,
    /// Equal runs of chunks whose sums are kept apart: the samples, or all as one.
    pub batches: usize,
    /// Whether samples are too many for that. A chunk then has whole samples, and its task gathers
    /// the sums of each before it starts the next.
    pub gathers_in_tasks: bool,
    /// Whether each unit is followed in memory by the next, and the cache can hold both.
    pub chains_units: bool,
    /// As in [`Needs`].
    pub interleaved: usize,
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
            unit_samples > 1 && walk.statistics_by_column() && !is_one_row(&view, walk, needs);
        let unit_channels = unit_channels * unit_samples;
        let (bands, blocks) = match walk {
            Walk::Rows | Walk::Positions => (axes.samples.div_ceil(unit_samples) * across, 1),
            _ => (axes.samples.div_ceil(unit_samples), across),
        };
        let fold = match walk {
            _ if layers_samples => layer_fold(walk, view.row_len(), outer, needs),
            Walk::Columns if blocks == 1 => fold(view.row_len(), outer),
            _ => 1,
        };

        // Partial results take a share of the input's size, or a little where that is small.
        // Transposed copies take half of it.
        let share = if needs.interleaved > 1 { 128 } else { 64 };
        let budget = (view.elements() / share * size).max(256 * KIB);
        let copies = if walk.crosses() && !needs.modulated { 1 } else { unit_samples };
        let parameters = view.parameters() * copies;
        let row_bytes = parameters * size_of::<f64>();
        let best = chunks(&view, bands, parameter_sums * row_bytes, budget);
        let gathers_in_tasks = needs.totals_by_sample.is_some() && best < axes.samples;
        let (chunks, batches) = match needs.totals_by_sample {
            Some(totals) if gathers_in_tasks => {
                let bytes = (parameter_sums + totals) * row_bytes;
                (chunks(&view, axes.samples.div_ceil(unit_samples), bytes, budget), 1)
            }
            Some(_) => (best - best % axes.samples, axes.samples),
            None => (best, 1),
        };

        let elements = unit_channels * outer * axes.inner;
        let wanted = TASKS.div_ceil(chunks * blocks).max(elements * size / CACHED_BYTES * 2);
        let affordable = budget / 2 / (axes.samples * axes.channels) / size_of::<[f64; 4]>();
        let mut pieces = wanted.min(elements / PIECE_ELEMENTS).min(affordable);
        if walk == Walk::Rows {
            // A task takes the same columns of every unit in its chunk.
            let for_tasks = TASKS.div_ceil(chunks).min(view.elements() / chunks / PIECE_ELEMENTS);
            pieces = for_tasks.max(tiles(axes.inner, needs)).min(affordable).min(axes.inner / KIB);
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
            parameters,
            fold,
            pieces,
            splits_inner,
            chunks,
            batches,
            gathers_in_tasks,
            chains_units,
            interleaved: needs.interleaved,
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
        let step = if self.gathers_in_tasks && self.walk.crosses() { self.across } else { 1 };
        let steps = even_part(bands / step, chunks, chunk % chunks);
        (steps.start * step..steps.end * step).map(move |band| {
            let band = chunk / chunks * bands + band;
            let (sample, index) = if self.walk.crosses() {
                (band / self.across * self.unit_samples, band % self.across)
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
            let later_rows = self.parameters - self.view.axes.inner;
            return piece.inner.start..piece.inner.end + later_rows;
        }
        let first = unit.sample * self.view.parameters();
        piece.outer.start - first..piece.outer.end - first
    }

    /// The parameters that a modulated unit uses, with the copies for its later samples.
    pub fn parameters_in(&self, unit: &Unit) -> Range<usize> {
        let samples = unit.channels.end.div_ceil(self.view.axes.channels);
        if self.walk.crosses() {
            0..samples * self.view.parameters()
        } else {
            unit.channels.clone()
        }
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
