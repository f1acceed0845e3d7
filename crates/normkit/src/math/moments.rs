//! Statistics as a value that can be merged.

use super::Estimator;

/// The count, mean and centred square sum of some values.
///
/// The moments of tiles, shards or machines [merge](Self::merge) into those of the whole, with no
/// loss of accuracy however large the mean is. Where a norm removes no mean, the mean is 0 and the
/// square sum is that of the values themselves.
///
/// ```
/// use normkit::Moments;
///
/// // The values 1, 3 and the values 5, 7.
/// let whole = Moments::new(2.0, 2.0, 2.0).merge(Moments::new(2.0, 6.0, 2.0));
/// assert_eq!((whole.count(), whole.mean(), whole.variance()), (4.0, 4.0, 5.0));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moments {
    pub(crate) count: f64,
    pub(crate) mean: f64,
    /// What rounding took from `mean`; it matters once the deviation nears the mean's last digit.
    pub(crate) mean_low: f64,
    pub(crate) square_sum: f64,
}

impl Moments {
    /// The moments of `count` values with this mean and `sum((x - mean)^2)`.
    pub fn new(count: f64, mean: f64, square_sum: f64) -> Self {
        Self { count, mean, mean_low: 0.0, square_sum }
    }

    /// From the sums of `x - pivot` and of its square.
    #[inline]
    pub(crate) fn about(pivot: f64, count: f64, sum: f64, square_sum: f64) -> Self {
        let shift = sum / count.max(1.0);
        let centred = square_sum - sum * shift;
        // An overflowed sum must not pass for a huge variance, which would give a finite output.
        let centred = if centred.is_finite() { centred.max(0.0) } else { f64::NAN };
        let (mean, mean_low) = two_sum(pivot, shift);
        Self { count, mean, mean_low, square_sum: centred }
    }

    /// How many values there are.
    pub fn count(&self) -> f64 {
        self.count
    }

    /// Their mean, or 0 if there are none.
    pub fn mean(&self) -> f64 {
        self.mean
    }

    /// `sum((x - mean)^2)`.
    pub fn square_sum(&self) -> f64 {
        self.square_sum
    }

    /// The biased variance, or 0 if there are no values.
    pub fn variance(&self) -> f64 {
        self.estimate(Estimator::Biased)
    }

    /// The variance by either estimator. The two agree for fewer than two values.
    #[inline]
    pub fn estimate(&self, estimator: Estimator) -> f64 {
        self.square_sum / self.divisor(estimator)
    }

    #[inline]
    pub(crate) fn divisor(&self, estimator: Estimator) -> f64 {
        match estimator {
            Estimator::Unbiased if self.count > 1.0 => self.count - 1.0,
            _ if self.count > 0.0 => self.count,
            _ => 1.0,
        }
    }

    /// The moments of both sets of values together.
    #[inline]
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        if self.count == 0.0 {
            return other;
        }
        if other.count == 0.0 {
            return self;
        }
        let count = self.count + other.count;
        let gap = other.mean_minus(&self);
        let shift = gap * (other.count / count);
        let (mean, mean_low) = two_sum(self.mean, self.mean_low + shift);
        let square_sum = self.square_sum + other.square_sum + gap * shift * self.count;
        let square_sum = if square_sum.is_finite() { square_sum } else { f64::NAN };
        Self { count, mean, mean_low, square_sum }
    }

    #[inline]
    pub(crate) fn mean_minus(&self, other: &Self) -> f64 {
        (self.mean - other.mean) + (self.mean_low - other.mean_low)
    }

    #[inline]
    pub(crate) fn is_finite(&self) -> bool {
        self.mean.is_finite() & self.square_sum.is_finite()
    }

    /// The whole value as numbers to store or send: the count, the mean as a high and a low part,
    /// and the square sum.
    pub fn to_array(self) -> [f64; 4] {
        [self.count, self.mean, self.mean_low, self.square_sum]
    }

    /// The inverse of [`to_array`](Self::to_array).
    pub fn from_array([count, mean, mean_low, square_sum]: [f64; 4]) -> Self {
        Self { count, mean, mean_low, square_sum }
    }
}

/// The rounded sum, and exactly what the rounding lost.
#[inline]
fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let from_b = sum - a;
    (sum, (a - (sum - from_b)) + (b - from_b))
}
