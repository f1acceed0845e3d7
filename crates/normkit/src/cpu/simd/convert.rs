//! Vectors of any element type, as the type of the arithmetic.

use super::memory::widen_all;
use super::{Isa, OnIsa, OnStorage, Real, SimdLevel, Storage, dispatch};
use crate::problem::{DType, Input};

/// Converts a checked vector into as many values of `F`.
pub fn convert<F: Real>(level: SimdLevel, from: Input, to: &mut [F]) {
    if (from.dtype() == DType::F64) == (F::DTYPE == DType::F64) {
        F::with_storage(from.dtype(), ChooseIsa { level, from, to });
    } else {
        from.zip_into(to, |slot, value| *slot = F::from_f64(value));
    }
}

struct ChooseIsa<'a, F> {
    level: SimdLevel,
    from: Input<'a>,
    to: &'a mut [F],
}

impl<F: Real> OnStorage<F> for ChooseIsa<'_, F> {
    fn run<T: Storage<Real = F>>(self) {
        dispatch(self.level, Widen::<T>(self.from.as_slice().expect("a checked vector"), self.to));
    }
}

struct Widen<'a, T: Storage>(&'a [T], &'a mut [T::Real]);

impl<T: Storage> OnIsa for Widen<'_, T> {
    fn run<S: Isa>(self, isa: S) {
        isa.vectorize(
            #[inline(always)]
            || widen_all(isa, self.0, self.1),
        );
    }
}
