//! Each element type as it lies in memory, and as a vector to compute with.

use fearless_simd::prelude::*;
use half::{bf16, f16};

use super::{Isa, Real, Vector};
use crate::problem::Element;

pub trait Storage: Element {
    type Real: Real;

    /// One vector's worth of elements, as they lie in memory.
    type Raw<S: Isa>: Copy;

    /// Two of those side by side.
    type Pair<S: Isa>: Copy;

    fn decode<S: Isa>(isa: S, raw: Self::Raw<S>) -> Vector<S, Self::Real>;

    fn encode<S: Isa>(isa: S, values: Vector<S, Self::Real>) -> Self::Raw<S>;

    fn encode_pairs<S: Isa>(isa: S, pairs: [[Vector<S, Self::Real>; 2]; 2]) -> [Self::Pair<S>; 2];

    /// This value, without the processor detection that `half` does on each conversion.
    fn to_real(self) -> Self::Real;
}

macro_rules! stored_as_computed {
    ($($real:ty),*) => {$(
        impl Storage for $real {
            type Real = Self;
            type Raw<S: Isa> = Vector<S, Self>;
            type Pair<S: Isa> = [Vector<S, Self>; 2];

            #[inline(always)]
            fn decode<S: Isa>(_: S, raw: Vector<S, Self>) -> Vector<S, Self> {
                raw
            }

            #[inline(always)]
            fn encode<S: Isa>(_: S, values: Vector<S, Self>) -> Vector<S, Self> {
                values
            }

            #[inline(always)]
            fn encode_pairs<S: Isa>(_: S, pairs: [Self::Pair<S>; 2]) -> [Self::Pair<S>; 2] {
                pairs
            }

            #[inline(always)]
            fn to_real(self) -> Self {
                self
            }
        }
    )*};
}

stored_as_computed!(f32, f64);

impl Storage for f16 {
    type Real = f32;
    type Raw<S: Isa> = S::Halves;
    type Pair<S: Isa> = [S::Halves; 2];

    #[inline(always)]
    fn decode<S: Isa>(isa: S, raw: S::Halves) -> S::f32s {
        isa.f16_to_f32(raw)
    }

    #[inline(always)]
    fn encode<S: Isa>(isa: S, values: S::f32s) -> S::Halves {
        isa.f32_to_f16(values)
    }

    #[inline(always)]
    fn encode_pairs<S: Isa>(isa: S, [[a, b], [c, d]]: [[S::f32s; 2]; 2]) -> [[S::Halves; 2]; 2] {
        [[isa.f32_to_f16(a), isa.f32_to_f16(b)], [isa.f32_to_f16(c), isa.f32_to_f16(d)]]
    }

    #[inline(always)]
    fn to_real(self) -> f32 {
        self.to_f32_const()
    }
}

impl Storage for bf16 {
    type Real = f32;
    type Raw<S: Isa> = S::Halves;
    type Pair<S: Isa> = S::HalfPair;

    #[inline(always)]
    fn decode<S: Isa>(isa: S, raw: S::Halves) -> S::f32s {
        isa.widen_high(raw).bitcast()
    }

    #[inline(always)]
    fn encode<S: Isa>(isa: S, values: S::f32s) -> S::Halves {
        isa.f32_to_bf16(values)
    }

    #[inline(always)]
    fn encode_pairs<S: Isa>(isa: S, pairs: [[S::f32s; 2]; 2]) -> [S::HalfPair; 2] {
        let [low, high] = isa.pairs_to_bf16(pairs);
        [low.into(), high.into()]
    }

    #[inline(always)]
    fn to_real(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}
