//! The backward pass's second kernel.

use super::add::gate;
use super::forward::{activation_input, affine, centre, scaled};
use super::job::{Affine, Statistic};
use super::place::{Place, Values};
use super::variant::{LINEAR, Variant, crossing_option, option};
use super::{Kernel, RowSums, activation};
use crate::cpu::simd::{Isa, PackMask, Storage};
use crate::problem::Activation;

/// Writes `dx`, and the other gradients that have a value for each element, where they are wanted.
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
        let c = if option!(!job.x.is_present()) {
            at.splat(Default::default())
        } else {
            centre::<V, S, T, N>(at, at.load(&job.x))
        };
        let g = if const { V::PLAIN || V::KIND == LINEAR } && job.kept.is_present() {
            at.load_unrounded(&job.kept)
        } else {
            gradient::<V, S, T, N>(at, c, at.load(&job.dy))
        };
        if option!(job.dresidual.is_present(), or V::RESIDUAL) {
            at.store(&job.dresidual, at.masked::<V>(g));
        }
        let crossing = &job.crossing;
        if crossing_option!(crossing.dshift) {
            at.store(&crossing.dshift, g);
        }
        if crossing_option!(crossing.dscale) {
            at.store(&crossing.dscale, g * affine::<V, S, T, N>(at, c));
        }
        let has_dx = option!(job.output.is_present(), or true);
        if !(has_dx || crossing_option!(crossing.dbranch) || crossing_option!(crossing.dgate)) {
            return;
        }
        let dx = input_gradient::<V, S, T, N>(at, c, g);
        if has_dx {
            at.store(&job.output, at.masked::<V>(dx));
        }
        if const { V::ADDS } && crossing.dbranch.is_present() {
            at.store(&crossing.dbranch, dx * gate::<V, S, T, N>(at));
        }
        if crossing_option!(crossing.dgate) {
            at.store(&crossing.dgate, dx * at.load(&crossing.branch));
        }
    }
}

/// The gradient of what was normalised. After an add, that is the total, which has one of its own.
#[inline(always)]
pub fn input_gradient<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    c: Values<S, T, N>,
    g: Values<S, T, N>,
) -> Values<S, T, N> {
    let dtotal = &at.job.crossing.dtotal;
    let weight = at.affine::<V>(Affine::Weight);
    if const { !V::WALK.crosses() } && option!(at.job.frozen) {
        return g * weight;
    }
    // This stays a factor of its own, since its square can leave the range of `f32`.
    let inverse_deviation = at.statistic::<V>(Statistic::InverseDeviation);
    let via_statistics =
        c.mul_add(at.statistic::<V>(Statistic::ViaVariance), at.statistic::<V>(Statistic::ViaMean));
    if const { V::WALK.crosses() } {
        let dx = scaled::<V, S, T, N>(at, g).mul_add(weight, via_statistics) * inverse_deviation;
        if const { V::ADDS } && dtotal.is_present() { dx + at.load(dtotal) } else { dx }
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
    if const { V::PLAIN } || option!(matches!(at.job.activation, Activation::Identity)) {
        return dy;
    }
    let second_slope = if option!(at.job.signs.is_present(), or V::RESIDUAL) {
        PackMask::from_bits(at.isa, at.read_bits(&at.job.signs))
    } else {
        activation::on_second_slope::<V, S, T, N>(at, activation_input::<V, S, T, N>(at, c))
    };
    activation::linear_gradient::<V, S, T, N>(at, second_slope, dy)
}
