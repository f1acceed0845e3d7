//! The two kernels of the forward pass.

use super::place::{Place, Values};
use super::{Kernel, RowSums, Walk, activation};
use crate::cpu::simd::{Isa, Storage};

/// Sums `x - pivot`, its square and, if wanted, the count.
pub struct Measure;

impl Kernel for Measure {
    const REDUCES: bool = true;
    const ACTIVATES: bool = false;
    const BACKWARD: bool = false;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        let (job, live) = (at.job, at.live(true));
        let centred = live.keep(at.load(&job.x) - at.statistic(job.coefficients.mean));
        at.add_to_statistic(sums, 0, centred.fold());
        at.add_to_statistic(sums, 1, centred.fold_products(centred));
        if job.sums.third {
            at.add_to_statistic(sums, 2, live.keep(centred.like(1.0)).fold());
        }
    }
}

/// Writes `y`, and the signs if they are wanted.
pub struct Apply;

impl Kernel for Apply {
    const REDUCES: bool = false;
    const BACKWARD: bool = false;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<S: Isa, T: Storage, const N: usize, const SMOOTH: bool>(
        at: &Place<'_, S, T, N>,
        _: &mut RowSums<S, T::Real>,
    ) {
        let job = at.job;
        at.prefetch(&job.x);
        let z = activation_input(at, centred(at));
        let y = if SMOOTH {
            activation::smooth_value(at, z)
        } else {
            if job.signs.is_present() {
                at.write_bits(&job.signs, activation::on_second_slope(at, z).to_bits());
            }
            activation::linear_value(at, z)
        };
        at.store(&job.output, at.live(false).keep(y));
    }
}

/// The `c` of [`Coefficients`](super::Coefficients). The backward pass shares this and
/// [`activation_input`], so both passes see the same side of a kink.
#[cfg_attr(not(unoptimized), inline(always))]
pub fn centred<S: Isa, T: Storage, const N: usize>(at: &Place<'_, S, T, N>) -> Values<S, T, N> {
    let table = &at.job.coefficients;
    let centred = at.load(&at.job.x) - at.statistic(table.mean);
    match at.walk {
        Walk::Rows => centred.mul_add(at.statistic(table.scale), at.statistic(table.shift)),
        _ => centred,
    }
}

#[cfg_attr(not(unoptimized), inline(always))]
pub fn activation_input<S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    c: Values<S, T, N>,
) -> Values<S, T, N> {
    let job = at.job;
    let z = c.mul_add(at.parameter(job.coefficients.weight), at.parameter(job.coefficients.bias));
    if job.residual.is_present() { z + at.load(&job.residual) } else { z }
}
