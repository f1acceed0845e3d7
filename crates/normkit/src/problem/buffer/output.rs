//! Borrowed memory that a call writes.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use super::Input;
use crate::problem::element::{BLOCK, Sealed};
use crate::problem::{DType, Element, Stored, View, with_element};

/// Values that a call writes: a tensor, parameter gradients or running statistics.
///
/// Mutable slices, arrays and vectors of any [`Element`] convert into it.
///
/// ```
/// use normkit::{Engine, Forward, Norm, Output};
///
/// // Write column 1 of a matrix with two, so that concatenation costs no copy.
/// let mut joined = [7.0f32; 4];
/// let y = Output::from(&mut joined[1..]).row_stride(2);
/// Norm::sparse(2, 1)?.eps(0.0).forward(&mut Engine::new(), Forward::new(&[2.0f32, 4.0], y))?;
/// assert_eq!(joined, [7.0, -1.0, 7.0, 1.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Debug)]
pub struct Output<'a> {
    pub(crate) memory: Input<'a>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Output<'a> {
    /// Borrows foreign memory, which may be uninitialised if the call only writes it.
    ///
    /// # Safety
    ///
    /// Unless `len` is 0, `start` must be aligned for `dtype` and lie at the start of `len` writable
    /// elements of one allocation. Nothing else may touch those that belong to a row during `'a`.
    /// Running statistics, and tensors or weights changed in place, must be initialised.
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize, dtype: DType) -> Self {
        // SAFETY: the caller's promise covers it; only initialised outputs are ever read.
        Self::over(unsafe { Input::from_raw_parts(start, len, dtype) })
    }

    /// The same memory, to be written.
    ///
    /// # Safety
    ///
    /// As for [`from_raw_parts`](Self::from_raw_parts), on its device.
    #[inline]
    pub unsafe fn from_input(memory: Input<'a>) -> Self {
        Self::over(memory)
    }

    /// For memory that was given as an `Output`.
    #[inline]
    pub(crate) fn over(memory: Input<'a>) -> Self {
        Self { memory, borrow: PhantomData }
    }

    pub(crate) fn of_counter(count: &'a mut u64) -> Self {
        // SAFETY: it is one integer of that size, borrowed exclusively for `'a`.
        Self::over(unsafe { Input::on(None, (&raw mut *count).cast(), 1, Stored::Int64) })
    }

    /// The values of a checked, initialised vector.
    ///
    /// # Safety
    ///
    /// As for [`Input::values`], and the other way round.
    unsafe fn values<T>(&mut self, stored: Stored) -> &mut [T] {
        // SAFETY: the caller's promise, and the memory is borrowed exclusively.
        unsafe {
            let len = self.memory.values::<T>(stored).expect("a checked vector").len();
            slice::from_raw_parts_mut(self.memory.start.cast_mut().cast(), len)
        }
    }

    pub(crate) fn as_counts(&mut self) -> &mut [i64] {
        // SAFETY: it is their type.
        unsafe { self.values(Stored::Int64) }
    }

    pub(crate) fn as_sums(&mut self) -> &mut [f64] {
        // SAFETY: it is their type.
        unsafe { self.values(Stored::Float(DType::F64)) }
    }

    /// As [`Input::row_stride`]. The gaps between rows are left as they are.
    #[must_use]
    pub fn row_stride(self, stride: usize) -> Self {
        Self { memory: self.memory.row_stride(stride), ..self }
    }

    #[cfg(feature = "ndarray")]
    pub(crate) fn columns(self, stride: usize, len: usize) -> Self {
        Self { memory: self.memory.columns(stride, len), ..self }
    }

    /// The same memory, to be read.
    pub fn as_input(&self) -> Input<'_> {
        self.memory
    }

    /// Overwrites a checked vector with zeros.
    pub(crate) fn clear(&mut self) {
        let bytes = self.memory.len * self.memory.dtype().size();
        // SAFETY: the memory is borrowed exclusively.
        unsafe { self.memory.start.cast_mut().write_bytes(0, bytes) };
    }

    /// Overwrites a checked vector with the first of `values`, and with zeros if they run out.
    #[inline(always)]
    pub(crate) fn copy_from(&mut self, values: &[f64]) {
        self.clear();
        with_element!(self.memory.dtype(), T => {
            // SAFETY: it is their type.
            let all = unsafe { self.values::<T>(Stored::Float(T::DTYPE)) };
            for (to, from) in all.chunks_mut(BLOCK).zip(values.chunks(BLOCK)) {
                T::narrow(from, to);
            }
        })
    }

    /// Overwrites each value of a checked vector with `value(index)`.
    pub(crate) fn fill(&mut self, mut value: impl FnMut(usize) -> f64) {
        self.clear();
        self.modify(|index, _| value(index));
    }

    /// Replaces each value of a checked, initialised vector with `change(index, value)`.
    #[inline(always)]
    pub(crate) fn modify(&mut self, mut change: impl FnMut(usize, f64) -> f64) {
        self.modify_blocks(|first, block| {
            block.iter_mut().zip(first..).for_each(|(value, index)| *value = change(index, *value));
        });
    }

    /// The same for a block at a time, whose loop can be vectorised. `change` gets its first index.
    #[inline(always)]
    pub(crate) fn modify_blocks(&mut self, mut change: impl FnMut(usize, &mut [f64])) {
        with_element!(self.memory.dtype(), T => {
            // SAFETY: it is their type.
            let all = unsafe { self.values::<T>(Stored::Float(T::DTYPE)) };
            let mut wide = [0.0; BLOCK];
            for (block, values) in all.chunks_mut(BLOCK).enumerate() {
                T::widen(values, &mut wide);
                change(block * BLOCK, &mut wide[..values.len()]);
                T::narrow(&wide, values);
            }
        })
    }

    /// As [`Input::runs`], for values that nothing else has.
    #[inline]
    pub(crate) fn runs(
        &self,
        view: View,
        first: usize,
        values: Range<usize>,
    ) -> impl Iterator<Item = (Output<'_>, Range<usize>)> {
        self.memory.runs(view, first, values).map(|(run, place)| (Output::over(run), place))
    }
}
