//! A matrix of any element type, placed in a buffer among guard values.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use half::slice::HalfBitsSliceExt;
use normkit::{DType, Element, Error, Input, Output, Result, bf16, f16};

/// Where a tensor lies in its buffer. The default is dense, on a 64-byte boundary.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// Elements from a 64-byte boundary to the first value.
    pub start: usize,
    /// Elements between one row's end and the next one's start, if a row stride is given.
    pub gap: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Rows of values in an aligned buffer, with guard bytes before, between and after them.
/// Tensors are equal when all their bytes are.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    lines: Vec<CacheLine>,
    guard: u8,
    dtype: DType,
    rows: usize,
    width: usize,
    start: usize,
    pub(crate) stride: Option<usize>,
}

/// Evaluates the body with `$values` as the whole buffer in its own type.
macro_rules! with_values {
    ($dtype:expr, $lines:expr, $cast:ident, $half:ident, $values:ident => $body:expr) => {
        match $dtype {
            DType::F32 => with_values!($values = $cast::<_, f32>($lines), $body),
            DType::F64 => with_values!($values = $cast::<_, f64>($lines), $body),
            DType::F16 => with_values!($values = $cast::<_, u16>($lines).$half::<f16>(), $body),
            DType::BF16 => with_values!($values = $cast::<_, u16>($lines).$half::<bf16>(), $body),
        }
    };
    ($values:ident = $slice:expr, $body:expr) => {{
        let $values = $slice;
        $body
    }};
}

impl Tensor {
    /// A byte that makes NaN in every type, so that reading a guard spoils the result.
    pub const INPUT_GUARD: u8 = 0xff;
    /// A byte that makes a huge number in every type, so that a value left unwritten shows.
    pub const OUTPUT_GUARD: u8 = 0x7a;

    /// A tensor whose every byte is `guard`.
    pub fn new(dtype: DType, [rows, width]: [usize; 2], at: Placement, guard: u8) -> Result<Self> {
        let stride = at.gap.map(|gap| width + gap);
        let start = size_of::<CacheLine>() / dtype.size() + at.start;
        let bytes = (start + rows * stride.unwrap_or(width)) * dtype.size();
        let (mut lines, count) = (Vec::new(), bytes.div_ceil(size_of::<CacheLine>()) + 1);
        lines.try_reserve_exact(count).map_err(|_| Error::OutOfMemory { bytes })?;
        lines.resize(count, CacheLine([guard; 64]));
        Ok(Self { lines, guard, dtype, rows, width, start, stride })
    }

    /// One dense row of these values, rounded to `dtype`.
    pub fn from_values(dtype: DType, values: &[f64]) -> Result<Self> {
        let mut row =
            Self::new(dtype, [1, values.len()], Placement::default(), Self::OUTPUT_GUARD)?;
        values.iter().enumerate().for_each(|(column, &value)| row.set(0, column, value));
        Ok(row)
    }

    /// The value of `dtype` nearest to `value`.
    pub fn round(dtype: DType, value: f64) -> f64 {
        let lines = &mut [CacheLine::zeroed()];
        with_values!(dtype, lines, cast_slice_mut, reinterpret_cast_mut, all => {
            all[0] = Element::from_f64(value);
            Element::to_f64(all[0])
        })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of rows, and of values in each.
    pub fn size(&self) -> [usize; 2] {
        [self.rows, self.width]
    }

    /// The index in the whole buffer of one value.
    #[inline]
    pub fn index(&self, row: usize, column: usize) -> usize {
        self.start + row * self.stride.unwrap_or(self.width) + column
    }

    /// The whole buffer, guards included.
    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.lines)
    }

    /// The whole buffer, for a back end that computes elsewhere and copies it back.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(&mut self.lines)
    }

    /// One value, exactly.
    #[inline]
    pub fn get(&self, row: usize, column: usize) -> f64 {
        let index = self.index(row, column);
        with_values!(self.dtype, &self.lines, cast_slice, reinterpret_cast, all => {
            Element::to_f64(all[index])
        })
    }

    /// Rounds and stores one value.
    #[inline]
    pub fn set(&mut self, row: usize, column: usize, value: f64) {
        let index = self.index(row, column);
        with_values!(self.dtype, &mut self.lines, cast_slice_mut, reinterpret_cast_mut, all => {
            all[index] = Element::from_f64(value);
        })
    }

    /// The values, row by row.
    pub fn values(&self) -> impl Iterator<Item = f64> {
        (0..self.rows).flat_map(move |row| (0..self.width).map(move |column| self.get(row, column)))
    }

    /// The same values at another placement, among an output's guards.
    pub fn copy_to(&self, at: Placement) -> Result<Self> {
        let mut copy = Self::new(self.dtype, self.size(), at, Self::OUTPUT_GUARD)?;
        let size = self.dtype.size();
        for row in 0..self.rows {
            let values = &self.bytes()[self.index(row, 0) * size..][..self.width * size];
            let start = copy.index(row, 0) * size;
            copy.bytes_mut()[start..][..values.len()].copy_from_slice(values);
        }
        Ok(copy)
    }

    /// From the first value to the last.
    pub(crate) fn span(&self) -> std::ops::Range<usize> {
        self.start..self.rows.checked_sub(1).map_or(self.start, |row| self.index(row, self.width))
    }

    /// The tensor as a call reads it.
    pub fn input(&self) -> Input<'_> {
        let input = with_values!(self.dtype, &self.lines, cast_slice, reinterpret_cast, all => {
            Input::from(&all[self.span()])
        });
        self.stride.into_iter().fold(input, Input::row_stride)
    }

    /// The tensor as a call writes it.
    pub fn output(&mut self) -> Output<'_> {
        let (span, lines) = (self.span(), &mut self.lines);
        let output = with_values!(self.dtype, lines, cast_slice_mut, reinterpret_cast_mut, all => {
            Output::from(&mut all[span])
        });
        self.stride.into_iter().fold(output, Output::row_stride)
    }

    /// Whether every byte outside the rows is still the guard.
    pub fn guards_are_intact(&self) -> bool {
        let (bytes, size) = (self.bytes(), self.dtype.size());
        let starts = (0..self.rows).map(|row| self.index(row, 0) * size).chain([bytes.len()]);
        let ends = (0..self.rows).map(|row| self.index(row, self.width) * size);
        let mut gaps = [0].into_iter().chain(ends).zip(starts);
        gaps.all(|(from, to)| bytes[from..to].iter().all(|&byte| byte == self.guard))
    }
}
