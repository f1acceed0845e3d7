//! Borrowed memory of any element type.
//!
//! The type is a run-time value so that the kernels are compiled once, in this crate.

use std::marker::PhantomData;
use std::slice;

use super::element::{BLOCK, Sealed};
use super::{DType, Element, Result, View, ensure, with_element};
use crate::backend::Owner;

/// Values that a call reads: a tensor, or a vector of parameters.
///
/// Slices, arrays and vectors of any [`Element`] convert into it.
///
/// ```
/// use normkit::{Engine, Forward, Input, Norm};
///
/// // The last two columns of a matrix with three.
/// let matrix = [9.0f32, 1.0, 3.0, 9.0, 6.0, 2.0];
/// let x = Input::from(&matrix[1..]).row_stride(3);
/// let mut y = [0.0f32; 4];
/// Norm::layer(&[2, 2], 1)?.eps(0.0).forward(&mut Engine::new(), Forward::new(x, &mut y))?;
/// assert_eq!(y, [-1.0, 1.0, 1.0, -1.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    start: *const u8,
    len: usize,
    dtype: DType,
    pub(crate) row_stride: Option<usize>,
    /// Set when the gaps are not ours, so that neither the stride nor the rows' length may change.
    row_len: Option<usize>,
    /// Set when the memory is a device's, and `start` means something only to that device.
    pub(crate) owner: Option<&'a Owner>,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: an `Input` is a shared slice of plain numbers.
unsafe impl Send for Input<'_> {}
// SAFETY: as above.
unsafe impl Sync for Input<'_> {}

impl<'a> Input<'a> {
    /// Borrows foreign memory.
    ///
    /// # Safety
    ///
    /// Unless `len` is 0, `start` must be aligned for `dtype` and lie at the start of `len` elements
    /// of one allocation. Those that belong to a row must be initialised and must not change
    /// during `'a`; the gaps that a [row stride](Self::row_stride) leaves are never touched.
    pub unsafe fn from_raw_parts(start: *const u8, len: usize, dtype: DType) -> Self {
        let start = if len == 0 { std::ptr::dangling::<f64>().cast() } else { start };
        Self {
            start,
            len,
            dtype,
            row_stride: None,
            row_len: None,
            owner: None,
            borrow: PhantomData,
        }
    }

    /// Sets the distance in elements from one row to the next, for rows that do not touch.
    ///
    /// A row is the channels of one position (channels last, and any matrix), one whole sample
    /// (channels first), or the normalised values (layer and RMS norm). The buffer must reach the
    /// end of the last row, and may go on past it. Columns of an array keep their own stride.
    #[must_use]
    pub fn row_stride(self, stride: usize) -> Self {
        if self.row_len.is_some() { self } else { Self { row_stride: Some(stride), ..self } }
    }

    /// Confines it to rows of exactly `len` elements, `stride` apart.
    #[cfg(feature = "ndarray")]
    pub(crate) fn columns(self, stride: usize, len: usize) -> Self {
        Self { row_stride: Some(stride), row_len: Some(len), ..self }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn start(&self) -> *const u8 {
        self.start
    }

    /// Elements from one row of `view` to the next.
    pub(crate) fn pitch(&self, view: &View) -> usize {
        self.row_stride.filter(|_| view.rows() > 1).unwrap_or(view.row_len())
    }

    /// The values of a vector, if they are of type `T`.
    pub(crate) fn as_slice<T: Element>(&self) -> Option<&'a [T]> {
        // SAFETY: the type matches, and without a row stride every element is initialised.
        (self.dtype == T::DTYPE && self.row_stride.is_none())
            .then(|| unsafe { slice::from_raw_parts(self.start.cast(), self.len) })
    }

    /// Calls `visit` with each value of a checked vector and the slot at the same index.
    pub(crate) fn zip_into<S>(&self, slots: &mut [S], mut visit: impl FnMut(&mut S, f64)) {
        with_element!(self.dtype, T => {
            let values = self.as_slice::<T>().expect("a checked vector");
            let mut wide = [0.0; BLOCK];
            for (slots, values) in slots.chunks_mut(BLOCK).zip(values.chunks(BLOCK)) {
                T::widen(values, &mut wide);
                slots.iter_mut().zip(&wide).for_each(|(slot, &value)| visit(slot, value));
            }
        })
    }

    /// Converts a checked vector into as many values of `F`.
    pub(crate) fn convert_into<F: Element>(&self, to: &mut [F]) {
        if F::DTYPE != DType::F32 {
            return self.zip_into(to, |slot, value| *slot = F::from_f64(value));
        }
        // SAFETY: `F` is `f32`, since no other type has that `DTYPE`.
        let singles = unsafe { slice::from_raw_parts_mut(to.as_mut_ptr().cast(), to.len()) };
        with_element!(self.dtype, T => {
            T::to_singles(self.as_slice::<T>().expect("a checked vector"), singles);
        })
    }

    /// One value of a checked vector.
    pub(crate) fn get(&self, index: usize) -> f64 {
        with_element!(self.dtype, T => {
            Element::to_f64(self.as_slice::<T>().expect("a checked vector")[index])
        })
    }

    /// The same sizes, for checks that hold wherever the memory is. It must not be read.
    pub(crate) fn anywhere(self) -> Self {
        Self { owner: None, ..self }
    }

    fn check_on_host(&self, name: &'static str) -> Result<()> {
        ensure!(self.owner.is_none(), name, "the CPU's memory", "a GPU's");
        Ok(())
    }

    pub(crate) fn check_vector(&self, name: &'static str, expected: usize) -> Result<()> {
        self.check_on_host(name)?;
        let found = self.len;
        ensure!(found == expected, name, "{expected} values", "{found}");
        let stride = self.row_stride.unwrap_or_default();
        ensure!(self.row_stride.is_none(), name, "no row stride", "a stride of {stride}");
        Ok(())
    }

    pub(crate) fn check_tensor(&self, name: &'static str, view: &View, dtype: DType) -> Result<()> {
        self.check_on_host(name)?;
        let found = self.dtype;
        ensure!(found == dtype, name, "the type of x, {dtype}", "{found}");
        let (rows, width, found) = (view.rows(), view.row_len(), self.len);
        let Some(stride) = self.row_stride else {
            return self.check_vector(name, view.elements());
        };
        if let Some(len) = self.row_len {
            let held = (found - len) / stride + 1;
            ensure!(
                (held, len) == (rows, width),
                name,
                "{rows} rows of {width}",
                "{held} of {len}"
            );
        }
        if view.elements() > 0 {
            ensure!(stride >= width, name, "a row stride of at least {width}", "{stride}");
            let needed = (rows as u128 - 1) * stride as u128 + width as u128;
            ensure!(
                found as u128 >= needed,
                name,
                "at least {needed} values for {rows} rows of {width} at a stride of {stride}",
                "{found}"
            );
        }
        Ok(())
    }
}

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

impl Output<'_> {
    /// Borrows foreign memory, which may be uninitialised if the call only writes it.
    ///
    /// # Safety
    ///
    /// Unless `len` is 0, `start` must be aligned for `dtype` and lie at the start of `len` writable
    /// elements of one allocation. Nothing else may touch those that belong to a row during `'a`.
    /// Running statistics, and tensors or weights changed in place, must be initialised.
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize, dtype: DType) -> Self {
        // SAFETY: the caller's promise covers it; only initialised outputs are ever read.
        Self { memory: unsafe { Input::from_raw_parts(start, len, dtype) }, borrow: PhantomData }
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

    pub(crate) fn as_input(&self) -> Input<'_> {
        self.memory
    }

    /// Overwrites a checked vector with the first of `values`, and with zeros if they run out.
    pub(crate) fn copy_from(&mut self, values: &[f64]) {
        with_element!(self.memory.dtype, T => {
            let start = self.memory.start.cast_mut().cast::<T>();
            // SAFETY: the memory is borrowed exclusively, and is initialised before it is viewed.
            let all = unsafe {
                start.write_bytes(0, self.memory.len);
                slice::from_raw_parts_mut(start, self.memory.len)
            };
            all.chunks_mut(BLOCK).zip(values.chunks(BLOCK)).for_each(|(to, from)| T::narrow(from, to));
        })
    }

    /// Overwrites each value of a checked vector with `value(index)`.
    pub(crate) fn fill(&mut self, mut value: impl FnMut(usize) -> f64) {
        self.copy_from(&[]);
        self.modify(|index, _| value(index));
    }

    /// Replaces each value of a checked, initialised vector with `change(index, value)`.
    #[inline(always)]
    pub(crate) fn modify(&mut self, mut change: impl FnMut(usize, f64) -> f64) {
        with_element!(self.memory.dtype, T => {
            let start = self.memory.start.cast_mut().cast::<T>();
            // SAFETY: the memory is initialised and borrowed exclusively.
            let all = unsafe { slice::from_raw_parts_mut(start, self.memory.len) };
            let mut wide = [0.0; BLOCK];
            for (block, values) in all.chunks_mut(BLOCK).enumerate() {
                T::widen(values, &mut wide);
                for (index, value) in wide[..values.len()].iter_mut().enumerate() {
                    *value = change(block * BLOCK + index, *value);
                }
                T::narrow(&wide, values);
            }
        })
    }
}

macro_rules! conversions {
    ($([$($generics:tt)*] $container:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> From<&'a $container> for Input<'a> {
            fn from(values: &'a $container) -> Self {
                // SAFETY: the parts come from a slice borrowed for `'a`.
                unsafe { Self::from_raw_parts(values.as_ptr().cast(), values.len(), T::DTYPE) }
            }
        }

        impl<'a, T: Element, $($generics)*> From<&'a mut $container> for Output<'a> {
            fn from(values: &'a mut $container) -> Self {
                let len = values.len();
                // SAFETY: the parts come from a slice borrowed exclusively for `'a`.
                unsafe { Self::from_raw_parts(values.as_mut_ptr().cast(), len, T::DTYPE) }
            }
        }
    )*};
}

conversions!([] [T], [] Vec<T>, [const N: usize] [T; N]);
