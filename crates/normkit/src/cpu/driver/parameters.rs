//! Weights and biases in the arithmetic type, with all that can be folded into them.

use std::ops::Range;

use super::gradients::{has_late_shift, in_rows, modulations};
use super::pattern::{repeat_all, repeat_each};
use super::scratch::Arrays;
use super::tiles::Tiler;
use crate::cpu::kernel::Walk;
use crate::cpu::schedule::{Schedule, Unit};
use crate::cpu::simd::{Real, SimdLevel, convert, vectorized};
use crate::problem::{Input, Problem, Result, Span};

/// Up to here, converting half parameters costs more than it saves.
const FEW_ROWS: usize = 4;

/// Weights, biases and slopes in the arithmetic type, one of each for every parameter.
#[derive(Clone, Copy)]
pub struct Parameters<'a, F> {
    pub weight: &'a [F],
    pub bias: &'a [F],
    /// Zeros unless the activation is PReLU.
    pub slope: &'a [F],
    /// A weight and a bias in the tensors' half type, which stand in for those above.
    pub stored: Option<[Input<'a>; 2]>,
}

#[derive(Default)]
pub struct ParameterStore<F> {
    converted: [Arrays<F, 1>; 3],
    ones: Arrays<F, 1>,
    zeros: Arrays<F, 1>,
}

impl<F: Real> ParameterStore<F> {
    pub fn bytes(&self) -> usize {
        self.converted.iter().chain([&self.ones, &self.zeros]).map(Arrays::bytes).sum()
    }

    /// Borrows the parameters that are ready to use, and converts the others. They repeat up as the schedule needs.
    pub fn prepare<'a>(
        &'a mut self,
        level: SimdLevel,
        problem: &Problem<'a>,
        schedule: &Schedule,
    ) -> Result<Parameters<'a, F>> {
        let count = schedule.parameters;
        if self.ones.len() < count {
            self.zeros.reserve(count)?;
            self.ones.reserve(count)?;
            self.ones.get(0usize).fill(F::from(1u8));
        }
        let [weight, bias, slope] = &mut self.converted;
        let (ones, zeros) = (&self.ones.all(0)[..count], &self.zeros.all(0)[..count]);
        let copier = Copier { level, repeats_each: problem.view.has_parameters_for_each_row() };
        let slope =
            copier.borrow_or_copy(problem.slopes.filter(|_| problem.has_slopes()), zeros, slope)?;
        if let Some(weight) = problem.weight.filter(|_| reads_stored(problem, schedule)) {
            // Zeros have the same bits in every type.
            let stored = Some([weight, problem.bias.unwrap_or(zeros.into())]);
            return Ok(Parameters { weight: ones, bias: zeros, slope, stored });
        }
        let Some(noise) = problem.noise else {
            let weight = if problem.weight_offset == 0.0 {
                copier.borrow_or_copy(problem.weight, ones, weight)?
            } else {
                let sums = copier.copy(problem.weight, ones, weight)?;
                sums.iter_mut()
                    .for_each(|at| *at = F::from_f64(at.to_f64() + problem.weight_offset));
                sums
            };
            return Ok(Parameters {
                weight,
                bias: copier.borrow_or_copy(problem.bias, zeros, bias)?,
                slope,
                stored: None,
            });
        };
        let (weight, bias) = (weight.room(count)?, bias.room(count)?);
        for (index, (gain, shift)) in noise.draws().take(problem.view.parameters()).enumerate() {
            let gamma =
                problem.weight.map_or(1.0, |weight| weight.get(index)) + problem.weight_offset;
            let beta = problem.bias.map_or(0.0, |bias| bias.get(index));
            (weight[index], bias[index]) =
                (F::from_f64(gamma * gain), F::from_f64(gamma * shift + beta));
        }
        repeat_all(weight, problem.view.parameters());
        repeat_all(bias, problem.view.parameters());
        Ok(Parameters { weight, bias, slope, stored: None })
    }
}

/// Whether the kernels do better to read half parameters as they are: each is used too few times
/// to repay converting it first.
fn reads_stored(problem: &Problem, schedule: &Schedule) -> bool {
    let Problem { weight, bias, dtype, .. } = *problem;
    schedule.walk == Walk::Rows
        && dtype.size() == 2
        && problem.view.rows() <= FEW_ROWS
        && !problem.view.has_parameters_for_each_row()
        && [weight, bias].into_iter().flatten().all(|values| values.dtype() == dtype)
        && problem.noise.is_none()
        && problem.weight_offset == 0.0
        && !has_rows(problem)
}

/// Makes a vector of parameters as long as its default.
#[derive(Clone, Copy)]
struct Copier {
    level: SimdLevel,
    /// Whether each value repeats, instead of the whole.
    repeats_each: bool,
}

impl Copier {
    fn borrow_or_copy<'a, F: Real>(
        self,
        given: Option<Input<'a>>,
        default: &'a [F],
        store: &'a mut Arrays<F, 1>,
    ) -> Result<&'a [F]> {
        let Some(given) = given else { return Ok(default) };
        if let Some(ready) = given.as_slice().filter(|values| values.len() == default.len()) {
            return Ok(ready);
        }
        Ok(self.copy(Some(given), default, store)?)
    }

    fn copy<'a, F: Real>(
        self,
        given: Option<Input>,
        default: &[F],
        store: &'a mut Arrays<F, 1>,
    ) -> Result<&'a mut [F]> {
        let store = store.room(default.len())?;
        let Some(given) = given else {
            store.copy_from_slice(default);
            return Ok(store);
        };
        convert(self.level, given, &mut store[..given.len()]);
        if self.repeats_each {
            repeat_each(store, given.len(), default.len() / given.len());
        } else {
            repeat_all(store, given.len());
        }
        Ok(store)
    }
}

/// A worker's copy of a unit's parameters, with the scale and the shift of each sample folded in.
#[derive(Default)]
pub struct SampleParameters<F> {
    /// The weight, the bias, the shift and the gate; empty if no modulation has rows.
    tables: Arrays<F, 4>,
    /// The first sample that they hold, and which of their entries are filled.
    loaded: Option<(usize, Range<usize>)>,
}

impl<F: Real> SampleParameters<F> {
    pub fn reserve(&mut self, problem: &Problem, schedule: &Schedule) -> Result<()> {
        self.loaded = None;
        if has_rows(problem) {
            self.tables.reserve(schedule.parameters)?;
        }
        Ok(())
    }

    /// For a problem that [`has_rows`].
    #[inline(never)]
    pub fn load(&mut self, tiler: &Tiler<F>, unit: &Unit) {
        let Tiler { level, problem, schedule, parameters: plain, .. } = *tiler;
        let sample = if differs_by_sample(problem) { unit.sample } else { 0 };
        let all = schedule.parameters_in(unit);
        if self.loaded.replace((sample, all.clone())) == Some((sample, all.clone())) {
            return;
        }
        let [weights, biases, shifts, gates] = self.tables.split().map(|at| &mut at[all.clone()]);
        let load = |table: &mut [F], modulation| {
            let Some(of) = in_rows(modulation) else { return table.fill(F::default()) };
            for (run, place) in of.values.runs(of.view(&problem.view), sample, all.clone()) {
                convert(level, run, &mut table[place]);
            }
        };
        load(weights, problem.scale);
        load(shifts, problem.shift);
        if in_rows(problem.gate).is_some() {
            load(gates, problem.gate);
        }
        let (gammas, betas) = (&plain.weight[all.clone()], &plain.bias[all]);
        if has_late_shift(problem) {
            weights.copy_from_slice(gammas);
            return biases.copy_from_slice(betas);
        }
        let folded = weights.iter_mut().zip(biases).zip(gammas.iter().zip(betas).zip(&*shifts));
        vectorized!(level, {
            for ((weight, bias), ((&gamma, &beta), &shift)) in folded {
                let factor = F::from(1u8) + *weight;
                (*weight, *bias) = (gamma * factor, beta * factor + shift);
            }
        });
    }

    /// The parameters of the unit that was loaded last.
    #[inline]
    pub fn or<'a>(&'a self, plain: Parameters<'a, F>) -> Parameters<'a, F> {
        let own = |_| Parameters { weight: self.tables.all(0), bias: self.tables.all(1), ..plain };
        self.loaded.as_ref().map_or(plain, own)
    }

    /// Its shift and its gate, where a kernel must apply them.
    #[inline]
    pub fn unfolded(&self, problem: &Problem) -> [Option<&[F]>; 2] {
        let shift = has_late_shift(problem).then(|| self.tables.all(2));
        [shift, in_rows(problem.gate).map(|_| self.tables.all(3))]
    }
}

impl<F> SampleParameters<F> {
    pub fn bytes(&self) -> usize {
        self.tables.bytes()
    }
}

/// Whether some modulation has a value for each parameter.
#[inline]
pub fn has_rows(problem: &Problem) -> bool {
    modulations(problem).into_iter().any(|modulation| in_rows(modulation).is_some())
}

pub fn differs_by_sample(problem: &Problem) -> bool {
    modulations(problem).into_iter().flatten().any(|given| given.span == Span::Sample)
}
