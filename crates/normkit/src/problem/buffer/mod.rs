//! Borrowed memory of any element type.
//!
//! The type is a run-time value so that the kernels are compiled once, in this crate.

mod output;

use std::any::Any;
use std::cell::OnceCell;
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::{iter, slice};

pub use self::output::Output;
use super::element::{BLOCK, Sealed};
use super::{DType, Element, Error, Result, Stored, View, ensure, try_resize, with_element};

/// Whatever a back end recognises its own memory by.
pub type Owner = dyn Any + Send + Sync;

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
    stored: Stored,
    pub(crate) row_stride: Option<usize>,
    /// Set when the gaps are not ours, so that neither the stride nor the rows' length may change.
    row_len: Option<NonZeroUsize>,
    /// A bit for each axis of x, in memory order, along which the values broadcast.
    pub(crate) shared: u64,
    /// Set when the memory is a device's, and `start` means something only to that device.
    owner: Option<&'a Owner>,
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
    #[inline]
    pub unsafe fn from_raw_parts(start: *const u8, len: usize, dtype: DType) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::on(None, start, len, Stored::Float(dtype)) }
    }

    /// Borrows values of any type, on the CPU or on the device that recognises `owner`. There,
    /// `start` is an address as that back end counts them.
    ///
    /// # Safety
    ///
    /// As for [`from_raw_parts`](Self::from_raw_parts), on that device.
    #[inline]
    pub unsafe fn on(
        owner: Option<&'a Owner>,
        start: *const u8,
        len: usize,
        stored: Stored,
    ) -> Self {
        let start = if len == 0 { std::ptr::dangling::<f64>().cast() } else { start };
        let (row_stride, row_len) = (None, None);
        Self { start, len, stored, row_stride, row_len, shared: 0, owner, borrow: PhantomData }
    }

    pub(crate) fn of_mask(values: &'a [bool]) -> Self {
        // SAFETY: the parts come from a slice borrowed for `'a`.
        unsafe { Self::on(None, values.as_ptr().cast(), values.len(), Stored::Bool) }
    }

    pub(crate) fn of_offsets(values: &'a [usize]) -> Self {
        // SAFETY: the parts come from a slice borrowed for `'a`, of integers of that size.
        unsafe { Self::on(None, values.as_ptr().cast(), values.len(), USIZE) }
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
    #[inline]
    pub(crate) fn columns(self, stride: usize, len: usize) -> Self {
        Self { row_stride: Some(stride), row_len: NonZeroUsize::new(len), ..self }
    }

    /// The element type. A mask or integers, which only their own operands take, give `F64`.
    #[inline]
    pub fn dtype(&self) -> DType {
        if let Stored::Float(dtype) = self.stored { dtype } else { DType::F64 }
    }

    /// The type of the values, whatever it is.
    #[inline]
    pub fn stored(&self) -> Stored {
        self.stored
    }

    /// How many values it spans, gaps included.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "a span is no collection")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whose memory it is, unless the CPU's.
    #[inline]
    pub fn owner(&self) -> Option<&'a Owner> {
        self.owner
    }

    /// Where it starts. Without values, that means nothing.
    #[inline]
    pub fn address(&self) -> usize {
        self.start.addr()
    }

    #[inline]
    pub(crate) fn start(&self) -> *const u8 {
        self.start
    }

    /// Elements from one row of `view` to the next.
    #[inline]
    pub fn pitch(&self, view: &View) -> usize {
        self.row_stride.filter(|_| view.rows() > 1).unwrap_or(view.row_len())
    }

    /// Whether the two may share an element. Separate columns of one matrix do not.
    #[inline]
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (first, later) = if self.start <= other.start { (self, other) } else { (other, self) };
        let distance = later.address() - first.address();
        if distance >= first.len * first.stored.size() || later.len == 0 {
            return false;
        }
        let rows =
            |of: &Self| Some([of.row_len?.get(), of.row_stride?].map(|n| n * of.stored.size()));
        let Some(([width, pitch], [later_width, later_pitch])) = rows(first).zip(rows(later))
        else {
            return true;
        };
        let column = distance % pitch;
        pitch != later_pitch || column < width || column + later_width > pitch
    }

    /// The values of a vector on the CPU, if they are stored as `stored`.
    ///
    /// # Safety
    ///
    /// Any value of that type is a valid `T`.
    #[inline]
    unsafe fn values<T>(&self, stored: Stored) -> Option<&'a [T]> {
        let is_plain = self.stored == stored && self.row_stride.is_none() && self.owner.is_none();
        debug_assert!(
            size_of::<T>() == stored.size() && (!is_plain || self.start.cast::<T>().is_aligned())
        );
        // SAFETY: the type matches, and without a row stride every element is initialised.
        is_plain.then(|| unsafe { slice::from_raw_parts(self.start.cast(), self.len) })
    }

    /// The values of a vector, if they are of type `T`.
    #[inline]
    pub(crate) fn as_slice<T: Element>(&self) -> Option<&'a [T]> {
        // SAFETY: it is the type of `T`.
        unsafe { self.values(Stored::Float(T::DTYPE)) }
    }

    /// The values of a checked mask, through `copy` if some byte is neither 0 nor 1.
    pub(crate) fn as_mask(&self, copy: &'a OnceCell<Vec<bool>>) -> Result<&'a [bool]> {
        // SAFETY: they are bytes.
        let bytes: &[u8] = unsafe { self.values(Stored::Bool) }.expect("a checked mask");
        if bytes.iter().fold(0, |all, byte| all | byte) > 1 {
            return keep(copy, bytes.len(), bytes.iter().map(|&byte| byte != 0));
        }
        // SAFETY: each is 0 or 1.
        Ok(unsafe { self.values(Stored::Bool) }.expect("a checked mask"))
    }

    /// The values of checked offsets, through `copy` if they have another size than `usize`.
    pub(crate) fn as_offsets(&self, copy: &'a OnceCell<Vec<usize>>) -> Result<&'a [usize]> {
        // SAFETY: each is an integer of that size.
        let (native, narrow, wide) = unsafe {
            (
                self.values(USIZE),
                self.values::<i32>(Stored::Int32),
                self.values::<i64>(Stored::Int64),
            )
        };
        let narrow = narrow.unwrap_or_default().iter().map(|&entry| i64::from(entry));
        let entries = narrow.chain(wide.unwrap_or_default().iter().copied());
        if let Some(entry) = entries.clone().find(|&entry| usize::try_from(entry).is_err()) {
            return Err(Error::invalid("offsets", "entries from 0 to the row count", entry));
        }
        native.map_or_else(|| keep(copy, self.len, entries.map(|at| at as usize)), Ok)
    }

    /// Calls `visit` with each value of a checked vector and the slot at the same index.
    pub(crate) fn zip_into<S>(&self, slots: &mut [S], mut visit: impl FnMut(&mut S, f64)) {
        with_element!(self.dtype(), T => {
            let values = self.as_slice::<T>().expect("a checked vector");
            let mut wide = [0.0; BLOCK];
            for (slots, values) in slots.chunks_mut(BLOCK).zip(values.chunks(BLOCK)) {
                T::widen(values, &mut wide);
                slots.iter_mut().zip(&wide).for_each(|(slot, &value)| visit(slot, value));
            }
        })
    }

    /// A copy of a vector of floating-point values on the CPU.
    pub fn widened(&self) -> Result<Vec<f64>> {
        self.check_floats("values", self.len)?;
        let mut all = Vec::new();
        try_resize(&mut all, self.len)?;
        self.zip_into(&mut all, |slot, value| *slot = value);
        Ok(all)
    }

    /// The vectors that hold some `values` of a checked tensor, each with its place among them. They
    /// are counted from row `first`, through the later rows. A single row repeats.
    #[inline]
    pub(crate) fn runs(
        self,
        view: View,
        first: usize,
        values: Range<usize>,
    ) -> impl Iterator<Item = (Self, Range<usize>)> + use<'a> {
        let (rows, row_len) = (view.rows(), view.row_len());
        assert!(row_len > 0 && (rows == 1 || first * row_len + values.end <= rows * row_len));
        let pitch = if rows == 1 { 0 } else { self.pitch(&view) };
        let run_len = if pitch == row_len { values.end.max(1) } else { row_len };
        let (mut row, mut column) = (first + values.start / run_len, values.start % run_len);
        let mut done = 0;
        iter::from_fn(move || {
            let len = (run_len - column).min(values.len() - done);
            let start = self.start.wrapping_add((row * pitch + column) * self.dtype().size());
            let place = done..done + len;
            (row, column, done) = (row + 1, 0, place.end);
            (len > 0)
                .then_some((Self { start, len, row_stride: None, row_len: None, ..self }, place))
        })
    }

    /// One value of a checked vector.
    pub(crate) fn get(&self, index: usize) -> f64 {
        with_element!(self.dtype(), T => {
            Element::to_f64(self.as_slice::<T>().expect("a checked vector")[index])
        })
    }

    #[inline]
    pub(crate) fn check_place(&self, name: &'static str, on_device: bool) -> Result<()> {
        let (expected, found) =
            if on_device { ("a GPU's", "the CPU's") } else { ("the CPU's", "a GPU's") };
        ensure!(self.owner.is_some() == on_device, name, "{expected} memory", "{found}");
        Ok(())
    }

    /// Checks a vector that is no operand of a call.
    pub(crate) fn check_floats(&self, name: &'static str, expected: usize) -> Result<()> {
        let found = self.stored;
        ensure!(matches!(found, Stored::Float(_)), name, "floating-point values", "{found}");
        self.check_place(name, false).and(self.check_vector(name, expected))
    }

    /// Checks that it is `expected` values with no gaps.
    #[inline]
    pub fn check_vector(&self, name: &'static str, expected: usize) -> Result<()> {
        let found = self.len;
        ensure!(found == expected, name, "{expected} values", "{found}");
        let stride = self.row_stride.unwrap_or_default();
        ensure!(self.row_stride.is_none(), name, "no row stride", "a stride of {stride}");
        Ok(())
    }

    #[inline]
    pub(crate) fn check_tensor(&self, name: &'static str, view: &View, dtype: DType) -> Result<()> {
        let found = self.dtype();
        ensure!(found == dtype, name, "the type of x, {dtype}", "{found}");
        let (rows, width, found) = (view.rows(), view.row_len(), self.len);
        let Some(stride) = self.row_stride else {
            return self.check_vector(name, rows * width);
        };
        if let Some(len) = self.row_len.map(NonZeroUsize::get) {
            let held = (found - len) / stride + 1;
            ensure!(
                (held, len) == (rows, width),
                name,
                "{rows} rows of {width}",
                "{held} of {len}"
            );
        }
        if rows * width > 0 {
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

/// Puts `len` values in `cell`, unless it has them already.
fn keep<T>(cell: &OnceCell<Vec<T>>, len: usize, values: impl Iterator<Item = T>) -> Result<&[T]> {
    let (mut all, bytes) = (Vec::new(), len * size_of::<T>());
    all.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes })?;
    all.extend(values);
    Ok(cell.get_or_init(|| all))
}

const USIZE: Stored = if size_of::<usize>() == 8 { Stored::Int64 } else { Stored::Int32 };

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
