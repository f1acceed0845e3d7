//! Stores of any length, streaming stores and prefetches.
//!
//! A streaming store skips the cache, and with it the read of the line that it overwrites. Arm
//! cores notice whole-line writes by themselves, so there it is a plain store.

#[cfg(target_arch = "x86_64")]
use std::arch::{asm, x86_64::*};

use super::Isa;

pub const CACHE_LINE: usize = 64;

/// What a streaming store of 16 bytes or more must be aligned to. Neighbouring stores combine into
/// whole lines, so narrow ones lose nothing and suit `malloc`'s alignment.
pub const STREAM_ALIGNMENT: usize = 16;

/// Writes the first `bytes` of `raw`.
///
/// # Safety
///
/// `bytes` is even and at most the size of `R`, and that many can be written at `to`. With `stream`,
/// `to` is aligned as [`STREAM_ALIGNMENT`] says, and [`finish_streaming`] must follow.
#[inline(always)]
pub unsafe fn write_first<S: Isa, R: Copy>(to: *mut u8, raw: R, bytes: usize, stream: bool) {
    let from = (&raw const raw).cast::<u8>();
    // SAFETY: the caller's promise.
    unsafe {
        if bytes != size_of::<R>() {
            copy_short::<S>(from, to, bytes % size_of::<R>(), stream);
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
    let from = (&raw const raw).cast::<u8>();
    // SAFETY: the caller's promise.
    unsafe {
        if const { size_of::<R>() == 8 } {
            return copy_piece::<S, 8>(from, to, true);
        }
        for piece in 0..size_of::<R>() / 16 {
            copy_piece::<S, 16>(from.add(16 * piece), to.add(16 * piece), true);
        }
    }
}

/// Copies an even number of bytes, below 64, without the call that `memcpy` would cost.
///
/// # Safety
///
/// As [`write_first`], and `bytes` can be read at `from`.
#[inline(always)]
pub(super) unsafe fn copy_short<S: Isa>(from: *const u8, to: *mut u8, bytes: usize, stream: bool) {
    macro_rules! copy {
        ($wanted:expr, $at:expr, $size:literal) => {
            if $wanted {
                // SAFETY: the piece ends at or before `bytes`.
                unsafe { copy_piece::<S, $size>(from.add($at), to.add($at), stream) }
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

#[inline(always)]
unsafe fn copy_piece<S: Isa, const SIZE: usize>(from: *const u8, to: *mut u8, stream: bool) {
    // SAFETY: the caller's promise; SSE2 is always there, and `VEX` implies AVX.
    unsafe {
        match (SIZE, stream, S::VEX) {
            // The intrinsic always has the old encoding.
            #[cfg(target_arch = "x86_64")]
            (16, true, true) => {
                let value = _mm_loadu_si128(from.cast());
                asm!("vmovntdq [{}], {}", in(reg) to, in(xmm_reg) value, options(nostack, preserves_flags));
            }
            #[cfg(target_arch = "x86_64")]
            (16, true, false) => _mm_stream_si128(to.cast(), _mm_loadu_si128(from.cast())),
            #[cfg(target_arch = "x86_64")]
            (8, true, _) => _mm_stream_si64(to.cast(), from.cast::<i64>().read_unaligned()),
            #[cfg(target_arch = "x86_64")]
            (4, true, _) => _mm_stream_si32(to.cast(), from.cast::<i32>().read_unaligned()),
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
