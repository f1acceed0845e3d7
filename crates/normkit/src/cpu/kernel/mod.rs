//! The loops. Four kernels say what happens to a pack of values, and three walks move a kernel over
//! a tile; a [`Job`] holds everything that they read and write.

mod activation;
mod backward;
mod forward;
mod job;
mod place;
mod walk;

pub(super) use backward::{GradientApply, GradientSums};
pub(super) use forward::{Apply, Measure};
pub(super) use job::{Coefficients, Grid, Job, SUMS, Sums, Walk};

use std::marker::PhantomData;

use super::simd::{Isa, OnIsa, OnStorage, Pack, Real, SimdLevel, Storage, dispatch};
use crate::problem::DType;
use place::Place;

/// A row's running sums, in the walks that go along rows.
type RowSums<S, F> = [Pack<S, F, 1>; SUMS];

pub(super) trait Kernel: Sized {
    /// Whether it adds to [`Job::sums`], instead of writing tensors.
    const REDUCES: bool;

    /// Whether it evaluates the activation.
    const ACTIVATES: bool = true;

    /// Does one pack. `SMOOTH` chooses the family of activations that is compiled in.
    fn step<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    );

    /// One compiled loop. As a method of each kernel, it compiles in parallel with the others'.
    ///
    /// # Safety
    ///
    /// As [`run`], and `WALK` is the job's.
    #[inline(never)]
    unsafe fn compiled<S: Isa, T: Storage, const WALK: u8, const N: usize, const SMOOTH: bool>(
        isa: S,
        job: &Job<T::Real>,
    ) {
        isa.vectorize(
            #[inline(always)]
            // SAFETY: the caller's promise. The copy tells the optimiser that no store changes it.
            || unsafe { walk::walk::<Self, S, T, WALK, N, SMOOTH>(isa, &{ *job }) },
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
        macro_rules! along {
            ($walk:expr) => {
                if const { K::ACTIVATES } && activation::is_smooth(self.job.activation) {
                    // Narrower packs leave registers for the longer formulas.
                    K::compiled::<S, T, { $walk as u8 }, 2, true>(isa, self.job)
                } else {
                    K::compiled::<S, T, { $walk as u8 }, 4, false>(isa, self.job)
                }
            };
        }
        // SAFETY: only `run` makes this value, and its caller has vouched for the job.
        unsafe {
            match self.job.walk {
                Walk::Planes => along!(Walk::Planes),
                Walk::Columns => along!(Walk::Columns),
                Walk::Rows => along!(Walk::Rows),
            }
        }
    }
}
