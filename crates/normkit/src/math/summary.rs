//! DataNorm's summary of all the batches so far.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::Moments;
use crate::problem::{Error, Result, ensure, try_resize};

/// DataNorm's three sums for each column, or one batch's increment to them.
///
/// `S` is whatever holds the `f64` values: vectors by default, or borrowed slices.
///
/// ```
/// use normkit::{Engine, Forward, Layout, Norm, Summary};
///
/// let (mut summary, mut increment) = (Summary::new(1), Summary::default());
/// let mut y = [0.0f32; 2];
/// let call = Forward::new(&[1.0f32, 3.0], &mut y).summary(&summary).increment(&mut increment);
/// Norm::data(&[2, 1], Layout::ChannelsLast)?.forward(&mut Engine::new(), call)?;
/// // With several workers, `add` their increments together here.
/// summary.absorb(&increment, Summary::DECAY)?;
/// assert_eq!(summary.batch_sum, [4.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary<S = Vec<f64>> {
    /// The decayed count.
    pub batch_size: S,
    /// The decayed sum of the values.
    pub batch_sum: S,
    /// The decayed sum of their squared distances from the mean of the time.
    pub batch_square_sum: S,
}

/// How a batch becomes an increment.
#[derive(Clone, Copy, Debug)]
pub enum Counting {
    /// Each row counts as one.
    Rows,
    /// The batch counts as one.
    Steps,
    /// Likewise, over each slot's live rows.
    Slots,
}

/// Returns the decay, if it is from 0 to 1.
pub fn check_decay(decay: f64) -> Result<f64> {
    ensure!((0.0..=1.0).contains(&decay), "decay", "0 to 1", "{decay}");
    Ok(decay)
}

impl Summary {
    /// Paddle's default decay.
    pub const DECAY: f64 = 0.999_999_9;

    /// Paddle's starting summary, whose means are 0 and whose scales are 1.
    pub fn new(columns: usize) -> Self {
        Self {
            batch_size: vec![1e4; columns],
            batch_sum: vec![0.0; columns],
            batch_square_sum: vec![1e4; columns],
        }
    }

    pub(crate) fn resize(&mut self, columns: usize) -> Result<()> {
        try_resize(&mut self.batch_size, columns)?;
        try_resize(&mut self.batch_sum, columns)?;
        try_resize(&mut self.batch_square_sum, columns)
    }
}

impl Counting {
    /// Each column's increment, from a batch with these moments to a summary with the `old` ones.
    #[inline(always)]
    pub(crate) fn increments(
        self,
        batch: impl Iterator<Item = Moments>,
        old: &[Moments],
        eps: f64,
    ) -> impl Iterator<Item = [f64; 3]> {
        let (by_rows, by_slots) = (matches!(self, Self::Rows), matches!(self, Self::Slots));
        batch.zip(old).map(
            #[inline(always)]
            move |(batch, old)| {
                // With any branch, the loop would be scalar or would gather each field.
                let count_if = |counts| if counts { batch.count } else { 1.0 };
                let (weight, padding) = (count_if(by_rows), count_if(by_slots) * eps);
                let spread = batch.variance() + batch.mean_minus(old).powi(2);
                let unless_empty =
                    |value| select_unpredictable(batch.count == 0.0, 0.0, weight * value);
                [unless_empty(1.0), unless_empty(batch.mean), unless_empty(spread + padding)]
            },
        )
    }
}

impl<S: AsRef<[f64]>> Summary<S> {
    /// Each column's mean, `batch_sum / batch_size`.
    pub fn means(&self) -> impl Iterator<Item = f64> {
        self.columns().map(|[size, sum, _]| sum / size)
    }

    /// Each column's scale, `sqrt(batch_size / batch_square_sum)`.
    pub fn scales(&self) -> impl Iterator<Item = f64> {
        self.columns().map(|[size, _, square_sum]| (size / square_sum).sqrt())
    }

    pub(crate) fn borrowed(&self) -> Summary<&[f64]> {
        Summary {
            batch_size: self.batch_size.as_ref(),
            batch_sum: self.batch_sum.as_ref(),
            batch_square_sum: self.batch_square_sum.as_ref(),
        }
    }

    #[inline(always)]
    pub(crate) fn columns(&self) -> impl Iterator<Item = [f64; 3]> {
        let Summary { batch_size, batch_sum, batch_square_sum } = self.borrowed();
        let columns = batch_size.iter().zip(batch_sum).zip(batch_square_sum);
        columns.map(|((&size, &sum), &square_sum)| [size, sum, square_sum])
    }

    pub(crate) fn check_lengths(&self, columns: usize) -> Result<()> {
        let Summary { batch_size, batch_sum, batch_square_sum } = self.borrowed();
        for (name, found) in [
            ("batch_size", batch_size.len()),
            ("batch_sum", batch_sum.len()),
            ("batch_square_sum", batch_square_sum.len()),
        ] {
            ensure!(found == columns, name, "{columns} values", "{found}");
        }
        Ok(())
    }

    /// Checks that it can normalise this many columns, as every call on the CPU does.
    #[inline(always)]
    pub fn check(&self, columns: usize) -> Result<()> {
        self.check_lengths(columns)?;
        let Summary { batch_size, batch_sum, batch_square_sum } = self.borrowed();
        for (name, values, floor, expected) in [
            ("batch_size", batch_size, 0.0, "finite values above 0"),
            ("batch_sum", batch_sum, f64::NEG_INFINITY, "finite values"),
            ("batch_square_sum", batch_square_sum, 0.0, "finite values above 0"),
        ] {
            let is_valid = |value: &f64| (*value > floor) & (*value < f64::INFINITY);
            // Counting has no early exit, so it is vectorised.
            let valid = values.iter().filter(|value| is_valid(value)).count();
            if valid < columns {
                let column = values.iter().take_while(|value| is_valid(value)).count();
                let found = format!("{} in column {column}", values[column]);
                return Err(Error::invalid(name, expected, found));
            }
        }
        Ok(())
    }

    /// Writes a checked summary as [`moments`](Summary::moments).
    #[inline(always)]
    pub(crate) fn to_moments(&self, moments: &mut [Moments]) {
        let found = self.borrowed().moments(0..moments.len());
        moments.iter_mut().zip(found).for_each(|(slot, found)| *slot = found);
    }
}

impl Summary<&[f64]> {
    /// Some columns of a checked summary, as moments whose variance is `1 / scale^2`.
    #[inline(always)]
    pub(crate) fn moments(self, columns: Range<usize>) -> impl Iterator<Item = Moments> {
        let [counts, sums, square_sums] = [self.batch_size, self.batch_sum, self.batch_square_sum]
            .map(|part| &part[columns.clone()]);
        counts.iter().zip(sums).zip(square_sums).map(
            #[inline(always)]
            |((&count, &sum), &square_sum)| {
                let mean = sum / count;
                let mean_low = (-mean).mul_add(count, sum) / count;
                Moments { count, mean, mean_low, square_sum }
            },
        )
    }
}

impl<S: AsRef<[f64]> + AsMut<[f64]>> Summary<S> {
    #[inline(always)]
    pub(crate) fn absorb_columns(
        &mut self,
        increments: impl Iterator<Item = [f64; 3]>,
        decay: f64,
    ) {
        self.combine(increments, |old, new| {
            let next = [0, 1, 2].map(|part| decay * old[part] + new[part]);
            // Without history, an empty batch would leave a summary that no later call accepts.
            let usable = next
                .iter()
                .fold((next[0] > 0.0) & (next[2] > 0.0), |all, value| all & value.is_finite());
            if usable { next } else { old }
        });
    }

    /// Adds another worker's increment to this one.
    pub fn add(&mut self, other: &Summary<impl AsRef<[f64]>>) -> Result<()> {
        self.check_alike(other)?;
        self.combine(other.columns(), |ours, theirs| {
            [0, 1, 2].map(|part| ours[part] + theirs[part])
        });
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, columns: impl Iterator<Item = [f64; 3]>) {
        self.combine(columns, |_, new| new);
    }

    pub(crate) fn check_alike(&self, other: &Summary<impl AsRef<[f64]>>) -> Result<()> {
        let columns = self.batch_size.as_ref().len();
        self.check_lengths(columns).and(other.check_lengths(columns))
    }

    #[inline(always)]
    fn combine(
        &mut self,
        others: impl Iterator<Item = [f64; 3]>,
        rule: impl Fn([f64; 3], [f64; 3]) -> [f64; 3],
    ) {
        let sizes = self.batch_size.as_mut().iter_mut();
        let columns = sizes.zip(self.batch_sum.as_mut()).zip(self.batch_square_sum.as_mut());
        for (((size, sum), square_sum), theirs) in columns.zip(others) {
            [*size, *sum, *square_sum] = rule([*size, *sum, *square_sum], theirs);
        }
    }
}
