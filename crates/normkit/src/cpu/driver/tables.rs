//! Moving values between groups, channels and the entries of a kernel's tables.

use super::Normalizer;
use super::scratch::{Parameters, Tables};
use crate::cpu::kernel::Walk;
use crate::cpu::schedule::{Schedule, Unit};
use crate::cpu::simd::Real;
use crate::math::Moments;
use crate::problem::Problem;

/// The index of each array in [`Tables::coefficients`].
#[derive(Clone, Copy)]
pub enum Table {
    Mean,
    Scale,
    Shift,
    Tilt,
    Lift,
    Weight,
    Bias,
    Slope,
    Pivot,
}

/// How the entries of a unit's tables map to its channels and groups.
///
/// Each channel has `repeat` entries in a row, and the whole pattern comes `fold` times.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub channels: usize,
    pub groups: usize,
    strided: bool,
    repeat: usize,
    fold: usize,
}

impl Pattern {
    pub fn new(schedule: &Schedule, unit: &Unit, fold: usize) -> Self {
        let axes = schedule.view.axes;
        Self {
            channels: unit.channels.len(),
            groups: unit.statistics.len(),
            strided: axes.strided_groups,
            repeat: if schedule.walk == Walk::Columns { axes.inner } else { 1 },
            fold,
        }
    }

    pub fn entries(&self) -> usize {
        self.channels * self.repeat * self.fold
    }

    /// Turns a value a group, at the start of `table`, into a value an entry.
    #[inline]
    pub fn spread_groups<T: Copy>(&self, table: &mut [T]) {
        if self.strided {
            repeat_all(&mut table[..self.channels], self.groups);
        } else if self.groups != self.channels {
            repeat_each(table, self.groups, self.channels / self.groups);
        }
        self.spread_channels(table);
    }

    #[inline]
    fn spread_channels<T: Copy>(&self, table: &mut [T]) {
        if self.repeat > 1 {
            repeat_each(table, self.channels, self.repeat);
        }
        repeat_all(&mut table[..self.entries()], self.channels * self.repeat);
    }

    /// Turns a sum an entry into a sum a channel, at the start of `sums`.
    #[inline]
    pub fn gather_channels(&self, sums: &mut [f64]) {
        if self.fold > 1 {
            add_repeats(&mut sums[..self.entries()], self.channels * self.repeat);
        }
        if self.repeat > 1 {
            add_runs(sums, self.channels, self.repeat);
        }
    }

    /// Turns a sum a channel into a sum a group.
    #[inline]
    pub fn gather_groups(&self, sums: &mut [f64]) {
        if self.strided {
            add_repeats(&mut sums[..self.channels], self.groups);
        } else if self.groups != self.channels {
            add_runs(sums, self.groups, self.channels / self.groups);
        }
    }
}

fn repeat_each<T: Copy>(table: &mut [T], values: usize, times: usize) {
    for index in (0..values).rev() {
        let value = table[index];
        table[index * times..][..times].fill(value);
    }
}

#[inline]
fn repeat_all<T: Copy>(table: &mut [T], mut filled: usize) {
    while filled < table.len() {
        let more = filled.min(table.len() - filled);
        table.copy_within(..more, filled);
        filled += more;
    }
}

/// Adds each later run of `period` sums to the first.
pub fn add_repeats(sums: &mut [f64], period: usize) {
    let (first, rest) = sums.split_at_mut(period);
    for repeat in rest.chunks_exact(period) {
        first.iter_mut().zip(repeat).for_each(|(sum, more)| *sum += more);
    }
}

fn add_runs(sums: &mut [f64], runs: usize, len: usize) {
    for index in 0..runs {
        // Four chains, since one would wait on each addition.
        let (quads, rest) = sums[index * len..][..len].as_chunks::<4>();
        let chains =
            quads.iter().fold([0.0; 4], |sum, quad| [0, 1, 2, 3].map(|k| sum[k] + quad[k]));
        sums[index] = chains.iter().chain(rest).sum();
    }
}

impl<F: Real> Tables<F> {
    #[inline]
    pub fn table(&mut self, table: Table) -> &mut [F] {
        self.coefficients.get(table as usize)
    }

    /// Loads a unit's parameters, unless the kernels can read them where they are.
    pub fn load_parameters(
        &mut self,
        pattern: Pattern,
        unit: &Unit,
        parameters: Parameters<F>,
        slopes: bool,
    ) {
        if pattern.entries() == pattern.channels {
            return;
        }
        let Parameters { weight, bias, slope } = parameters;
        let tables = [(Table::Weight, weight), (Table::Bias, bias), (Table::Slope, slope)];
        for (table, values) in &tables[..2 + usize::from(slopes)] {
            let table = self.table(*table);
            table[..pattern.channels].copy_from_slice(&values[unit.channels.clone()]);
            pattern.spread_channels(table);
        }
    }

    /// Loads the statistics that are known before the pass, if any are.
    pub fn load_statistics(
        &mut self,
        pattern: Pattern,
        unit: &Unit,
        problem: &Problem,
        known: Normalizer,
    ) {
        match known {
            Normalizer::Own => {}
            Normalizer::Moments(moments) => {
                self.load_moments(
                    pattern,
                    problem,
                    moments[unit.statistics.clone()].iter().copied(),
                );
            }
            Normalizer::Nothing => {
                for (table, value) in [(Table::Mean, 0u8), (Table::Scale, 1), (Table::Shift, 0)] {
                    self.table(table)[..pattern.entries()].fill(F::from(value));
                }
            }
        }
    }

    pub fn load_moments(
        &mut self,
        pattern: Pattern,
        problem: &Problem,
        moments: impl Iterator<Item = Moments>,
    ) {
        let estimator = problem.estimator();
        let [means, scales, shifts, ..] = self.coefficients.split();
        let [smallest, largest] = F::NORMAL_RANGE.map(F::to_f64);
        let groups = pattern.groups;
        let slots = means.iter_mut().zip(&mut scales[..groups]).zip(&mut *shifts);
        for (((mean, scale), shift), moments) in slots.zip(moments) {
            let (high, low) =
                if problem.remove_mean { (moments.mean, moments.mean_low) } else { (0.0, 0.0) };
            *mean = F::from_f64(high);
            *shift = F::from_f64((mean.to_f64() - high) - low);
            // Outside the normal range the scale would be finite and wrong.
            let variance = moments.estimate(estimator) + problem.eps;
            let usable = variance >= smallest && (variance <= largest || variance.is_infinite());
            *scale = F::from_f64(if usable { variance } else { f64::NAN });
        }
        // Apart from the loop above, so that it is vectorised.
        for (scale, shift) in scales[..groups].iter_mut().zip(&mut *shifts) {
            *scale = F::from(1u8) / scale.square_root();
            *shift *= *scale;
        }
        [means, scales, shifts].into_iter().for_each(|table| pattern.spread_groups(table));
    }
}
