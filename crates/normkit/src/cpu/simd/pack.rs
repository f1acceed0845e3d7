//! A few vectors that are computed as one value.
//!
//! Formulas are written once, on a pack. Its vectors hide each other's latency and share the cost
//! of each run-time branch, which is what lets one loop serve every option.

use std::ops::{Add, BitOr, Div, Mul, Sub};

use fearless_simd::prelude::*;

use super::{Isa, Real, vectorized};

/// One register of `F`.
pub type Vector<S, F> = <F as SimdFloatElement>::Native<S>;

pub type Mask<S, F> = <Vector<S, F> as SimdBase<S>>::Mask;

/// An array of the expression at each `$part` in `0..N`, for an `N` of 1, 2 or 4 that is in scope.
///
/// It has no closure and no loop for the optimiser to remove. `[value; N]` compiles to a loop, and
/// unrolling those took a third of the build.
macro_rules! each {
    (on $isa:expr, $part:pat => $value:expr) => {
        $crate::cpu::simd::vectorized!($isa, each!($part => $value))
    };
    ($part:pat => $value:expr) => {
        if const { N == 1 } {
            each!($part => $value, at 0)
        } else if const { N == 2 } {
            each!($part => $value, at 0 1)
        } else {
            each!($part => $value, at 0 1 2 3)
        }
    };
    ($part:pat => $value:expr, at $($index:literal)*) => {
        $crate::cpu::simd::same_length::<_, _, N>([$({
            let $part: usize = $index % N;
            $value
        }),*])
    };
}
pub(in crate::cpu) use each;

#[derive(Clone, Copy)]
pub struct Pack<S: Isa, F: Real, const N: usize>(pub [Vector<S, F>; N]);

#[derive(Clone, Copy)]
pub struct PackMask<S: Isa, F: Real, const N: usize>([Mask<S, F>; N]);

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<S: Isa, F: Real, const N: usize> $trait for Pack<S, F, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(each!(on self.isa(), part => self.0[part].$method(other.0[part])))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<S: Isa, F: Real, const N: usize> Pack<S, F, N> {
    /// The lanes in one of its vectors.
    pub const LANES: usize = Vector::<S, F>::LEN;

    #[inline(always)]
    pub fn splat(isa: S, value: F) -> Self {
        Self(each!(on isa, _ => Vector::<S, F>::splat(isa, value)))
    }

    #[inline(always)]
    fn isa(&self) -> S {
        self.0[0].token()
    }

    /// A pack like this one that holds `value` everywhere.
    #[inline(always)]
    pub fn like(self, value: f64) -> Self {
        vectorized!(self.isa(), Self::splat(self.isa(), F::from_f64(value)))
    }

    /// `self * factor + addend`.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(each!(on self.isa(), part => self.0[part].mul_add(factor.0[part], addend.0[part])))
    }

    /// The magnitudes of `self` with the signs of `signs`.
    #[inline(always)]
    pub fn with_sign(self, signs: Self) -> Self {
        Self(each!(on self.isa(), part => self.0[part].copysign(signs.0[part])))
    }

    /// The larger of the two, and NaN where `self` is.
    #[inline(always)]
    pub fn at_least(self, bound: Self) -> Self {
        // x86 returns its second operand if either is NaN, and Arm returns the NaN.
        if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            Self(each!(on self.isa(), part => bound.0[part].max(self.0[part])))
        } else {
            self.le(bound).select(bound, self)
        }
    }

    /// The smaller of the two, and NaN where `self` is.
    #[inline(always)]
    pub fn at_most(self, bound: Self) -> Self {
        if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            Self(each!(on self.isa(), part => bound.0[part].min(self.0[part])))
        } else {
            bound.le(self).select(bound, self)
        }
    }

    #[inline(always)]
    pub fn le(self, other: Self) -> PackMask<S, F, N> {
        PackMask(each!(on self.isa(), part => self.0[part].simd_le(other.0[part])))
    }

    /// See [`Real::exponent_from`].
    #[inline(always)]
    pub fn into_exponent(self) -> Self {
        Self(each!(on self.isa(), part => F::exponent_from(self.0[part])))
    }

    /// Whether [`power_of_two`](Self::power_of_two) is there.
    pub const HAS_POWERS: bool = S::SCALES && size_of::<F>() == 4;

    /// Two factors of `2^self`, within 5e-7. A caller's next step can often multiply them.
    #[inline(always)]
    pub fn power_of_two(self) -> [Self; 2] {
        let rest = Self(each!(on self.isa(), part => F::past_sixteenths(self.0[part])));
        let power = Self(each!(on self.isa(), part => F::power_of_sixteenths(self.0[part])));
        [power, rest.polynomial(&[0.24510146, 0.693052987, 1.0])]
    }

    /// The polynomial with these coefficients, highest power first.
    #[inline(always)]
    pub fn polynomial(self, coefficients: &[f64]) -> Self {
        let mut value = self.like(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, self.like(coefficient));
        }
        value
    }

    /// The sum of its vectors.
    #[inline(always)]
    pub fn fold(self) -> Pack<S, F, 1> {
        let part = &self.0;
        Pack([vectorized!(
            self.isa(),
            match N {
                1 => part[0],
                2 => part[0] + part[1 % N],
                _ => (part[0] + part[1 % N]) + (part[2 % N] + part[3 % N]),
            }
        )])
    }

    /// `(self * other).fold()`, in fewer instructions.
    #[inline(always)]
    pub fn fold_products(self, other: Self) -> Pack<S, F, 1> {
        let (first, second) = (&self.0, &other.0);
        vectorized!(self.isa(), {
            let mut sum = first[0] * second[0];
            if const { N > 1 } {
                sum = first[1 % N].mul_add(second[1 % N], sum);
            }
            if const { N > 2 } {
                sum = first[2 % N].mul_add(second[2 % N], sum);
                sum = first[3 % N].mul_add(second[3 % N], sum);
            }
            Pack([sum])
        })
    }

    /// The sum of all its lanes.
    #[inline(always)]
    pub fn total(self) -> F {
        vectorized!(self.isa(), self.fold().0[0].reduce_sum())
    }
}

impl<S: Isa, F: Real, const N: usize> PackMask<S, F, N> {
    /// Lane `i` of each vector is bit `i` of its number.
    #[inline(always)]
    pub fn from_bits(isa: S, bits: [u32; N]) -> Self {
        Self(each!(on isa, part => Mask::<S, F>::from_bitmask(isa, bits[part].into())))
    }

    #[inline(always)]
    pub fn to_bits(self) -> [u32; N] {
        each!(part => self.0[part].to_bitmask() as u32)
    }

    /// `values` where set, and 0 elsewhere.
    #[inline(always)]
    pub fn keep(self, values: Pack<S, F, N>) -> Pack<S, F, N> {
        Pack(each!(on values.isa(), part => F::keep(self.0[part], values.0[part])))
    }

    /// 0 where set, and `values` elsewhere.
    #[inline(always)]
    pub fn clear(self, values: Pack<S, F, N>) -> Pack<S, F, N> {
        Pack(each!(on values.isa(), part => F::keep(!self.0[part], values.0[part])))
    }

    #[inline(always)]
    pub fn select(self, set: Pack<S, F, N>, clear: Pack<S, F, N>) -> Pack<S, F, N> {
        Pack(each!(on set.isa(), part => self.0[part].select(set.0[part], clear.0[part])))
    }
}

impl<S: Isa, F: Real, const N: usize> BitOr for PackMask<S, F, N> {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(each!(part => self.0[part] | other.0[part]))
    }
}
