//! The backward pass: sum the gradients, then apply them.

use std::array;
use std::ops::Range;

use super::bits::Signs;
use super::operands::{Operand, Operands};
use super::pass::{Partial, Pass, SharedSlice, Sweeps};
use super::pattern::add_repeats;
use super::scratch::{Scratch, Tables, grow};
use super::tables::Table;
use super::tiles::{Sweep, Tiler};
use super::{Machine, Normalizer};
use crate::cpu::Engine;
use crate::cpu::kernel::{GradientApply, GradientSums, Memory, SUMS};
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
    #[expect(dead_code, reason = "refused before a pass")]
    pub dtotal: Option<Input<'a>>,
    #[expect(dead_code, reason = "refused before a pass")]
    pub branch: Option<Input<'a>>,
}

/// The gradients that are wanted.
#[derive(Debug, Default)]
pub(crate) struct Gradients<'a> {
    pub dx: Option<Output<'a>>,
    pub dresidual: Option<Output<'a>>,
    pub dweight: Option<Output<'a>>,
    pub dbias: Option<Output<'a>>,
    pub dslopes: Option<Output<'a>>,
    #[expect(dead_code, reason = "refused before a pass")]
    pub dscale: Option<Output<'a>>,
    #[expect(dead_code, reason = "refused before a pass")]
    pub dshift: Option<Output<'a>>,
    #[expect(dead_code, reason = "refused before a pass")]
    pub dbranch: Option<Output<'a>>,
    #[expect(dead_code, reason = "refused before a pass")]
    pub dgate: Option<Output<'a>>,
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

impl Gradients<'_> {
    /// How many of a kernel's sums the parameters need.
    fn parameter_sums(&self) -> usize {
        match (&self.dslopes, self.dweight.is_some() || self.dbias.is_some()) {
            (Some(_), _) => 3,
            (None, true) => 2,
            (None, false) => 0,
        }
    }

    /// Writes the parameters' gradients from `sums`, which is `[sum, parameter]`.
    fn write_parameters(&mut self, problem: &Problem, sums: &mut [f64]) {
        let count = problem.view.parameters();
        let (plain, rest) = sums.split_at_mut(count);
        let (weighted, rest) = rest.split_at_mut(count);
        if let Some(noise) = problem.noise {
            for ((weighted, plain), (gain, shift)) in
                weighted.iter_mut().zip(&*plain).zip(noise.draws())
            {
                *weighted = gain * *weighted + shift * plain;
            }
        }
        if self.dslopes.as_ref().is_some_and(|dslopes| dslopes.as_input().len() != count) {
            rest[0] = rest[..count].iter().sum();
        }
        for (gradient, sums) in
            [(&mut self.dbias, plain), (&mut self.dweight, weighted), (&mut self.dslopes, rest)]
        {
            if let Some(gradient) = gradient {
                gradient.copy_from(sums);
            }
        }
    }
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
            let Gradients { dweight, dbias, dslopes, .. } = &mut gradients;
            [dweight, dbias, dslopes]
                .into_iter()
                .flatten()
                .for_each(|output| output.copy_from(&[]));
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
        let (view, dtype) = (&problem.view, tensors.x.dtype());
        let (frozen, reported, given) = match flow {
            Flow::Frozen => (true, None, None),
            Flow::Own => (false, None, None),
            Flow::Reported(sums) => (false, Some(sums), None),
            Flow::Given(sums) => (false, None, Some(sums)),
        };
        let kept = gradients.parameter_sums().max(if reported.is_some() { 2 } else { 0 });
        let flows = gradients.dx.is_some() && !frozen;
        let sweeps = match (kept > 0, gradients.dx.is_some() || gradients.dresidual.is_some()) {
            _ if flows && given.is_none() => Sweeps::ReduceThenApply,
            (true, true) => Sweeps::SideBySide,
            (true, false) => Sweeps::Reduce,
            (false, true) => Sweeps::Apply,
            (false, false) => return Ok(()),
        };
        let operands = Operands {
            x: Operand::tensor(Some(tensors.x), view),
            dy: Operand::tensor(Some(tensors.dy), view),
            residual: Operand::tensor(tensors.residual, view),
            output: Operand::tensor(gradients.dx.as_ref().map(Output::as_input), view),
            dresidual: Operand::tensor(gradients.dresidual.as_ref().map(Output::as_input), view),
            signs: tensors.signs.map_or(Operand::ABSENT, Operand::signs),
        };
        let needs = Needs {
            size: dtype.size(),
            parameter_sums: kept,
            only_applies: sweeps == Sweeps::Apply,
            dense: operands.are_dense(view),
            has_signs: tensors.signs.is_some(),
        };
        let schedule = self.plan(machine, problem, needs)?;
        let parameters = self.parameters.prepare(problem, schedule.parameters())?;
        let chunk_len = kept * schedule.parameters();
        grow(&mut self.parameter_sums, schedule.chunks * chunk_len)?;
        let sums = &mut self.parameter_sums[..schedule.chunks * chunk_len];
        sums.fill(0.0);

        let fold = if needs.dense && operands.signs.is_dense(view) { schedule.fold } else { 1 };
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
            frozen,
        };
        let slope_needs_x = problem.activation != Activation::Identity && tensors.signs.is_none();
        let applies_to_x = slope_needs_x || flows;
        let pass = BackwardPass {
            tiler,
            normalizer,
            given,
            kept,
            applies_to_x,
            sums: SharedSlice::new(sums),
        };
        self.runner.run(machine, schedule, sweeps, &pass);

        if kept > 0 {
            add_repeats(sums, chunk_len);
            let (count, copied) = (view.parameters(), schedule.parameters());
            for which in (0..kept).filter(|_| copied > count) {
                add_repeats(&mut sums[which * copied..][..copied], count);
                sums.copy_within(which * copied..which * copied + count, which * count);
            }
            let weighted = sums.iter().zip(parameters.weight.iter().cycle());
            for (slot, (sum, weight)) in reported.unwrap_or_default().iter_mut().zip(weighted) {
                *slot = weight.to_f64() * sum;
            }
            gradients.write_parameters(problem, sums);
        }
        Ok(())
    }
}

struct BackwardPass<'a, F> {
    tiler: Tiler<'a, F>,
    normalizer: Normalizer<'a>,
    given: Option<&'a [f64]>,
    /// The sums kept for each parameter.
    kept: usize,
    /// Whether the second sweep needs `x`.
    applies_to_x: bool,
    sums: SharedSlice<'a, f64>,
}

impl<F: Real> BackwardPass<'_, F> {
    /// Where one of the sums of a unit's chunk lies, for some of the parameters.
    fn chunk_sums(&self, unit: &Unit, which: usize, parameters: &Range<usize>) -> Range<usize> {
        let start = (unit.chunk * self.kept + which) * self.tiler.schedule.parameters();
        start + parameters.start..start + parameters.end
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
        let (centred, estimator) = (problem.remove_mean, problem.estimator());
        let groups = moments[unit.statistics.clone()].iter().zip(plain.iter().zip(&*weighted));
        vectorized!(self.tiler.level, {
            for ((via_variance, via_mean), (moments, (plain, weighted))) in
                via_variances.iter_mut().zip(&mut *via_means).zip(groups)
            {
                *via_variance = F::from_f64(-weighted / moments.divisor(estimator));
                *via_mean = F::from_f64(if centred {
                    -plain / moments.divisor(Estimator::Biased)
                } else {
                    0.0
                });
            }
        });
        pattern.groups_to_channels(via_variances);
        pattern.groups_to_channels(via_means);
        // Outside the rows walk the kernel has `x - mean`, not `xh`.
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
        let column_sums = (self.crosses() && self.kept > 0).then(|| {
            array::from_fn(|which| {
                if which < self.kept {
                    // A task has a chunk's units, and either all their columns or one piece's.
                    self.sums.memory(self.chunk_sums(unit, which, &piece.inner))
                } else {
                    Memory::ABSENT
                }
            })
        });
        let sweep = Sweep { third_sum: self.kept == SUMS, column_sums, ..Sweep::PLAIN };
        let [plain, weighted, slopes] = self.tiler.sum::<GradientSums>(tables, unit, piece, sweep);
        let sums = plain.iter().zip(&*weighted).zip(&*slopes);
        for (partial, ((&plain, &weighted), &slope)) in partials.iter_mut().zip(sums) {
            *partial = [plain, weighted, slope, 0.0];
        }
        if !self.crosses() {
            // The kernel summed `g * (x - mean)`; this makes it `g * xh`.
            let [scales, corrections] =
                tables.coefficients.pick([Table::InverseDeviation, Table::Correction]);
            for ((partial, scale), shift) in partials.iter_mut().zip(scales).zip(corrections) {
                partial[1] = partial[1] * scale.to_f64() + partial[0] * shift.to_f64();
            }
        }
    }

    fn records(&self, unit: &Unit) -> (&SharedSlice<'_, f64>, impl Iterator<Item = Range<usize>>) {
        let kept = if self.crosses() { 0 } else { self.kept };
        (&self.sums, (0..kept).map(|which| self.chunk_sums(unit, which, &unit.channels)))
    }

    fn record(which: usize, totals: &[Partial], sums: &mut [f64]) {
        sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum += total[which]);
    }

    fn complete(&self, tables: &mut Tables<F>, unit: &Unit, totals: &[Partial]) {
        let [plain, weighted, _] = tables.totals.split();
        for ((plain, weighted), total) in plain.iter_mut().zip(&mut *weighted).zip(totals) {
            (*plain, *weighted) = (total[0], total[1]);
        }
        // The rows walk has applied its weights already.
        if !self.crosses() {
            let weights = &self.tiler.parameters.weight[unit.channels.clone()];
            for ((plain, weighted), weight) in plain.iter_mut().zip(&mut *weighted).zip(weights) {
                (*plain, *weighted) = (*plain * weight.to_f64(), *weighted * weight.to_f64());
            }
        }
        self.load_flow(tables, unit);
    }

    fn apply(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, cached: bool) {
        let sweep = Sweep { reads_x: self.applies_to_x, cached, ..Sweep::PLAIN };
        self.tiler.run::<GradientApply>(tables, unit, piece, sweep);
    }
}
