//! The backward pass's first kernel.

use super::forward::{activation_input, centre, scaled};
use super::gradient_apply::gradient;
use super::job::Affine;
use super::place::Place;
use super::variant::{SMOOTH, Variant};
use super::{Kernel, RowSums};
use crate::cpu::simd::{Isa, Storage};

/// Sums `g`, `g * c` and, if wanted, the gradient of PReLU's slope, for each parameter.
///
/// In a walk that crosses, each statistic also sums the first two times the weight.
pub struct GradientSums;

impl Kernel for GradientSums {
    const REDUCES: bool = true;
    const BACKWARD: bool = true;

    #[cfg_attr(not(unoptimized), inline(always))]
    fn step<V: Variant, S: Isa, T: Storage, const N: usize>(
        at: &Place<'_, S, T, N>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        let job = at.job;
        let (c, dy) = (centre::<V, S, T, N>(at, at.load(&job.x)), at.load(&job.dy));
        let g = gradient::<V, S, T, N>(at, c, dy);
        if const { V::SMOOTH } && job.kept.is_present() {
            at.store_unrounded(&job.kept, g);
        }
        if const { V::KIND == SMOOTH } && job.sums.third {
            let below = activation_input::<V, S, T, N>(at, c).at_most(c.like(0.0));
            at.add_to_parameter::<V>(sums, 2, at.summed::<V>(below * dy));
        }
        let (c, mut g) = (at.summed::<V>(c), at.summed::<V>(scaled::<V, S, T, N>(at, g)));
        if const { V::WALK.crosses() } {
            if const { !V::WALK.parameters_by_column() } || job.sums.columns[0].is_present() {
                at.add_to_parameter::<V>(sums, 0, g);
                at.add_to_parameter::<V>(sums, 1, g * c);
            }
            g = g * at.affine::<V>(Affine::Weight);
        }
        at.add_to_statistic::<V>(sums, 0, g);
        at.add_products_to_statistic::<V>(sums, 1, g, c);
    }
}
