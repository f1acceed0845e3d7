//! The two kernels of the forward pass.

use super::add::total;
use super::job::{Affine, Statistic};
use super::place::{Place, Values};
use super::variant::{Variant, crossing_option, option};
use super::{Kernel, RowSums, Walk, activation};
use crate::cpu::simd::{Isa, Storage};

/// Sums `x - pivot`, its square and, if wanted, the count. One that `ADDS` takes the total for x,
/// and sums it in the same order.
pub struct Measure<const ADDS: bool>;

impl<const ADDS: bool> Kernel for Measure<ADDS> {
    const ADDS: bool = ADDS;
    const REDUCES: bool = true;
    const ACTIVATES: bool = false;
    const BACKWARD: bool = false;
    const WALKS: [Walk; 4] = Walk::PARALLEL;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<V: Variant, S: Isa, T: Storage, const N: usize>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        let job = at.job;
        let pivot = at.statistic::<V>(Statistic::Mean);
        let x = if const { ADDS } { total::<V, S, T, N>(at) } else { at.load(&job.x) };
        let centred = at.summed::<V>(x - pivot);
        at.add_to_statistic::<V>(sums, 0, centred);
        at.add_products_to_statistic::<V>(sums, 1, centred, centred);
        if option!(job.sums.third) {
            at.add_to_statistic::<V>(sums, 2, at.summed::<V>(centred.like(1.0)));
        }
    }
}

/// Writes `y`, and the total and the signs if they are wanted.
pub struct Apply;

impl Kernel for Apply {
    const REDUCES: bool = false;
    const BACKWARD: bool = false;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<V: Variant, S: Isa, T: Storage, const N: usize>(
        at: &Place<'_, S, T, N>,
        _: &mut RowSums<S, T::Real>,
    ) {
        let job = at.job;
        let x = if const { V::ADDS } && job.crossing.branch.is_present() {
            total::<V, S, T, N>(at)
        } else {
            at.load(&job.x)
        };
        let z = activation_input::<V, S, T, N>(at, centre::<V, S, T, N>(at, x));
        let y = if const { V::PLAIN } {
            z
        } else if const { V::SMOOTH } {
            activation::smooth_value::<V, S, T, N>(at, z)
        } else {
            if const { V::GENERAL || V::RESIDUAL } && job.signs.is_present() {
                let signs = activation::on_second_slope::<V, S, T, N>(at, z);
                at.write_bits(&job.signs, signs.to_bits());
            }
            activation::linear_value::<V, S, T, N>(at, z)
        };
        at.store(&job.output, at.masked::<V>(y));
    }
}

/// The `c` of [`Coefficients`](super::Coefficients). The backward pass shares this and
/// [`activation_input`], so both passes see the same side of a kink.
#[cfg_attr(not(unoptimized), inline(always))]
pub fn centre<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    x: Values<S, T, N>,
) -> Values<S, T, N> {
    let centred = x - at.statistic::<V>(Statistic::Mean);
    if const { V::WALK.crosses() } {
        let correction = at.statistic::<V>(Statistic::Correction);
        centred.mul_add(at.statistic::<V>(Statistic::InverseDeviation), correction)
    } else {
        centred
    }
}

#[cfg_attr(not(unoptimized), inline(always))]
pub fn activation_input<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    c: Values<S, T, N>,
) -> Values<S, T, N> {
    let job = at.job;
    let mut z = scaled::<V, S, T, N>(at, affine::<V, S, T, N>(at, c));
    if crossing_option!(job.crossing.shift) {
        z = z + at.load(&job.crossing.shift);
    } else if crossing_option!(job.coefficients.shift) {
        z = z + at.parameter::<V>(&job.coefficients.shift);
    }
    if option!(job.residual.is_present(), or V::RESIDUAL) { z + at.load(&job.residual) } else { z }
}

#[inline(always)]
pub fn affine<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    c: Values<S, T, N>,
) -> Values<S, T, N> {
    c.mul_add(at.affine::<V>(Affine::Weight), at.affine::<V>(Affine::Bias))
}

/// `values * (1 + scale)`, for a scale that could not be folded into the weight.
#[inline(always)]
pub fn scaled<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    values: Values<S, T, N>,
) -> Values<S, T, N> {
    let scale = &at.job.crossing.scale;
    if crossing_option!(scale) { values * (at.load(scale) + values.like(1.0)) } else { values }
}
