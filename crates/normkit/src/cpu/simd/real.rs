//! The two types that arithmetic is done in.

use fearless_simd::prelude::*;
use half::{bf16, f16};

use super::pack::Mask;
use super::{Isa, Storage, Vector};
use crate::problem::{DType, Element};

/// Work that is compiled once for each storage type whose arithmetic is in `F`.
pub trait OnStorage<F> {
    fn run<T: Storage<Real = F>>(self);
}

pub trait Real: SimdFloatElement + Element + Storage<Real = Self> {
    const MANTISSA_BITS: u32;
    const EXPONENT_BIAS: u32;
    /// The smallest and the largest normal number.
    const NORMAL_RANGE: [Self; 2];

    /// `(exp(r) - 1 - r) / r^2` for `|r| <= ln(2) / 2`, highest power first. Chebyshev fits, which
    /// put `exp` within 4e-7 (`f32`) and 2e-17 (`f64`).
    const EXP: &[f64];

    /// The normal distribution's tail beyond `a` is `exp(-a^2 / 2) * u * P(u)`, where
    /// `u = 1 / (1 + TAIL_RATE * a)`. This is `P`, within 1e-7 (`f32`) and 6e-15 (`f64`).
    const TAIL: &[f64];
    const TAIL_RATE: f64;

    fn square_root(self) -> Self;

    /// As the methods of [`Isa`], for `f32` only.
    fn past_sixteenths<S: Isa>(_: Vector<S, Self>) -> Vector<S, Self> {
        unreachable!("only f32")
    }

    fn power_of_sixteenths<S: Isa>(_: Vector<S, Self>) -> Vector<S, Self> {
        unreachable!("only f32")
    }

    /// Runs `work` with the storage type `dtype`, whose arithmetic must be in this type.
    fn with_storage(dtype: DType, work: impl OnStorage<Self>);

    /// `values` where `mask` is set, and 0 elsewhere: one instruction, where a select takes two.
    fn keep<S: Isa>(mask: Mask<S, Self>, values: Vector<S, Self>) -> Vector<S, Self>;

    /// The number whose exponent field holds the lowest bits of `carrier`.
    #[inline(always)]
    fn exponent_from<S: Isa>(carrier: Vector<S, Self>) -> Vector<S, Self> {
        let bits: <Vector<S, Self> as SimdFloat<S>>::Bits = carrier.bitcast();
        (bits << Self::MANTISSA_BITS).bitcast()
    }
}

impl Real for f32 {
    const MANTISSA_BITS: u32 = 23;
    const EXPONENT_BIAS: u32 = 127;
    const NORMAL_RANGE: [Self; 2] = [Self::MIN_POSITIVE, Self::MAX];
    const EXP: &[f64] = &[0.00835724798, 0.0418341391, 0.166666307, 0.49999748];
    const TAIL: &[f64] = &[
        0.0353291803,
        -0.135865717,
        0.140567942,
        -0.00480619321,
        0.105593365,
        0.109605031,
        0.124914875,
        0.124661609,
    ];
    const TAIL_RATE: f64 = 0.3125;

    #[inline]
    fn square_root(self) -> Self {
        self.sqrt()
    }

    #[inline(always)]
    fn past_sixteenths<S: Isa>(values: S::f32s) -> S::f32s {
        values.token().past_sixteenths(values)
    }

    #[inline(always)]
    fn power_of_sixteenths<S: Isa>(values: S::f32s) -> S::f32s {
        values.token().power_of_sixteenths(values)
    }

    #[inline(always)]
    fn keep<S: Isa>(mask: S::mask32s, values: S::f32s) -> S::f32s {
        (values.bitcast::<S::u32s>() & mask.to_vector().bitcast::<S::u32s>()).bitcast()
    }

    #[inline]
    fn with_storage(dtype: DType, work: impl OnStorage<Self>) {
        match dtype {
            DType::F32 => work.run::<f32>(),
            DType::F16 => work.run::<f16>(),
            DType::BF16 => work.run::<bf16>(),
            DType::F64 => unreachable!("f64 is not computed in f32"),
        }
    }
}

impl Real for f64 {
    const MANTISSA_BITS: u32 = 52;
    const EXPONENT_BIAS: u32 = 1023;
    const NORMAL_RANGE: [Self; 2] = [Self::MIN_POSITIVE, Self::MAX];
    const EXP: &[f64] = &[
        2.5100472505694996e-08,
        2.7620201591031547e-07,
        2.7557268276905696e-06,
        2.4801521057868204e-05,
        0.00019841269863171557,
        0.0013888888917367081,
        0.008333333333330039,
        0.041666666666623824,
        0.16666666666666669,
        0.5000000000000001,
    ];
    const TAIL: &[f64] = &[
        0.0016231157554154902,
        -0.011774059573897945,
        0.03255921566293775,
        -0.03541028919834188,
        -0.013052500682126687,
        0.08403167814387308,
        -0.1291459892737635,
        0.12651162351335,
        -0.06853474027336603,
        0.0577721507049221,
        0.014890264519761406,
        0.04334296660401592,
        0.04908803390935915,
        0.05942324087779944,
        0.06689906439806574,
        0.07217291217173798,
        0.07480163430021579,
        0.07480167844004808,
    ];
    const TAIL_RATE: f64 = 0.1875;

    #[inline]
    fn square_root(self) -> Self {
        self.sqrt()
    }

    #[inline(always)]
    fn keep<S: Isa>(mask: S::mask64s, values: S::f64s) -> S::f64s {
        (values.bitcast::<S::u64s>() & mask.to_vector().bitcast::<S::u64s>()).bitcast()
    }

    #[inline]
    fn with_storage(dtype: DType, work: impl OnStorage<Self>) {
        assert_eq!(dtype, DType::F64, "only f64 is computed in f64");
        work.run::<f64>();
    }
}
