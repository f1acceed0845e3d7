//! The copy that the floor is measured with.

use std::sync::Mutex;
use std::time::Instant;

use normkit::{Executor, Rayon};

/// One cache line.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Line([u8; 64]);

/// Copies `lines` cache lines on `threads` threads, and returns the seconds taken. `streaming`
/// chooses stores that bypass the cache over `memcpy`: which is faster depends on the machine.
///
/// # Safety
///
/// Both pointers must lead to that many lines, which do not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn time_copy(
    from: *const Line,
    to: *mut Line,
    lines: usize,
    threads: usize,
    streaming: bool,
) -> f64 {
    // SAFETY: the caller's promise.
    let (from, to) = unsafe {
        (std::slice::from_raw_parts(from, lines), std::slice::from_raw_parts_mut(to, lines))
    };
    let share = lines.div_ceil(threads);
    let shares = Mutex::new(from.chunks(share).zip(to.chunks_mut(share)));
    let start = Instant::now();
    Rayon::default().run(threads, &|_| {
        let next = shares.lock().expect("taking a share cannot panic").next();
        match next {
            Some((from, to)) if streaming => stream(from, to),
            Some((from, to)) => to.copy_from_slice(from),
            None => {}
        }
    });
    start.elapsed().as_secs_f64()
}

#[cfg(target_arch = "x86_64")]
fn stream(from: &[Line], to: &mut [Line]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    // SAFETY: a line is four aligned vectors, every x86-64 has SSE2, and the fence follows the stores.
    unsafe {
        let (from, to) = (from.align_to::<__m128i>().1, to.align_to_mut::<__m128i>().1);
        from.iter().zip(to).for_each(|(from, to)| _mm_stream_si128(to, *from));
        _mm_sfence();
    }
}

/// Elsewhere there is no portable streaming store, and Arm cores stream long writes by themselves.
#[cfg(not(target_arch = "x86_64"))]
fn stream(from: &[Line], to: &mut [Line]) {
    to.copy_from_slice(from);
}
