//! From a piece of a unit to the jobs that cover it.

use std::ops::Range;
use std::{mem, slice};

use super::bits::{self, TILE_ROWS};
use super::operands::{Operand, Operands, memory};
use super::parameters::Parameters;
use super::pattern::Pattern;
use super::scratch::Tables;
use super::stores::{Stores, is_fresh, plan_large_output, prefetch_distance};
use super::tables::Table;
use crate::cpu::kernel::{
    self, Coefficients, Extras, Grid, Job, Kernel, Memory, SUMS, SoundJob, Sums, Walk,
};
use crate::cpu::schedule::{Piece, Schedule, Unit};
use crate::cpu::simd::{Real, SimdLevel};
use crate::problem::{Activation, DType, Problem, with_element};

/// What the jobs of one call have in common.
pub struct Tiler<'a, F> {
    pub level: SimdLevel,
    pub dtype: DType,
    pub problem: &'a Problem<'a>,
    pub schedule: &'a Schedule<'a>,
    /// Checked tensors of the schedule's view, with outputs that this call owns.
    pub operands: Operands,
    pub parameters: Parameters<'a, F>,
    /// The mask's bits, if there is a mask.
    pub positions: &'a [u8],
    /// The schedule's fold, or 1 if an operand has gaps.
    pub fold: usize,
    pub frozen: bool,
    pub keeping: Keeping,
    pub stores: Stores,
    /// The size of all the pass's tensors.
    pub bytes_touched: usize,
}

// SAFETY: threads only read through its pointers, but for outputs, where each has its own pieces.
unsafe impl<F: Sync> Sync for Tiler<'_, F> {}

/// Where the first backward sweep keeps `g` for the second. The results are the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeping {
    No,
    InScratch,
    /// In the place of `dx`, which has the arithmetic type.
    InOutput,
}

/// Where a forward sweep gets the total after an add. Without one, all are the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Total {
    Computed,
    /// Computed, and written.
    Written,
    /// Read where an earlier sweep wrote it.
    Read,
}

/// Which values of a tile count.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Liveness {
    All,
    Some,
    None,
}

/// What differs between the sweeps of one call.
#[derive(Clone, Copy)]
pub struct Sweep {
    /// The table that is subtracted from `x`.
    pub centre: Table,
    pub reads_x: bool,
    pub total: Total,
    /// How many neighbouring channels make one row of the tile.
    pub joined: usize,
    pub third_sum: bool,
    /// In a walk that crosses, the sums for the piece's parameters.
    pub parameter_sums: Option<[Memory<f64>; SUMS]>,
    pub has_statistic_sums: bool,
    /// Whether the piece was just read, so that memory is free to fetch some of the next unit.
    pub cached: bool,
}

impl Sweep {
    pub const PLAIN: Self = Self {
        centre: Table::Mean,
        reads_x: true,
        total: Total::Written,
        joined: 1,
        third_sum: false,
        parameter_sums: None,
        has_statistic_sums: true,
        cached: false,
    };
}

impl<F: Real> Tiler<'_, F> {
    pub fn pattern(&self, unit: &Unit) -> Pattern {
        Pattern::new(self.schedule, unit, self.fold)
    }

    /// Runs a reducing kernel over a piece, and returns each of its sums for each channel.
    pub fn sum<'t, K: Kernel>(
        &self,
        tables: &'t mut Tables<F>,
        unit: &Unit,
        piece: &Piece,
        sweep: Sweep,
    ) -> [&'t mut [f64]; SUMS] {
        let (pattern, used) = (self.pattern(unit), SUMS - usize::from(!sweep.third_sum));
        tables.totals.split()[..used]
            .iter_mut()
            .for_each(|sums| sums[..pattern.entries()].fill(0.0));
        self.run::<K>(tables, unit, piece, sweep);
        let mut totals = tables.totals.split();
        totals[..used].iter_mut().for_each(|sums| pattern.gather_channels(sums));
        totals
    }

    /// Runs a kernel over a piece, which this thread must have to itself.
    pub fn run<K: Kernel>(&self, tables: &mut Tables<F>, unit: &Unit, piece: &Piece, sweep: Sweep) {
        let mut rest = piece.outer.clone();
        while !rest.is_empty() && !piece.inner.is_empty() {
            let (len, liveness) = self.next_tile(&rest);
            let tile = Piece { outer: rest.start..rest.start + len, inner: piece.inner.clone() };
            rest.start += len;
            if K::REDUCES && liveness == Liveness::None {
                continue;
            }
            let mut job = self.job(tables, unit, &tile, sweep, liveness);
            if !K::REDUCES && job.kept.is_present() {
                job.activation = Activation::Identity;
                job.residual = Grid::ABSENT;
            }
            if !K::REDUCES && self.stores == Stores::Streamed {
                plan_large_output(&mut job, self.level, self.dtype.size(), sweep.cached);
            }
            job.prefetches_outputs = self.stores != Stores::Cached && !job.stream && is_fresh(&job);
            // Where all values count, counting them needs no kernel.
            let counted =
                !K::ACTIVATES && liveness == Liveness::All && mem::take(&mut job.sums.third);
            // SAFETY: the operands were checked against the view, the tile lies inside it, the
            // tables were reserved for this schedule, and no other thread has this piece.
            kernel::run::<K, F>(self.level, self.dtype, unsafe { SoundJob::new(&job) });
            if counted {
                tables.totals.get(SUMS - 1)[..job.width]
                    .iter_mut()
                    .for_each(|count| *count += job.rows as f64);
            }
        }
    }

    /// How many of the `rest` of a piece's rows make its next tile, and which of their values count.
    fn next_tile(&self, rest: &Range<usize>) -> (usize, Liveness) {
        // Rows that do not fill a fold make a last tile of one short row.
        let folded = |len: usize| {
            if self.fold == 1 || len < self.fold { len } else { len - len % self.fold }
        };
        if !self.problem.is_ragged() {
            return (folded(rest.len()), Liveness::All);
        }
        if self.schedule.walk != Walk::Columns {
            return (rest.len(), Liveness::Some);
        }
        let mixed = TILE_ROWS * self.fold;
        if self.problem.mask.is_some() {
            let inner = self.schedule.view.axes.inner;
            let (live, run) =
                bits::leading_run(self.positions, rest.start * inner..rest.end * inner);
            let len = run / inner;
            if len >= mixed / 4 && live {
                return (folded(len), Liveness::All);
            } else if len >= mixed / 4 {
                return (folded(len.min(mixed)), Liveness::None);
            }
        }
        (folded(rest.len().min(mixed)), Liveness::Some)
    }

    fn job(
        &self,
        tables: &mut Tables<F>,
        unit: &Unit,
        tile: &Piece,
        sweep: Sweep,
        liveness: Liveness,
    ) -> Job<F> {
        let (walk, channels) = (self.schedule.walk, unit.channels.len());
        let (axes, layered) = (self.schedule.view.axes, self.schedule.layers_samples);
        let [layers, rows, width] = match walk {
            _ if layered => [channels / axes.channels, tile.outer.len(), axes.channels],
            Walk::Columns | Walk::Positions => {
                let joined = self.fold.min(tile.outer.len());
                [1, tile.outer.len() / joined, joined * channels * tile.inner.len()]
            }
            _ if sweep.joined > 1 => {
                [tile.outer.len(), unit.statistics.len(), tile.inner.len() * sweep.joined]
            }
            _ => [tile.outer.len(), channels, tile.inner.len()],
        };
        let grid = |operand: Operand| {
            let Operand { memory, outer_stride, channel_stride, sample_gap } = operand;
            let origin = unit.sample * sample_gap
                + tile.outer.start * outer_stride
                + unit.channels.start * channel_stride
                + tile.inner.start;
            let row_stride = if walk.statistics_by_column() {
                outer_stride * self.fold
            } else {
                channel_stride * sweep.joined
            };
            let layer_stride = if layered { rows * outer_stride } else { outer_stride };
            Grid { memory, origin, layer_stride, row_stride }
        };
        let optional =
            |operand: Operand| if operand.is_present() { grid(operand) } else { Grid::ABSENT };
        let kept = match self.keeping {
            Keeping::No => Grid::ABSENT,
            Keeping::InOutput => grid(self.operands.output),
            Keeping::InScratch => {
                let [memory] = tables.kept.memory().map(Memory::cast);
                let outer_stride = if layered { axes.channels } else { channels * axes.inner };
                let unit_start = self.schedule.view.outer(unit.sample).start * outer_stride
                    + unit.channels.start * axes.inner;
                let whole = grid(Operand {
                    memory,
                    outer_stride,
                    channel_stride: axes.inner,
                    sample_gap: 0,
                });
                Grid { origin: whole.origin - unit_start, ..whole }
            }
        };
        let live = match (liveness != Liveness::All, walk) {
            (false, _) => Grid::ABSENT,
            (true, Walk::Columns) => {
                self.find_live(&mut tables.live, unit, tile.outer.clone());
                Grid { memory: Memory::to_read(&tables.live), row_stride: width, ..Grid::ABSENT }
            }
            (true, _) => grid(Operand {
                memory: Memory::to_read(self.positions),
                outer_stride: self.schedule.view.axes.inner,
                ..Operand::ABSENT
            }),
        };
        let absent = [Memory::ABSENT; SUMS];
        let totals = if sweep.has_statistic_sums { tables.totals.memory() } else { absent };
        let mut sums = [totals, sweep.parameter_sums.unwrap_or(absent)];
        if walk.statistics_by_column() {
            sums.reverse();
        }
        let recent = tables.recent.memory();
        let operands = &self.operands;
        let mut signs = optional(operands.signs);
        if signs.is_present() {
            let first_row = self.schedule.view.outer(unit.sample).start;
            signs.origin += bits::sample_shift(unit.sample, first_row, operands.signs.outer_stride);
        }
        let next_input = if operands.dy.is_present() { operands.dy } else { operands.x };
        let mut x = if sweep.reads_x { grid(operands.x) } else { Grid::ABSENT };
        let mut extras = Extras::all(Grid::ABSENT);
        if let Some(given) = &operands.extras {
            extras = Extras::from_array(given.to_array().map(optional));
            if sweep.total == Total::Read && extras.total.is_present() {
                (x, extras.branch) = (extras.total, Grid::ABSENT);
            }
            if sweep.total != Total::Written {
                extras.total = Grid::ABSENT;
            }
        }
        Job {
            walk,
            layers,
            rows,
            width,
            x,
            dy: optional(operands.dy),
            residual: optional(operands.residual),
            output: grid(operands.output),
            dresidual: optional(operands.dresidual),
            kept,
            extras,
            live,
            signs,
            coefficients: self.coefficients(tables, unit, tile, sweep.centre),
            sums: Sums { third: sweep.third_sum, rows: sums[0], columns: sums[1], recent },
            activation: self.problem.activation,
            settings: settings(self.problem.activation).map(F::from_f64),
            frozen: self.frozen,
            stream: false,
            stream_ends: false,
            stream_is_aligned: false,
            interleave: false,
            near: prefetch_distance(self.bytes_touched) / self.dtype.size(),
            prefetches_outputs: false,
            prefetches_ends: self.stores != Stores::Cached,
            ahead: if !(sweep.cached && self.schedule.chains_units) {
                0
            } else if walk == Walk::Positions && channels == next_input.outer_stride {
                self.schedule.view.row_len()
            } else {
                channels * next_input.channel_stride
            },
        }
    }

    fn coefficients(
        &self,
        tables: &mut Tables<F>,
        unit: &Unit,
        tile: &Piece,
        centre: Table,
    ) -> Coefficients<F> {
        let (all, parameters) = (tables.coefficients.memory(), tables.sample.or(self.parameters));
        let table = |table: Table| all[table as usize];
        let own = |values: &[F]| Memory::to_read(&values[self.schedule.parameters_of(unit, tile)]);
        let parameter = |folded: Table, values: &[F]| {
            if self.schedule.walk.crosses() { own(values) } else { table(folded) }
        };
        let [shift, gate] =
            tables.sample.unfolded(self.problem).map(|values| values.map_or(Memory::ABSENT, own));
        let [weight, bias] = match parameters.stored {
            Some(stored) => {
                let (start, len) =
                    (tile.inner.start * self.dtype.size(), tile.inner.len() * self.dtype.size());
                stored.map(|values| memory(values).part(start, len).cast())
            }
            None => [
                parameter(Table::Weight, parameters.weight),
                parameter(Table::Bias, parameters.bias),
            ],
        };
        Coefficients {
            mean: table(centre),
            inverse_deviation: table(if self.schedule.walk == Walk::Columns {
                Table::EntryInverseDeviation
            } else {
                Table::InverseDeviation
            }),
            correction: table(Table::Correction),
            via_variance: table(Table::ViaVariance),
            via_mean: table(Table::ViaMean),
            weight,
            bias,
            are_stored: parameters.stored.is_some(),
            slope: parameter(Table::Slope, parameters.slope),
            shift,
            gate,
        }
    }

    /// Writes a bit for each of a unit's values in `rows` of a matrix.
    fn find_live(&self, live: &mut [u8], unit: &Unit, rows: Range<usize>) {
        let (x, width) = (self.operands.x, unit.channels.len());
        let Some(slot_dim) = self.problem.slot_dim else {
            return bits::widen_rows(
                self.positions,
                rows,
                width,
                self.schedule.view.axes.inner,
                live,
            );
        };
        with_element!(self.dtype, T => {
            // SAFETY: these values of `x` lie in the piece, so no other thread is replacing them.
            let rows = rows.map(|row| unsafe {
                let start = x.memory.at::<T>(row * x.outer_stride + unit.channels.start, width);
                slice::from_raw_parts(start.cast_const(), width)
            });
            bits::find_live_slots(rows, slot_dim, live);
        });
    }
}

fn settings(activation: Activation) -> [f64; 2] {
    match activation {
        Activation::LeakyRelu(value) | Activation::ClampedRelu(value) | Activation::Elu(value) => {
            [value, 0.0]
        }
        Activation::HardSigmoid { alpha, beta } => [alpha, beta],
        _ => [0.0; 2],
    }
}
