//! Running statistics, and DataNorm's increments.

use normkit::{Estimator, Momentum};

use super::{Expected, Reference, Statistic};
use crate::judge::largest;
use crate::{Quantity, Statistics};

impl Reference<'_> {
    pub(super) fn running_statistics(
        &self,
        visit: &mut impl FnMut(Quantity, [usize; 2], Expected),
    ) {
        let (Statistics::Tracked(momentum, estimator), Some([means, variances])) =
            (self.case.statistics, &self.inputs.running)
        else {
            return;
        };
        let share = match momentum {
            Momentum::New(share) => share,
            Momentum::Old(kept) => 1.0 - kept,
            Momentum::Cumulative { batches_seen } => ((batches_seen + 1) as f64).recip(),
        };
        let (channels, most) = (self.geometry.parameters, largest(means.dtype()));
        for channel in 0..channels {
            let samples: Vec<&Statistic> =
                self.statistics.iter().skip(channel).step_by(channels).collect();
            let finite = samples.iter().all(|sample| sample.square_sum.is_finite());
            let huge = samples.iter().any(|sample| sample.has_huge_value);
            // Each sample offers a value, and the magnitude that its error is relative to.
            let blend = |old: f64, offers: Vec<(f64, f64)>| {
                if !finite || offers.is_empty() {
                    return Expected { value: old, ..Expected::default() };
                }
                let each = share / offers.len() as f64;
                let (mut value, mut magnitude) = ((1.0 - share) * old, (1.0 - share) * old.abs());
                for offer in offers {
                    (value, magnitude) = (value + each * offer.0, magnitude + each * offer.1);
                }
                let (value, bound) = (value.clamp(-most, most), self.tolerance * magnitude);
                Expected { value, bound, instead: huge.then_some(old) }
            };

            let offers = samples.iter().filter(|sample| sample.count > 0.0 && self.removes_mean);
            let offers = offers.map(|sample| {
                let (mean, deviation) =
                    (sample.mean.value(), (sample.square_sum / sample.count).sqrt());
                (mean, mean.abs().max(deviation))
            });
            visit(
                Quantity::RunningMean,
                [0, channel],
                blend(means.get(0, channel), offers.collect()),
            );

            let offers = samples.iter().filter(|sample| sample.count > 1.0).map(|sample| {
                let lost = f64::from(estimator == Estimator::Unbiased);
                let variance = sample.square_sum / (sample.count - lost);
                (variance, variance)
            });
            let variance = blend(variances.get(0, channel), offers.collect());
            visit(Quantity::RunningVar, [0, channel], variance);
        }
    }

    pub(super) fn increment(&self, visit: &mut impl FnMut(Quantity, [usize; 2], Expected)) {
        if !self.case.increment {
            return;
        }
        let counts = self.sum_by_statistic(|_, _| 1.0);
        let sums = self.sum_by_statistic(|_, x| x);
        let magnitudes = self.sum_by_statistic(|_, x| x.abs());
        let squares = self.sum_by_statistic(|at, x| self.statistics[at].mean.taken_from(x).powi(2));
        for column in 0..self.geometry.parameters {
            let [count, sum, magnitude, squares] =
                [&counts, &sums, &magnitudes, &squares].map(|sums| sums[column].value());
            let (divisor, eps_count) = match (self.case.slot_dim, self.case.per_step) {
                (Some(_), _) => (count.max(1.0), count),
                (None, true) => (count.max(1.0), count.min(1.0)),
                (None, false) => (1.0, count),
            };
            let spread = squares / divisor + eps_count * self.case.eps;
            let parts =
                [(count / divisor, 0.0), (sum / divisor, magnitude / divisor), (spread, spread)];
            for (row, (value, magnitude)) in parts.into_iter().enumerate() {
                let expected = Expected { value, bound: self.tolerance * magnitude, instead: None };
                visit(Quantity::Increment, [row, column], expected);
            }
        }
    }
}
