//! Stores of any length, streaming stores and prefetches.
//!
//! A streaming store skips the cache, and with it the read of the line that it overwrites. Arm
//! cores notice whole-line writes by themselves, so there it is a plain store.

#[cfg(target_arch = "x86_64")]
use std::arch::{asm, x86_64::*};

use super::Isa;

pub const CACHE_LINE: usize = 64;

/// Writes the first `bytes` of `raw`.
///
/// # Safety
///
/// `bytes` is even and at most the size of `R`, and that many can be written at `to`. With `stream`,
/// a whole `R` must be aligned to its size, and [`finish_streaming`] must follow.
#[inline(always)]
pub unsafe fn write_first<S: Isa, R: Copy>(to: *mut u8, raw: R, bytes: usize, stream: bool) {
    let from = (&raw const raw).cast::<u8>();
    // SAFETY: the caller's promise.
    unsafe {
        if bytes != size_of::<R>() && !stream {
            S::write_part(to, raw, bytes % size_of::<R>());
        } else if bytes != size_of::<R>() {
            copy_short(from, to, bytes % size_of::<R>(), true);
        } else if stream {
            stream_whole::<S, R>(to, raw);
        } else {
            to.cast::<R>().write_unaligned(raw);
        }
    }
}

/// Streams all of `raw`, which is 8, 16, 32 or 64 bytes.
///
/// # Safety
///
/// As [`write_first`].
#[inline(always)]
pub unsafe fn stream_whole<S: Isa, R: Copy>(to: *mut u8, raw: R) {
    // SAFETY: the caller's promise; SSE2 is always there, and `VEX` implies AVX.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        let from = (&raw const raw).cast::<u8>();
        for at in (0..size_of::<R>()).step_by(if S::VEX { 32 } else { 16 }) {
            let (from, to) = (from.add(at), to.add(at));
            match (size_of::<R>(), S::VEX) {
                (8, _) => copy_piece::<8>(from, to, true),
                (_, false) => _mm_stream_si128(to.cast(), _mm_loadu_si128(from.cast())),
                // That intrinsic always has the old encoding.
                (16, true) => {
                    let value = _mm_loadu_si128(from.cast());
                    asm!("vmovntdq [{}], {}", in(reg) to, in(xmm_reg) value, options(nostack, preserves_flags));
                }
                (_, true) => _mm256_stream_si256(to.cast(), _mm256_loadu_si256(from.cast())),
            }
        }
    }
    // SAFETY: the caller's promise.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        to.cast::<R>().write_unaligned(raw);
    }
}

/// Copies an even number of bytes, below 64, without the call that `memcpy` would cost.
///
/// # Safety
///
/// As [`write_first`], and `bytes` can be read at `from`.
#[inline(always)]
pub(super) unsafe fn copy_short(from: *const u8, to: *mut u8, bytes: usize, stream: bool) {
    macro_rules! copy {
        ($wanted:expr, $at:expr, $size:literal) => {
            if $wanted {
                // SAFETY: the piece ends at or before `bytes`.
                unsafe { copy_piece::<$size>(from.add($at), to.add($at), stream) }
            }
        };
    }
    copy!(bytes >= 16, 0, 16);
    copy!(bytes >= 32, 16, 16);
    copy!(bytes >= 48, 32, 16);
    copy!(bytes & 8 != 0, bytes & !15, 8);
    copy!(bytes & 4 != 0, bytes & !7, 4);
    copy!(bytes & 2 != 0, bytes & !3, 2);
}

/// Streams from integer registers, which needs no alignment; such stores still combine into lines.
#[inline(always)]
unsafe fn copy_piece<const SIZE: usize>(from: *const u8, to: *mut u8, stream: bool) {
    // SAFETY: the caller's promise; SSE2 is always there.
    unsafe {
        match (SIZE, stream) {
            #[cfg(target_arch = "x86_64")]
            (8 | 16, true) => {
                for word in 0..SIZE / 8 {
                    let value = from.cast::<i64>().add(word).read_unaligned();
                    asm!("movnti [{}], {}", in(reg) to.add(8 * word), in(reg) value, options(nostack, preserves_flags));
                }
            }
            #[cfg(target_arch = "x86_64")]
            (4, true) => {
                let value = from.cast::<i32>().read_unaligned();
                asm!("movnti [{}], {:e}", in(reg) to, in(reg) value, options(nostack, preserves_flags));
            }
            _ => to.copy_from_nonoverlapping(from, SIZE),
        }
    }
}

/// Orders this thread's streaming stores before whatever it does next.
pub fn finish_streaming() {
    // SAFETY: SSE is always there.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_sfence();
    }
}

/// Asks for the line at `address`, which need not be valid.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}
