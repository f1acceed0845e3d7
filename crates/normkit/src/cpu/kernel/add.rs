//! The add before a layer or RMS norm, and the gradients that go back through it.

use super::forward::centre;
use super::gradient_apply::{gradient, input_gradient};
use super::place::{Place, Values};
use super::variant::Variant;
use super::{Kernel, RowSums, Walk};
use crate::cpu::simd::{Isa, Storage};

/// `x + gate * branch` as it is stored, which it then is if the job has a place for it.
#[inline(always)]
pub fn total<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
) -> Values<S, T, N> {
    let (x, branch) = (at.load(&at.job.x), at.load(&at.job.crossing.branch));
    at.round_into(&at.job.crossing.total, branch.mul_add(gate::<V, S, T, N>(at), x))
}

/// For each parameter, sums the gradient of the gate, and that of a shift which follows a scale
/// for each element. It runs beside [`GradientApply`](super::GradientApply), since the first needs
/// `dx` before it is rounded.
pub struct LateSums;

impl Kernel for LateSums {
    const REDUCES: bool = true;
    const BACKWARD: bool = true;
    const WALKS: [Walk; 4] = Walk::CROSSING;
    const SPECIALIZED: bool = false;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<V: Variant, S: Isa, T: Storage, const N: usize>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        let (job, c) = (at.job, centre::<V, S, T, N>(at, at.load(&at.job.x)));
        let g = gradient::<V, S, T, N>(at, c, at.load(&job.dy));
        if job.crossing.branch.is_present() {
            let terms = input_gradient::<V, S, T, N>(at, c, g) * at.load(&job.crossing.branch);
            at.add_to_parameter::<V>(sums, 0, at.summed::<V>(terms));
        }
        if job.coefficients.shift.is_present() {
            at.add_to_parameter::<V>(sums, 1, at.summed::<V>(g));
        }
    }
}

#[inline(always)]
pub fn gate<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
) -> Values<S, T, N> {
    let job = at.job;
    if job.coefficients.gate.is_present() {
        at.across_statistics::<V>(&job.coefficients.gate)
    } else if job.crossing.gate.is_present() {
        at.load(&job.crossing.gate)
    } else {
        at.splat(1u8.into())
    }
}
