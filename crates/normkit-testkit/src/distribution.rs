//! Recipes for the values of a tensor.

use fastrand::Rng;

use crate::geometry::Site;

/// How values are made, before they are rounded to the tensor's type.
#[derive(Clone, Debug)]
pub enum Distribution {
    /// A bell curve, cut off at three deviations.
    Bell {
        /// Its centre.
        mean: f64,
        /// Its standard deviation.
        deviation: f64,
    },
    /// Uniform on `low..high`.
    Uniform {
        /// The least value.
        low: f64,
        /// The bound above.
        high: f64,
    },
    /// Cauchy's distribution, cut off at 1e4 so that `f16` holds it.
    HeavyTails,
    /// A standard bell curve, but the first value of each statistic is this.
    OutlierFirst(f64),
    /// A standard bell curve, but the last value of each statistic is this.
    OutlierLast(f64),
    /// One value for each statistic, between this and twice this.
    Constant(f64),
    /// `start + step * index`, in memory order.
    Trend {
        /// The first value.
        start: f64,
        /// The distance between neighbours.
        step: f64,
    },
    /// These values over and over, in memory order.
    Cycle(Vec<f64>),
    /// 0 before this index in memory order, and 1 from it on.
    StepAt(usize),
}

impl Distribution {
    /// Mean 0 and deviation 1.
    pub const STANDARD: Self = Self::Bell { mean: 0.0, deviation: 1.0 };

    /// The same value everywhere.
    pub fn all(value: f64) -> Self {
        Self::Cycle(vec![value])
    }

    /// The value at a site, but for outliers, which are placed afterwards.
    pub(crate) fn draw(&self, site: Site, random: &mut Rng) -> f64 {
        let mut bell = || 2.0 * (random.f64() + random.f64() + random.f64() - 1.5);
        match *self {
            Self::Bell { mean, deviation } => mean + deviation * bell(),
            Self::OutlierFirst(_) | Self::OutlierLast(_) => bell(),
            Self::Uniform { low, high } => low + (high - low) * random.f64(),
            Self::HeavyTails => (random.f64() * std::f64::consts::PI).tan().clamp(-1e4, 1e4),
            Self::Constant(near) => near * (1.0 + Rng::with_seed(site.statistic as u64).f64()),
            Self::Trend { start, step } => start + step * site.index as f64,
            Self::Cycle(ref values) => values[site.index % values.len()],
            Self::StepAt(index) => f64::from(site.index >= index),
        }
    }
}
