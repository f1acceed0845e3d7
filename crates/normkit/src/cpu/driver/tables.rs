//! From statistics and parameters to the coefficients that the kernels read.

use super::Normalizer;
use super::parameters::has_rows;
use super::scratch::Tables;
use super::tiles::Tiler;
use crate::cpu::schedule::Unit;
use crate::cpu::simd::{Real, vectorized};
use crate::math::Moments;
use crate::problem::Problem;

/// The index of each array in [`Tables::coefficients`]. Most are those of
/// [`Coefficients`](crate::cpu::kernel::Coefficients), with a value for each entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Mean,
    /// This and `Correction` have a value for each channel.
    InverseDeviation,
    Correction,
    Weight,
    Bias,
    Slope,
    EntryInverseDeviation,
    ViaVariance,
    ViaMean,
    Pivot,
    /// The same with a value for each group.
    GroupPivot,
}

impl From<Table> for usize {
    fn from(table: Table) -> Self {
        table as Self
    }
}

/// The least variance that normalises.
#[inline]
pub fn floor(problem: &Problem) -> f64 {
    if problem.eps_is_floor { problem.eps * problem.eps } else { f64::NEG_INFINITY }
}

impl<F: Real> Tiler<'_, F> {
    /// Loads a unit's parameters and, if its statistics are known before the pass, its coefficients.
    pub fn load_known(&self, tables: &mut Tables<F>, unit: &Unit, statistics: Normalizer) {
        if has_rows(self.problem) {
            tables.sample.load(self, unit);
        }
        match statistics {
            Normalizer::Own => {}
            Normalizer::Moments(moments) => {
                self.load_moments(tables, unit, moments[unit.statistics.clone()].iter().copied());
            }
            Normalizer::Given(pair) => {
                let [means, variances] = pair.map(|values| {
                    &values.as_slice::<F>().expect("the type of the arithmetic")
                        [unit.statistics.clone()]
                });
                let given = |(mean, variance): (&F, &F)| {
                    Moments::new(1.0, mean.to_f64(), variance.to_f64())
                };
                self.load_moments(tables, unit, means.iter().zip(variances).map(given));
            }
            Normalizer::Summary(summary) => {
                self.load_moments(tables, unit, summary.moments(unit.statistics.clone()));
            }
            Normalizer::Nothing => {
                for (table, value) in
                    [(Table::Mean, 0u8), (Table::InverseDeviation, 1), (Table::Correction, 0)]
                {
                    tables.coefficients.get(table)[..unit.channels.len()].fill(F::from(value));
                }
                self.load_parameters(tables, unit);
            }
        }
    }

    pub fn load_moments(
        &self,
        tables: &mut Tables<F>,
        unit: &Unit,
        moments: impl Iterator<Item = Moments>,
    ) {
        let (pattern, problem) = (self.pattern(unit), self.problem);
        let [means, factors, corrections] =
            tables.coefficients.pick([Table::Mean, Table::InverseDeviation, Table::Correction]);
        vectorized!(self.level, {
            let (estimator, centred, floor) =
                (problem.estimator(), problem.remove_mean, floor(problem));
            let eps = if problem.eps_is_floor { 0.0 } else { problem.eps };
            let [smallest, largest] = F::NORMAL_RANGE.map(F::to_f64);
            let slots = means.iter_mut().zip(&mut *factors).zip(&mut *corrections);
            for (((mean, factor), correction), moments) in slots.zip(moments) {
                let (high, low) =
                    if centred { (moments.mean, moments.mean_low) } else { (0.0, 0.0) };
                *mean = F::from_f64(high);
                *correction = F::from_f64((mean.to_f64() - high) - low);
                // Outside the normal range the factor would be finite and wrong.
                let variance = moments.estimate(estimator) + eps;
                let variance = if variance < floor { floor } else { variance };
                // The sums of an empty statistic are 0, and must stay so if eps is 0 too.
                let variance = if moments.count == 0.0 { 1.0 } else { variance };
                let usable =
                    (variance >= smallest) & ((variance <= largest) | (variance == f64::INFINITY));
                *factor = F::from_f64(if usable { variance } else { f64::NAN });
            }
            // Apart from the loop above, so that it is vectorised.
            for (factor, correction) in factors[..pattern.groups].iter_mut().zip(&mut *corrections)
            {
                *factor = F::from(1u8) / factor.square_root();
                *correction *= *factor;
            }
        });
        [means, factors, corrections]
            .into_iter()
            .for_each(|table| pattern.groups_to_channels(table));
        self.load_parameters(tables, unit);
    }

    /// Folds each channel's statistics into its parameters, and spreads the tables over the entries.
    /// A walk that crosses reads its parameters where they are.
    fn load_parameters(&self, tables: &mut Tables<F>, unit: &Unit) {
        if self.schedule.walk.crosses() {
            return;
        }
        let (pattern, channels) = (self.pattern(unit), || unit.channels.clone());
        let [means, factors, corrections, weights, biases, slopes] = tables.coefficients.pick([
            Table::Mean,
            Table::InverseDeviation,
            Table::Correction,
            Table::Weight,
            Table::Bias,
            Table::Slope,
        ]);
        let parameters = tables.sample.or(self.parameters);
        let (gammas, betas) = (&parameters.weight[channels()], &parameters.bias[channels()]);
        vectorized!(self.level, {
            for ((weight, &gamma), &factor) in weights.iter_mut().zip(gammas).zip(&*factors) {
                *weight = gamma * factor;
            }
            for (((bias, &beta), &gamma), &correction) in
                biases.iter_mut().zip(betas).zip(gammas).zip(&*corrections)
            {
                *bias = gamma * correction + beta;
            }
        });
        [means, weights, biases].into_iter().for_each(|table| pattern.spread_channels(table));
        if self.problem.has_slopes() {
            slopes[..pattern.channels].copy_from_slice(&self.parameters.slope[channels()]);
            pattern.spread_channels(slopes);
        }
    }
}
