//! The work on DataNorm's summary, shared out by columns. Beside a few rows, it is most of a call.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::cpu::{Engine, MOST_PARTS, SimdLevel, vectorized};
use crate::math::{Counting, Moments, Summary, check_decay};
use crate::problem::{Output, Result, View};

/// The fewest columns worth a task of their own.
const PART_COLUMNS: usize = 4096;

fn part_len(columns: usize) -> usize {
    columns.div_ceil(MOST_PARTS).max(PART_COLUMNS)
}

fn parts(summary: Summary<&[f64]>) -> impl ExactSizeIterator<Item = Summary<&[f64]>> {
    let Summary { batch_size, batch_sum, batch_square_sum } = summary;
    let [sizes, sums, squares] =
        [batch_size, batch_sum, batch_square_sum].map(|all| all.chunks(part_len(batch_size.len())));
    sizes.zip(sums).zip(squares).map(|((batch_size, batch_sum), batch_square_sum)| Summary {
        batch_size,
        batch_sum,
        batch_square_sum,
    })
}

pub fn check(engine: &mut Engine, summary: Summary<&[f64]>, columns: usize) -> Result<()> {
    summary.check_lengths(columns)?;
    let (level, has_fault) = (engine.level(), AtomicBool::new(false));
    engine.for_each(parts(summary), |part| {
        if vectorized!(level, part.check(part.batch_size.len())).is_err() {
            has_fault.store(true, Ordering::Relaxed);
        }
    });
    // A part's error would number the columns from its own start.
    if has_fault.into_inner() { summary.check(columns) } else { Ok(()) }
}

pub fn to_moments(engine: &mut Engine, summary: Summary<&[f64]>, moments: &mut [Moments]) {
    let (level, moments) = (engine.level(), moments.chunks_mut(part_len(summary.batch_size.len())));
    engine.for_each(parts(summary).zip(moments), |(part, moments)| {
        vectorized!(level, part.to_moments(moments))
    });
}

impl<S: AsRef<[f64]> + AsMut<[f64]>> Summary<S> {
    /// `self = decay * self + increment`, but for the columns where that is not finite.
    pub fn absorb(&mut self, increment: &Summary<impl AsRef<[f64]>>, decay: f64) -> Result<()> {
        check_decay(decay)?;
        self.check_alike(increment)?;
        vectorized!(SimdLevel::best(), self.absorb_columns(increment.columns(), decay));
        Ok(())
    }
}

/// Turns a batch's moments into increments as the engine finds them, while they are in cache.
pub struct Counter<'a> {
    pub level: SimdLevel,
    pub counting: Counting,
    pub eps: f64,
    /// Those of the summary that the batch is normalised by.
    pub old: &'a [Moments],
    /// Three rows that get the increment or, given a decay, a summary that absorbs it.
    pub targets: [Option<([Output<'a>; 3], Option<f64>)>; 3],
}

impl Counter<'_> {
    /// For `columns` that no other thread has.
    pub fn count(&self, columns: Range<usize>, batch: &[[f64; 4]]) {
        let (row, old) = (View::matrix(1, self.old.len()), &self.old[columns.clone()]);
        for (rows, decay) in self.targets.iter().flatten() {
            let mut parts = rows
                .each_ref()
                .map(|all| all.runs(row, 0, columns.clone()).next().expect("a row has no gaps").0);
            let [batch_size, batch_sum, batch_square_sum] = parts.each_mut().map(Output::as_sums);
            let mut summary = Summary { batch_size, batch_sum, batch_square_sum };
            vectorized!(self.level, {
                let batch = batch.iter().map(|&moments| Moments::from_array(moments));
                let increments = self.counting.increments(batch, old, self.eps);
                match *decay {
                    Some(decay) => summary.absorb_columns(increments, decay),
                    None => summary.set(increments),
                }
            });
        }
    }
}
