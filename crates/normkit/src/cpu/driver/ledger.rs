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
use crate::cpu::schedule::Schedule;
use crate::cpu::simd::{Real, vectorized};
use crate::problem::{Problem, Span};

/// The columns that are gathered at a time, on the stack.
const BLOCK: usize = 256;

/// The places of the scale, the shift and the gate among the [`modulations`].
const SCALE: usize = 0;
const SHIFT: usize = 1;
const GATE: usize = 2;

/// Where the sums lie: every chunk's rows, and then the totals of each chunk or of all.
#[derive(Clone, Copy)]
pub struct Ledger {
    pub kept: Kept,
    row_len: usize,
    chunk_len: usize,
    chunks: usize,
    totals_len: usize,
    gathers_in_tasks: bool,
}

impl Ledger {
    pub fn new(schedule: &Schedule, kept: Kept) -> Self {
        let Schedule { parameters: row_len, chunks, gathers_in_tasks, .. } = *schedule;
        let (chunk_len, totals_len) =
            (kept.all() * row_len, kept.totals() * schedule.view.parameters());
        Self { kept, row_len, chunk_len, chunks, totals_len, gathers_in_tasks }
    }

    pub fn len(&self) -> usize {
        self.chunks * self.chunk_len
            + self.totals_len * if self.gathers_in_tasks { self.chunks } else { 1 }
    }

    /// Where one of a chunk's sums lies, for some of the parameters and their copies.
    #[inline]
    pub fn sums(&self, chunk: usize, which: usize, parameters: &Range<usize>) -> Range<usize> {
        let start = chunk * self.chunk_len + which * self.row_len;
        start + parameters.start..start + parameters.end
    }

    /// Adds up the chunks in order, once the pass is over. Writes the modulations' gradients, and
    /// returns the early sums as `[sum, parameter]`, if the parameters need them.
    pub fn close<'s, F: Real>(
        &self,
        tiler: &Tiler<F>,
        gradients: &Gradients,
        all: &'s mut [f64],
    ) -> &'s mut [f64] {
        let (&Tiler { level, problem, schedule, .. }, kept) = (tiler, self.kept);
        let (count, sums_len) = (problem.view.parameters(), self.chunks * self.chunk_len);
        if !self.gathers_in_tasks {
            let batches = all[..sums_len].chunks_mut(sums_len / schedule.batches);
            vectorized!(level, batches.for_each(|batch| add_repeats(batch, self.chunk_len)));
        }
        if !kept.gathers {
            for which in (0..kept.early).filter(|_| self.row_len > count) {
                let row = self.sums(0, which, &(0..self.row_len));
                add_repeats(&mut all[row.clone()], count);
                all.copy_within(row.start..row.start + count, which * count);
            }
            return &mut all[..kept.early * count];
        }
        let gatherer = Gatherer { ledger: *self, tiler, gradients, all: SharedSlice::new(all) };
        for batch in (0..schedule.batches).filter(|_| !self.gathers_in_tasks) {
            let samples = batch..batch + self.row_len / count;
            let chunk = batch * self.chunks / schedule.batches;
            gatherer.gather(Stage::Early, chunk, samples.clone(), 0..count);
            gatherer.gather(Stage::Late, chunk, samples, 0..count);
        }
        let totals = &mut all[sums_len..];
        if self.totals_len > 0 {
            add_repeats(totals, self.totals_len);
        }
        let (early, shared) = totals.split_at_mut(kept.early_totals * count);
        if kept.shares {
            let shared = array::from_fn(|which| &shared[which * count..][..count]);
            gradients.write_modulations(level, problem, Span::Shared, 0, shared);
        }
        early
    }
}

/// Turns the sums for a parameter at each value of a sample into those for each channel.
pub fn of_channels<'s>(sums: &'s mut [f64], recast: &Problem, original: &Problem) -> &'s mut [f64] {
    let each = recast.view.parameters() / original.view.parameters();
    let runs = sums.len() / each;
    if each > 1 {
        add_runs(sums, runs, each);
    }
    &mut sums[..runs]
}

/// The sweep whose sums are ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Early,
    Late,
}

pub struct Gatherer<'a, F> {
    pub ledger: Ledger,
    pub tiler: &'a Tiler<'a, F>,
    pub gradients: &'a Gradients<'a>,
    pub all: SharedSlice<'a, f64>,
}

impl<F: Real> Gatherer<'_, F> {
    /// Gathers and clears some columns of a chunk's sums, which this thread must have to itself.
    /// They are those of `samples`, side by side.
    #[inline(never)]
    pub fn gather(&self, stage: Stage, chunk: usize, samples: Range<usize>, columns: Range<usize>) {
        let Kept { early, late, .. } = self.ledger.kept;
        let rows = if stage == Stage::Early { 0..early } else { early..early + late };
        if rows.is_empty() {
            return;
        }
        let count = self.tiler.problem.view.parameters();
        let row = |which: usize| {
            let all = columns.start..(samples.len() - 1) * count + columns.end;
            // SAFETY: the caller's promise; each row is taken once.
            unsafe { self.all.part(self.ledger.sums(chunk, rows.start + which, &all)) }
        };
        let mut sums: [&mut [f64]; 3] =
            array::from_fn(|which| if which < rows.len() { row(which) } else { &mut [] });
        let mut spare = [0.0; BLOCK];
        vectorized!(self.tiler.level, {
            for (index, sample) in samples.clone().enumerate() {
                for start in columns.clone().step_by(BLOCK) {
                    let len = BLOCK.min(columns.end - start);
                    let first = index * count + start - columns.start;
                    let part = |which: usize| sums[which].get(first..first + len).unwrap_or(&[]);
                    let at = Block { chunk, sample, columns: start..start + len };
                    if stage == Stage::Early {
                        self.gather_early(&at, [part(0), part(1), part(2)], &mut spare[..len]);
                        continue;
                    }
                    self.deliver(&at, GATE, part(0));
                    if has_late_shift(self.tiler.problem) {
                        self.deliver(&at, SHIFT, part(1));
                    }
                }
            }
        });
        sums.iter_mut().for_each(|row| row.fill(0.0));
    }

    #[inline(always)]
    fn gather_early(&self, at: &Block, [plain, weighted, slopes]: [&[f64]; 3], spare: &mut [f64]) {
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
        match in_rows(problem.scale) {
            Some(scale) => scale
                .row(&problem.view, at.sample, at.columns.clone())
                .zip_into(spare, |factor, scale| *factor = 1.0 + scale),
            None => spare.fill(1.0),
        }
        for (which, sums) in [plain, weighted].into_iter().enumerate() {
            self.add_to_total(at, which, sums.iter().zip(&*spare).map(|(sum, by)| sum * by));
        }
        if !slopes.is_empty() {
            self.add_to_total(at, 2, slopes.iter().copied());
        }
    }

    /// Takes a sample's share of one modulation's gradient to where it belongs, if that is wanted.
    #[inline(always)]
    fn deliver(&self, at: &Block, which: usize, sums: &[f64]) {
        let Tiler { level, problem, .. } = *self.tiler;
        let (gradient, of) = (self.gradients.of_modulations()[which], modulations(problem)[which]);
        match gradient.zip(of) {
            Some((gradient, of)) if of.span == Span::Sample => {
                let rows = of.view(&problem.view);
                write(level, &mut gradient.row(&rows, at.sample, at.columns.clone()), sums);
            }
            Some((_, of)) if of.span == Span::Shared => {
                self.add_to_total(at, self.ledger.kept.early_totals + which, sums.iter().copied());
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn add_to_total(&self, at: &Block, which: usize, terms: impl Iterator<Item = f64>) {
        let Ledger { chunks, chunk_len, totals_len, gathers_in_tasks, .. } = self.ledger;
        let own = if gathers_in_tasks { at.chunk * totals_len } else { 0 };
        let start = chunks * chunk_len + own + which * self.tiler.problem.view.parameters();
        // SAFETY: a thread that has these columns of a chunk's sums has those of its totals.
        let totals = unsafe { self.all.part(start + at.columns.start..start + at.columns.end) };
        totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
    }
}

/// Some columns of one sample.
struct Block {
    chunk: usize,
    sample: usize,
    columns: Range<usize>,
}
