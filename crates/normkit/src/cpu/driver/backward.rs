//! The backward pass: sum the gradients, then apply them.

use std::array;
use std::ops::Range;

use super::bits::Signs;
use super::gradients::{Gradients, Kept};
use super::ledger::{Gatherer, Ledger, Part, Stage, of_channels};
use super::operands::{Operand, Operands, crossing};
use super::parameters::{differs_by_sample, has_rows};
use super::pass::{Partial, Pass, SharedSlice, Sweeps};
use super::recast::Recast;
use super::scratch::{Scratch, Tables, grow};
use super::stores::Stores;
use super::tables::{Table, floor};
use super::tiles::{Keeping, Sweep, Tiler};
use super::{Machine, Normalizer};
use crate::cpu::Engine;
use crate::cpu::kernel::{GradientApply, GradientSums, LateSums, Memory, SUMS, is_smooth};
use crate::cpu::schedule::{Needs, Piece, Unit};
use crate::cpu::simd::{Real, vectorized};
use crate::math::Estimator;
use crate::problem::{Activation, DType, Input, Output, Problem, Result};

/// Tensors that have been checked against the problem.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BackwardTensors<'a> {
    pub x: Input<'a>,
    pub dy: Input<'a>,
    pub residual: Option<Input<'a>>,
    /// From a forward pass over the same problem and type.
    pub signs: Option<&'a Signs>,
    /// After an add, `x` is the total. The branch is needed for the gate's gradient.
    pub dtotal: Option<Input<'a>>,
    pub branch: Option<Input<'a>>,
}

/// How the input's gradient flows through the statistics. Sums that cross shards are BatchNorm's,
/// as `[sum, channel]`, with the weights applied.
pub(crate) enum Flow<'a> {
    /// It does not.
    Frozen,
    /// By this input's sums.
    Own,
    /// By sums over more shards. This shard's go here, and `dx` must wait.
    Reported(&'a mut [f64]),
    /// By these sums over all shards.
    Given(&'a [f64]),
}

impl Engine {
    pub(crate) fn backward(
        &mut self,
        problem: &Problem,
        tensors: BackwardTensors,
        mut gradients: Gradients,
        normalizer: Normalizer,
        flow: Flow,
    ) -> Result<()> {
        if problem.view.elements() == 0 {
            if let Flow::Reported(sums) = flow {
                sums.fill(0.0);
            }
            gradients.write_zeros(problem);
            return Ok(());
        }
        let machine = Machine { level: self.level, executor: &*self.executor };
        match tensors.x.dtype() {
            DType::F64 => {
                self.double.backward(machine, problem, tensors, gradients, normalizer, flow)
            }
            _ => self.single.backward(machine, problem, tensors, gradients, normalizer, flow),
        }
    }
}

impl<F: Real> Scratch<F> {
    fn backward(
        &mut self,
        machine: Machine,
        problem: &Problem,
        tensors: BackwardTensors,
        mut gradients: Gradients,
        normalizer: Normalizer,
        flow: Flow,
    ) -> Result<()> {
        let (original, recast) = (problem, Recast::of(problem));
        let (problem, stored, interleaved) = Recast::or(&recast, problem);
        let (view, dtype) = (&problem.view, tensors.x.dtype());
        let (frozen, reported, given) = match flow {
            Flow::Frozen => (true, None, None),
            Flow::Own => (false, None, None),
            Flow::Reported(sums) => (false, Some(sums), None),
            Flow::Given(sums) => (false, None, Some(sums)),
        };
        let kept = gradients.kept(problem, reported.is_some());
        let Gradients { dx, dresidual, dscale, dshift, dgate, dbranch, .. } = &gradients;
        let [dx, dresidual, dscale, dshift, dgate, dbranch] =
            [dx, dresidual, dscale, dshift, dgate, dbranch]
                .map(|at| at.as_ref().map(Output::as_input));
        let branch = dgate.and(tensors.branch);
        let operands = Operands {
            x: Operand::tensor(Some(tensors.x), stored),
            dy: Operand::tensor(Some(tensors.dy), stored),
            residual: Operand::tensor(tensors.residual, stored),
            output: Operand::tensor(dx, stored),
            dresidual: Operand::tensor(dresidual, stored),
            signs: tensors.signs.map_or(Operand::ABSENT, Operand::signs),
            crossing: crossing(
                problem,
                stored,
                [branch, None],
                [tensors.dtotal, dscale, dshift, dgate, dbranch],
            ),
        };
        let flows = dx.or(dbranch).or(dgate).is_some() && !frozen;
        let writes = dx.or(dresidual).is_some()
            || operands
                .crossing
                .is_some_and(|at| at.outputs().into_iter().any(Operand::is_present));
        let sweeps = match (kept.early > 0, writes || kept.late > 0) {
            _ if flows && given.is_none() => Sweeps::ReduceThenApply,
            (true, true) => Sweeps::SideBySide,
            (true, false) => Sweeps::Reduce,
            (false, true) => Sweeps::Apply,
            (false, false) => return Ok(()),
        };
        let needs = Needs {
            size: dtype.size(),
            parameter_sums: kept.all(),
            only_applies: sweeps == Sweeps::Apply,
            dense: operands.are_dense(stored),
            measures_gaps: false,
            has_signs: tensors.signs.is_some(),
            modulated: has_rows(problem),
            totals_by_sample: (kept.gathers && differs_by_sample(problem)).then(|| kept.totals()),
            keeps_gradient: sweeps == Sweeps::ReduceThenApply
                && writes
                && is_smooth(problem.activation),
            has_large_cache: machine.has_large_cache(),
            interleaved,
            tensors: operands.count(),
        };
        let schedule = self.plan(machine, problem, needs)?;
        let parameters = self.parameters.prepare(machine.level, problem, &schedule)?;
        let ledger = Ledger::new(&schedule, kept);
        grow(&mut self.parameter_sums, ledger.len())?;
        let sums = &mut self.parameter_sums[..ledger.len()];
        sums.fill(0.0);

        let stores = Stores::of_pass(view, needs, true);
        // Writing a large `dx` twice would cost a pass through memory. The first sweep skips padding.
        let has_room = dx.is_some()
            && dtype == F::DTYPE
            && stores != Stores::Streamed
            && !problem.is_ragged()
            && interleaved == 1;
        let keeping = match needs.keeps_gradient {
            true if self.runner.keeps_gradient => Keeping::InScratch,
            true if has_room => Keeping::InOutput,
            _ => Keeping::No,
        };
        let fold = if needs.dense && operands.signs.is_dense(view) { schedule.fold } else { 1 };
        let (level, positions, schedule) = (machine.level, &self.positions[..], &schedule);
        let tiler = &Tiler {
            level,
            dtype,
            problem,
            schedule,
            operands,
            parameters,
            positions,
            fold,
            frozen,
            keeping,
            stores,
        };
        let slope_needs_x = problem.activation != Activation::Identity && tensors.signs.is_none();
        let applies_to_x = slope_needs_x || flows || dscale.is_some();
        let gatherer =
            Gatherer { ledger, tiler, gradients: &gradients, all: SharedSlice::new(sums) };
        let pass = BackwardPass { tiler, normalizer, given, kept, writes, applies_to_x, gatherer };
        self.runner.run(machine, schedule, sweeps, &pass);
        if kept.all() == 0 {
            return Ok(());
        }
        let sums = ledger.close(tiler, &gradients, sums);
        let weighted = sums.iter().zip(parameters.weight.iter().cycle());
        for (slot, (sum, weight)) in reported.unwrap_or_default().iter_mut().zip(weighted) {
            *slot = weight.to_f64() * sum;
        }
        if !sums.is_empty() {
            gradients.write_parameters(level, original, of_channels(sums, problem, original));
        }
        Ok(())
    }
}

struct BackwardPass<'a, F> {
    tiler: &'a Tiler<'a, F>,
    normalizer: Normalizer<'a>,
    given: Option<&'a [f64]>,
    kept: Kept,
    /// Whether the second sweep writes a tensor, and whether it needs `x` for that.
    writes: bool,
    applies_to_x: bool,
    gatherer: Gatherer<'a, F>,
}

impl<F: Real> BackwardPass<'_, F> {
    /// In a walk that crosses, some of a chunk's sums for a kernel to add to.
    fn piece_sums(&self, unit: &Unit, piece: &Piece, sums: Range<usize>) -> [Memory<f64>; SUMS] {
        // A task has a chunk's units, and either all their parameters or one piece's.
        let parameters = self.tiler.schedule.parameters_of(unit, piece);
        let Gatherer { ledger, all, .. } = &self.gatherer;
        let memory = |which| all.memory(ledger.sums(unit.chunk, which, &parameters));
        array::from_fn(|index| sums.clone().nth(index).map_or(Memory::ABSENT, memory))
    }

    /// In a walk that crosses, gathers what a sweep has summed of a piece, if that ends its sample.
    fn gather_piece(&self, stage: Stage, unit: &Unit, piece: &Piece) {
        let schedule = self.tiler.schedule;
        if schedule.gathers_in_tasks && unit.channels.end >= schedule.view.axes.channels {
            let columns = schedule.parameters_of(unit, piece);
            let columns = columns.start..columns.end.min(schedule.parameters_in(unit).end);
            self.gatherer.gather(stage, Part { chunk: unit.chunk, sample: unit.sample, columns });
        }
    }

    fn crosses(&self) -> bool {
        self.tiler.schedule.walk.crosses()
    }

    /// Turns each channel's weighted sums, in `tables.totals`, into the coefficients of `dx`.
    fn load_flow(&self, tables: &mut Tables<F>, unit: &Unit) {
        let Normalizer::Moments(moments) = self.normalizer else { return };
        let (pattern, problem) = (self.tiler.pattern(unit), self.tiler.problem);
        let [plain, weighted, _] = tables.totals.split();
        pattern.gather_groups(plain);
        pattern.gather_groups(weighted);

        let [factors, corrections, scales, via_variances, via_means] = tables.coefficients.pick([
            Table::InverseDeviation,
            Table::Correction,
            Table::EntryInverseDeviation,
            Table::ViaVariance,
            Table::ViaMean,
        ]);
        let groups = moments[unit.statistics.clone()].iter().zip(plain.iter().zip(&*weighted));
        vectorized!(self.tiler.level, {
            let (centred, estimator, floor) =
                (problem.remove_mean, problem.estimator(), floor(problem));
            for ((via_variance, via_mean), (moments, (plain, weighted))) in
                via_variances.iter_mut().zip(&mut *via_means).zip(groups)
            {
                let divisor = moments.divisor(estimator);
                let is_floored = moments.square_sum() < floor * divisor;
                *via_variance = F::from_f64(if is_floored { 0.0 } else { -weighted / divisor });
                *via_mean = F::from_f64(if centred {
                    -plain / moments.divisor(Estimator::Biased)
                } else {
                    0.0
                });
            }
        });
        pattern.groups_to_channels(via_variances);
        pattern.groups_to_channels(via_means);
        // Unless the walk crosses, the kernel has `x - mean`, not `xh`.
        if !self.crosses() {
            let statistics = factors[..pattern.channels].iter().zip(&*corrections);
            for ((via_variance, via_mean), (&scale, &shift)) in
                via_variances.iter_mut().zip(&mut *via_means).zip(statistics)
            {
                (*via_variance, *via_mean) =
                    (*via_variance * scale, *via_variance * shift + *via_mean);
            }
            scales[..pattern.channels].copy_from_slice(&factors[..pattern.channels]);
            [scales, via_variances, via_means]
                .into_iter()
                .for_each(|table| pattern.spread_channels(table));
        }
    }
}

impl<F: Real> Pass<F> for BackwardPass<'_, F> {
    type Record = f64;

    fn slots(&self, unit: &Unit) -> Range<usize> {
        let first = unit.sample * self.tiler.problem.view.axes.channels;
        first + unit.channels.start..first + unit.channels.end
    }

    #[inline]
    fn merge(total: &mut Partial, part: &Partial) {
        total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
    }

    fn begin(&self, tables: &mut Tables<F>, unit: &Unit) {
        self.tiler.load_known(tables, unit, self.normalizer);
        if let Some(given) = self.given {
            let given = given.chunks(self.tiler.problem.view.parameters());
            for (table, sums) in tables.totals.split().into_iter().zip(given) {
                table[..unit.channels.len()].copy_from_slice(&sums[unit.channels.clone()]);
            }
            self.load_flow(tables, unit);
        }
    }

    fn reduce(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, partials: &mut [Partial]) {
        let parameter_sums =
            self.crosses().then(|| self.piece_sums(unit, piece, 0..self.kept.early));
        let sweep = Sweep { third_sum: self.kept.early == SUMS, parameter_sums, ..Sweep::PLAIN };
        let [plain, weighted, slopes] = self.tiler.sum::<GradientSums>(tables, unit, piece, &sweep);
        let mut rows = partials.as_flattened_mut().chunks_exact_mut(unit.channels.len());
        let mut next = |sums: &[f64]| {
            let row = rows.next().expect("a partial has room for each sum");
            row.copy_from_slice(&sums[..row.len()]);
            row
        };
        let (plain, weighted) = (next(plain), next(weighted));
        if sweep.third_sum {
            next(slopes);
        }
        if self.crosses() {
            self.gather_piece(Stage::Early, unit, piece);
        } else {
            // The kernel summed `g * (x - mean)`; this makes it `g * xh`.
            let [scales, corrections] =
                tables.coefficients.pick([Table::InverseDeviation, Table::Correction]);
            let each = weighted.iter_mut().zip(plain).zip(scales.iter().zip(corrections));
            vectorized!(self.tiler.level, {
                for ((weighted, plain), (scale, shift)) in each {
                    *weighted = *weighted * scale.to_f64() + *plain * shift.to_f64();
                }
            });
        }
    }

    fn records(&self, unit: &Unit) -> (&SharedSlice<'_, f64>, impl Iterator<Item = Range<usize>>) {
        let kept = if self.crosses() { 0 } else { self.kept.early };
        let Gatherer { ledger, all, .. } = &self.gatherer;
        (all, (0..kept).map(|which| ledger.sums(unit.chunk, which, &unit.channels)))
    }

    fn record(which: usize, totals: &[Partial], sums: &mut [f64]) {
        sums.iter_mut().zip(row_of(totals, which)).for_each(|(sum, total)| *sum += total);
    }

    fn recorded(&self, unit: &Unit, _: &[Partial]) {
        if self.tiler.schedule.gathers_in_tasks && !self.crosses() {
            let (chunk, sample, columns) = (unit.chunk, unit.sample, unit.channels.clone());
            self.gatherer.gather(Stage::Early, Part { chunk, sample, columns });
        }
    }

    fn complete(&self, tables: &mut Tables<F>, unit: &Unit, totals: &[Partial]) {
        for (which, table) in tables.totals.split().into_iter().enumerate().take(2) {
            let (table, sums) = (&mut table[..totals.len()], row_of(totals, which));
            // A walk that crosses has applied its weights already.
            if self.crosses() {
                table.copy_from_slice(sums);
                continue;
            }
            let weights = &tables.sample.or(self.tiler.parameters).weight[unit.channels.clone()];
            let each = table.iter_mut().zip(sums).zip(weights);
            vectorized!(self.tiler.level, {
                each.for_each(|((slot, sum), weight)| *slot = sum * weight.to_f64());
            });
        }
        self.load_flow(tables, unit);
    }

    fn apply(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, cached: bool) {
        if self.kept.late > 0 {
            let sums = Some(self.piece_sums(unit, piece, self.kept.early..self.kept.all()));
            let sweep = Sweep { parameter_sums: sums, has_statistic_sums: false, ..Sweep::PLAIN };
            self.tiler.run::<LateSums>(tables, unit, piece, &sweep);
            self.gather_piece(Stage::Late, unit, piece);
        }
        if self.writes {
            let sweep = Sweep { reads_x: self.applies_to_x, cached, ..Sweep::PLAIN };
            self.tiler.run::<GradientApply>(tables, unit, piece, &sweep);
        }
    }
}

/// A unit's partials hold one row for each sum, so that their loops need no shuffles.
fn row_of(partials: &[Partial], which: usize) -> &[f64] {
    &partials.as_flattened()[which * partials.len()..][..partials.len()]
}
