//! The backward pass: sum the gradients, then apply them.

use std::array;
use std::ops::Range;

use super::bits::Signs;
use super::gradients::{Gradients, Kept};
use super::operands::{Operand, Operands, crossing};
use super::parameters::{differs_by_sample, has_rows};
use super::pass::{Partial, Pass, SharedSlice, Sweeps};
use super::pattern::{add_repeats, add_runs};
use super::recast::Recast;
use super::scratch::{Scratch, Tables, grow};
use super::stores::Stores;
use super::tables::{Table, floor};
use super::tiles::{Keeping, Sweep, Tiler};
use super::{Machine, Normalizer};
use crate::cpu::Engine;
use crate::cpu::kernel::{GradientApply, GradientSums, LateSums, Memory, SUMS, is_smooth};
use crate::cpu::parallel::MOST_PARTS;
use crate::cpu::schedule::{Needs, Piece, Unit};
use crate::cpu::simd::{Real, vectorized};
use crate::math::Estimator;
use crate::problem::{Activation, DType, Input, Output, Problem, Result, Span};

/// The fewest samples whose sums outweigh the totals that they are gathered into.
const SAMPLES_A_RUN: usize = 16;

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
            gradients.write_zeros(self.level, problem);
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
        let mut kept = gradients.kept(problem);
        kept.early = kept.early.max(if reported.is_some() { 2 } else { 0 });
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
            sums_by_sample: kept.all() > 0 && differs_by_sample(problem),
            keeps_gradient: sweeps == Sweeps::ReduceThenApply
                && writes
                && is_smooth(problem.activation),
            has_large_cache: machine.has_large_cache(),
            interleaved,
            tensors: operands.count(),
        };
        let schedule = self.plan(machine, problem, needs)?;
        let parameters = self.parameters.prepare(machine.level, problem, &schedule)?;
        let (count, chunks) = (view.parameters(), schedule.chunks / schedule.batches);
        let chunk_len = kept.all() * schedule.parameters;
        let gathers = needs.modulated && kept.all() > 0;
        // Runs of samples gather their sums apart, so that threads can share that work.
        let run = schedule.batches_at_once.div_ceil(MOST_PARTS).max(SAMPLES_A_RUN);
        let runs = if gathers { schedule.batches_at_once.div_ceil(run) } else { 0 };
        let run_len = (kept.early + 4) * count;
        let gathered_len = runs * run_len;
        let sums_len = schedule.batches_at_once * chunks * chunk_len;
        grow(&mut self.parameter_sums, sums_len + gathered_len)?;
        let (sums, gathered) =
            self.parameter_sums[..sums_len + gathered_len].split_at_mut(sums_len);
        sums.fill(0.0);
        gathered.fill(0.0);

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
        for first in (0..schedule.batches).step_by(schedule.batches_at_once) {
            let batches = first..schedule.batches.min(first + schedule.batches_at_once);
            let pass = BackwardPass {
                tiler,
                normalizer,
                given,
                kept,
                writes,
                applies_to_x,
                first_chunk: first * chunks,
                sums: SharedSlice::new(sums),
            };
            let tasks = chunks * schedule.blocks;
            self.runner.run(machine, schedule, first * tasks..batches.end * tasks, sweeps, &pass);
            if chunk_len == 0 {
                return Ok(());
            }
            if !gathers {
                vectorized!(level, add_repeats(sums, chunk_len));
                break;
            }
            let batch_len = chunks * chunk_len;
            let parts = batches.clone().step_by(run).zip(sums.chunks_mut(run * batch_len));
            let parts = parts.zip(gathered.chunks_mut(run_len));
            self.runner.workers.for_each(machine.executor, parts, |((first, sums), gathered)| {
                for (sample, sums) in (first..batches.end).zip(sums.chunks_mut(batch_len)) {
                    vectorized!(level, {
                        add_repeats(sums, chunk_len);
                        let own = &mut sums[..chunk_len];
                        gradients.add_sample(tiler, sample, kept, own, gathered);
                    });
                    sums.fill(0.0);
                }
            });
        }

        let (sums, copied) = (if gathers { gathered } else { sums }, schedule.parameters);
        if gathers {
            add_repeats(sums, run_len);
            let shared = array::from_fn(|which| &sums[(kept.early + which) * count..][..count]);
            gradients.write_modulations(level, problem, Span::Shared, 0, shared);
        }
        if kept.early > 0 {
            for which in (0..kept.early).filter(|_| copied > count) {
                add_repeats(&mut sums[which * copied..][..copied], count);
                sums.copy_within(which * copied..which * copied + count, which * count);
            }
            let weighted = sums.iter().zip(parameters.weight.iter().cycle());
            for (slot, (sum, weight)) in reported.unwrap_or_default().iter_mut().zip(weighted) {
                *slot = weight.to_f64() * sum;
            }
            if view.has_parameters_for_each_row() {
                let channels = original.view.parameters();
                add_runs(sums, kept.early * channels, count / channels);
            }
            gradients.write_parameters(level, original, sums);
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
    /// The chunk that the sums start with.
    first_chunk: usize,
    sums: SharedSlice<'a, f64>,
}

impl<F: Real> BackwardPass<'_, F> {
    /// Where one of the sums of a unit's chunk lies, for some of the parameters.
    fn chunk_sums(&self, unit: &Unit, which: usize, parameters: &Range<usize>) -> Range<usize> {
        let row = (unit.chunk - self.first_chunk) * self.kept.all() + which;
        let start = row * self.tiler.schedule.parameters;
        start + parameters.start..start + parameters.end
    }

    /// In a walk that crosses, some of those sums for a kernel to add to.
    fn piece_sums(&self, unit: &Unit, piece: &Piece, sums: Range<usize>) -> [Memory<f64>; SUMS] {
        // A task has a chunk's units, and either all their parameters or one piece's.
        let parameters = self.tiler.schedule.parameters_of(unit, piece);
        let memory = |which| self.sums.memory(self.chunk_sums(unit, which, &parameters));
        array::from_fn(|index| sums.clone().nth(index).map_or(Memory::ABSENT, memory))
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
        if !self.crosses() {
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
        (&self.sums, (0..kept).map(|which| self.chunk_sums(unit, which, &unit.channels)))
    }

    fn record(which: usize, totals: &[Partial], sums: &mut [f64]) {
        sums.iter_mut().zip(row_of(totals, which)).for_each(|(sum, total)| *sum += total);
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
