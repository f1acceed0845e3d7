//! How the ranks of a synchronised norm reach each other.

use crate::math::{Moments, Summary};
use crate::problem::{Result, ensure, try_resize};

/// Communication among some ranks, which the caller supplies: MPI, NCCL, threads or anything else.
///
/// All the ranks make the same calls in the same order, with slices of the same length. Report a
/// failure as [`Error::Collective`](crate::Error::Collective).
pub trait Collective {
    /// How many ranks take part, this one included.
    fn ranks(&self) -> usize;

    /// Fills `gathered` with every rank's `part`, in rank order.
    fn all_gather(&mut self, part: &[f64], gathered: &mut [f64]) -> Result<()>;

    /// Replaces `values` by their sums over the ranks.
    ///
    /// The default gathers them and adds in rank order, so every rank gets the same bits. An
    /// all-reduce in its place moves less data among many ranks.
    fn all_sum(&mut self, values: &mut [f64]) -> Result<()> {
        let gathered = gather(self, values)?;
        values.fill(0.0);
        for part in gathered.chunks(values.len().max(1)) {
            values.iter_mut().zip(part).for_each(|(total, value)| *total += value);
        }
        Ok(())
    }
}

impl<C: Collective + ?Sized> Collective for &mut C {
    fn ranks(&self) -> usize {
        (**self).ranks()
    }

    fn all_gather(&mut self, part: &[f64], gathered: &mut [f64]) -> Result<()> {
        (**self).all_gather(part, gathered)
    }

    fn all_sum(&mut self, values: &mut [f64]) -> Result<()> {
        (**self).all_sum(values)
    }
}

fn gather(collective: &mut (impl Collective + ?Sized), part: &[f64]) -> Result<Vec<f64>> {
    let (ranks, mut gathered) = (collective.ranks(), Vec::new());
    ensure!(ranks > 0, "collective", "at least 1 rank", "0");
    try_resize(&mut gathered, ranks.saturating_mul(part.len()))?;
    collective.all_gather(part, &mut gathered)?;
    Ok(gathered)
}

/// One of several equal groups of ranks, each with statistics of its own.
///
/// It gathers over all the ranks and keeps its members' parts, so all groups move in step. A
/// transport that has subgroups sends less with a [`Collective`] for each.
#[derive(Clone, Debug)]
pub struct ReplicaGroup<C> {
    world: C,
    first: usize,
    step: usize,
    size: usize,
}

impl<C: Collective> ReplicaGroup<C> {
    /// The group of `rank`, where groups are runs of `size` ranks: {0, 1} and {2, 3} among four.
    pub fn consecutive(world: C, rank: usize, size: usize) -> Result<Self> {
        Self::count(&world, rank, size)?;
        Ok(Self { world, first: rank - rank % size, step: 1, size })
    }

    /// The group of `rank`, where groups of `size` ranks interleave: {0, 2} and {1, 3} among four.
    pub fn strided(world: C, rank: usize, size: usize) -> Result<Self> {
        let groups = Self::count(&world, rank, size)?;
        Ok(Self { world, first: rank % groups, step: groups, size })
    }

    fn count(world: &C, rank: usize, size: usize) -> Result<usize> {
        let ranks = world.ranks();
        ensure!(rank < ranks, "rank", "less than the {ranks} ranks", "{rank}");
        ensure!(ranks.is_multiple_of(size), "size", "a divisor of the {ranks} ranks", "{size}");
        Ok(ranks / size)
    }
}

impl<C: Collective> Collective for ReplicaGroup<C> {
    fn ranks(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, part: &[f64], gathered: &mut [f64]) -> Result<()> {
        let (expected, found) = (self.size * part.len(), gathered.len());
        ensure!(found == expected, "gathered", "{expected} values", "{found}");
        let (everyone, len) = (gather(&mut self.world, part)?, part.len().max(1));
        let members = everyone.chunks(len).skip(self.first).step_by(self.step);
        gathered.chunks_mut(len).zip(members).for_each(|(slot, part)| slot.copy_from_slice(part));
        Ok(())
    }
}

impl Moments {
    /// Replaces each of this rank's `moments` by that of all ranks, with one gather. They merge in
    /// rank order, so every rank gets the same bits.
    pub fn merge_across(moments: &mut [Self], collective: &mut dyn Collective) -> Result<()> {
        let part: Vec<_> = moments.iter().map(|moments| moments.to_array()).collect();
        let gathered = gather(collective, part.as_flattened())?;
        moments.fill(Self::default());
        for theirs in gathered.as_chunks().0.chunks(part.len().max(1)) {
            for (total, &theirs) in moments.iter_mut().zip(theirs) {
                *total = total.merge(Self::from_array(theirs));
            }
        }
        Ok(())
    }
}

impl Summary {
    /// Replaces this rank's increment by the sum of all ranks', ready to [`absorb`](Self::absorb).
    pub fn add_across(&mut self, collective: &mut dyn Collective) -> Result<()> {
        let mut parts = [&mut self.batch_size, &mut self.batch_sum, &mut self.batch_square_sum];
        let mut values: Vec<f64> = parts.iter().flat_map(|part| part.iter().copied()).collect();
        collective.all_sum(&mut values)?;
        let slots = parts.iter_mut().flat_map(|part| part.iter_mut());
        slots.zip(values).for_each(|(slot, total)| *slot = total);
        Ok(())
    }
}
