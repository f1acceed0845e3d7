//! The two kernels of the backward pass. Both recompute `g = dy * act'(z)` from `x`.

use super::forward::{activation_input, centred};
use super::place::{Place, Values};
use super::{Kernel, RowSums, Walk, activation};
use crate::cpu::simd::{Isa, PackMask, Storage};
use crate::problem::Activation;

/// Sums `g`, `g * c` and, if wanted, the gradient of PReLU's slope.
///
/// In the rows walk those go to the columns, and each row sums the first two times the weight.
pub struct GradientSums;

impl Kernel for GradientSums {
    const REDUCES: bool = true;
    const BACKWARD: bool = true;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        let (job, live) = (at.job, at.live(true));
        let (c, dy) = (centred(at), at.load(&job.dy));
        let g = gradient::<S, T, N, SMOOTH>(at, c, dy);
        if SMOOTH && job.sums.third {
            let terms = live.keep(activation_input(at, c).at_most(c.like(0.0)) * dy);
            if at.walk == Walk::Rows {
                at.add_to_columns(2, terms);
            } else {
                at.add_to_statistic(sums, 2, terms.fold());
            }
        }
        let (c, mut g) = (live.keep(c), live.keep(g));
        if at.walk == Walk::Rows {
            if !job.sums.columns[0].is_null() {
                at.add_to_columns(0, g);
                at.add_to_columns(1, g * c);
            }
            g = g * at.parameter(job.coefficients.weight);
        }
        at.add_to_statistic(sums, 0, g.fold());
        at.add_to_statistic(sums, 1, g.fold_products(c));
    }
}

/// Writes `dx` and the residual's gradient, where they are wanted.
pub struct GradientApply;

impl Kernel for GradientApply {
    const REDUCES: bool = false;
    const BACKWARD: bool = true;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
        at: &Place<'_, S, T, N>,
        _: &mut RowSums<S, T::Real>,
    ) {
        let (job, live) = (at.job, at.live(false));
        at.prefetch(&job.dy);
        let dy = at.load(&job.dy);
        let c = if job.x.is_present() { centred(at) } else { dy.like(0.0) };
        let g = gradient::<S, T, N, SMOOTH>(at, c, dy);
        if job.dresidual.is_present() {
            at.store(&job.dresidual, live.keep(g));
        }
        if job.output.is_present() {
            at.store(&job.output, live.keep(input_gradient(at, c, g)));
        }
    }
}

#[inline(always)]
fn input_gradient<S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    c: Values<S, T, N>,
    g: Values<S, T, N>,
) -> Values<S, T, N> {
    let table = &at.job.coefficients;
    let weight = at.parameter(table.weight);
    if at.job.frozen && at.walk != Walk::Rows {
        return g * weight;
    }
    // The scale stays a factor of its own, since its square can leave the range of `f32`.
    let scale = at.statistic(table.scale);
    let through_statistics = c.mul_add(at.statistic(table.tilt), at.statistic(table.lift));
    match at.walk {
        Walk::Rows => g.mul_add(weight, through_statistics) * scale,
        _ => g.mul_add(weight, through_statistics * scale),
    }
}

#[inline(always)]
fn gradient<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
    at: &Place<'_, S, T, N>,
    c: Values<S, T, N>,
    dy: Values<S, T, N>,
) -> Values<S, T, N> {
    if SMOOTH {
        return activation::smooth_gradient(at, activation_input(at, c), dy);
    }
    if matches!(at.job.activation, Activation::Identity) {
        return dy;
    }
    let second_slope = if at.job.signs.is_present() {
        PackMask::from_bits(at.isa, at.read_bits(&at.job.signs))
    } else {
        activation::on_second_slope(at, activation_input(at, c))
    };
    activation::linear_gradient(at, second_slope, dy)
}
