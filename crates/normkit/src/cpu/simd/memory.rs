//! Loads and stores of any length, streaming stores and prefetches.
//!
//! A streaming store skips the cache, and with it the read of the line that it overwrites. Arm
//! cores notice whole-line writes by themselves, so there it is a plain store.

#[cfg(target_arch = "x86_64")]
use std::arch::{asm, x86_64::*};

use std::hint::black_box;
use std::mem::MaybeUninit;

use fearless_simd::prelude::*;

use super::{Isa, Storage, Vector};

pub const CACHE_LINE: usize = 64;

/// Access to the start of a vector, which some instruction sets have masks for.
pub trait PartialVectors: Copy {
    /// Reads the first `bytes` of an `R`, which is a vector or [`Isa::Halves`]; the rest is zeros.
    ///
    /// # Safety
    ///
    /// `bytes` is even, above 0 and below the size of `R`, and that many can be read at `from`.
    #[inline(always)]
    unsafe fn read_first<R: Copy>(self, from: *const u8, bytes: usize) -> R {
        let mut raw = MaybeUninit::<R>::zeroed();
        // SAFETY: both ends have room for `bytes`, and any bits are a valid `R`.
        unsafe {
            copy_short(from, raw.as_mut_ptr().cast(), bytes, false);
            raw.assume_init()
        }
    }

    /// Writes the first `bytes` of `raw`.
    ///
    /// # Safety
    ///
    /// As [`read_first`](Self::read_first), for writing, on a processor with this instruction set.
    #[inline(always)]
    unsafe fn write_part<R: Copy>(to: *mut u8, raw: R, bytes: usize) {
        // SAFETY: both ends have room for `bytes`.
        unsafe { copy_short((&raw const raw).cast(), to, bytes, false) }
    }
}

/// The same array, where the types cannot show that the lengths agree.
#[inline(always)]
pub fn same_length<T: Copy, const M: usize, const N: usize>(values: [T; M]) -> [T; N] {
    if const { M != N } {
        unreachable!("the lengths differ");
    }
    // SAFETY: the two types are one.
    unsafe { *(&raw const values).cast() }
}

/// Loads a whole vector.
///
/// # Safety
///
/// It can be read at `from`.
#[cfg_attr(not(unoptimized), inline(always))]
pub unsafe fn load<S: Isa, T: Storage>(isa: S, from: *const T) -> Vector<S, T::Real> {
    // SAFETY: the caller's promise; any bits are a valid `Raw`.
    T::decode(isa, unsafe { from.cast::<T::Raw<S>>().read_unaligned() })
}

/// Loads `count` elements, from 1 to a whole vector; the other lanes are 0.
///
/// # Safety
///
/// That many can be read at `from`.
#[cfg_attr(not(unoptimized), inline(always))]
pub unsafe fn load_first<S: Isa, T: Storage>(
    isa: S,
    from: *const T,
    count: usize,
) -> Vector<S, T::Real> {
    // SAFETY: the caller's promise; any bits are a valid `Raw`.
    let raw = unsafe {
        if count == Vector::<S, T::Real>::LEN {
            from.cast::<T::Raw<S>>().read_unaligned()
        } else {
            isa.read_first(from.cast(), count * size_of::<T>())
        }
    };
    T::decode(isa, raw)
}

/// Stores a whole vector.
///
/// # Safety
///
/// It can be written at `to`.
#[cfg_attr(not(unoptimized), inline(always))]
pub unsafe fn store<S: Isa, T: Storage>(to: *mut T, values: Vector<S, T::Real>) {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<T::Raw<S>>().write_unaligned(T::encode(values.token(), values)) }
}

/// Stores the first `count` lanes.
///
/// # Safety
///
/// That many elements can be written at `to`. With `stream`, a whole vector must be aligned to its
/// size, and [`finish_streaming`] must follow.
#[cfg_attr(not(unoptimized), inline(always))]
pub unsafe fn store_first<S: Isa, T: Storage>(
    to: *mut T,
    values: Vector<S, T::Real>,
    count: usize,
    stream: bool,
) {
    let (raw, to) = (T::encode(values.token(), values), to.cast::<u8>());
    let (bytes, whole) = (count * size_of::<T>(), size_of::<T::Raw<S>>());
    // SAFETY: the caller's promise.
    unsafe {
        if bytes != whole && !stream {
            S::write_part(to, raw, bytes % whole);
        } else if bytes != whole {
            // With a copy of its own, only this rare branch goes through the stack.
            let copy = black_box(raw);
            copy_short((&raw const copy).cast(), to, bytes % whole, true);
        } else if stream {
            stream_whole::<S, _>(to, raw);
        } else {
            to.cast::<T::Raw<S>>().write_unaligned(raw);
        }
    }
}

/// Converts as many values as both slices have to the type of their arithmetic.
#[inline(always)]
pub fn widen_all<S: Isa, T: Storage>(isa: S, from: &[T], to: &mut [T::Real]) {
    let (lanes, len) = (Vector::<S, T::Real>::LEN, from.len().min(to.len()));
    let (from, to, whole) = (from.as_ptr(), to.as_mut_ptr(), len / lanes * lanes);
    // SAFETY: both slices have `len` values.
    unsafe {
        for at in (0..whole).step_by(lanes) {
            store::<S, T::Real>(to.add(at), load(isa, from.add(at)));
        }
        if let rest @ 1.. = len - whole {
            store_first::<S, T::Real>(
                to.add(whole),
                load_first(isa, from.add(whole), rest),
                rest,
                false,
            );
        }
    }
}

/// Streams lines to as many aligned ones. [`finish_streaming`] must follow.
#[inline(always)]
pub fn stream_lines<S: Isa>(_: S, from: &[[u8; CACHE_LINE]], to: &mut [[u8; CACHE_LINE]]) {
    assert!(to.is_empty() || to.as_ptr().addr().is_multiple_of(CACHE_LINE));
    for (line, target) in from.iter().zip(to) {
        // SAFETY: the target is an aligned line.
        unsafe { stream_whole::<S, _>(target.as_mut_ptr(), *line) };
    }
}

/// Streams all of `raw`, which is 8, 16, 32 or 64 bytes.
///
/// # Safety
///
/// As [`store_first`].
#[inline(always)]
pub unsafe fn stream_whole<S: Isa, R: Copy>(to: *mut u8, raw: R) {
    // SAFETY: the caller's promise; SSE2 is always there, and `VEX` implies AVX.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        let from = (&raw const raw).cast::<u8>();
        if const { size_of::<R>() == 8 } {
            copy_piece::<8>(from, to, true);
        } else if const { !S::VEX } {
            for at in (0..size_of::<R>()).step_by(16) {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        } else if const { size_of::<R>() == 16 } {
            // That intrinsic always has the old encoding.
            let value = _mm_loadu_si128(from.cast());
            asm!("vmovntdq [{}], {}", in(reg) to, in(xmm_reg) value, options(nostack, preserves_flags));
        } else if const { size_of::<R>() == 64 && size_of::<S::f32s>() == 64 } {
            _mm512_stream_si512(to.cast(), _mm512_loadu_si512(from.cast()));
        } else {
            _mm256_stream_si256(to.cast(), _mm256_loadu_si256(from.cast()));
            if const { size_of::<R>() == 64 } {
                _mm256_stream_si256(to.add(32).cast(), _mm256_loadu_si256(from.add(32).cast()));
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
/// That many can be read at `from` and written at `to`.
#[inline(always)]
unsafe fn copy_short(from: *const u8, to: *mut u8, bytes: usize, stream: bool) {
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
            (8, true) => {
                let value = from.cast::<i64>().read_unaligned();
                asm!("movnti [{}], {}", in(reg) to, in(reg) value, options(nostack, preserves_flags));
            }
            #[cfg(target_arch = "x86_64")]
            (16, true) => {
                let [low, high] = from.cast::<[i64; 2]>().read_unaligned();
                asm!("movnti [{0}], {1}", "movnti [{0} + 8], {2}", in(reg) to, in(reg) low, in(reg) high, options(nostack, preserves_flags));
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

/// Asks for the line at `address`, which need not be valid. One that is needed `SOON` comes to the
/// first-level cache, and others to the second.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub fn prefetch<const SOON: bool>(address: *const u8) {
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        if SOON {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

/// A loop's index, hidden from the optimiser. It would give each address a counter of its own, and
/// run out of registers.
#[inline(always)]
pub fn opaque(mut index: usize) -> usize {
    // SAFETY: it is only a comment.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) index, options(pure, nomem, nostack, preserves_flags));
    }
    index
}

/// Makes the calling function align its stack frame to a cache line. It would otherwise spill vectors
/// across lines, and one that crosses a page too can halve a loop's speed.
#[inline(always)]
pub fn align_frame() {
    #[repr(align(64))]
    struct Line(#[expect(dead_code, reason = "only its place matters")] u8);
    black_box(&mut Line(0));
}
