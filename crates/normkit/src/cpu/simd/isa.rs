//! What each instruction set adds to `fearless_simd`, and the choice among them.

use fearless_simd::prelude::*;

use super::SimdLevel;
use super::memory::PartialVectors;

/// A value of this type proves that the processor has the instruction set.
pub trait Isa: Simd + PartialVectors {
    /// As many 16-bit values as a vector has `f32` lanes.
    type Halves: Copy;

    /// Twice as many, as a type that the optimiser stores in one piece.
    type HalfPair: Copy + From<Self::u16s>;

    /// Whether instructions have the VEX encoding, which is slow to mix with the older one.
    #[cfg(target_arch = "x86_64")]
    const VEX: bool = false;

    /// Whether it is common enough to be worth the compile time of specialised loops.
    const TUNED: bool = true;

    /// Whether loops prefetch the tensors that they are walking. That took up to 30% off a step on
    /// Zen 5, and slowed Zen 3.
    const PREFETCHES: bool = false;

    /// Whether it has instructions for the next two methods.
    const SCALES: bool = false;

    /// How far each value is above a multiple of 1/16, and 0 for an infinity.
    fn past_sixteenths(self, _: Self::f32s) -> Self::f32s {
        unreachable!("only an instruction set that scales")
    }

    /// 2 to the power of that multiple.
    fn power_of_sixteenths(self, _: Self::f32s) -> Self::f32s {
        unreachable!("only an instruction set that scales")
    }

    fn widen(self, halves: Self::Halves) -> Self::u32s;

    /// Each lane must fit in 16 bits.
    fn narrow(self, lanes: Self::u32s) -> Self::Halves;

    /// Puts each value in the upper half of a lane.
    #[inline(always)]
    fn widen_high(self, halves: Self::Halves) -> Self::u32s {
        self.widen(halves) << 16
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    fn bf16_bits(self, values: Self::f32s) -> Self::u32s {
        let bits: Self::u32s = values.bitcast();
        let rounded = bits + 0x7fff + ((bits >> 16) & 1);
        // Rounding could carry a NaN's payload into infinity or zero; all ones stays NaN.
        let nan: Self::u32s = values.is_nan().to_vector().bitcast();
        (rounded | nan) >> 16
    }

    #[inline(always)]
    fn f32_to_bf16(self, values: Self::f32s) -> Self::Halves {
        self.narrow(self.bf16_bits(values))
    }

    /// Any NaN must be quiet, as arithmetic makes it, or have come from a `bf16`.
    #[inline(always)]
    fn pair_to_bf16(self, [first, second]: [Self::f32s; 2]) -> Self::u16s {
        let first: Self::u16s = self.bf16_bits(first).bitcast();
        let second: Self::u16s = self.bf16_bits(second).bitcast();
        if cfg!(target_endian = "little") {
            first.unzip_low(second)
        } else {
            first.unzip_high(second)
        }
    }

    #[inline(always)]
    fn pairs_to_bf16(self, [low, high]: [[Self::f32s; 2]; 2]) -> [Self::u16s; 2] {
        [self.pair_to_bf16(low), self.pair_to_bf16(high)]
    }

    #[inline(always)]
    fn f16_to_f32(self, halves: Self::Halves) -> Self::f32s {
        const EXPONENT: u32 = 0x7c00 << 13;
        const REBIAS: u32 = (127 - 15) << 23;
        const SMALLEST_NORMAL: u32 = REBIAS + (1 << 23);
        let bits = self.widen(halves);
        let magnitude = (bits & 0x7fff) << 13;
        let exponent = magnitude & EXPONENT;
        // A subnormal gets a leading one, which the subtraction takes off again.
        let subnormal =
            (magnitude + SMALLEST_NORMAL).bitcast::<Self::f32s>() - f32::from_bits(SMALLEST_NORMAL);
        let finite =
            exponent.simd_eq(0).select(subnormal.bitcast::<Self::u32s>(), magnitude + REBIAS);
        let magnitude = exponent.simd_eq(EXPONENT).select(magnitude | 0x7f80_0000, finite);
        (magnitude | ((bits & 0x8000) << 16)).bitcast()
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    fn f32_to_f16(self, values: Self::f32s) -> Self::Halves {
        const REBIAS: u32 = (127 - 15) << 23;
        let magnitude = values.abs();
        let bits: Self::u32s = magnitude.bitcast();
        let normal = (bits - REBIAS + 0xfff + ((bits >> 13) & 1)) >> 13;
        // The last place of 0.5 is an f16 subnormal's, so the addition does the rounding.
        let subnormal = (magnitude + 0.5).bitcast::<Self::u32s>() - 0.5f32.to_bits();
        let half = magnitude.simd_lt(1.0 / 16384.0).select(subnormal, normal);
        let half = magnitude.simd_ge(65536.0).select(Self::u32s::splat(self, 0x7c00), half);
        let half = magnitude.is_nan().select(Self::u32s::splat(self, 0x7e00), half);
        self.narrow(half | ((values.bitcast::<Self::u32s>() >> 16) & 0x8000))
    }
}

/// Work that is compiled once for each instruction set.
pub trait OnIsa<R = ()> {
    fn run<S: Isa>(self, isa: S) -> R;
}

/// Runs `work` at `level`, which must be available.
#[inline]
pub fn dispatch<R>(level: SimdLevel, work: impl OnIsa<R>) -> R {
    const CHECKED: &str = "an engine only holds an available level";
    let found = fearless_simd::Level::new();
    #[cfg(target_arch = "x86_64")]
    match level {
        SimdLevel::Avx512 => work.run(found.as_avx512().expect(CHECKED)),
        SimdLevel::Avx2 => work.run(found.as_avx2().expect(CHECKED)),
        _ => work.run(found.as_sse2().expect(CHECKED)),
    }
    #[cfg(target_arch = "aarch64")]
    {
        work.run(found.as_neon().filter(|_| level == SimdLevel::Neon).expect(CHECKED))
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        assert_eq!(level, SimdLevel::Portable, "{CHECKED}, not {found:?}");
        work.run(fearless_simd::Fallback::new())
    }
}

/// Evaluates scalar code with a level's instructions, so that the compiler can vectorise its loops.
/// Only what is inlined gains, and no result changes. A loop's settings are best read inside: a store
/// might change what is captured, so short loops that read captures stay scalar.
macro_rules! vectorized {
    ($level:expr, $work:expr) => {
        $level.vectorize(
            #[inline(always)]
            || $work,
        )
    };
}
pub(crate) use vectorized;

impl SimdLevel {
    #[inline]
    pub(crate) fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        struct Scalar<W>(W);
        impl<R, W: FnOnce() -> R> OnIsa<R> for Scalar<W> {
            fn run<S: Isa>(self, isa: S) -> R {
                isa.vectorize(self.0)
            }
        }
        dispatch(self, Scalar(work))
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl PartialVectors for fearless_simd::Fallback {}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl Isa for fearless_simd::Fallback {
    type Halves = [u16; 4];
    type HalfPair = Self::u16s;

    #[inline(always)]
    fn widen(self, halves: Self::Halves) -> Self::u32s {
        halves.map(u32::from).simd_into(self)
    }

    #[inline(always)]
    fn narrow(self, lanes: Self::u32s) -> Self::Halves {
        (*lanes).map(|lane| lane as u16)
    }
}
