//! [`Isa`] for AVX-512. Each `unsafe` intrinsic is one that the token in `self` vouches for.

use std::arch::asm;
use std::arch::x86_64::*;
use std::f32::consts::SQRT_2;
use std::mem::transmute_copy;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fearless_simd::SimdInto;
use fearless_simd::x86::Avx512;

use super::Isa;
use super::memory::PartialVectors;

/// `2^(k / 16)`.
const POWERS: [f32; 16] = [
    1.0, 1.0442737, 1.0905077, 1.1387886, 1.1892071, 1.2418578, 1.2968396, 1.3542556, SQRT_2,
    1.4768262, 1.5422108, 1.6104903, 1.6817929, 1.7562522, 1.8340081, 1.9152066,
];

const ROUND_DOWN: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
const SUBNORMAL: i32 = 0x20;

/// Ice Lake lacks AVX512_BF16. Asking the standard library would put a call into every loop.
static CONVERTS_BF16: AtomicBool = AtomicBool::new(false);

/// Lets the loops use the instructions that only some processors of this level have.
pub fn detect_extensions() {
    CONVERTS_BF16.store(is_x86_feature_detected!("avx512bf16"), Relaxed);
}

const EVEN_WORDS: [u16; 32] = {
    let (mut words, mut word) = ([0; 32], 0);
    while word < 32 {
        words[word] = 2 * word as u16;
        word += 1;
    }
    words
};

impl Isa for Avx512 {
    type Halves = __m256i;
    type HalfPair = __m512i;

    const VEX: bool = true;
    const PREFETCHES: bool = true;
    const SCALES: bool = true;

    #[inline(always)]
    fn past_sixteenths(self, values: Self::f32s) -> Self::f32s {
        // SAFETY: AVX-512.
        unsafe { _mm512_reduce_ps::<{ 4 << 4 | ROUND_DOWN }>(values.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn power_of_sixteenths(self, values: Self::f32s) -> Self::f32s {
        // The last place of this number is a sixteenth. Past it, any power overflows or vanishes.
        let (values, carrier) = (values.into(), (3 << 18) as f32);
        // SAFETY: AVX-512; a register is 16 floats.
        unsafe {
            let index = _mm512_add_round_ps::<ROUND_DOWN>(values, _mm512_set1_ps(carrier));
            let power = _mm512_permutexvar_ps(_mm512_castps_si512(index), transmute_copy(&POWERS));
            _mm512_scalef_ps(power, values).simd_into(self)
        }
    }

    #[inline(always)]
    fn widen(self, halves: __m256i) -> Self::u32s {
        // SAFETY: AVX-512.
        unsafe { _mm512_cvtepu16_epi32(halves) }.simd_into(self)
    }

    #[inline(always)]
    fn widen_high(self, halves: __m256i) -> Self::u32s {
        // SAFETY: AVX-512.
        unsafe { to_upper_halves(halves) }.simd_into(self)
    }

    #[inline(always)]
    fn narrow(self, lanes: Self::u32s) -> __m256i {
        // SAFETY: AVX-512.
        unsafe { _mm512_cvtepi32_epi16(lanes.into()) }
    }

    #[inline(always)]
    fn f32_to_bf16(self, values: Self::f32s) -> __m256i {
        // SAFETY: AVX-512.
        unsafe { to_bf16(values.into()) }
    }

    #[inline(always)]
    fn pairs_to_bf16(self, [[a, b], [c, d]]: [[Self::f32s; 2]; 2]) -> [Self::u16s; 2] {
        // SAFETY: AVX-512.
        let [low, high] = unsafe { pairs_to_bf16(a.into(), b.into(), c.into(), d.into()) };
        [low.simd_into(self), high.simd_into(self)]
    }

    #[inline(always)]
    fn f16_to_f32(self, halves: __m256i) -> Self::f32s {
        // SAFETY: AVX-512.
        unsafe { _mm512_cvtph_ps(halves) }.simd_into(self)
    }

    #[inline(always)]
    fn f32_to_f16(self, values: Self::f32s) -> __m256i {
        // SAFETY: AVX-512.
        unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values.into()) }
    }
}

impl PartialVectors for Avx512 {
    #[inline(always)]
    unsafe fn read_first<R: Copy>(self, from: *const u8, bytes: usize) -> R {
        let wanted = (1u64 << bytes) - 1;
        // SAFETY: AVX-512; masked bytes are not read, and `R` is one of the two register sizes.
        unsafe {
            if const { size_of::<R>() == 64 } {
                transmute_copy(&_mm512_maskz_loadu_epi8(wanted, from.cast()))
            } else {
                transmute_copy(&_mm256_maskz_loadu_epi8(wanted as u32, from.cast()))
            }
        }
    }

    #[inline(always)]
    unsafe fn write_part<R: Copy>(to: *mut u8, raw: R, bytes: usize) {
        let wanted = (1u64 << bytes) - 1;
        // SAFETY: AVX-512; masked bytes are not written, and `R` is one of the two register sizes.
        unsafe {
            if const { size_of::<R>() == 64 } {
                _mm512_mask_storeu_epi8(to.cast(), wanted, transmute_copy(&raw));
            } else {
                _mm256_mask_storeu_epi8(to.cast(), wanted as u32, transmute_copy(&raw));
            }
        }
    }
}

/// One shuffle, where the optimiser would widen and then shift.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn to_upper_halves(halves: __m256i) -> __m512i {
    const BYTES: [u32; 16] = {
        let (mut lanes, mut lane) = ([0; 16], 0);
        while lane < 16 {
            // The last byte of the register is 0.
            lanes[lane] = (0x0100 + 0x0202 * lane as u32) << 16 | 0x3f3f;
            lane += 1;
        }
        lanes
    };
    let lanes;
    // SAFETY: this level has VBMI, and it touches only the registers named.
    unsafe {
        asm!(
            "vpermb {}, {}, {}",
            lateout(zmm_reg) lanes,
            in(zmm_reg) transmute_copy::<_, __m512i>(&BYTES),
            in(zmm_reg) _mm512_zextsi256_si512(halves),
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    lanes
}

/// The instruction flushes subnormals, so a vector that has one is rounded by hand.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512dq")]
fn to_bf16(values: __m512) -> __m256i {
    if !CONVERTS_BF16.load(Relaxed) || _mm512_fpclass_ps_mask::<SUBNORMAL>(values) != 0 {
        return _mm512_castsi512_si256(round_pair(values, values));
    }
    let halves;
    // SAFETY: the processor has it, and it touches only the registers named.
    unsafe {
        asm!("vcvtneps2bf16 {}, {}", lateout(ymm_reg) halves, in(zmm_reg) values, options(nomem, nostack, preserves_flags));
    }
    halves
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512dq")]
fn pairs_to_bf16(a: __m512, b: __m512, c: __m512, d: __m512) -> [__m512i; 2] {
    if !CONVERTS_BF16.load(Relaxed) {
        return [round_pair(a, b), round_pair(c, d)];
    }
    let (low, high);
    // SAFETY: the processor has the instructions, and they touch only the registers named.
    unsafe {
        // The optimiser would move the masks to other registers to test them.
        asm!(
            "vfpclassps k4, {a}, {class}",
            "vfpclassps k5, {b}, {class}",
            "korw k4, k4, k5",
            "vfpclassps k5, {c}, {class}",
            "vfpclassps k6, {d}, {class}",
            "korw k5, k5, k6",
            "kortestw k4, k5",
            "jnz {subnormal}",
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            c = in(zmm_reg) c,
            d = in(zmm_reg) d,
            class = const SUBNORMAL,
            subnormal = label { return [round_pair(a, b), round_pair(c, d)] },
            out("k4") _, out("k5") _, out("k6") _,
            options(nomem, nostack),
        );
        asm!("vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) low, in(zmm_reg) b, in(zmm_reg) a, options(nomem, nostack, preserves_flags));
        asm!("vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) high, in(zmm_reg) d, in(zmm_reg) c, options(nomem, nostack, preserves_flags));
    }
    [low, high]
}

/// Splits the values into their upper and lower words, and so rounds both vectors at once.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn round_pair(first: __m512, second: __m512) -> __m512i {
    let (first, second) = (_mm512_castps_si512(first), _mm512_castps_si512(second));
    // SAFETY: a register is 32 words.
    let (even, one) = (unsafe { transmute_copy(&EVEN_WORDS) }, _mm512_set1_epi16(1));
    let lower = _mm512_permutex2var_epi16(first, even, second);
    let upper = _mm512_permutex2var_epi16(first, _mm512_or_si512(even, one), second);
    let carry = _mm512_srli_epi16::<15>(_mm512_subs_epu16(lower, _mm512_andnot_si512(upper, one)));
    // A NaN of all ones, of either sign, must not carry.
    _mm512_max_epu16(upper, _mm512_adds_epi16(upper, carry))
}
