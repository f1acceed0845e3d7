//! From a piece of a unit to the jobs that cover it.

use std::ops::Range;
use std::{mem, ptr, slice};

use super::bits::{self, Signs, TILE_ROWS};
use super::pattern::Pattern;
use super::scratch::{Parameters, Tables};
use super::tables::Table;
use crate::cpu::kernel::{self, Coefficients, Grid, Job, Kernel, SUMS, Sums, Walk};
use crate::cpu::schedule::{Piece, Schedule, Unit, tune};
use crate::cpu::simd::{Real, STREAM_ALIGNMENT, SimdLevel};
use crate::problem::{Activation, DType, Input, Problem, View, with_element};

/// Outputs from this size on bypass the cache, which they would mostly have left before their use.
pub const STREAM_BYTES: usize = 8 << 20;

/// How far ahead of a sweep memory is asked for.
const AHEAD_BYTES: usize = 4096;

/// A tensor or bit map: `(outer, channel, inner)` is at `outer * outer_stride + channel *
/// channel_stride + inner`.
#[derive(Clone, Copy)]
pub struct Operand {
    base: *mut u8,
    outer_stride: usize,
    channel_stride: usize,
}

impl Operand {
    pub const ABSENT: Self = Self { base: ptr::null_mut(), outer_stride: 0, channel_stride: 0 };

    /// From a tensor that has been checked against `view`.
    pub fn tensor(tensor: Option<Input>, view: &View) -> Self {
        let Some(tensor) = tensor else { return Self::ABSENT };
        let pitch = tensor.pitch(view);
        let channel_stride = if view.axes.inner_parameters { pitch } else { view.axes.inner };
        Self { base: tensor.start().cast_mut(), outer_stride: pitch, channel_stride }
    }

    pub fn signs(signs: &Signs) -> Self {
        let Signs { outer_stride, channel_stride, .. } = *signs;
        Self { base: signs.bits.as_ptr().cast_mut(), outer_stride, channel_stride }
    }

    pub fn signs_to_write(signs: &mut Signs) -> Self {
        Self { base: signs.bits.as_mut_ptr(), ..Self::signs(signs) }
    }

    fn is_present(&self) -> bool {
        !self.base.is_null()
    }

    /// Whether its rows follow each other without gaps, or it is absent.
    pub fn is_dense(&self, view: &View) -> bool {
        !self.is_present() || self.outer_stride == view.row_len()
    }
}

#[derive(Clone, Copy)]
pub struct Operands {
    pub x: Operand,
    pub dy: Operand,
    pub residual: Operand,
    pub output: Operand,
    pub dresidual: Operand,
    pub signs: Operand,
}

impl Operands {
    pub fn are_dense(&self, view: &View) -> bool {
        let Self { x, dy, residual, output, dresidual, signs } = self;
        [x, dy, residual, output, dresidual, signs].iter().all(|operand| operand.is_dense(view))
    }
}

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
}

// SAFETY: threads only read through its pointers, but for outputs, where each has its own pieces.
unsafe impl<F: Sync> Sync for Tiler<'_, F> {}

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
    pub third_sum: bool,
    /// The parameter sums of the rows walk, for the piece's columns.
    pub column_sums: Option<[*mut f64; SUMS]>,
    pub fetches_next: NextUnit,
}

/// Which tensor of the next unit a sweep prefetches. Spreading that over the sweeps of a unit that
/// is in cache keeps the memory busy all the time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NextUnit {
    Nothing,
    X,
    Dy,
}

impl Sweep {
    pub const PLAIN: Self = Self {
        centre: Table::Mean,
        reads_x: true,
        third_sum: false,
        column_sums: None,
        fetches_next: NextUnit::Nothing,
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
            job.stream = !K::REDUCES && self.can_stream(&job);
            // Where all values count, counting them needs no kernel.
            let counted =
                !K::ACTIVATES && liveness == Liveness::All && mem::take(&mut job.sums.third);
            // SAFETY: the operands were checked against the view, the tile lies inside it, the
            // tables were reserved for this schedule, and no other thread has this piece.
            unsafe { kernel::run::<K, F>(self.level, self.dtype, &job) };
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
            let (live, len) = bits::leading_run(self.positions, rest.clone());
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
        let [layers, rows, width] = match walk {
            Walk::Columns => {
                let joined = self.fold.min(tile.outer.len());
                [1, tile.outer.len() / joined, joined * channels * tile.inner.len()]
            }
            _ => [tile.outer.len(), channels, tile.inner.len()],
        };
        let grid = |operand: Operand| {
            let Operand { base, outer_stride, channel_stride } = operand;
            let origin = tile.outer.start * outer_stride
                + unit.channels.start * channel_stride
                + tile.inner.start;
            let row_stride =
                if walk == Walk::Columns { outer_stride * self.fold } else { channel_stride };
            Grid { base, origin, layer_stride: outer_stride, row_stride, ahead: 0 }
        };
        let input = |operand: Operand, next_unit: bool| {
            let (grid, next) = (grid(operand), channels * operand.channel_stride);
            let next_unit = next_unit && self.schedule.chains_units && tune("NEXT", 1) == 1;
            Grid {
                ahead: if next_unit { next } else { self.near(&grid, [layers, rows, width]) },
                ..grid
            }
        };
        let live = match (liveness != Liveness::All, walk) {
            (false, _) => Grid::ABSENT,
            (true, Walk::Columns) => {
                self.find_live(&mut tables.live, unit, tile.outer.clone());
                Grid { base: tables.live.as_mut_ptr(), row_stride: width, ..Grid::ABSENT }
            }
            (true, _) => grid(Operand {
                base: self.positions.as_ptr().cast_mut(),
                outer_stride: self.schedule.view.axes.inner,
                channel_stride: 0,
            }),
        };
        let totals = tables.totals.pointers();
        let columns = match walk {
            Walk::Columns => totals,
            _ => sweep.column_sums.unwrap_or([ptr::null_mut(); SUMS]),
        };
        let recent = tables.recent.pointers();
        let operands = &self.operands;
        Job {
            walk,
            layers,
            rows,
            width,
            x: if sweep.reads_x {
                input(operands.x, sweep.fetches_next == NextUnit::X)
            } else {
                Grid::ABSENT
            },
            dy: input(operands.dy, sweep.fetches_next == NextUnit::Dy),
            residual: input(operands.residual, false),
            output: grid(operands.output),
            dresidual: grid(operands.dresidual),
            live,
            signs: grid(operands.signs),
            coefficients: self.coefficients(tables, tile, sweep.centre),
            sums: Sums { third: sweep.third_sum, rows: totals, columns, recent },
            activation: self.problem.activation,
            settings: settings(self.problem.activation).map(F::from_f64),
            frozen: self.frozen,
            stream: false,
        }
    }

    fn coefficients(&self, tables: &mut Tables<F>, tile: &Piece, centre: Table) -> Coefficients<F> {
        let tables = tables.coefficients.pointers();
        let table = |table: Table| tables[table as usize].cast_const();
        let parameter = |folded: Table, values: &[F]| match self.schedule.walk {
            Walk::Rows => values[tile.inner.clone()].as_ptr(),
            _ => table(folded),
        };
        Coefficients {
            mean: table(centre),
            scale: table(if self.schedule.walk == Walk::Columns {
                Table::Scale
            } else {
                Table::ChannelScale
            }),
            shift: table(Table::Shift),
            tilt: table(Table::Tilt),
            lift: table(Table::Lift),
            weight: parameter(Table::Weight, self.parameters.weight),
            bias: parameter(Table::Bias, self.parameters.bias),
            slope: parameter(Table::Slope, self.parameters.slope),
        }
    }

    /// How far ahead in `grid` to prefetch the data that this sweep is about to read.
    fn near(&self, grid: &Grid, [layers, rows, width]: [usize; 3]) -> usize {
        let near = tune("AHEAD", AHEAD_BYTES) / self.dtype.size();
        match self.schedule.walk {
            Walk::Columns => near.div_ceil(width).next_multiple_of(4) * grid.row_stride,
            _ if layers > 1 && rows * width < 4 * near => grid.layer_stride,
            _ => near,
        }
    }

    fn can_stream(&self, job: &Job<F>) -> bool {
        let (size, Operands { x, output, .. }) = (self.dtype.size(), self.operands);
        let large = self.schedule.view.elements() * size >= tune("STREAM", STREAM_BYTES);
        if !large || !output.is_present() || output.base == x.base {
            return false;
        }
        let phase = |grid: &Grid| {
            [
                grid.base.addr() + grid.origin * size,
                grid.layer_stride * size,
                grid.row_stride * size,
            ]
            .map(|bytes| bytes % STREAM_ALIGNMENT)
        };
        let [start, layer, row] = phase(&job.output);
        let aligned = start == 0 && row == 0 && (layer == 0 || job.layers == 1);
        let writes_signs = job.signs.is_present() && !job.dy.is_present();
        // A row's unaligned ends cost too much if it is short.
        let realigns = !writes_signs && job.width * size >= 512;
        let alike = !job.dresidual.is_present() || phase(&job.dresidual) == phase(&job.output);
        let dense = job.width == job.output.row_stride || job.width * size >= 512;
        (aligned || realigns) && alike && dense
    }

    /// Writes a bit for each of a unit's values in `rows` of a matrix.
    fn find_live(&self, live: &mut [u8], unit: &Unit, rows: Range<usize>) {
        let (x, width) = (self.operands.x, unit.channels.len());
        let Some(slot_dim) = self.problem.slot_dim else {
            return bits::widen_rows(self.positions, rows, width, live);
        };
        with_element!(self.dtype, T => {
            // SAFETY: these values of `x` lie in the piece, so no other thread is replacing them.
            let rows = rows.map(|row| unsafe {
                let start = x.base.cast::<T>().add(row * x.outer_stride + unit.channels.start);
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
