//! Vectors. Only this module knows `fearless_simd` and the instruction sets.
//!
//! Everything that a kernel calls must be inlined: it takes its instruction set from the function
//! that it lands in. An operation within `vectorized!` has that set itself, so the optimiser can
//! simplify it once before it makes its many copies. Unoptimised builds make some calls instead, as
//! `build.rs` explains.
//!
//! Only link-time optimisation inlines `fearless_simd`'s `to_bits` and `from_bits`, so `bitcast` does
//! their work.

#[cfg(target_arch = "aarch64")]
#[expect(unsafe_code, reason = "intrinsics")]
mod arm;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "intrinsics")]
mod avx512;
mod convert;
mod isa;
mod level;
#[expect(unsafe_code, reason = "loads and stores")]
mod memory;
mod pack;
mod real;
mod storage;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "intrinsics")]
mod x86;

pub use level::SimdLevel;

pub(super) use convert::convert;
pub(crate) use isa::vectorized;
pub(super) use isa::{Isa, OnIsa, dispatch};
pub(super) use memory::{
    CACHE_LINE, align_frame, finish_streaming, load, load_first, opaque, prefetch, same_length,
    store, store_first, stream_lines, stream_whole,
};
pub(super) use pack::{Pack, PackMask, Vector, each};
pub(super) use real::OnStorage;
pub(crate) use real::Real;
pub(super) use storage::Storage;
