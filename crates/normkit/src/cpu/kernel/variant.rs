//! The loops that are compiled for each kernel.
//!
//! Two general loops test every option at run time, which costs about a third of their speed in
//! cache. The commonest jobs get loops in which the options are constants.

use std::hint::assert_unchecked;

use super::Kernel;
use super::activation::is_smooth;
use super::job::{Grid, Job};
use crate::problem::Activation;

/// Any job with a linear activation.
pub const LINEAR: u8 = 0;
/// Any job with a smooth activation.
pub const SMOOTH: u8 = 1;
// The others have no mask, use the batch's statistics if they go backward, and have no residual
// unless they say so.
pub const IDENTITY: u8 = 2;
pub const RELU: u8 = 3;
pub const RESIDUAL_RELU: u8 = 4;
/// Leaky or clamped.
pub const OTHER_RELU: u8 = 5;
pub const SILU: u8 = 6;

pub fn general<F>(job: &Job<F>) -> u8 {
    if is_smooth(job.activation) { SMOOTH } else { LINEAR }
}

/// The fastest variant that can do the job.
pub fn fastest<K: Kernel, F>(job: &Job<F>) -> u8 {
    let whole = job.x.is_present() && (K::REDUCES || job.output.is_present());
    if job.live.is_present() || job.sums.third || (job.frozen && !K::REDUCES) || !whole {
        return general(job);
    }
    if !K::ACTIVATES {
        return IDENTITY;
    }
    let residual = [&job.residual, &job.signs, &job.dresidual].into_iter().any(Grid::is_present);
    match (job.activation, residual) {
        (Activation::Relu, true) if has_whole_residual::<K, F>(job) => RESIDUAL_RELU,
        (Activation::Identity, false) => IDENTITY,
        (Activation::Relu, false) => RELU,
        (Activation::LeakyRelu(_) | Activation::ClampedRelu(_), false) => OTHER_RELU,
        (Activation::Silu, false) => SILU,
        _ => general(job),
    }
}

#[inline(always)]
fn has_whole_residual<K: Kernel, F>(job: &Job<F>) -> bool {
    if K::BACKWARD {
        job.signs.is_present() & (K::REDUCES | job.dresidual.is_present())
    } else {
        job.residual.is_present()
    }
}

/// The same job, with what `VARIANT` knows about it written in for the optimiser to see.
///
/// # Safety
///
/// `VARIANT` is a general one, or the job's [`fastest`].
#[inline(always)]
pub unsafe fn specialized<K: Kernel, F: Copy, const VARIANT: u8>(mut job: Job<F>) -> Job<F> {
    if VARIANT == LINEAR || VARIANT == SMOOTH {
        return job;
    }
    (job.live, job.sums.third, job.frozen) = (Grid::ABSENT, false, false);
    job.activation = match (VARIANT, job.activation) {
        (IDENTITY, _) => Activation::Identity,
        (RELU | RESIDUAL_RELU, _) => Activation::Relu,
        (SILU, _) => Activation::Silu,
        (_, Activation::LeakyRelu(slope)) => Activation::LeakyRelu(slope),
        // The kernels take the maximum from the settings.
        _ => Activation::RELU6,
    };
    if VARIANT != RESIDUAL_RELU {
        (job.residual, job.signs, job.dresidual) = (Grid::ABSENT, Grid::ABSENT, Grid::ABSENT);
    }
    // SAFETY: `fastest` has tested each of these.
    unsafe {
        assert_unchecked(job.x.is_present());
        assert_unchecked(K::REDUCES || job.output.is_present());
        assert_unchecked(VARIANT != RESIDUAL_RELU || has_whole_residual::<K, F>(&job));
    }
    job
}
