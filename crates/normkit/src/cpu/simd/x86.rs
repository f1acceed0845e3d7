//! [`Isa`] for SSE2 and AVX2. Each `unsafe` intrinsic is one that the token in `self` vouches for.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute_copy;

use fearless_simd::SimdInto;
use fearless_simd::x86::{Avx2, Sse2};

use super::Isa;
use super::memory::PartialVectors;

impl PartialVectors for Sse2 {}

impl Isa for Sse2 {
    type Halves = i64;
    type HalfPair = __m128i;

    const TUNED: bool = false;

    #[inline(always)]
    fn widen(self, halves: i64) -> Self::u32s {
        // SAFETY: SSE2.
        unsafe { _mm_unpacklo_epi16(_mm_cvtsi64_si128(halves), _mm_setzero_si128()) }
            .simd_into(self)
    }

    #[inline(always)]
    fn narrow(self, lanes: Self::u32s) -> i64 {
        // SAFETY: SSE2.
        unsafe {
            // The only pack saturates as signed, so the lanes are sign-extended first.
            let signed = _mm_srai_epi32::<16>(_mm_slli_epi32::<16>(lanes.into()));
            _mm_cvtsi128_si64(_mm_packs_epi32(signed, signed))
        }
    }
}

impl Isa for Avx2 {
    type Halves = __m128i;
    type HalfPair = __m256i;

    const VEX: bool = true;

    #[inline(always)]
    fn widen(self, halves: __m128i) -> Self::u32s {
        // SAFETY: AVX2.
        unsafe { _mm256_cvtepu16_epi32(halves) }.simd_into(self)
    }

    #[inline(always)]
    fn narrow(self, lanes: Self::u32s) -> __m128i {
        let lanes: __m256i = lanes.into();
        // SAFETY: AVX2.
        unsafe {
            _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256::<1>(lanes))
        }
    }

    #[inline(always)]
    fn widen_high(self, halves: __m128i) -> Self::u32s {
        // SAFETY: AVX2.
        unsafe { to_upper_halves(halves) }.simd_into(self)
    }

    #[inline(always)]
    fn pair_to_bf16(self, [first, second]: [Self::f32s; 2]) -> Self::u16s {
        // SAFETY: AVX2.
        unsafe { round_pair(first.into(), second.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn f16_to_f32(self, halves: __m128i) -> Self::f32s {
        // SAFETY: the AVX2 level includes F16C.
        unsafe { _mm256_cvtph_ps(halves) }.simd_into(self)
    }

    #[inline(always)]
    fn f32_to_f16(self, values: Self::f32s) -> __m128i {
        // SAFETY: the AVX2 level includes F16C.
        unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values.into()) }
    }
}

impl PartialVectors for Avx2 {
    #[inline(always)]
    unsafe fn read_first<R: Copy>(self, from: *const u8, bytes: usize) -> R {
        // SAFETY: AVX2; masked lanes are not read, and `R` is one of the two register sizes.
        unsafe {
            let words = _mm256_set1_epi32((bytes / 4) as i32);
            let wanted = _mm256_cmpgt_epi32(words, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            if const { size_of::<R>() == 32 } {
                return transmute_copy(&_mm256_maskload_epi32(from.cast(), wanted));
            }
            // Masks work on 32 bits, so an odd last half is merged in on its own.
            let pairs = _mm_maskload_epi32(from.cast(), _mm256_castsi256_si128(wanted));
            let last = _mm_set1_epi16(from.add(bytes - 2).cast::<i16>().read_unaligned());
            let last_index = _mm_set1_epi16((bytes / 2 - 1) as i16);
            let is_last = _mm_cmpeq_epi16(last_index, _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7));
            transmute_copy(&_mm_blendv_epi8(pairs, last, is_last))
        }
    }
}

/// A load that broadcasts is free, which leaves one shuffle for the widening and the shift. It is
/// assembly because the optimiser would merge a later mask into it, at twice the cost.
#[inline]
#[target_feature(enable = "avx2")]
fn to_upper_halves(halves: __m128i) -> __m256i {
    let lane = |index: i32| 0x8080 | (0x0100 + 0x0202 * index) << 16;
    let order =
        _mm256_setr_epi32(lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7));
    let lanes;
    // SAFETY: it touches only the registers named.
    unsafe {
        asm!(
            "vpshufb {}, {}, {}",
            lateout(ymm_reg) lanes,
            in(ymm_reg) _mm256_broadcastsi128_si256(halves),
            in(ymm_reg) order,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    lanes
}

/// Splits the values into their upper and lower words, and so rounds both vectors at once.
#[inline]
#[target_feature(enable = "avx2")]
fn round_pair(first: __m256, second: __m256) -> __m256i {
    let (first, second, one) =
        (_mm256_castps_si256(first), _mm256_castps_si256(second), _mm256_set1_epi16(1));
    let lower = _mm256_blend_epi16::<0xaa>(first, _mm256_slli_epi32::<16>(second));
    let upper = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(first), second);
    let carry = _mm256_srli_epi16::<15>(_mm256_subs_epu16(lower, _mm256_andnot_si256(upper, one)));
    // A NaN of all ones, of either sign, must not carry.
    let rounded = _mm256_max_epu16(upper, _mm256_adds_epi16(upper, carry));
    let (even, odd) = (0x0d0c_0908_0504_0100, 0x0f0e_0b0a_0706_0302);
    let apart = _mm256_shuffle_epi8(rounded, _mm256_setr_epi64x(even, odd, even, odd));
    _mm256_permute4x64_epi64::<0b11_01_10_00>(apart)
}
