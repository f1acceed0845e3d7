//! The order of work in a pass, which is the same forward and backward.

use std::marker::PhantomData;
use std::ops::Range;

use super::Machine;
use super::scratch::{Runner, Tables, WorkerMemory};
use crate::cpu::kernel::Memory;
use crate::cpu::parallel::Order;
use crate::cpu::schedule::{Piece, Schedule, Unit};
use crate::cpu::simd::Real;

/// Room for what a piece yields for one group or channel: moments, or gradient sums.
pub type Partial = [f64; 4];

/// Which of its two sweeps over the data a pass makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sweeps {
    Reduce,
    Apply,
    /// Both, and neither needs the other.
    SideBySide,
    /// Applying needs the totals of the whole unit.
    ReduceThenApply,
}

/// A slice that several threads write, each in its own part.
pub struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it hands out `&mut T` only, and never the same one to two threads.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// A part for a kernel to write.
    pub fn memory(&self, range: Range<usize>) -> Memory<T> {
        assert!(range.start <= range.end && range.end <= self.len);
        Memory::new(self.start.wrapping_add(range.start), range.len())
    }

    /// # Safety
    ///
    /// No other part that overlaps `range` is in use.
    #[expect(clippy::mut_from_ref, reason = "the caller keeps the parts apart")]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        let len = range.len();
        // SAFETY: `memory` checks the bounds, and the caller has the range to itself.
        unsafe { std::slice::from_raw_parts_mut(self.memory(range).at(0, len), len) }
    }
}

pub trait Pass<F>: Sync {
    /// What the caller keeps of the totals.
    type Record;

    /// Where a unit's partials lie among those of all units.
    fn slots(&self, unit: &Unit) -> Range<usize>;

    fn merge(total: &mut Partial, part: &Partial);

    /// Loads the coefficients that are known beforehand.
    fn begin(&self, tables: &mut Tables<F>, unit: &Unit);

    fn reduce(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, partials: &mut [Partial]);

    /// The caller's records, and the parts that a unit writes. No unit of another task has them.
    fn records(
        &self,
        unit: &Unit,
    ) -> (&SharedSlice<'_, Self::Record>, impl Iterator<Item = Range<usize>>);

    /// Writes one of those parts from the unit's totals. A chunk's units come in order.
    fn record(part: usize, totals: &[Partial], records: &mut [Self::Record]);

    /// Follows the last of those parts, on the same thread.
    fn recorded(&self, unit: &Unit, totals: &[Partial]);

    /// Loads the coefficients that follow from the totals.
    fn complete(&self, tables: &mut Tables<F>, unit: &Unit, totals: &[Partial]);

    /// `cached` says that the piece was just read, so the memory bus is free for the next unit.
    fn apply(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, cached: bool);
}

impl<F: Real> Runner<F> {
    pub(super) fn run(
        &mut self,
        machine: Machine,
        schedule: &Schedule,
        sweeps: Sweeps,
        pass: &impl Pass<F>,
    ) {
        if self.shares_pieces {
            return self.run_by_pieces(machine, schedule, sweeps, pass);
        }
        self.workers.share(machine.executor, schedule.tasks(), Order::Forward, &|worker, task| {
            schedule
                .units(task)
                .for_each(|unit| finish_unit(worker, schedule, &unit, sweeps, pass));
        });
    }

    fn run_by_pieces<P: Pass<F>>(
        &mut self,
        machine: Machine,
        schedule: &Schedule,
        sweeps: Sweeps,
        pass: &P,
    ) {
        let (pieces, tasks) = (schedule.pieces, schedule.tasks() * schedule.pieces);
        let stride = schedule.view.axes.samples * schedule.view.axes.channels;
        let partials = SharedSlice::new(&mut self.partials);
        self.workers.share(machine.executor, tasks, Order::Forward, &|worker, task| {
            let index = task % pieces;
            for unit in schedule.units(task / pieces) {
                if worker.loaded.replace(unit.statistics.start) != Some(unit.statistics.start) {
                    pass.begin(&mut worker.tables, &unit);
                }
                let (slots, first) = (pass.slots(&unit), index * stride);
                let partials = match sweeps {
                    Sweeps::Apply => &mut [],
                    // SAFETY: each unit and piece has its own slots, and is in one task.
                    _ => unsafe { partials.part(first + slots.start..first + slots.end) },
                };
                first_sweep(
                    &mut worker.tables,
                    &unit,
                    &schedule.piece(&unit, index),
                    partials,
                    sweeps,
                    pass,
                );
            }
        });
        if sweeps == Sweeps::Apply {
            return;
        }

        let (totals, later) = self.partials[..pieces * stride].split_at_mut(stride);
        for unit in (0..schedule.tasks()).flat_map(|task| schedule.units(task)) {
            let slots = pass.slots(&unit);
            for parts in later.chunks(stride) {
                merge_all::<F, P>(&mut totals[slots.clone()], &parts[slots.clone()]);
            }
            record(pass, &unit, &totals[slots]);
        }
        if sweeps != Sweeps::ReduceThenApply {
            return;
        }

        // The second sweep loads more, so its marks are distinct from the first's.
        let mark = |unit: &Unit| Some(!unit.statistics.start);
        self.workers.share(machine.executor, tasks, Order::Reverse, &|worker, task| {
            for unit in schedule.units(task / pieces) {
                if std::mem::replace(&mut worker.loaded, mark(&unit)) != mark(&unit) {
                    pass.begin(&mut worker.tables, &unit);
                    pass.complete(&mut worker.tables, &unit, &totals[pass.slots(&unit)]);
                }
                pass.apply(&mut worker.tables, &unit, &schedule.piece(&unit, task % pieces), false);
            }
        });
    }
}

/// Makes both sweeps over a unit while it is in cache.
fn finish_unit<F, P: Pass<F>>(
    worker: &mut WorkerMemory<F>,
    schedule: &Schedule,
    unit: &Unit,
    sweeps: Sweeps,
    pass: &P,
) {
    let (tables, slots) = (&mut worker.tables, pass.slots(unit).len());
    let (total, part) = (&mut worker.total[..slots], &mut worker.part[..slots]);
    pass.begin(tables, unit);
    first_sweep(tables, unit, &schedule.piece(unit, 0), total, sweeps, pass);
    for index in 1..schedule.pieces {
        first_sweep(tables, unit, &schedule.piece(unit, index), part, sweeps, pass);
        if sweeps != Sweeps::Apply {
            merge_all::<F, P>(total, part);
        }
    }
    if sweeps != Sweeps::Apply {
        record(pass, unit, total);
    }
    if sweeps == Sweeps::ReduceThenApply {
        pass.complete(tables, unit, total);
        for index in (0..schedule.pieces).rev() {
            pass.apply(tables, unit, &schedule.piece(unit, index), true);
        }
    }
}

fn first_sweep<F>(
    tables: &mut Tables<F>,
    unit: &Unit,
    piece: &Piece,
    partials: &mut [Partial],
    sweeps: Sweeps,
    pass: &impl Pass<F>,
) {
    if sweeps != Sweeps::Apply {
        pass.reduce(tables, unit, piece, partials);
    }
    if matches!(sweeps, Sweeps::Apply | Sweeps::SideBySide) {
        pass.apply(tables, unit, piece, sweeps == Sweeps::SideBySide);
    }
}

fn record<F, P: Pass<F>>(pass: &P, unit: &Unit, totals: &[Partial]) {
    let (records, parts) = pass.records(unit);
    for (part, range) in parts.enumerate() {
        // SAFETY: one thread records all the units of a task, and no other task has this part.
        P::record(part, totals, unsafe { records.part(range) });
    }
    pass.recorded(unit, totals);
}

fn merge_all<F, P: Pass<F>>(totals: &mut [Partial], parts: &[Partial]) {
    totals.iter_mut().zip(parts).for_each(|(total, part)| P::merge(total, part));
}
