//! The work on DataNorm's summary, shared out by columns. Beside a few rows, it is most of a call.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::cpu::{Engine, MOST_PARTS, SimdLevel, vectorized};
use crate::math::{Counting, Moments, Summary, check_decay};
use crate::problem::Result;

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

/// A batch's moments, and those of the summary that it was normalised by.
pub struct Counted<'a> {
    pub counting: Counting,
    pub eps: f64,
    pub batch: &'a [Moments],
    pub old: &'a [Moments],
}

impl Counted<'_> {
    /// Writes the increment to three rows or, given a decay, has the summary in them absorb it.
    pub fn write(&self, engine: &mut Engine, rows: [&mut [f64]; 3], decay: Option<f64>) {
        let (level, len) = (engine.level(), part_len(self.batch.len()));
        let [sizes, sums, squares] = rows.map(|row| row.chunks_mut(len));
        let parts =
            sizes.zip(sums).zip(squares).zip(self.batch.chunks(len).zip(self.old.chunks(len)));
        engine.for_each(parts, |(((batch_size, batch_sum), batch_square_sum), (batch, old))| {
            let mut summary = Summary { batch_size, batch_sum, batch_square_sum };
            vectorized!(level, {
                let increments = self.counting.increments(batch, old, self.eps);
                match decay {
                    Some(decay) => summary.absorb_columns(increments, decay),
                    None => summary.set(increments),
                }
            });
        });
    }
}
