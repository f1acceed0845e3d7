//! Runs a schedule: builds each unit's coefficients, calls the kernels on its pieces, and turns
//! their sums into statistics and gradients.

mod backward;
mod bits;
mod forward;
mod gradients;
mod jobs;
#[expect(unsafe_code, reason = "tasks gather their own parts of shared sums")]
mod ledger;
mod operands;
mod parameters;
#[expect(unsafe_code, reason = "tasks write their own parts of shared results")]
mod pass;
mod pattern;
mod recast;
mod scratch;
mod stores;
mod tables;
#[expect(unsafe_code, reason = "it vouches for each job")]
mod tiles;
#[expect(unsafe_code, reason = "it copies the tensors of a job")]
mod transposing;

pub(crate) use backward::{BackwardTensors, Flow};
pub(crate) use bits::Signs;
pub(crate) use forward::{ForwardTensors, Measured};
pub(crate) use gradients::Gradients;
pub(super) use scratch::Scratch;
pub(super) use stores::Stores;

use super::{Executor, SimdLevel};
use crate::math::{Moments, Summary};
use crate::problem::Input;

/// The statistics that a pass normalises by.
#[derive(Clone, Copy)]
pub(crate) enum Normalizer<'a> {
    /// The input's own, measured on the way.
    Own,
    Moments(&'a [Moments]),
    /// A mean and a variance for each channel, in the type of the arithmetic.
    Given([Input<'a>; 2]),
    /// One that has been checked.
    Summary(Summary<&'a [f64]>),
    /// A mean of 0 and a scale of 1.
    Nothing,
}

/// The parts of an engine that do not depend on the arithmetic type.
#[derive(Clone, Copy)]
struct Machine<'a> {
    level: SimdLevel,
    executor: &'a dyn Executor,
}

impl Machine<'_> {
    /// This can change a result's bits, so it follows the instruction set, as those do already.
    fn has_large_cache(self) -> bool {
        self.level == SimdLevel::Avx512
    }
}
