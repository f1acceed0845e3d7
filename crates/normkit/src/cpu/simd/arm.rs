//! [`Isa`] for 64-bit Arm. Each `unsafe` intrinsic is one that the token in `self` vouches for.

use std::arch::aarch64::*;
use std::arch::asm;

use fearless_simd::SimdInto;
use fearless_simd::aarch64::Neon;

use super::Isa;
use super::memory::PartialVectors;

impl PartialVectors for Neon {}

// Every such processor converts f16, but the intrinsics for it demand the optional f16 arithmetic.
impl Isa for Neon {
    type Halves = uint16x4_t;
    type HalfPair = uint16x8_t;

    #[inline(always)]
    fn widen(self, halves: uint16x4_t) -> Self::u32s {
        // SAFETY: NEON.
        unsafe { vmovl_u16(halves) }.simd_into(self)
    }

    #[inline(always)]
    fn narrow(self, lanes: Self::u32s) -> uint16x4_t {
        // SAFETY: NEON.
        unsafe { vmovn_u32(lanes.into()) }
    }

    #[inline(always)]
    fn f16_to_f32(self, halves: uint16x4_t) -> Self::f32s {
        let values: float32x4_t;
        // SAFETY: NEON; it touches only the registers named.
        unsafe {
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) values, in(vreg) halves, options(pure, nomem, nostack));
        }
        values.simd_into(self)
    }

    #[inline(always)]
    fn f32_to_f16(self, values: Self::f32s) -> uint16x4_t {
        let values: float32x4_t = values.into();
        let halves: uint16x4_t;
        // SAFETY: NEON; it touches only the registers named.
        unsafe {
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) values, options(pure, nomem, nostack));
        }
        halves
    }
}
