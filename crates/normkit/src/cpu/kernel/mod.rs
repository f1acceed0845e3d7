//! The loops. The kernels say what happens to a pack of values, and a walk moves a kernel over a
//! tile; a [`Job`] holds everything that they read and write.

mod activation;
mod add;
mod choice;
mod forward;
mod gradient_apply;
mod gradient_sums;
mod job;
#[expect(unsafe_code, reason = "it makes every access to a job's memory")]
mod place;
#[expect(unsafe_code, reason = "it adds to a sound job's tables")]
mod recent;
#[expect(unsafe_code, reason = "it reads a job's tables")]
mod row;
mod turns;
mod variant;
#[expect(unsafe_code, reason = "it keeps every place inside its job")]
mod walk;

pub(super) use activation::is_smooth;
pub(super) use add::LateSums;
pub(super) use choice::run;
pub(super) use forward::{Apply, Measure};
pub(super) use gradient_apply::GradientApply;
pub(super) use gradient_sums::GradientSums;
pub(super) use job::{Coefficients, Crossing, Grid, Job, Memory, SUMS, Walk};
pub(super) use turns::{STREAMS, TURN_BYTES};
pub(super) use walk::SoundJob;

use super::simd::{Isa, Pack, Storage};
use place::Place;
use variant::Variant;

/// A row's running sums, in the walks that go along rows.
type RowSums<S, F> = [Pack<S, F, 1>; SUMS];

pub(super) trait Kernel: Sized {
    /// Whether it adds to [`Job::sums`], instead of writing tensors.
    const REDUCES: bool;

    /// Whether it evaluates the activation.
    const ACTIVATES: bool = true;

    const BACKWARD: bool;

    /// Whether it reads a branch even in a walk that does not cross.
    const ADDS: bool = false;

    /// The walk that it takes in place of each of [`Walk::ALL`]. No other is compiled.
    const WALKS: [Walk; 4] = Walk::ALL;

    /// Whether it has loops beside the general ones.
    const SPECIALIZED: bool = true;

    /// Does one pack.
    fn step<V: Variant, S: Isa, T: Storage, const N: usize>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    );

    /// One compiled loop, in packs of `N` vectors. As a method of each kernel, it compiles in
    /// parallel with those of other files.
    #[inline(never)]
    fn compiled<V: Variant, S: Isa, T: Storage, const N: usize>(
        isa: S,
        job: SoundJob<'_, T::Real>,
    ) {
        isa.vectorize(
            #[inline(always)]
            || job.walk::<Self, V, S, T, N>(isa),
        );
    }
}
