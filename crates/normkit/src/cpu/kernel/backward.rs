//! The two kernels of the backward pass. Both recompute `g = dy * act'(z)` from `x`.

use super::forward::{activation_input, whitened};
use super::place::{Place, Values};
use super::{Kernel, RowSums, Walk, activation};
use crate::cpu::simd::{Isa, PackMask, Storage};
use crate::problem::Activation;

/// Sums `g`, `g * xh` and, if wanted, the gradient of PReLU's slope.
///
/// In the rows walk those go to the columns, and each row sums the first two times the weight.
pub struct GradientSums;

impl Kernel for GradientSums {
    const REDUCES: bool = true;

    #[inline(always)]
    fn step<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        let (job, live) = (at.job, at.live(true));
        let (xh, dy) = (whitened(at), at.load(&job.dy));
        let g = gradient::<S, T, N, SMOOTH>(at, xh, dy);
        if SMOOTH && job.sums.third {
            let terms = live.keep(activation_input(at, xh).at_most(xh.like(0.0)) * dy);
            if at.walk == Walk::Rows {
                at.add_to_columns(2, terms);
            } else {
                at.add_to_statistic(sums, 2, terms.fold());
            }
        }
        let (xh, mut g) = (live.keep(xh), live.keep(g));
        if at.walk == Walk::Rows {
            if !job.sums.columns[0].is_null() {
                at.add_to_columns(0, g);
                at.add_to_columns(1, g * xh);
            }
            g = g * at.parameter(job.coefficients.weight);
        }
        at.add_to_statistic(sums, 0, g.fold());
        at.add_to_statistic(sums, 1, g.fold_products(xh));
    }
}

/// Writes `dx` and the residual's gradient, where they are wanted.
pub struct GradientApply;

impl Kernel for GradientApply {
    const REDUCES: bool = false;

    #[inline(always)]
    fn step<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
        at: &Place<'_, S, T, N>,
        _: &mut RowSums<S, T::Real>,
    ) {
        let (job, live) = (at.job, at.live(false));
        let (table, dy) = (&job.coefficients, at.load(&job.dy));
        let xh = if job.x.is_present() { whitened(at) } else { dy.like(0.0) };
        let g = gradient::<S, T, N, SMOOTH>(at, xh, dy);
        if job.dresidual.is_present() {
            at.store(&job.dresidual, live.keep(g));
        }
        if job.output.is_present() {
            let through_statistics = if job.frozen {
                dy.like(0.0)
            } else {
                xh.mul_add(at.statistic(table.tilt), at.statistic(table.lift))
            };
            let dx = g.mul_add(at.parameter(table.weight), through_statistics);
            at.store(&job.output, live.keep(dx * at.statistic(table.scale)));
        }
    }
}

#[inline(always)]
fn gradient<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
    at: &Place<'_, S, T, N>,
    xh: Values<S, T, N>,
    dy: Values<S, T, N>,
) -> Values<S, T, N> {
    if SMOOTH {
        return activation::smooth_gradient(at, activation_input(at, xh), dy);
    }
    if matches!(at.job.activation, Activation::Identity) {
        return dy;
    }
    let second_slope = if at.job.signs.is_present() {
        PackMask::from_bits(at.isa, at.read_bits(&at.job.signs))
    } else {
        activation::on_second_slope(at, activation_input(at, xh))
    };
    activation::linear_gradient(at, second_slope, dy)
}
