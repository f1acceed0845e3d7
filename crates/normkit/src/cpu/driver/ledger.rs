//! The sums that a backward pass keeps for each parameter, and the gradients that follow from them.
//!
//! Each chunk has a row for each sum. With a modulation in rows, a sample's sums are *gathered*: they
//! give that sample's gradients, and are added to *totals* for the gradients that samples share.

use std::array;
use std::ops::Range;

use super::gradients::{Gradients, Kept, has_late_shift, in_rows, modulations, write};
use super::pass::SharedSlice;
use super::pattern::{add_repeats, add_runs};
use super::tiles::Tiler;
use crate::cpu::kernel::SUMS;
use crate::cpu::schedule::Schedule;
use crate::cpu::simd::{Real, vectorized};
use crate::problem::{Problem, Span};

/// The columns that are gathered at a time, on the stack.
const BLOCK: usize = 256;

/// The places of the scale, the shift and the gate among the [`modulations`].
const SCALE: usize = 0;
const SHIFT: usize = 1;
const GATE: usize = 2;

/// Where the rows lie: the sums of every chunk, and then the totals of each chunk or of all.
#[derive(Clone, Copy)]
pub struct Ledger {
    kept: Kept,
    /// The parameters and their copies.
    row_len: usize,
    chunks: usize,
    gathers_in_tasks: bool,
}

/// Some columns of a chunk's rows, which start with those of `sample`.
pub struct Part {
    pub chunk: usize,
    pub sample: usize,
    pub columns: Range<usize>,
}

/// The sweep whose sums are ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Early,
    Late,
}

impl Ledger {
    pub fn new(schedule: &Schedule, kept: Kept) -> Self {
        let Schedule { parameters: row_len, chunks, gathers_in_tasks, .. } = *schedule;
        Self { kept, row_len, chunks, gathers_in_tasks }
    }

    pub fn len(&self) -> usize {
        let sets = if self.gathers_in_tasks { self.chunks } else { 1 };
        self.sums_len() + sets * self.kept.totals() * self.row_len
    }

    fn sums_len(&self) -> usize {
        self.chunks * self.kept.all() * self.row_len
    }

    #[inline]
    pub fn sums(&self, chunk: usize, which: usize, columns: &Range<usize>) -> Range<usize> {
        let start = (chunk * self.kept.all() + which) * self.row_len;
        start + columns.start..start + columns.end
    }

    #[inline]
    fn totals(&self, chunk: usize, which: usize, columns: &Range<usize>) -> Range<usize> {
        let earlier = if self.gathers_in_tasks { chunk * self.kept.totals() } else { 0 };
        self.sums(self.chunks, earlier + which, columns)
    }

    /// Adds up the chunks in order, once the pass is over, and writes the modulations' gradients.
    /// Returns the early sums as `[sum, parameter]`, if the parameters need them.
    pub fn close<'s, F: Real>(
        &self,
        tiler: &Tiler<F>,
        gradients: &Gradients,
        all: &'s mut [f64],
    ) -> &'s mut [f64] {
        let (&Tiler { level, problem, schedule, .. }, Self { kept, row_len, .. }) = (tiler, *self);
        let (count, sums_len) = (problem.view.parameters(), self.sums_len());
        if !self.gathers_in_tasks {
            let batches = all[..sums_len].chunks_mut(sums_len / schedule.batches);
            vectorized!(level, batches.for_each(|batch| add_repeats(batch, kept.all() * row_len)));
        }
        if !kept.gathers {
            return without_copies(&mut all[..kept.early * row_len], row_len, count);
        }
        if !self.gathers_in_tasks {
            let gatherer = Gatherer { ledger: *self, tiler, gradients, all: SharedSlice::new(all) };
            for sample in 0..schedule.batches {
                let chunk = sample * self.chunks / schedule.batches;
                for stage in [Stage::Early, Stage::Late] {
                    gatherer.gather(stage, Part { chunk, sample, columns: 0..row_len });
                }
            }
        }
        let (totals, len) = (&mut all[sums_len..], kept.totals() * row_len);
        if len > 0 {
            add_repeats(totals, len);
        }
        let totals = without_copies(&mut totals[..len], row_len, count);
        let (early, shared) = totals.split_at_mut(kept.early_totals * count);
        let each = gradients.of_modulations().into_iter().zip(modulations(problem));
        for ((gradient, of), totals) in each.zip(shared.chunks(count)) {
            if let Some((gradient, of)) = gradient.zip(of.filter(|of| of.span == Span::Shared)) {
                let row = gradient.runs(of.view(&problem.view), 0, 0..count);
                row.for_each(|(mut row, _)| write(level, &mut row, totals));
            }
        }
        early
    }
}

/// Adds the later copies of `count` sums in each row to the first, and closes the gaps.
fn without_copies(rows: &mut [f64], row_len: usize, count: usize) -> &mut [f64] {
    if row_len == count {
        return rows;
    }
    let len = rows.len() / row_len;
    for row in 0..len {
        add_repeats(&mut rows[row * row_len..][..row_len], count);
        rows.copy_within(row * row_len..row * row_len + count, row * count);
    }
    &mut rows[..len * count]
}

/// Turns the sums for a parameter at each value of a sample into those for each channel.
pub fn of_channels<'s>(sums: &'s mut [f64], recast: &Problem, original: &Problem) -> &'s mut [f64] {
    if !recast.view.has_parameters_for_each_row() {
        return sums;
    }
    let each = recast.view.parameters() / original.view.parameters();
    let channels = sums.len() / each;
    add_runs(sums, channels, each);
    &mut sums[..channels]
}

pub struct Gatherer<'a, F> {
    pub ledger: Ledger,
    pub tiler: &'a Tiler<'a, F>,
    pub gradients: &'a Gradients<'a>,
    pub all: SharedSlice<'a, f64>,
}

impl<F: Real> Gatherer<'_, F> {
    /// Gathers and clears a part's sums, which this thread must have to itself.
    #[inline(never)]
    pub fn gather(&self, stage: Stage, Part { chunk, sample, columns }: Part) {
        let Kept { early, late, .. } = self.ledger.kept;
        let rows = if stage == Stage::Early { 0..early } else { early..early + late };
        if rows.is_empty() {
            return;
        }
        let mut spare = [0.0; BLOCK];
        for start in columns.clone().step_by(BLOCK) {
            let at = Part { chunk, sample, columns: start..columns.end.min(start + BLOCK) };
            // SAFETY: the caller's promise, and each row is taken once.
            let row = |row| unsafe { self.all.part(self.ledger.sums(chunk, row, &at.columns)) };
            let sums: [_; SUMS] =
                array::from_fn(|index| rows.clone().nth(index).map(row).unwrap_or_default());
            if stage == Stage::Early {
                let (sums, spare) =
                    (sums.each_ref().map(|row| &**row), &mut spare[..sums[0].len()]);
                vectorized!(self.tiler.level, self.gather_early(&at, sums, spare));
            } else {
                self.deliver(&at, GATE, sums[0]);
                if has_late_shift(self.tiler.problem) {
                    self.deliver(&at, SHIFT, sums[1]);
                }
            }
            sums.into_iter().for_each(|row| row.fill(0.0));
        }
    }

    #[inline(always)]
    fn gather_early(
        &self,
        at: &Part,
        [plain, weighted, slopes]: [&[f64]; SUMS],
        spare: &mut [f64],
    ) {
        let Tiler { problem, parameters, .. } = self.tiler;
        let [weights, biases] =
            [parameters.weight, parameters.bias].map(|all| &all[at.columns.clone()]);
        let terms = weights.iter().zip(biases).zip(plain.iter().zip(weighted));
        for (dscale, ((weight, bias), (plain, weighted))) in spare.iter_mut().zip(terms) {
            *dscale = weight.to_f64() * weighted + bias.to_f64() * plain;
        }
        self.deliver(at, SCALE, spare);
        if !has_late_shift(problem) {
            self.deliver(at, SHIFT, plain);
        }
        if self.ledger.kept.early_totals == 0 {
            return;
        }
        spare.fill(1.0);
        if let Some(of) = in_rows(problem.scale) {
            for (run, place) in
                of.values.runs(of.view(&problem.view), at.sample, at.columns.clone())
            {
                run.zip_into(&mut spare[place], |factor, scale| *factor += scale);
            }
        }
        for (which, sums) in [plain, weighted].into_iter().enumerate() {
            self.add_to_total(at, which, sums.iter().zip(&*spare).map(|(sum, by)| sum * by));
        }
        if !slopes.is_empty() {
            self.add_to_total(at, 2, slopes.iter().copied());
        }
    }

    /// Takes a part's share of one modulation's gradient to where it belongs, if that is wanted.
    fn deliver(&self, at: &Part, which: usize, sums: &[f64]) {
        let Tiler { level, problem, .. } = *self.tiler;
        let (gradient, of) = (self.gradients.of_modulations()[which], modulations(problem)[which]);
        match gradient.zip(of) {
            Some((gradient, of)) if of.span == Span::Sample => {
                let runs = gradient.runs(of.view(&problem.view), at.sample, at.columns.clone());
                runs.for_each(|(mut run, place)| write(level, &mut run, &sums[place]));
            }
            Some((_, of)) if of.span == Span::Shared => {
                self.add_to_total(at, self.ledger.kept.early_totals + which, sums.iter().copied());
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn add_to_total(&self, at: &Part, which: usize, terms: impl Iterator<Item = f64>) {
        // SAFETY: a thread that has a part's sums has its totals.
        let totals = unsafe { self.all.part(self.ledger.totals(at.chunk, which, &at.columns)) };
        totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
    }
}
