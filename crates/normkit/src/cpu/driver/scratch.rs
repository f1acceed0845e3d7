//! Memory that an engine keeps between calls.

use std::array;

use super::parameters::{ParameterStore, SampleParameters};
use super::pass::Partial;
use super::transposing::Copies;
use super::{Machine, bits};
use crate::cpu::kernel::{Memory, SUMS, Walk, is_smooth};
use crate::cpu::parallel::Workers;
use crate::cpu::schedule::{Needs, Schedule};
use crate::cpu::simd::{CACHE_LINE, Real};
use crate::problem::{Problem, Result, try_resize};

/// The fewest `f32` values whose cheapest sweep repays a thread that sleeps, and one that spins.
const WORK_TO_WAKE: usize = 48 * 1024;
const WORK_TO_SHARE: usize = 12 * 1024;
/// What a row or a statistic costs, in such values.
const WORK_A_ROW: usize = 48;

/// The most of `g` that stays in the second-level cache beside its unit.
const KEPT_BYTES: usize = 256 * 1024;

/// Makes `values` at least `len` long.
pub fn grow<T: Clone + Default>(values: &mut Vec<T>, len: usize) -> Result<()> {
    if values.len() < len { try_resize(values, len) } else { Ok(()) }
}

pub fn bytes<T>(values: &Vec<T>) -> usize {
    values.capacity() * size_of::<T>()
}

/// Everything for arithmetic in `F`.
#[derive(Default)]
pub struct Scratch<F> {
    pub(super) runner: Runner<F>,
    pub(super) parameters: ParameterStore<F>,
    /// The mask, a bit for each position.
    pub(super) positions: Vec<u8>,
    /// The parameters' gradients, as a [`Ledger`](super::ledger::Ledger) lays them out.
    pub(super) parameter_sums: Vec<f64>,
}

impl<F: Real> Scratch<F> {
    /// Schedules a pass, and readies its workers and its mask.
    pub(super) fn plan<'a>(
        &mut self,
        machine: Machine,
        problem: &Problem<'a>,
        needs: Needs,
    ) -> Result<Schedule<'a>> {
        let (mut schedule, axes) = (Schedule::new(problem, needs), problem.view.axes);
        let workers = useful_workers::<F>(machine, problem, &schedule, needs);
        schedule.fit(problem, needs, workers);
        let workers = workers.min(schedule.tasks() * schedule.pieces);
        self.runner.prepare(workers, problem, &schedule, needs)?;
        if let Some(mask) = &problem.mask {
            bits::pack_mask(mask, axes.total_outer * axes.inner, &mut self.positions)?;
        }
        Ok(schedule)
    }

    /// Workers for a task that needs no memory.
    pub fn workers(&mut self, workers: usize) -> &mut Workers<WorkerMemory<F>> {
        self.runner.workers.activate(workers).for_each(drop);
        &mut self.runner.workers
    }

    pub fn bytes(&self) -> usize {
        let runner = self.runner.workers.total(WorkerMemory::bytes) + bytes(&self.runner.partials);
        self.parameters.bytes() + runner + bytes(&self.positions) + bytes(&self.parameter_sums)
    }
}

/// The workers of one call, and what they share.
#[derive(Default)]
pub struct Runner<F> {
    pub workers: Workers<WorkerMemory<F>>,
    /// Each piece's results, when workers share the pieces of a unit.
    pub partials: Vec<Partial>,
    pub shares_pieces: bool,
    /// Whether each worker has room for `g` in a whole unit.
    pub keeps_gradient: bool,
}

impl<F: Real> Runner<F> {
    /// Allocates all that the workers need, so that running cannot fail.
    fn prepare(
        &mut self,
        workers: usize,
        problem: &Problem,
        schedule: &Schedule,
        needs: Needs,
    ) -> Result<()> {
        let (view, axes) = (schedule.view, schedule.view.axes);
        self.shares_pieces = schedule.shares_pieces(workers);
        if self.shares_pieces && !needs.only_applies {
            grow(&mut self.partials, schedule.pieces * axes.samples * axes.channels)?;
        }
        let (channels, unit_elements) = (schedule.unit_channels, schedule.unit_elements());
        self.keeps_gradient = needs.keeps_gradient
            && !self.shares_pieces
            && view.offsets.is_none()
            && unit_elements * size_of::<F>() <= KEPT_BYTES;
        let (entries, columns) = match schedule.walk {
            Walk::Planes => (channels, 0),
            Walk::Rows => (channels, schedule.piece_width()),
            Walk::Columns | Walk::Positions => {
                (channels * axes.inner * schedule.fold, channels * axes.inner * schedule.fold)
            }
        };
        for worker in self.workers.activate(workers) {
            worker.tables.coefficients.reserve(entries)?;
            worker.tables.totals.reserve(entries)?;
            worker.tables.recent.reserve(columns)?;
            worker.tables.kept.reserve(if self.keeps_gradient { unit_elements } else { 0 })?;
            worker.tables.sample.reserve(problem, schedule)?;
            if needs.interleaved > 1 {
                worker.tables.copies.reserve(needs.tensors, channels * columns * needs.size)?;
            }
            grow(&mut worker.total, channels)?;
            grow(&mut worker.part, channels)?;
            if problem.is_ragged() {
                grow(&mut worker.tables.live, bits::tile_bytes(columns))?;
            }
            worker.loaded = None;
        }
        Ok(())
    }
}

fn useful_workers<F>(
    machine: Machine,
    problem: &Problem,
    schedule: &Schedule,
    needs: Needs,
) -> usize {
    let (view, by_column) = (schedule.view, schedule.walk.statistics_by_column());
    let applying = if is_smooth(problem.activation) { 5 } else { 1 };
    let weight = (applying + usize::from(!needs.only_applies)) * size_of::<F>() / size_of::<f32>();
    let rows = view.statistics() + if by_column { 0 } else { view.elements() / view.axes.inner };
    let work =
        view.elements().saturating_mul(weight).saturating_add(rows.saturating_mul(WORK_A_ROW));
    let each = if machine.executor.spins() { WORK_TO_SHARE } else { WORK_TO_WAKE };
    let useful = work / each;
    if useful > 1 { useful.min(machine.executor.threads()).max(1) } else { 1 }
}

/// One worker's memory.
#[derive(Default)]
pub struct WorkerMemory<F> {
    pub tables: Tables<F>,
    /// A unit's results so far, and those of its latest piece.
    pub total: Vec<Partial>,
    pub part: Vec<Partial>,
    /// The first statistic of the unit whose coefficients are in the tables.
    pub loaded: Option<usize>,
}

impl<F> WorkerMemory<F> {
    fn bytes(&self) -> usize {
        let Tables { coefficients, totals, recent, kept, live, sample, copies } = &self.tables;
        let tables = coefficients.bytes() + totals.bytes() + recent.bytes();
        tables
            + kept.bytes()
            + sample.bytes()
            + copies.bytes()
            + bytes(live)
            + bytes(&self.total)
            + bytes(&self.part)
    }
}

/// What a worker's kernel calls point at, besides the tensors.
#[derive(Default)]
pub struct Tables<F> {
    /// In the order of [`Table`](super::tables::Table).
    pub coefficients: Arrays<F, 11>,
    pub totals: Arrays<f64, SUMS>,
    /// All zeros between kernel calls.
    pub recent: Arrays<F, SUMS>,
    pub kept: Arrays<F, 1>,
    pub live: Vec<u8>,
    pub sample: SampleParameters<F>,
    pub copies: Copies,
}

/// `COUNT` arrays in one allocation, each starting on a cache line.
#[derive(Default)]
pub struct Arrays<T, const COUNT: usize> {
    values: Vec<T>,
    stride: usize,
}

impl<T, const COUNT: usize> Arrays<T, COUNT> {
    pub fn bytes(&self) -> usize {
        bytes(&self.values)
    }
}

impl<T: Clone + Default> Arrays<T, 1> {
    /// Room for `len` values, which hold anything.
    #[inline]
    pub fn room(&mut self, len: usize) -> Result<&mut [T]> {
        self.reserve(len)?;
        Ok(&mut self.get(0usize)[..len])
    }
}

impl<T: Clone + Default, const COUNT: usize> Arrays<T, COUNT> {
    const LINE: usize = CACHE_LINE / size_of::<T>();

    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        // An odd number of lines keeps the arrays out of each other's cache sets.
        let stride = (len.div_ceil(Self::LINE) | 1) * Self::LINE;
        grow(&mut self.values, COUNT * stride + Self::LINE).map(|()| self.stride = stride)
    }

    /// That of each array.
    #[inline]
    pub fn len(&self) -> usize {
        self.stride
    }

    #[inline]
    pub fn all(&self, index: usize) -> &[T] {
        &self.values[self.first() + index * self.stride..][..self.stride]
    }

    #[inline]
    fn first(&self) -> usize {
        self.values.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>()
    }

    #[inline]
    pub fn get(&mut self, index: impl Into<usize>) -> &mut [T] {
        let start = self.first() + index.into() * self.stride;
        &mut self.values[start..start + self.stride]
    }

    #[inline]
    pub fn pick<const N: usize>(&mut self, indices: [impl Into<usize>; N]) -> [&mut [T]; N] {
        let mut all = self.split();
        indices.map(|index| std::mem::take(&mut all[index.into()]))
    }

    #[inline]
    pub fn memory(&mut self) -> [Memory<T>; COUNT] {
        let (first, all) = (self.first(), Memory::to_write(&mut self.values));
        array::from_fn(|index| all.part(first + index * self.stride, self.stride))
    }

    #[inline]
    pub fn split(&mut self) -> [&mut [T]; COUNT] {
        let first = self.first();
        let mut rest = &mut self.values[first..];
        array::from_fn(|_| rest.split_off_mut(..self.stride).expect("reserved"))
    }
}
