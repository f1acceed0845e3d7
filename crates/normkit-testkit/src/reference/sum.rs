//! Numbers with twice the precision of `f64`.

/// A value held as the unevaluated sum of two `f64`s. Adding an infinity makes it NaN.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sum {
    high: f64,
    low: f64,
}

impl From<f64> for Sum {
    fn from(high: f64) -> Self {
        Self { high, low: 0.0 }
    }
}

impl Sum {
    /// Neumaier's compensated addition.
    #[inline]
    pub fn add(&mut self, term: f64) {
        let total = self.high + term;
        let (larger, smaller) =
            if self.high.abs() >= term.abs() { (self.high, term) } else { (term, self.high) };
        self.low += (larger - total) + smaller;
        self.high = total;
    }

    #[inline]
    pub fn value(self) -> f64 {
        self.high + self.low
    }

    /// Long division to two `f64` digits.
    pub fn over(self, divisor: f64) -> Self {
        let high = self.value() / divisor;
        Self { high, low: (libm::fma(-high, divisor, self.high) + self.low) / divisor }
    }

    /// `x - self`. The first difference is exact wherever it cancels.
    #[inline]
    pub fn taken_from(self, x: f64) -> f64 {
        (x - self.high) - self.low
    }
}
