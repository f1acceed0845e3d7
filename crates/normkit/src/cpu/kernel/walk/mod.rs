//! The order in which a kernel visits a tile.
//!
//! Each walk has a fast step of whole packs, and a step of one vector, whole or not, for the edges.
//! Where it can, it reads four far parts of the tile by turns: a processor fetches only so far
//! ahead in each stream, and four streams came in 1.7 times as fast as one (Zen 3).

mod columns;
mod rows;
mod writing;

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use super::job::{Job, Walk};
use super::place::{Place, Point, Values};
use super::row::Row;
use super::variant::{self, SMOOTH, Variant, option};
use super::{Kernel, RowSums};
use crate::cpu::simd::{Isa, Pack, Real, Storage, align_frame, opaque};
use crate::problem::Element;

/// The additions that a sum takes in its own type before it moves to `f64`.
const CHAIN: usize = 32;

/// A job that its kernel may run.
#[derive(Clone, Copy)]
pub struct SoundJob<'a, F>(&'a Job<F>);

impl<'a, F: Real> SoundJob<'a, F> {
    /// # Safety
    ///
    /// It goes to one kernel, with its tensors' type. Every buffer in `job` that the kernel uses
    /// covers the tile as [`Job`] describes, and no other thread touches what the kernel writes.
    pub unsafe fn new(job: &'a Job<F>) -> Self {
        Self(job)
    }

    /// Moves kernel `K` over the tile in packs of `N` vectors.
    #[inline(always)]
    pub(super) fn walk<K: Kernel, V: Variant, S: Isa, T: Storage<Real = F>, const N: usize>(
        self,
        isa: S,
    ) {
        debug_assert!(
            V::WALK == K::WALKS[self.walk as usize]
                && (N > 1 || !self.stream || self.stream_is_aligned)
        );
        debug_assert!(V::GENERAL || V::KIND == variant::fastest::<K, F>(self.0));
        // The other loops spill no vectors, and can use the register that this takes.
        if const { V::SMOOTH || V::GENERAL || Pack::<S, F, 1>::LANES < 16 } {
            align_frame();
        }
        // The optimiser can see that no store changes a copy.
        let job = &{ *self.0 };
        let walker = Walker::<K, V, S, T, N> { isa, job, stream: false, kernel: PhantomData };
        if const { N == 1 && matches!(V::WALK, Walk::Columns) } {
            for layer in 0..job.layers {
                walker.narrow_columns(layer);
            }
        } else if const { N == 1 } {
            Walker { stream: !K::REDUCES && job.stream, ..walker }.short_rows();
        } else if const { !K::REDUCES } {
            walker.write_rows();
        } else if const { matches!(V::WALK, Walk::Columns) } {
            for layer in 0..job.layers {
                walker.sum_columns(layer);
            }
        } else {
            walker.sum_rows();
        }
    }
}

impl<F> Deref for SoundJob<'_, F> {
    type Target = Job<F>;

    fn deref(&self) -> &Job<F> {
        self.0
    }
}

struct Walker<'a, K, V, S, T: Storage, const N: usize> {
    isa: S,
    job: &'a Job<T::Real>,
    /// Whether the stores of the part in hand bypass the cache.
    stream: bool,
    kernel: PhantomData<(K, V)>,
}

impl<K: Kernel, V: Variant, S: Isa, T: Storage, const N: usize> Walker<'_, K, V, S, T, N> {
    const LANES: usize = Values::<S, T, N>::LANES;
    const PREFETCHES: bool = S::PREFETCHES || !K::REDUCES;

    #[inline(always)]
    fn zeros(&self) -> RowSums<S, T::Real> {
        // The optimiser drops an addition to this zero, and not to the other.
        let zero = Pack::splat(self.isa, T::Real::from_f64(-0.0));
        [zero, zero, zero]
    }

    /// # Safety
    ///
    /// The tile has it.
    #[inline(always)]
    unsafe fn row(&self, layer: usize, index: usize) -> Row<T::Real> {
        // SAFETY: the caller's promise.
        unsafe { Row::read::<K, V>(self.job, layer, index) }
    }

    /// # Safety
    ///
    /// All of the pack lies inside the tile.
    #[inline(always)]
    unsafe fn pack(
        &self,
        row: Row<T::Real>,
        column: usize,
        spacing: Point,
        sums: &mut RowSums<S, T::Real>,
    ) {
        // SAFETY: the caller's promise.
        let at = unsafe {
            Place::new(self.isa, self.job, row, column, spacing, Self::LANES, self.stream)
        };
        if const { N > 1 && Self::PREFETCHES } && self.job.near != 0 {
            self.prefetch(&at);
        }
        K::step::<V, S, T, N>(&at, sums);
    }

    #[inline(always)]
    fn prefetch<const M: usize>(&self, at: &Place<'_, S, T, M>) {
        let (job, crossing) = (self.job, &self.job.crossing);
        let has_branch = const { K::ADDS || V::ADDS } && crossing.branch.is_present();
        if const { !K::REDUCES } {
            at.prefetch(if K::BACKWARD { &job.dy } else { &job.x });
            if const { !K::BACKWARD } && has_branch {
                at.prefetch(&crossing.branch);
            }
        }
        if const { S::PREFETCHES } {
            if option!(job.x.is_present(), or true) {
                at.prefetch_near::<K>(&job.x);
            }
            if const { K::BACKWARD } {
                at.prefetch_near::<K>(&job.dy);
            }
            if option!(job.residual.is_present(), or V::RESIDUAL && !K::BACKWARD) {
                at.prefetch_near::<K>(&job.residual);
            }
            if const { K::REDUCES } && has_branch {
                at.prefetch_near::<K>(&crossing.branch);
            }
            if const { K::BACKWARD && V::ADDS } && crossing.dtotal.is_present() {
                at.prefetch_near::<K>(&crossing.dtotal);
            }
            // The general smooth loop is bound by arithmetic, and this cost it a fifth.
            if const { V::KIND != SMOOTH } && job.prefetches_outputs {
                self.prefetch_outputs(at);
            }
        }
    }

    /// A store that misses the cache holds up the loads of coefficients behind it.
    #[inline(always)]
    fn prefetch_outputs<const M: usize>(&self, at: &Place<'_, S, T, M>) {
        let job = self.job;
        if const { !K::REDUCES } {
            at.prefetch_near::<K>(&job.output);
        }
        if const { !K::REDUCES && K::BACKWARD }
            && option!(job.dresidual.is_present(), or V::RESIDUAL)
        {
            at.prefetch_near::<K>(&job.dresidual);
        }
        if const { K::ADDS || (V::ADDS && !K::REDUCES && !K::BACKWARD) }
            && job.crossing.total.is_present()
        {
            at.prefetch_near::<K>(&job.crossing.total);
        }
    }

    /// Does the first `count` lanes of one vector.
    ///
    /// # Safety
    ///
    /// They lie inside the tile.
    #[inline(always)]
    unsafe fn vector(
        &self,
        row: Row<T::Real>,
        column: usize,
        count: usize,
        sums: &mut RowSums<S, T::Real>,
    ) {
        // SAFETY: the caller's promise.
        let at = unsafe { Place::new(self.isa, self.job, row, column, [0; 3], count, self.stream) };
        // Leaving out two lines in eighteen cost a large pass two fifths of its speed.
        if const { N > 1 && Self::PREFETCHES } && self.job.near != 0 {
            self.prefetch(&at);
        }
        K::step::<V, S, T, 1>(&at, sums);
    }

    /// Does some columns of a row, a vector at a time.
    ///
    /// # Safety
    ///
    /// They lie inside the tile.
    #[inline(always)]
    unsafe fn edge(
        &self,
        row: Row<T::Real>,
        columns: Range<usize>,
        sums: &mut RowSums<S, T::Real>,
    ) {
        // The last vector has a step of its own, so that all rows share the work on its mask.
        let (mut column, rest) = (columns.start, (columns.end - columns.start) % Self::LANES);
        let whole = columns.end - rest;
        // SAFETY: the caller's promise.
        unsafe {
            while column < whole {
                self.vector(row, column, Self::LANES, sums);
                column = opaque(column + Self::LANES);
            }
            if rest > 0 {
                self.vector(row, whole, rest, sums);
            }
        }
    }
}
