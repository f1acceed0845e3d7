//! The loops that are compiled for each kernel.
//!
//! Two general loops test every option at run time, which costs about a third of their speed in
//! cache. The commonest jobs get loops in which the options are constants. Kernels test those with
//! `if const`, which drops the other branch before the optimiser spends time on it.

use super::Kernel;
use super::activation::is_smooth;
use super::job::{Crossing, Grid, Job, Walk};
use crate::problem::Activation;

/// Any job with a linear activation.
pub const LINEAR: u8 = 0;
/// Any job with a smooth activation.
pub const SMOOTH: u8 = 1;
// The others have no mask, use the batch's statistics if they go backward, and have no residual
// unless they say so. Their scale and shift do not differ from element to element.
pub const IDENTITY: u8 = 2;
pub const RELU: u8 = 3;
pub const RESIDUAL_RELU: u8 = 4;
/// Leaky or clamped, and in the rows walk, which has no loop for that alone, plain too.
pub const OTHER_RELU: u8 = 5;
pub const SILU: u8 = 6;
/// No activation, in a walk that crosses, with an add or with parameters as they are stored.
pub const BLOCK: u8 = 7;

/// What one compiled loop knows about its jobs.
pub trait Variant {
    const WALK: Walk;
    /// One of the constants above.
    const KIND: u8;
    const GENERAL: bool = matches!(Self::KIND, LINEAR | SMOOTH);
    const SMOOTH: bool = matches!(Self::KIND, SMOOTH | SILU);
    const RELU: bool = matches!(Self::KIND, RELU | RESIDUAL_RELU);
    const PLAIN: bool = matches!(Self::KIND, IDENTITY | BLOCK);
    /// Whether it looks for those two options of [`BLOCK`].
    const ADDS: bool = Self::WALK.crosses() && (Self::GENERAL || Self::KIND == BLOCK);
    const RESIDUAL: bool = Self::KIND == RESIDUAL_RELU;
}

pub struct Loop<const WALK: u8, const KIND: u8>;

impl<const WALK: u8, const KIND: u8> Variant for Loop<WALK, KIND> {
    const WALK: Walk = Walk::ALL[WALK as usize];
    const KIND: u8 = KIND;
}

/// Whether the job has an option: `$test` in a general loop, and in the others `$fixed` or false.
/// It needs a [`Variant`] named `V`.
macro_rules! option {
    ($test:expr) => {
        (const { V::GENERAL } && $test)
    };
    ($test:expr, or $fixed:expr) => {
        (const { !V::GENERAL && $fixed } || option!($test))
    };
}
pub(super) use option;

/// Likewise for an option that only the general loops of a walk that crosses have.
macro_rules! crossing_option {
    ($operand:expr) => {
        (const { V::GENERAL && V::WALK.crosses() } && $operand.is_present())
    };
}
pub(super) use crossing_option;

pub fn general<F>(job: &Job<F>) -> u8 {
    if is_smooth(job.activation) { SMOOTH } else { LINEAR }
}

/// The fastest variant that can do the job.
pub fn fastest<K: Kernel, F>(job: &Job<F>) -> u8 {
    let whole = job.x.is_present() && (K::REDUCES || job.output.is_present());
    let Crossing { scale, shift, dgate, .. } = &job.crossing;
    let modulated = K::ACTIVATES && [scale, shift, dgate].into_iter().any(Grid::is_present);
    let by_element = modulated || job.live.is_present();
    if by_element || job.sums.third || (job.frozen && !K::REDUCES) || !whole {
        return general(job);
    }
    if !K::ACTIVATES {
        return IDENTITY;
    }
    let residual = [&job.residual, &job.signs, &job.dresidual].into_iter().any(Grid::is_present);
    let whole_residual = if K::BACKWARD {
        job.signs.is_present() && (K::REDUCES || job.dresidual.is_present())
    } else {
        job.residual.is_present()
    };
    let Crossing { branch, dtotal, dbranch, .. } = &job.crossing;
    // Of the kernels that sum, those that read a branch have no variants.
    let adds = !K::REDUCES && [branch, dtotal, dbranch].into_iter().any(Grid::is_present);
    match (job.activation, residual) {
        (Activation::Identity, false) if adds || job.coefficients.are_stored => BLOCK,
        _ if adds || job.coefficients.are_stored => general(job),
        (Activation::Relu, true) if whole_residual => RESIDUAL_RELU,
        (Activation::Identity, false) => IDENTITY,
        (Activation::Relu, false) if job.walk != Walk::Rows => RELU,
        (Activation::Relu | Activation::LeakyRelu(_) | Activation::ClampedRelu(_), false) => {
            OTHER_RELU
        }
        (Activation::Silu, false) => SILU,
        _ => general(job),
    }
}
