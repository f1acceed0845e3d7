//! Moving values between groups, channels and the entries of a kernel's tables.

use crate::cpu::kernel::Walk;
use crate::cpu::schedule::{Schedule, Unit};

/// How the entries of a unit's tables map to its channels and groups.
///
/// Each channel has `repeat` entries in a row, and each layer's pattern comes `fold` times.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub channels: usize,
    pub groups: usize,
    strided: bool,
    repeat: usize,
    fold: usize,
    /// The channels in a layer, where several samples are layers.
    layer: Option<usize>,
}

impl Pattern {
    pub fn new(schedule: &Schedule, unit: &Unit, fold: usize) -> Self {
        let axes = schedule.view.axes;
        Self {
            channels: unit.channels.len(),
            groups: unit.statistics.len(),
            strided: axes.strided_groups,
            repeat: if schedule.walk == Walk::Columns { axes.inner } else { 1 },
            fold,
            layer: schedule.layers_samples.then_some(axes.channels),
        }
    }

    pub fn entries(&self) -> usize {
        self.channels * self.repeat * self.fold
    }

    /// Turns a value a group, at the start of `table`, into a value an entry.
    #[inline]
    pub fn spread_groups<T: Copy>(&self, table: &mut [T]) {
        self.groups_to_channels(table);
        self.spread_channels(table);
    }

    #[inline]
    pub fn groups_to_channels<T: Copy>(&self, table: &mut [T]) {
        if self.strided {
            repeat_all(&mut table[..self.channels], self.groups);
        } else if self.groups != self.channels {
            repeat_each(table, self.groups, self.channels / self.groups);
        }
    }

    #[inline]
    pub fn spread_channels<T: Copy>(&self, table: &mut [T]) {
        if self.repeat > 1 {
            repeat_each(table, self.channels, self.repeat);
        }
        match self.layer {
            _ if self.fold == 1 => {}
            Some(1) => repeat_each(table, self.channels, self.fold),
            Some(len) => repeat_layers(&mut table[..self.entries()], len, self.fold),
            None => repeat_all(&mut table[..self.entries()], self.channels * self.repeat),
        }
    }

    /// Turns a sum an entry into a sum a channel, at the start of `sums`.
    #[inline]
    pub fn gather_channels(&self, sums: &mut [f64]) {
        match self.layer {
            _ if self.fold == 1 => {}
            Some(1) => add_runs(sums, self.channels, self.fold),
            Some(len) => add_layer_repeats(&mut sums[..self.entries()], len, self.fold),
            None => add_repeats(&mut sums[..self.entries()], self.channels * self.repeat),
        }
        if self.repeat > 1 {
            add_runs(sums, self.channels, self.repeat);
        }
    }

    /// Turns a sum a channel into a sum a group.
    #[inline]
    pub fn gather_groups(&self, sums: &mut [f64]) {
        if self.strided {
            add_repeats(&mut sums[..self.channels], self.groups);
        } else if self.groups != self.channels {
            add_runs(sums, self.groups, self.channels / self.groups);
        }
    }
}

/// Compiles the body apart for the commonest group sizes, whose loops are too short to repay starting.
macro_rules! with_small_constant {
    ($value:ident => $body:expr) => {
        match $value {
            2 => {
                let $value = 2;
                $body
            }
            3 => {
                let $value = 3;
                $body
            }
            4 => {
                let $value = 4;
                $body
            }
            8 => {
                let $value = 8;
                $body
            }
            _ => $body,
        }
    };
}

/// Fills `table` with its first `values`, each `times` times in a row.
pub fn repeat_each<T: Copy>(table: &mut [T], values: usize, times: usize) {
    #[inline(always)]
    fn repeat<T: Copy>(table: &mut [T], values: usize, times: usize) {
        for index in (0..values).rev() {
            let value = table[index];
            table[index * times..][..times].fill(value);
        }
    }
    with_small_constant!(times => repeat(table, values, times));
}

/// Fills `table` with its first runs of `len` values, each `times` times.
fn repeat_layers<T: Copy>(table: &mut [T], len: usize, times: usize) {
    with_small_constant!(len => for layer in (0..table.len() / (len * times)).rev() {
        for copy in (0..times).rev() {
            for at in 0..len {
                table[(layer * times + copy) * len + at] = table[layer * len + at];
            }
        }
    });
}

/// The other way round, by adding.
fn add_layer_repeats(sums: &mut [f64], len: usize, times: usize) {
    with_small_constant!(len => for layer in 0..sums.len() / (len * times) {
        for at in 0..len {
            sums[layer * len + at] = (0..times).map(|copy| sums[(layer * times + copy) * len + at]).sum();
        }
    });
}

/// Fills `table` with copies of its first `filled` values.
#[inline]
pub fn repeat_all<T: Copy>(table: &mut [T], mut filled: usize) {
    while filled < table.len() {
        let more = filled.min(table.len() - filled);
        table.copy_within(..more, filled);
        filled += more;
    }
}

/// Adds each later run of `period` sums to the first.
#[inline]
pub fn add_repeats(sums: &mut [f64], period: usize) {
    let (first, rest) = sums.split_at_mut(period);
    for repeat in rest.chunks_exact(period) {
        first.iter_mut().zip(repeat).for_each(|(sum, more)| *sum += more);
    }
}

/// Turns each run of `len` sums into one, at the start of `sums`.
pub fn add_runs(sums: &mut [f64], runs: usize, len: usize) {
    #[inline(always)]
    fn add(sums: &mut [f64], runs: usize, len: usize) {
        for index in 0..runs {
            // Four chains, since one would wait on each addition.
            let (quads, rest) = sums[index * len..][..len].as_chunks::<4>();
            let chains =
                quads.iter().fold([-0.0; 4], |sum, quad| [0, 1, 2, 3].map(|k| sum[k] + quad[k]));
            sums[index] = chains.iter().chain(rest).sum();
        }
    }
    with_small_constant!(len => add(sums, runs, len));
}
