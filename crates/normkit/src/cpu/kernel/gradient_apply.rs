//! The backward pass's second kernel.

use super::forward::{activation_input, centred};
use super::place::{Place, Values};
use super::variant::{IDENTITY, Variant, option};
use super::{Kernel, RowSums, activation};
use crate::cpu::simd::{Isa, PackMask, Storage};
use crate::problem::Activation;

/// Writes `dx` and the residual's gradient, where they are wanted.
pub struct GradientApply;

impl Kernel for GradientApply {
    const REDUCES: bool = false;
    const BACKWARD: bool = true;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<V: Variant, S: Isa, T: Storage, const N: usize>(
        at: &Place<'_, S, T, N>,
        _: &mut RowSums<S, T::Real>,
    ) {
        let job = at.job;
        at.prefetch(&job.dy);
        let dy = at.load(&job.dy);
        let c = if option!(!job.x.is_present()) { dy.like(0.0) } else { centred::<V, S, T, N>(at) };
        let g = gradient::<V, S, T, N>(at, c, dy);
        if option!(job.dresidual.is_present(), or V::RESIDUAL) {
            at.store(&job.dresidual, at.masked::<V>(g));
        }
        if option!(job.output.is_present(), or true) {
            at.store(&job.output, at.masked::<V>(input_gradient::<V, S, T, N>(at, c, g)));
        }
    }
}

#[inline(always)]
fn input_gradient<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    c: Values<S, T, N>,
    g: Values<S, T, N>,
) -> Values<S, T, N> {
    let table = &at.job.coefficients;
    let weight = at.parameter::<V>(&table.weight);
    if const { !V::WALK.crosses() } && option!(at.job.frozen) {
        return g * weight;
    }
    // This stays a factor of its own, since its square can leave the range of `f32`.
    let inverse_deviation = at.statistic::<V>(&table.inverse_deviation);
    let via_statistics =
        c.mul_add(at.statistic::<V>(&table.via_variance), at.statistic::<V>(&table.via_mean));
    if const { V::WALK.crosses() } {
        g.mul_add(weight, via_statistics) * inverse_deviation
    } else {
        g.mul_add(weight, via_statistics * inverse_deviation)
    }
}

/// `g = dy * act'(z)`, which both kernels recompute from `x`.
#[inline(always)]
pub fn gradient<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    c: Values<S, T, N>,
    dy: Values<S, T, N>,
) -> Values<S, T, N> {
    if const { V::SMOOTH } {
        let z = activation_input::<V, S, T, N>(at, c);
        return activation::smooth_gradient::<V, S, T, N>(at, z, dy);
    }
    if const { V::KIND == IDENTITY } || option!(matches!(at.job.activation, Activation::Identity)) {
        return dy;
    }
    let second_slope = if option!(at.job.signs.is_present(), or V::RESIDUAL) {
        PackMask::from_bits(at.isa, at.read_bits(&at.job.signs))
    } else {
        activation::on_second_slope::<V, S, T, N>(at, activation_input::<V, S, T, N>(at, c))
    };
    activation::linear_gradient::<V, S, T, N>(at, second_slope, dy)
}
