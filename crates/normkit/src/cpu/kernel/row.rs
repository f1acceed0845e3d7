//! A row of a tile, with the coefficients that all of its values share.

use super::Kernel;
use super::job::{Job, Memory, Walk};
use super::variant::Variant;
use crate::cpu::simd::Real;

/// The optimiser cannot know that a store leaves the tables alone, and would read them for each pack.
#[derive(Clone, Copy)]
pub struct Row<F> {
    pub layer: usize,
    pub index: usize,
    /// Its place in the tables that belong to rows.
    pub entry: usize,
    /// These two are zeros where they belong to the columns.
    pub statistics: [F; 5],
    pub affine: [F; 2],
}

impl<F: Real> Row<F> {
    /// # Safety
    ///
    /// The job is sound for the kernel, and has this row.
    #[inline(always)]
    pub unsafe fn read<K: Kernel, V: Variant>(job: &Job<F>, layer: usize, index: usize) -> Self {
        // Measuring has no loops of its own for the rows walk.
        let entry = if const { matches!(V::WALK, Walk::Rows) || !K::ACTIVATES } {
            layer * job.row_entries[0] + index * job.row_entries[1]
        } else {
            index
        };
        let (statistics, affine) = Default::default();
        let mut row = Self { layer, index, entry, statistics, affine };
        // SAFETY: a table that belongs to the rows has an entry for each.
        let entry = |table: Memory<F>| unsafe { *table.at::<F>(entry, 1) };
        if const { !V::WALK.statistics_by_column() } {
            let [a, b, c, d, e] = job.coefficients.statistics;
            row.statistics = [entry(a), entry(b), entry(c), entry(d), entry(e)];
        }
        if const { K::ACTIVATES && !V::WALK.parameters_by_column() } {
            let [weight, bias] = job.coefficients.affine;
            row.affine = [entry(weight), entry(bias)];
        }
        row
    }
}
