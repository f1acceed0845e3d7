//! The order of work in a pass, which is the same forward and backward.

use std::ops::Range;

use super::Machine;
use super::scratch::{Desk, Tables, Team};
use crate::cpu::parallel::{Order, SharedSlice};
use crate::cpu::schedule::{Piece, Schedule, Unit};
use crate::cpu::simd::Real;

/// What a piece yields for one group or channel: moments, or gradient sums.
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

pub trait Pass<F>: Sync {
    /// Where a unit's partials lie among those of all units.
    fn slots(&self, unit: &Unit) -> Range<usize>;

    fn merge(total: &mut Partial, part: &Partial);

    /// Loads the coefficients that are known beforehand.
    fn begin(&self, tables: &mut Tables<F>, unit: &Unit);

    fn reduce(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, partials: &mut [Partial]);

    /// Keeps whatever the caller wants of a unit's totals. A chunk's units come in order.
    fn record(&self, unit: &Unit, totals: &[Partial]);

    /// Loads the coefficients that follow from the totals.
    fn complete(&self, tables: &mut Tables<F>, unit: &Unit, totals: &[Partial]);

    /// `cached` says that the piece was just read, so the memory bus is free for the next unit.
    fn apply(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, cached: bool);
}

impl<F: Real> Team<F> {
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
        self.crew.share(machine.executor, schedule.tasks(), Order::Forward, &|desk, task| {
            schedule.units(task).for_each(|unit| finish_unit(desk, schedule, &unit, sweeps, pass));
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
        self.crew.share(machine.executor, tasks, Order::Forward, &|desk, task| {
            let index = task % pieces;
            for unit in schedule.units(task / pieces) {
                if desk.loaded.replace(unit.statistics.start) != Some(unit.statistics.start) {
                    pass.begin(&mut desk.tables, &unit);
                }
                let slots = pass.slots(&unit);
                // SAFETY: each unit and piece has its own slots, and is in one task.
                let partials = unsafe {
                    partials.part(index * stride + slots.start..index * stride + slots.end)
                };
                first_sweep(
                    &mut desk.tables,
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
            pass.record(&unit, &totals[slots]);
        }
        if sweeps != Sweeps::ReduceThenApply {
            return;
        }

        // The second sweep loads more, so its marks are distinct from the first's.
        let mark = |unit: &Unit| Some(!unit.statistics.start);
        self.crew.share(machine.executor, tasks, Order::Reverse, &|desk, task| {
            for unit in schedule.units(task / pieces).rev() {
                if std::mem::replace(&mut desk.loaded, mark(&unit)) != mark(&unit) {
                    pass.begin(&mut desk.tables, &unit);
                    pass.complete(&mut desk.tables, &unit, &totals[pass.slots(&unit)]);
                }
                pass.apply(&mut desk.tables, &unit, &schedule.piece(&unit, task % pieces), false);
            }
        });
    }
}

/// Makes both sweeps over a unit while it is in cache.
fn finish_unit<F, P: Pass<F>>(
    desk: &mut Desk<F>,
    schedule: &Schedule,
    unit: &Unit,
    sweeps: Sweeps,
    pass: &P,
) {
    let (tables, slots) = (&mut desk.tables, pass.slots(unit).len());
    let (total, part) = (&mut desk.total[..slots], &mut desk.part[..slots]);
    pass.begin(tables, unit);
    first_sweep(tables, unit, &schedule.piece(unit, 0), total, sweeps, pass);
    for index in 1..schedule.pieces {
        first_sweep(tables, unit, &schedule.piece(unit, index), part, sweeps, pass);
        if sweeps != Sweeps::Apply {
            merge_all::<F, P>(total, part);
        }
    }
    if sweeps != Sweeps::Apply {
        pass.record(unit, total);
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

fn merge_all<F, P: Pass<F>>(totals: &mut [Partial], parts: &[Partial]) {
    totals.iter_mut().zip(parts).for_each(|(total, part)| P::merge(total, part));
}
