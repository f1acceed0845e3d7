//! Layer and RMS norm over the channels of so few positions that a row would fill few lanes.
//!
//! Such a problem is [recast](super::recast) as its transpose, which has a row for each position. A tile is
//! copied into that order before its kernel runs, and its outputs are copied back.

use std::mem::MaybeUninit;
use std::slice;

use super::scratch::Arrays;
use crate::cpu::kernel::{Grid, Job, Memory};
use crate::cpu::schedule::{Piece, Unit};
use crate::cpu::simd::{CACHE_LINE, SimdLevel, vectorized};
use crate::problem::Result;

/// The tensors that a kernel may read.
const INPUTS: usize = 8;

/// Some channels of some samples of a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Block {
    address: usize,
    pitch: usize,
    samples: usize,
    channels: usize,
}

/// A worker's transposed copies of one tile.
#[derive(Default)]
pub struct Copies {
    memory: Arrays<u8, 1>,
    /// The bytes from each copy to the next.
    spacing: usize,
    /// What the first copies hold, so that a second sweep need not read it again.
    held: [Option<Block>; INPUTS],
}

/// What is the same for each tile of a call.
#[derive(Clone, Copy)]
pub struct Transposer {
    pub level: SimdLevel,
    pub size: usize,
    pub positions: usize,
}

impl Copies {
    pub fn reserve(&mut self, tensors: usize, tile_bytes: usize) -> Result<()> {
        // An odd number of lines keeps the copies out of each other's cache sets.
        self.spacing = (tile_bytes.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        self.held = [None; INPUTS];
        self.memory.reserve(tensors * self.spacing)
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// Gives `kernel` the job on copies of its tensors.
    ///
    /// # Safety
    ///
    /// The job's tensors were checked against their stored view, and the copies were reserved for
    /// them. The tile is whole samples, and no other thread has it.
    #[inline(never)]
    pub unsafe fn run<F: Copy>(
        &mut self,
        transposer: Transposer,
        job: &mut Job<F>,
        (unit, tile): (&Unit, &Piece),
        reduces: bool,
        kernel: &dyn Fn(&Job<F>),
    ) {
        let Transposer { size, positions, .. } = transposer;
        let (samples, channels) = (job.layers * job.rows / positions, job.width);
        let copy = Grid { layer_stride: job.rows * channels, row_stride: channels, ..Grid::ABSENT };
        assert_eq!([job.rows % positions, unit.statistics.start % positions], [0, 0]);
        let (all, mut used) = (Memory::to_write(self.memory.get(0usize)), 0);
        let mut redirect = |grid: &mut Grid| {
            let pitch = grid.layer_stride;
            let first = unit.statistics.start / positions * pitch + tile.inner.start * positions;
            let span = (samples - 1) * pitch + channels * positions;
            let start = grid.memory.at::<u8>(first * size, span * size);
            let memory = all.part(used * self.spacing, self.spacing);
            (*grid, used) = (Grid { memory, ..copy }, used + 1);
            let block = Block { address: start.addr(), pitch, samples, channels };
            (block, [start, memory.at::<u8>(0, samples * positions * channels * size)])
        };

        let Job { x, dy, residual, output, dresidual, crossing: more, .. } = &mut *job;
        let inputs: [_; INPUTS] = [
            x,
            dy,
            residual,
            &mut more.scale,
            &mut more.shift,
            &mut more.gate,
            &mut more.branch,
            &mut more.dtotal,
        ];
        for (grid, held) in inputs.into_iter().filter(|at| at.is_present()).zip(&mut self.held) {
            let (block, ends) = redirect(grid);
            if held.replace(block) != Some(block) {
                // SAFETY: the caller's promise.
                unsafe { transposer.copy::<false>(block, ends) };
            }
        }
        let outputs = [
            &mut more.total,
            output,
            dresidual,
            &mut more.dscale,
            &mut more.dshift,
            &mut more.dgate,
            &mut more.dbranch,
        ];
        // A kernel that sums writes only the total.
        let mut may_write = (0..).map(|index| index == 0 || !reduces);
        let outputs = outputs.map(|grid| {
            (may_write.next() == Some(true) && grid.is_present()).then(|| redirect(grid))
        });

        kernel(job);
        for (block, ends) in outputs.into_iter().flatten() {
            // SAFETY: the caller's promise, and the kernel has filled the copy.
            unsafe { transposer.copy::<true>(block, ends) };
            // It may have taken the place of an input, in the tensor or among the copies.
            self.held = [None; INPUTS];
        }
    }
}

impl Transposer {
    /// Copies a block from its tensor, or `BACK` to it.
    ///
    /// # Safety
    ///
    /// `ends` are the block's start and room for its copy, and no other thread writes to either.
    #[inline(never)]
    unsafe fn copy<const BACK: bool>(self, block: Block, ends: [*mut u8; 2]) {
        // The optimiser turns the loops into shuffles only if it knows the positions.
        macro_rules! choose {
            ($($positions:literal),*) => {
                match (self.positions, self.size) {
                    $(
                        ($positions, 2) => copy::<u16, $positions, BACK>,
                        ($positions, 4) => copy::<u32, $positions, BACK>,
                        ($positions, 8) => copy::<u64, $positions, BACK>,
                    )*
                    _ => unreachable!("only a few positions are transposed"),
                }
            };
        }
        // SAFETY: the caller's promise, and the type has the size and alignment of the elements.
        unsafe { choose!(2, 3, 4, 5, 6, 7, 8)(self.level, block, ends) }
    }
}

/// # Safety
///
/// As for [`Transposer::copy`], with elements like `T`.
unsafe fn copy<T: Copy, const POSITIONS: usize, const BACK: bool>(
    level: SimdLevel,
    Block { pitch, samples, channels, .. }: Block,
    ends: [*mut u8; 2],
) {
    let ([stored, copy], len) = (ends.map(<*mut u8>::cast::<MaybeUninit<T>>), channels * POSITIONS);
    vectorized!(level, {
        for sample in 0..samples {
            // SAFETY: the caller's promise. Each sample has `len` values at either end.
            unsafe {
                let (stored, copy) = (stored.add(sample * pitch), copy.add(sample * len));
                let (from, to) = if BACK { (copy, stored) } else { (stored, copy) };
                let (from, to) =
                    (slice::from_raw_parts(from, len), slice::from_raw_parts_mut(to, len));
                if BACK {
                    interleave::<_, POSITIONS>(from, to)
                } else {
                    separate::<_, POSITIONS>(from, to)
                }
            }
        }
    });
}

#[inline(always)]
fn separate<T: Copy, const POSITIONS: usize>(from: &[T], to: &mut [T]) {
    let (channels, _) = from.as_chunks::<POSITIONS>();
    for position in 0..POSITIONS {
        let row = &mut to[position * channels.len()..][..channels.len()];
        // With iterators it is not vectorised.
        for index in 0..channels.len() {
            row[index] = channels[index][position];
        }
    }
}

#[inline(always)]
fn interleave<T: Copy, const POSITIONS: usize>(from: &[T], to: &mut [T]) {
    let (channels, _) = to.as_chunks_mut::<POSITIONS>();
    let len = channels.len();
    let rows: [_; POSITIONS] = std::array::from_fn(|position| &from[position * len..][..len]);
    for (index, channel) in (0..len).zip(channels) {
        for (value, row) in channel.iter_mut().zip(rows) {
            *value = row[index];
        }
    }
}
