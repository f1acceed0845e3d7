//! From a piece of a unit to the jobs that cover it.

use std::ops::Range;
use std::{mem, slice};

use super::bits::{self, TILE_ROWS};
use super::operands::Operands;
use super::parameters::Parameters;
use super::pattern::Pattern;
use super::scratch::Tables;
use super::stores::{Stores, is_fresh, plan_large_output};
use super::tables::Table;
use super::transposing::Transposer;
use crate::cpu::kernel::{self, Grid, Job, Kernel, Memory, SUMS, SoundJob, Walk};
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
        sweep: &Sweep,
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
    pub fn run<K: Kernel>(
        &self,
        tables: &mut Tables<F>,
        unit: &Unit,
        piece: &Piece,
        sweep: &Sweep,
    ) {
        self.run_any(kernel::run::<K, F>, [K::REDUCES, K::ACTIVATES], tables, unit, piece, sweep);
    }

    /// One copy serves every kernel, since a small call spends most of its time fetching code.
    #[inline(never)]
    fn run_any(
        &self,
        kernel: fn(SimdLevel, DType, SoundJob<F>),
        [reduces, activates]: [bool; 2],
        tables: &mut Tables<F>,
        unit: &Unit,
        piece: &Piece,
        sweep: &Sweep,
    ) {
        let mut rest = piece.outer.clone();
        while !rest.is_empty() && !piece.inner.is_empty() {
            let (len, liveness) = self.next_tile(&rest);
            let tile = Piece { outer: rest.start..rest.start + len, inner: piece.inner.clone() };
            rest.start += len;
            if reduces && liveness == Liveness::None {
                continue;
            }
            if liveness != Liveness::All && self.schedule.walk == Walk::Columns {
                self.find_live(&mut tables.live, unit, tile.outer.clone());
            }
            let mut job = Job::new(self.schedule.walk, self.problem.activation);
            self.fill(&mut job, tables, unit, &tile, sweep, liveness != Liveness::All);
            if !reduces && job.kept.is_present() {
                job.activation = Activation::Identity;
                job.residual = Grid::ABSENT;
            }
            if !reduces && self.stores == Stores::Streamed {
                plan_large_output(&mut job, self.level, self.dtype.size(), sweep.cached);
            }
            job.prefetches_outputs = job.near != 0 && !job.stream && is_fresh(&job);
            // Where all values count, counting them needs no kernel.
            let counted = !activates && liveness == Liveness::All && mem::take(&mut job.sums.third);
            // SAFETY: the operands were checked against the view, the tile lies inside it, the
            // tables were reserved for this schedule, and no other thread has this piece.
            let run = |job: &Job<F>| kernel(self.level, self.dtype, unsafe { SoundJob::new(job) });
            if let positions @ 2.. = self.schedule.interleaved {
                let transposer =
                    Transposer { level: self.level, size: self.dtype.size(), positions };
                // SAFETY: as above, and the schedule keeps a sample's rows together.
                unsafe { tables.copies.run(transposer, &mut job, (unit, &tile), reduces, &run) };
            } else {
                run(&job);
            }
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

    /// Writes a bit for each of a unit's values in `rows` of a matrix.
    #[inline(never)]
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
