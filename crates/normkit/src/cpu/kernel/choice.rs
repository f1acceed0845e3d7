//! Which loops are compiled, and which of them runs a job.

use std::marker::PhantomData;

use super::variant::{
    self, BLOCK, IDENTITY, LINEAR, Loop, OTHER_RELU, RELU, RESIDUAL_RELU, SILU, SMOOTH,
};
use super::{Kernel, SoundJob, Walk};
use crate::cpu::simd::{Isa, OnIsa, OnStorage, Pack, Real, SimdLevel, Storage, dispatch};
use crate::problem::DType;

/// The longest row that is faster a vector at a time than in packs, and the longest with wide
/// vectors or streaming stores.
const SHORT_ROW: usize = 64;
const MIDDLING_ROW: usize = 128;

/// Runs kernel `K` over a tile of `dtype`.
pub(in crate::cpu) fn run<K: Kernel, F: Real>(level: SimdLevel, dtype: DType, job: SoundJob<F>) {
    F::with_storage(dtype, ChooseIsa::<K, F> { level, job, kernel: PhantomData });
}

struct ChooseIsa<'a, K, F> {
    level: SimdLevel,
    job: SoundJob<'a, F>,
    kernel: PhantomData<K>,
}

impl<K: Kernel, F: Real> OnStorage<F> for ChooseIsa<'_, K, F> {
    fn run<T: Storage<Real = F>>(self) {
        dispatch(self.level, ChooseLoop::<K, T> { job: self.job, kernel: PhantomData });
    }
}

struct ChooseLoop<'a, K, T: Storage> {
    job: SoundJob<'a, T::Real>,
    kernel: PhantomData<K>,
}

impl<K: Kernel, T: Storage> OnIsa for ChooseLoop<'_, K, T> {
    fn run<S: Isa>(self, isa: S) {
        macro_rules! run_in {
            ($($walk:ident),*) => {$(
                if const { K::WALKS[Walk::$walk as usize] as u8 == Walk::$walk as u8 }
                    && K::WALKS[self.job.walk as usize] == Walk::$walk
                {
                    return self.run_variant::<S, { Walk::$walk as u8 }>(isa);
                }
            )*};
        }
        run_in!(Planes, Columns, Rows, Positions);
    }
}

impl<K: Kernel, T: Storage> ChooseLoop<'_, K, T> {
    fn run_variant<S: Isa, const WALK: u8>(self, isa: S) {
        let job = self.job;
        let fastest = variant::fastest::<K, _>(&job);
        let is_wide = Pack::<S, T::Real, 1>::LANES >= 16;
        let longest = if is_wide || job.stream { MIDDLING_ROW } else { SHORT_ROW };
        let is_packed = !K::REDUCES && job.width.is_multiple_of(Pack::<S, T::Real, 1>::LANES * 4);
        let short = if WALK == Walk::Columns as u8 {
            job.is_narrow && !job.stream
        } else {
            job.width <= longest
                && !(is_packed && is_wide)
                && (!job.stream || job.stream_is_aligned)
        };
        macro_rules! run_if {
            ($compiled:expr, $applies:expr, $variant:ident, $pack:literal) => {
                if const { $compiled } && $applies {
                    return K::compiled::<Loop<WALK, $variant>, S, T, $pack>(isa, job);
                }
            };
        }
        macro_rules! specialize {
            ($compiled:expr, pack: $pack:literal => $($variant:ident),*) => {$(
                run_if!(
                    !cfg!(unoptimized) && K::SPECIALIZED && S::TUNED && (size_of::<T>() < 8 || $variant == IDENTITY) && $compiled,
                    fastest == $variant && (short || $pack > 1),
                    $variant,
                    $pack
                );
            )*};
        }
        specialize!(!(K::REDUCES && WALK == Walk::Positions as u8), pack: 1 => IDENTITY);
        specialize!(true, pack: 4 => IDENTITY);
        specialize!(K::ACTIVATES && WALK == Walk::Columns as u8, pack: 1 => RELU);
        specialize!(K::ACTIVATES && WALK == Walk::Planes as u8, pack: 1 => RELU, RESIDUAL_RELU, OTHER_RELU, SILU);
        specialize!(K::ACTIVATES && !Walk::ALL[WALK as usize].crosses(), pack: 4 => RELU, RESIDUAL_RELU, OTHER_RELU, SILU);
        // Video autoencoders follow RMS norm with SiLU, and their second backward sweep is given `g`.
        specialize!(K::ACTIVATES && WALK == Walk::Rows as u8 && (K::REDUCES || !K::BACKWARD), pack: 1 => SILU);
        specialize!(K::ACTIVATES && Walk::ALL[WALK as usize].crosses() && (K::REDUCES || !K::BACKWARD), pack: 4 => SILU);
        specialize!(K::ACTIVATES && WALK == Walk::Rows as u8, pack: 4 => BLOCK, OTHER_RELU);
        run_if!(
            !cfg!(unoptimized)
                && K::ACTIVATES
                && K::SPECIALIZED
                && S::TUNED
                && WALK != Walk::Positions as u8,
            short && job.width <= SHORT_ROW && variant::general(&job) == LINEAR,
            LINEAR,
            1
        );
        // Narrower packs leave registers for the longer formulas.
        run_if!(K::ACTIVATES && K::SPECIALIZED, variant::general(&job) == SMOOTH, SMOOTH, 2);
        run_if!(!K::SPECIALIZED, variant::general(&job) == SMOOTH, SMOOTH, 1);
        // A total has no mask, so it needs no general loop beside its own.
        run_if!(S::TUNED && (!K::ADDS || cfg!(unoptimized)), true, LINEAR, 4);
        run_if!(!S::TUNED, true, LINEAR, 2);
        unreachable!("every job has a loop");
    }
}
