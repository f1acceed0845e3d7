//! Arithmetic and memory traffic of each pass.

use crate::problem::{DType, View};

/// The work in one pass. Counts saturate at `u64::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    /// Floating-point operations as Poplibs counts them, without activation or residual.
    pub flops: u64,
    /// The fewest bytes of tensors that the pass can move: each read or written once.
    pub bytes: u64,
}

/// The work in each pass of a norm with `E` elements, `K` statistics and `P` weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Costs {
    /// Forward with the input's own statistics: `6E + 5K` operations.
    pub forward: Cost,
    /// Forward with given statistics: `2E` operations.
    pub forward_given: Cost,
    /// The input's gradient: `8E + 2K` operations.
    pub backward: Cost,
    /// The parameters' gradients and their update: `3E + 4P` operations.
    pub weight_update: Cost,
}

impl Costs {
    pub(crate) fn of(view: &View, dtype: DType, residual: bool) -> Self {
        let [elements, statistics, weights] =
            [view.elements(), view.statistics(), view.parameters()].map(|count| count as u128);
        let narrow = |count: u128| u64::try_from(count).unwrap_or(u64::MAX);
        let cost = |flops: u128, tensors: u128| Cost {
            flops: narrow(flops),
            bytes: narrow(tensors * elements * dtype.size() as u128),
        };
        let residual = u128::from(residual);
        Self {
            forward: cost(6 * elements + 5 * statistics, 2 + residual),
            forward_given: cost(2 * elements, 2 + residual),
            backward: cost(8 * elements + 2 * statistics, 3 + residual),
            weight_update: cost(3 * elements + 4 * weights, 2),
        }
    }
}
