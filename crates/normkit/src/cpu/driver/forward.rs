//! The forward pass: measure, then apply.

use std::ops::Range;

use super::bits::Signs;
use super::operands::{Operand, Operands, crossing};
use super::parameters::has_rows;
use super::pass::{Partial, Pass, SharedSlice, Sweeps};
use super::recast::Recast;
use super::scratch::{Scratch, Tables};
use super::stores::Stores;
use super::tables::Table;
use super::tiles::{Keeping, Sweep, Tiler, Total};
use super::{Machine, Normalizer};
use crate::cpu::Engine;
use crate::cpu::kernel::{Apply, Measure, Walk};
use crate::cpu::schedule::{Needs, Piece, Schedule, Unit};
use crate::cpu::simd::{Real, vectorized};
use crate::math::Moments;
use crate::problem::{Axes, DType, Input, Output, Problem, Result};

/// The largest share of a square sum that the mean's distance from the pivot may make up. Taking
/// it off then magnifies rounding errors at most fivefold.
const OFF_CENTRE: f64 = 0.8;

/// Each sweep brings a pivot about a million times closer, so these always suffice.
const MOST_SWEEPS: usize = 5;

/// A piece this large would be slow to read twice, so its first sixteenth chooses its pivots.
const SAMPLED_BYTES: usize = 256 * 1024;

/// Tensors that have been checked against the problem.
pub(crate) struct ForwardTensors<'a> {
    pub x: Input<'a>,
    pub y: Option<&'a Output<'a>>,
    pub residual: Option<Input<'a>>,
    pub signs: Option<&'a mut Signs>,
    /// Both or neither: `total = x + gate * branch` is written, and is what is normalised.
    pub branch: Option<Input<'a>>,
    pub total: Option<&'a Output<'a>>,
}

/// Where the input's moments go.
pub(crate) enum Measured<'a> {
    Into(&'a mut [Moments]),
    To(Taker<'a>),
}

/// Gets each run of statistics once, on any thread, with their moments as arrays.
type Taker<'a> = &'a (dyn Fn(Range<usize>, &[Partial]) + Sync);

impl Engine {
    /// Writes `y` if there is one, and the input's moments to `measured` if that is given.
    pub(crate) fn forward(
        &mut self,
        problem: &Problem,
        tensors: ForwardTensors,
        normalizer: Normalizer,
        measured: Option<Measured>,
    ) -> Result<()> {
        if problem.view.elements() == 0 {
            match measured {
                Some(Measured::Into(moments)) => moments.fill(Moments::default()),
                Some(Measured::To(take)) => (0..problem.view.statistics())
                    .for_each(|at| take(at..at + 1, &[Moments::default().to_array()])),
                None => {}
            }
            return Ok(());
        }
        let machine = Machine { level: self.level, executor: &*self.executor };
        match tensors.x.dtype() {
            DType::F64 => self.double.forward(machine, problem, tensors, normalizer, measured),
            _ => self.single.forward(machine, problem, tensors, normalizer, measured),
        }
    }
}

impl<F: Real> Scratch<F> {
    fn forward(
        &mut self,
        machine: Machine,
        problem: &Problem,
        tensors: ForwardTensors,
        normalizer: Normalizer,
        measured: Option<Measured>,
    ) -> Result<()> {
        let recast = Recast::of(problem);
        let (problem, stored, interleaved) = Recast::or(&recast, problem);
        let (view, dtype) = (&problem.view, tensors.x.dtype());
        let sweeps = match (normalizer, tensors.y, &measured) {
            (_, None, _) => Sweeps::Reduce,
            (Normalizer::Own, ..) => Sweeps::ReduceThenApply,
            (.., Some(_)) => Sweeps::SideBySide,
            (.., None) => Sweeps::Apply,
        };
        let mut operands = Operands {
            x: Operand::tensor(Some(tensors.x), stored),
            dy: Operand::ABSENT,
            residual: Operand::tensor(tensors.residual, stored),
            output: Operand::tensor(tensors.y.map(Output::as_input), stored),
            dresidual: Operand::ABSENT,
            signs: Operand::ABSENT,
            crossing: crossing(
                problem,
                stored,
                [tensors.branch, tensors.total.map(Output::as_input)],
                [None; 5],
            ),
        };
        let needs = Needs {
            size: dtype.size(),
            parameter_sums: 0,
            only_applies: sweeps == Sweeps::Apply,
            dense: operands.are_dense(stored),
            measures_gaps: sweeps != Sweeps::Apply && !operands.x.is_dense(stored),
            has_signs: tensors.signs.is_some(),
            modulated: has_rows(problem),
            totals_by_sample: None,
            keeps_gradient: false,
            has_large_cache: machine.has_large_cache(),
            interleaved,
            tensors: operands.count(),
        };
        let schedule = self.plan(machine, problem, needs)?;
        let parameters = self.parameters.prepare(machine.level, problem, &schedule)?;
        let fold = if needs.dense { schedule.fold } else { 1 };
        if let Some(signs) = tensors.signs {
            lay_out_signs(signs, &schedule, fold)?;
            operands.signs = Operand::signs_to_write(signs);
        }
        let (level, positions, schedule) = (machine.level, &self.positions[..], &schedule);
        let tiler = Tiler {
            level,
            dtype,
            problem,
            schedule,
            operands,
            parameters,
            positions,
            fold,
            frozen: false,
            keeping: Keeping::No,
            stores: Stores::of_pass(view, needs, measured.is_some()),
        };
        let (keeps_moments, measured, taker) = match measured {
            Some(Measured::Into(moments)) => (true, SharedSlice::new(moments), None),
            Some(Measured::To(take)) => (false, SharedSlice::new(&mut []), Some(take)),
            None => (false, SharedSlice::new(&mut []), None),
        };
        // A total that is written last can bypass the cache, but a half type must be rounded twice.
        let adds_last =
            sweeps == Sweeps::Apply || (tiler.stores == Stores::Streamed && dtype == F::DTYPE);
        let adds = tensors.branch.is_some();
        let pass =
            ForwardPass { tiler, normalizer, adds, adds_last, keeps_moments, measured, taker };
        self.runner.run(machine, schedule, sweeps, &pass);
        Ok(())
    }
}

/// Gives the signs a layout in which every row of a tile starts on a byte, so that threads share
/// none.
fn lay_out_signs(signs: &mut Signs, schedule: &Schedule, fold: usize) -> Result<()> {
    let (view, Axes { channels, inner, .. }) = (&schedule.view, schedule.view.axes);
    if !schedule.walk.statistics_by_column() {
        let plane = inner.next_multiple_of(8);
        return signs.reshape(view, channels * plane, plane);
    }
    let width = channels * inner;
    signs.reshape(view, if fold > 1 { width } else { width.next_multiple_of(8) }, inner)
}

struct ForwardPass<'a, F> {
    tiler: Tiler<'a, F>,
    normalizer: Normalizer<'a>,
    adds: bool,
    /// Whether the last sweep computes the total again and writes it, instead of the first.
    adds_last: bool,
    keeps_moments: bool,
    measured: SharedSlice<'a, Moments>,
    taker: Option<Taker<'a>>,
}

impl<F: Real> ForwardPass<'_, F> {
    /// Sums a piece about the pivots. Returns each group's pivot, and its sum, square sum and count.
    fn sums<'t>(
        &self,
        tables: &'t mut Tables<F>,
        unit: &Unit,
        piece: &Piece,
        total: Total,
    ) -> (&'t mut [F], [&'t [f64]; 3]) {
        let (pattern, ragged) = (self.tiler.pattern(unit), self.tiler.problem.is_ragged());
        let [pivots, table] = tables.coefficients.pick([Table::GroupPivot, Table::Pivot]);
        table[..pattern.groups].copy_from_slice(&pivots[..pattern.groups]);
        // Whole planes of a group lie side by side, and are quicker to sum as one row.
        let (schedule, axes) = (self.tiler.schedule, self.tiler.schedule.view.axes);
        let joins = schedule.walk == Walk::Planes
            && piece.inner.len() == axes.inner
            && !(ragged || axes.strided_groups);
        let joined = if joins { schedule.view.group_size() } else { 1 };
        if !joins {
            pattern.spread_groups(table);
        }
        let sweep =
            Sweep { centre: Table::Pivot, joined, third_sum: ragged, total, ..Sweep::PLAIN };
        let [sums, squares, counts] = if self.adds && total != Total::Read {
            self.tiler.sum::<Measure<true>>(tables, unit, piece, &sweep)
        } else {
            self.tiler.sum::<Measure<false>>(tables, unit, piece, &sweep)
        };
        if !joins {
            pattern.gather_groups(sums);
            pattern.gather_groups(squares);
        }
        if ragged {
            pattern.gather_groups(counts);
        } else {
            let count = piece.outer.len() * piece.inner.len() * (pattern.channels / pattern.groups);
            counts[..pattern.groups].fill(count as f64);
        }
        let pivots = &mut tables.coefficients.get(Table::GroupPivot)[..pattern.groups];
        (pivots, tables.totals.split().map(|sums| &sums[..pattern.groups]))
    }

    fn sample(&self, piece: &Piece) -> Option<Piece> {
        let Piece { outer, inner } = piece.clone();
        let group = outer.len() * inner.len();
        let first = |range: Range<usize>| range.start..range.start + range.len().div_ceil(16);
        if group < 256
            || group * self.tiler.schedule.planned_channels * self.tiler.dtype.size()
                < SAMPLED_BYTES
        {
            None
        } else if outer.len() >= 16 || self.tiler.schedule.walk.statistics_by_column() {
            Some(Piece { outer: first(outer), inner })
        } else {
            Some(Piece { outer, inner: first(inner) })
        }
    }
}

impl<F: Real> Pass<F> for ForwardPass<'_, F> {
    type Record = Moments;

    fn slots(&self, unit: &Unit) -> Range<usize> {
        unit.statistics.clone()
    }

    #[inline]
    fn merge(total: &mut Partial, part: &Partial) {
        *total = Moments::from_array(*total).merge(Moments::from_array(*part)).to_array();
    }

    fn begin(&self, tables: &mut Tables<F>, unit: &Unit) {
        self.tiler.load_known(tables, unit, self.normalizer);
    }

    /// One sweep sums `x - pivot` and its square. That is accurate if the pivot is within two
    /// deviations of the mean, which the sums themselves show; if not, it sweeps again about the
    /// mean that it found.
    fn reduce(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, partials: &mut [Partial]) {
        let (level, centred) = (self.tiler.level, self.tiler.problem.remove_mean);
        tables.coefficients.get(Table::GroupPivot)[..partials.len()].fill(F::default());
        if let Some(sample) = self.sample(piece).filter(|_| centred) {
            let (pivots, [sums, _, counts]) = self.sums(tables, unit, &sample, Total::Computed);
            for ((pivot, sum), count) in pivots.iter_mut().zip(sums).zip(counts) {
                *pivot = F::from_f64(sum / count.max(1.0));
            }
        }
        for sweep in 1..=MOST_SWEEPS {
            let total = match sweep {
                _ if self.adds_last => Total::Computed,
                1 => Total::Written,
                _ => Total::Read,
            };
            let (pivots, found) = self.sums(tables, unit, piece, total);
            if centred && sweep < MOST_SWEEPS && vectorized!(level, move_pivots(pivots, found)) {
                continue;
            }
            return vectorized!(level, {
                let centred = self.tiler.problem.remove_mean;
                let groups = pivots.iter().zip(by_group(found));
                for (partial, (pivot, [sum, square, count])) in partials.iter_mut().zip(groups) {
                    let sum = if centred { sum } else { 0.0 };
                    *partial = Moments::about(pivot.to_f64(), count, sum, square).to_array();
                }
            });
        }
    }

    fn records(
        &self,
        unit: &Unit,
    ) -> (&SharedSlice<'_, Moments>, impl Iterator<Item = Range<usize>>) {
        (&self.measured, self.keeps_moments.then(|| unit.statistics.clone()).into_iter())
    }

    fn record(_: usize, totals: &[Partial], measured: &mut [Moments]) {
        measured
            .iter_mut()
            .zip(totals)
            .for_each(|(slot, &total)| *slot = Moments::from_array(total));
    }

    fn recorded(&self, unit: &Unit, totals: &[Partial]) {
        if let Some(take) = self.taker {
            take(unit.statistics.clone(), totals);
        }
    }

    fn complete(&self, tables: &mut Tables<F>, unit: &Unit, totals: &[Partial]) {
        let moments = totals.iter().copied().map(Moments::from_array);
        self.tiler.load_moments(tables, unit, moments);
    }

    fn apply(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, cached: bool) {
        let total = if self.adds_last { Total::Written } else { Total::Read };
        self.tiler.run::<Apply>(tables, unit, piece, &Sweep { cached, total, ..Sweep::PLAIN });
    }
}

#[inline(always)]
fn by_group([sums, squares, counts]: [&[f64]; 3]) -> impl Iterator<Item = [f64; 3]> {
    sums.iter().zip(squares).zip(counts).map(|((&sum, &square), &count)| [sum, square, count])
}

/// Moves each pivot that is too far from its mean to that mean. Returns whether any moved.
#[inline(always)]
fn move_pivots<F: Real>(pivots: &mut [F], found: [&[f64]; 3]) -> bool {
    let is_off = |[sum, square, count]: [f64; 3]| {
        (sum * sum > OFF_CENTRE * count * square) | (square == f64::INFINITY)
    };
    // Most calls end here, with no division.
    if !by_group(found).fold(false, |any, group| any | is_off(group)) {
        return false;
    }
    let mut any = false;
    for (pivot, group @ [sum, _, count]) in pivots.iter_mut().zip(by_group(found)) {
        let mean = F::from_f64(pivot.to_f64() + sum / count);
        let moves = is_off(group) & (mean.to_f64() != pivot.to_f64()) & mean.to_f64().is_finite();
        (*pivot, any) = (if moves { mean } else { *pivot }, any | moves);
    }
    any
}
