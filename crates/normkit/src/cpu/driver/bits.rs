//! Bit maps: the values that count, and the signs kept for a backward pass.

use std::ops::Range;

use super::scratch::grow;
use crate::cpu::simd::Storage;
use crate::problem::{Element, Mask, Result, View};

/// Bytes after a bit map, so that it can be read and written a word at a time.
const PADDING: usize = 16;

/// The rows of a ragged matrix whose bits are made at once.
pub const TILE_ROWS: usize = 64;

/// A slot is dead if its first value is smaller than this in magnitude.
const SHOW_THRESHOLD: f64 = 1e-7;

pub fn tile_bytes(width: usize) -> usize {
    (TILE_ROWS * width).div_ceil(8) + PADDING
}

/// For each element, whether a ReLU had its second slope there.
#[derive(Clone, Debug, Default)]
pub(crate) struct Signs {
    pub(super) bits: Vec<u8>,
    pub(super) outer_stride: usize,
    pub(super) channel_stride: usize,
    /// The bits after a sample up to the next byte, where all samples are as long.
    pub(super) sample_gap: usize,
}

impl Signs {
    pub fn bytes(&self) -> usize {
        self.bits.capacity()
    }

    pub(super) fn reshape(
        &mut self,
        View { axes, offsets }: &View,
        outer_stride: usize,
        channel_stride: usize,
    ) -> Result<()> {
        let shifts = if outer_stride.is_multiple_of(8) { 0 } else { axes.samples };
        grow(&mut self.bits, (axes.total_outer * outer_stride).div_ceil(8) + shifts + PADDING)?;
        (self.outer_stride, self.channel_stride) = (outer_stride, channel_stride);
        let sample_bits = axes.total_outer / axes.samples * outer_stride;
        self.sample_gap = if offsets.is_some() { 0 } else { sample_bits.wrapping_neg() % 8 };
        Ok(())
    }
}

/// How far a packed sample's signs are moved so that they start on a byte that no earlier one has.
pub fn sample_shift(sample: usize, first_row: usize, outer_stride: usize) -> usize {
    if outer_stride.is_multiple_of(8) {
        return 0;
    }
    8 * sample + (first_row * outer_stride).wrapping_neg() % 8
}

/// Appends bits to a padded buffer, lowest first.
struct BitWriter<'a> {
    bytes: &'a mut [u8],
    at: usize,
    /// The bits of the unfinished byte.
    pending: u64,
    used: usize,
}

impl<'a> BitWriter<'a> {
    /// The most bits in one push: a word, less an unfinished byte.
    const WORD: usize = 56;

    fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, at: 0, pending: 0, used: 0 }
    }

    #[inline]
    fn push(&mut self, bits: u64, count: usize) {
        self.pending |= bits << self.used;
        self.bytes[self.at..self.at + 8].copy_from_slice(&self.pending.to_le_bytes());
        let whole = (self.used + count) / 8;
        self.used = (self.used + count) % 8;
        self.at += whole;
        self.pending >>= 8 * whole;
    }

    #[inline]
    fn repeat(&mut self, bit: bool, mut count: usize) {
        let bits = u64::from(bit).wrapping_neg();
        while count > Self::WORD {
            self.push(bits >> (64 - Self::WORD), Self::WORD);
            count -= Self::WORD;
        }
        self.push(bits & ((1 << count) - 1), count);
    }
}

/// Writes a bit for each of the mask's `count` positions.
pub fn pack_mask(mask: &Mask, count: usize, bytes: &mut Vec<u8>) -> Result<()> {
    grow(bytes, count.div_ceil(8) + PADDING)?;
    let mut writer = BitWriter::new(bytes);
    mask.for_each_run(&mut |run, repeats| {
        let (octets, rest) = if repeats == 1 { run.as_chunks::<8>() } else { (&[][..], run) };
        for octet in octets {
            // The product gathers the lowest bit of each byte into the top byte.
            let spread = u64::from_le_bytes(octet.map(u8::from));
            writer.push(spread.wrapping_mul(0x0102_0408_1020_4080) >> 56, 8);
        }
        rest.iter().for_each(|&bit| writer.repeat(bit, repeats));
    });
    Ok(())
}

/// Writes each row's `inner` bits of `positions` once for each of its `channels`.
pub fn widen_rows(
    positions: &[u8],
    rows: Range<usize>,
    channels: usize,
    inner: usize,
    bytes: &mut [u8],
) {
    let read = |start: usize, count: usize| {
        let word = positions[start / 8..].first_chunk().expect("bit maps are padded");
        u64::from_le_bytes(*word) >> (start % 8) & ((1 << count) - 1)
    };
    let mut writer = BitWriter::new(bytes);
    for row in rows {
        if inner == 1 {
            writer.repeat(read(row, 1) == 1, channels);
            continue;
        }
        for _ in 0..channels {
            for start in (0..inner).step_by(BitWriter::WORD) {
                let count = BitWriter::WORD.min(inner - start);
                writer.push(read(row * inner + start, count), count);
            }
        }
    }
}

/// The first bit in `range` of `positions`, and how many of the range's first bits equal it.
pub fn leading_run(positions: &[u8], range: Range<usize>) -> (bool, usize) {
    let bit = |index: usize| positions[index / 8] >> (index % 8) & 1 == 1;
    let first = bit(range.start);
    let (byte, mut end) = (if first { u8::MAX } else { 0 }, range.start);
    while end < range.end && bit(end) == first {
        end += if end.is_multiple_of(8) && positions[end / 8] == byte { 8 } else { 1 };
    }
    (first, end.min(range.end) - range.start)
}

/// Writes a bit for each value in `rows`, saying whether its slot is live.
pub fn find_live_slots<'a, T: Storage>(
    rows: impl Iterator<Item = &'a [T]>,
    slot_dim: usize,
    bytes: &mut [u8],
) {
    let is_live = |show: T| {
        let dead = show.to_real().to_f64().abs() < SHOW_THRESHOLD;
        !dead
    };
    let mut writer = BitWriter::new(bytes);
    for row in rows {
        if slot_dim > BitWriter::WORD {
            row.iter().step_by(slot_dim).for_each(|&show| writer.repeat(is_live(show), slot_dim));
            continue;
        }
        for slots in row.chunks(BitWriter::WORD / slot_dim * slot_dim) {
            let (mut firsts, mut start) = (0, 0);
            while start < slots.len() {
                firsts |= u64::from(is_live(slots[start])) << start;
                start += slot_dim;
            }
            // The difference turns the first bit of each live slot into all of its bits.
            writer.push((firsts << slot_dim) - firsts, slots.len());
        }
    }
}
