//! The loops. Four kernels say what happens to a pack of values, and three walks move a kernel over
//! a tile; a [`Job`] holds everything that they read and write.

mod activation;
mod backward;
mod forward;
mod job;
mod place;
mod variant;
mod walk;

pub(super) use backward::{GradientApply, GradientSums};
pub(super) use forward::{Apply, Measure};
pub(super) use job::{Coefficients, Grid, Job, SUMS, Sums, Walk};
pub(super) use walk::{STREAMS, TURN_BYTES};

use std::marker::PhantomData;

use super::simd::{Isa, OnIsa, OnStorage, Pack, Real, SimdLevel, Storage, dispatch};
use crate::problem::DType;
use place::Place;
use walk::Walker;

/// The longest row that is faster a vector at a time than in packs.
const SHORT_ROW: usize = 64;

/// A row's running sums, in the walks that go along rows.
type RowSums<S, F> = [Pack<S, F, 1>; SUMS];

pub(super) trait Kernel: Sized {
    /// Whether it adds to [`Job::sums`], instead of writing tensors.
    const REDUCES: bool;

    /// Whether it evaluates the activation.
    const ACTIVATES: bool = true;

    const BACKWARD: bool;

    /// Does one pack. `SMOOTH` chooses the family of activations that is compiled in.
    fn step<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    );

    /// One compiled loop. As a method of each kernel, it compiles in parallel with the others'.
    ///
    /// # Safety
    ///
    /// As [`run`]; `WALK` is the job's, and `VARIANT` can do it. A `SHORT` job does not stream.
    #[inline(never)]
    unsafe fn compiled<S: Isa, T: Storage, const WALK: u8, const VARIANT: u8, const SHORT: bool>(
        isa: S,
        job: &Job<T::Real>,
    ) {
        isa.vectorize(
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe {
                let job = &variant::specialized::<Self, _, VARIANT>(*job);
                if const { SHORT && (VARIANT == variant::SILU || VARIANT == variant::SMOOTH) } {
                    Walker::<Self, S, T, 1, true>::run::<WALK>(isa, job);
                } else if const { SHORT } {
                    Walker::<Self, S, T, 1, false>::run::<WALK>(isa, job);
                } else if const { VARIANT == variant::SILU } {
                    Walker::<Self, S, T, 4, true>::run::<WALK>(isa, job);
                } else if const { VARIANT == variant::SMOOTH } {
                    // Narrower packs leave registers for the longer formulas.
                    Walker::<Self, S, T, 2, true>::run::<WALK>(isa, job);
                } else {
                    Walker::<Self, S, T, 4, false>::run::<WALK>(isa, job);
                }
            },
        );
    }
}

/// Runs kernel `K` over a tile of `dtype`.
///
/// # Safety
///
/// Every pointer in `job` that the kernel uses covers the tile as [`Job`] describes, and no other
/// thread touches what it writes.
pub(super) unsafe fn run<K: Kernel, F: Real>(level: SimdLevel, dtype: DType, job: &Job<F>) {
    F::with_storage(dtype, ChooseIsa::<K, F> { level, job, kernel: PhantomData });
}

struct ChooseIsa<'a, K, F> {
    level: SimdLevel,
    job: &'a Job<F>,
    kernel: PhantomData<K>,
}

impl<K: Kernel, F: Real> OnStorage<F> for ChooseIsa<'_, K, F> {
    fn run<T: Storage<Real = F>>(self) {
        dispatch(self.level, ChooseLoop::<K, T> { job: self.job, kernel: PhantomData });
    }
}

struct ChooseLoop<'a, K, T: Storage> {
    job: &'a Job<T::Real>,
    kernel: PhantomData<K>,
}

impl<K: Kernel, T: Storage> OnIsa for ChooseLoop<'_, K, T> {
    fn run<S: Isa>(self, isa: S) {
        match self.job.walk {
            Walk::Planes => self.run_variant::<S, { Walk::Planes as u8 }>(isa),
            Walk::Columns => self.run_variant::<S, { Walk::Columns as u8 }>(isa),
            Walk::Rows => self.run_variant::<S, { Walk::Rows as u8 }>(isa),
        }
    }
}

impl<K: Kernel, T: Storage> ChooseLoop<'_, K, T> {
    fn run_variant<S: Isa, const WALK: u8>(self, isa: S) {
        use variant::{IDENTITY, LINEAR, OTHER_RELU, RELU, RESIDUAL_RELU, SILU, SMOOTH};
        let job = self.job;
        let fastest = variant::fastest::<K, _>(job);
        let short = job.width <= SHORT_ROW && !job.stream;
        macro_rules! run_if {
            ($compiled:expr, $applies:expr, $variant:ident, $short:literal) => {
                if const { $compiled } {
                    if $applies {
                        // SAFETY: only `run` makes this value, and its caller vouched for the job.
                        return unsafe { K::compiled::<S, T, WALK, $variant, $short>(isa, job) };
                    }
                }
            };
        }
        macro_rules! specialize {
            ($compiled:expr, short: $short:literal => $($variant:ident),*) => {$(
                run_if!(
                    !cfg!(unoptimized) && S::TUNED && (size_of::<T>() < 8 || $variant == IDENTITY) && $compiled,
                    fastest == $variant && (short || !$short),
                    $variant,
                    $short
                );
            )*};
        }
        specialize!(WALK != Walk::Columns as u8, short: true => IDENTITY);
        specialize!(true, short: false => IDENTITY);
        specialize!(K::ACTIVATES && WALK == Walk::Planes as u8, short: true => RELU, OTHER_RELU, SILU);
        // Layer norm is seldom followed by an activation.
        specialize!(K::ACTIVATES && WALK != Walk::Rows as u8, short: false => RELU, RESIDUAL_RELU, OTHER_RELU, SILU);
        run_if!(K::ACTIVATES, variant::general(job) == SMOOTH, SMOOTH, false);
        run_if!(true, true, LINEAR, false);
    }
}
