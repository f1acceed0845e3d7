//! The addresses and strides that a kernel gets for one tile.

use super::bits;
use super::operands::{Operand, memory};
use super::scratch::Tables;
use super::stores::{Stores, prefetch_distance};
use super::tables::Table;
use super::tiles::{Keeping, Sweep, Tiler, Total};
use crate::cpu::kernel::{Coefficients, Crossing, Grid, Job, Memory, Walk};
use crate::cpu::schedule::{Piece, Unit};
use crate::cpu::simd::Real;

/// The most vectors in a row that gain by going down their columns.
const NARROW_VECTORS: usize = 4;
/// The most values in such a layer. That loop does not prefetch.
const NARROW_ELEMENTS: usize = 16 * 1024;

/// Where a tile lies in the view.
struct Frame {
    /// Its first sample, outer index, channel and inner index.
    corner: [usize; 4],
    /// The outer indices and the channels from one row to the next, and from one layer to the next.
    row: [usize; 2],
    layer: [usize; 2],
}

impl Frame {
    #[inline(never)]
    fn lay(&self, grid: &mut Grid, operand: &Operand) {
        let Operand { memory, outer_stride, channel_stride, sample_gap } = *operand;
        let [sample, outer, channel, inner] = self.corner;
        *grid = Grid {
            memory,
            origin: sample * sample_gap + outer * outer_stride + channel * channel_stride + inner,
            layer_stride: self.layer[0] * outer_stride
                + self.layer[1] * channel_stride
                + sample_gap,
            row_stride: self.row[0] * outer_stride + self.row[1] * channel_stride,
        };
    }

    #[inline]
    fn lay_if_present(&self, grid: &mut Grid, operand: &Operand) {
        if operand.is_present() {
            self.lay(grid, operand);
        }
    }
}

impl<F: Real> Tiler<'_, F> {
    /// Fills in a new job. It is written in place, since copying it would cost as much as a small tile.
    #[inline]
    pub fn fill(
        &self,
        job: &mut Job<F>,
        tables: &mut Tables<F>,
        unit: &Unit,
        tile: &Piece,
        sweep: &Sweep,
        is_masked: bool,
    ) {
        let (walk, channels, operands) = (job.walk, unit.channels.len(), &self.operands);
        let (axes, layered) = (&self.schedule.view.axes, self.schedule.layers_samples);
        let (outer, inner) = (tile.outer.len(), tile.inner.len());
        // The samples of a group share its parameters, so they are the rows of its layer.
        let by_groups =
            self.schedule.view.has_parameters_for_each_row() && sweep.centre != Table::Pivot;
        let by_samples = walk == Walk::Rows
            && channels > axes.channels
            && self.schedule.parameters > axes.parameters;
        job.layer_entries = if walk == Walk::Rows { axes.inner } else { axes.channels * self.fold };
        job.row_entries = match () {
            _ if by_groups => [1, axes.channels],
            _ if by_samples => [axes.channels, 1],
            _ => [0, 1],
        };
        let joined = self.fold.min(outer);
        [job.layers, job.rows, job.width] = match walk {
            _ if by_groups => [axes.channels, channels / axes.channels, inner],
            _ if by_samples => [channels / axes.channels, axes.channels, inner],
            _ if layered => [channels / axes.channels, outer / joined, joined * axes.channels],
            Walk::Columns | Walk::Positions => [1, outer / joined, joined * channels * inner],
            _ if sweep.joined > 1 => [outer, unit.statistics.len(), inner * sweep.joined],
            _ => [outer, channels, inner],
        };
        job.is_narrow = walk.statistics_by_column() && self.is_narrow(outer, joined);
        let (row, layer) = match () {
            _ if by_groups => ([1, 0], [0, 1]),
            _ if layered => ([self.fold, 0], [axes.total_outer / axes.samples, 0]),
            _ if walk.statistics_by_column() => ([self.fold, 0], [1, 0]),
            _ => ([0, sweep.joined], [1, 0]),
        };
        let corner = [unit.sample, tile.outer.start, unit.channels.start, tile.inner.start];
        let frame = Frame { corner, row, layer };
        if sweep.reads_x {
            frame.lay(&mut job.x, &operands.x);
        }
        frame.lay_if_present(&mut job.dy, &operands.dy);
        frame.lay_if_present(&mut job.residual, &operands.residual);
        frame.lay_if_present(&mut job.output, &operands.output);
        frame.lay_if_present(&mut job.dresidual, &operands.dresidual);
        frame.lay_if_present(&mut job.signs, &operands.signs);
        if let Some(offsets) = self.schedule.view.offsets {
            job.signs.origin +=
                bits::sample_shift(unit.sample, offsets[unit.sample], operands.signs.outer_stride);
        }
        if let Some(crossing) = &operands.crossing {
            lay_crossing(job, &frame, crossing, sweep.total);
        }
        match self.keeping {
            Keeping::No => {}
            Keeping::InOutput => job.kept = job.output,
            Keeping::InScratch => self.lay_kept(&mut job.kept, &frame, tables, unit),
        }
        if is_masked && walk == Walk::Columns {
            (job.live.memory, job.live.row_stride) = (Memory::to_read(&tables.live), job.width);
        } else if is_masked {
            let memory = Memory::to_read(self.positions);
            frame.lay(
                &mut job.live,
                &Operand { memory, outer_stride: axes.inner, ..Operand::ABSENT },
            );
        }

        self.point_at_coefficients(&mut job.coefficients, tables, unit, tile, sweep.centre);
        let (mut own, mut across) = (&mut job.sums.rows, &mut job.sums.columns);
        if walk.statistics_by_column() {
            (own, across) = (across, own);
        }
        if sweep.has_statistic_sums {
            *own = tables.totals.memory();
        }
        if let Some(sums) = &sweep.parameter_sums {
            *across = *sums;
        }
        (job.sums.third, job.sums.recent) = (sweep.third_sum, tables.recent.memory());

        job.frozen = self.frozen;
        if self.stores != Stores::Cached {
            job.near = prefetch_distance(job, self.dtype.size());
        }
        if sweep.cached && self.schedule.chains_units {
            let next = if operands.dy.is_present() { &operands.dy } else { &operands.x };
            let is_sample = walk == Walk::Positions && channels >= next.outer_stride;
            job.ahead = if is_sample {
                self.schedule.view.row_len() * self.schedule.unit_samples
            } else {
                channels * next.channel_stride
            };
        }
    }

    /// [`Job::is_narrow`] for a tile of so many `rows`, of which `joined` make one.
    #[inline]
    fn is_narrow(&self, rows: usize, joined: usize) -> bool {
        let (axes, planned) = (&self.schedule.view.axes, self.schedule.planned_channels);
        let width = axes.inner * if self.schedule.layers_samples { axes.channels } else { planned };
        joined * width * size_of::<F>() <= NARROW_VECTORS * self.level.vector_bytes()
            && rows * width <= NARROW_ELEMENTS
    }

    /// The scratch holds one unit, without gaps.
    #[inline(never)]
    fn lay_kept(&self, kept: &mut Grid, frame: &Frame, tables: &mut Tables<F>, unit: &Unit) {
        let (view, [memory]) = (&self.schedule.view, tables.kept.memory().map(Memory::cast));
        let channel_stride = view.axes.inner;
        let outer_stride = if self.schedule.unit_samples > 1 {
            view.axes.channels * channel_stride
        } else {
            unit.channels.len() * channel_stride
        };
        frame.lay(kept, &Operand { memory, outer_stride, channel_stride, sample_gap: 0 });
        kept.origin -=
            view.outer(unit.sample).start * outer_stride + unit.channels.start * channel_stride;
    }

    #[inline]
    fn point_at_coefficients(
        &self,
        coefficients: &mut Coefficients<F>,
        tables: &mut Tables<F>,
        unit: &Unit,
        tile: &Piece,
        centre: Table,
    ) {
        let (walk, all) = (self.schedule.walk, &mut tables.coefficients);
        let mut table = |table: Table| Memory::to_write(all.get(table));
        let deviations = if walk == Walk::Columns {
            Table::EntryInverseDeviation
        } else {
            Table::InverseDeviation
        };
        let statistics =
            [centre, deviations, Table::Correction, Table::ViaVariance, Table::ViaMean];
        for (memory, which) in coefficients.statistics.iter_mut().zip(statistics) {
            *memory = table(which);
        }
        if !walk.crosses() {
            coefficients.affine = [Table::Weight, Table::Bias].map(&mut table);
            coefficients.slope = table(Table::Slope);
            return;
        }
        let (parameters, part) =
            (tables.sample.or(self.parameters), self.schedule.parameters_of(unit, tile));
        let own = |values: &[F]| Memory::to_read(&values[part.clone()]);
        let [shift, gate] = tables.sample.unfolded(self.problem);
        coefficients.shift = shift.map_or(Memory::ABSENT, own);
        coefficients.gate = gate.map_or(Memory::ABSENT, own);
        coefficients.slope = own(parameters.slope);
        coefficients.are_stored = parameters.stored.is_some();
        let size = self.dtype.size();
        coefficients.affine = match parameters.stored {
            Some(stored) => {
                stored.map(|all| memory(all).part(part.start * size, part.len() * size).cast())
            }
            None => [own(parameters.weight), own(parameters.bias)],
        };
    }
}

#[inline(never)]
fn lay_crossing<F>(job: &mut Job<F>, frame: &Frame, operands: &Crossing<Operand>, total: Total) {
    let crossing = &mut job.crossing;
    for (grid, operand) in crossing.each_mut().into_iter().zip(operands.each()) {
        frame.lay_if_present(grid, operand);
    }
    if total == Total::Read && crossing.total.is_present() {
        (job.x, crossing.branch) = (crossing.total, Grid::ABSENT);
    }
    if total != Total::Written {
        crossing.total = Grid::ABSENT;
    }
}
