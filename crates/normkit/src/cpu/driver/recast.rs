//! Problems whose own walk would fill few lanes, recast for the rows walk.
//!
//! The choice follows from the problem alone, on any instruction set, since both passes share the
//! layout of the signs and must see the same side of a kink.

use super::parameters::differs_by_sample;
use crate::cpu::simd::CACHE_LINE;
use crate::problem::{Axes, Layout, Problem, Result, Strides, View};

/// Past this, or from a cache line of positions, transposed copies cost more than the empty lanes.
const MOST_POSITIONS: usize = 8;

/// Planes shorter than this repay a parameter for each value, the shortest in the fewest samples.
const SHORT_PLANE: usize = 32;
/// The fewest values in a group that gain by being a row.
const SHORTEST_GROUP: usize = 3;
/// The most values in a sample whose parameters and sums take about a megabyte.
const LONGEST_SAMPLE: usize = 16 * 1024;

pub struct Recast<'a> {
    problem: Problem<'a>,
    /// The tensors as they lie in memory, with a row for each sample.
    stored: View<'a>,
    /// How many of the new rows lie interleaved there.
    interleaved: usize,
}

impl<'a> Recast<'a> {
    #[inline]
    pub fn of(problem: &Problem<'a>) -> Option<Self> {
        let recast = if has_few_positions(problem) {
            Self::transposed(problem)
        } else if has_short_planes(problem) {
            Self::by_groups(problem)
        } else {
            return None;
        };
        Some(recast.expect("the shape was checked"))
    }

    /// Its three parts, or the same for a problem that runs as it is.
    #[inline]
    pub fn or<'b>(
        recast: &'b Option<Self>,
        plain: &'b Problem<'a>,
    ) -> (&'b Problem<'a>, &'b View<'a>, usize) {
        let parts = |of: &'b Self| (&of.problem, &of.stored, of.interleaved);
        recast.as_ref().map_or((plain, &plain.view, 1), parts)
    }

    /// Layer or RMS norm over the channels, with a row for each position.
    #[cold]
    fn transposed(problem: &Problem<'a>) -> Result<Self> {
        let (samples, positions) = (problem.view.axes.samples, problem.view.axes.channels);
        let view = View::matrix(samples * positions, problem.view.parameters())
            .with_samples(if differs_by_sample(problem) { samples } else { 1 })?;
        let stored = View::across_batch(&[samples, problem.view.row_len()], Layout::ChannelsLast)?;
        Ok(Self { problem: Problem { view, ..problem.clone() }, stored, interleaved: positions })
    }

    /// Group norm with a row for each group, and a parameter for each value of a sample.
    #[cold]
    fn by_groups(problem: &Problem<'a>) -> Result<Self> {
        let (Axes { samples, groups, .. }, parameters) =
            (problem.view.axes, problem.view.row_len());
        let width = parameters / groups;
        let stored = View::per_sample(&[samples, groups, width], Layout::ChannelsFirst, None)?;
        let parameter_strides = Strides { channel: width, inner: 1, ..Strides::default() };
        let view = View { axes: Axes { parameters, parameter_strides, ..stored.axes }, ..stored };
        Ok(Self { problem: Problem { view, ..problem.clone() }, stored, interleaved: 1 })
    }
}

#[inline]
fn has_few_positions(problem: &Problem) -> bool {
    let Axes { channels: positions, parameter_strides, .. } = problem.view.axes;
    parameter_strides.outer > 0
        && positions <= MOST_POSITIONS
        && positions * problem.dtype.size() < CACHE_LINE
}

/// Whether a group norm would spend longer on starting its planes than on their values.
#[inline]
fn has_short_planes(problem: &Problem) -> bool {
    let (view, Axes { samples, channels, groups, inner, .. }) = (problem.view, problem.view.axes);
    // With one group, the rows are read in the order of memory.
    let short = if groups == 1 { 2 * SHORT_PLANE } else { SHORT_PLANE };
    // Planes of one value have a parameter for each already.
    let tables = if inner == 1 { SHORTEST_GROUP * groups } else { view.row_len() };
    let fewest = if inner == 1 && channels >= SHORT_PLANE * groups { 1 } else { 2 };
    channels > groups
        && view.axes.total_outer == samples
        && inner < short
        && samples >= (inner * inner / 8).max(fewest)
        && view.row_len() >= SHORTEST_GROUP * groups
        && tables <= LONGEST_SAMPLE
        && !(view.axes.strided_groups || view.offsets.is_some() || problem.is_ragged())
        && problem.scale.or(problem.shift).is_none()
}
