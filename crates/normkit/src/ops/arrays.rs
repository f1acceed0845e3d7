//! `ndarray` views as inputs and outputs.

use ndarray::{ArrayView, ArrayViewMut, Dimension};

use crate::problem::{Element, Error, Input, Output, Result};

/// The elements that a view spans and its row stride, if it is a matrix with gaps between its rows.
fn extent(shape: &[usize], strides: &[isize], standard: bool) -> Result<(usize, Option<usize>)> {
    match (shape, strides) {
        _ if standard => Ok((shape.iter().product(), None)),
        (&[rows, width], &[stride, step])
            if (step == 1 || width == 1) && stride >= width as isize =>
        {
            Ok(((rows - 1) * stride as usize + width, Some(stride as usize)))
        }
        _ => Err(Error::invalid(
            "array",
            "the standard layout, or some columns of a matrix in it",
            format!("the shape {shape:?} with the strides {strides:?}"),
        )),
    }
}

/// Borrows an array in the standard layout, or a range of columns of a matrix in it. For others,
/// permute the axes into memory order or call `as_standard_layout`. As with a slice, the norm's own
/// shape says how the values are read, so make the norm from the array's.
///
/// ```
/// use ndarray::{Array2, array, s};
/// use normkit::{Engine, Forward, Input, Layout, Norm, Output};
///
/// let (x, mut joined) = (array![[1.0f32], [3.0]], Array2::<f32>::zeros((2, 3)));
/// let y = Output::try_from(joined.slice_mut(s![.., 1..2]))?;
/// let call = Forward::new(Input::try_from(x.view())?, y);
/// Norm::batch(x.shape(), Layout::ChannelsLast)?.eps(0.0).forward(&mut Engine::new(), call)?;
/// assert_eq!(joined, array![[0.0, -1.0, 0.0], [0.0, 1.0, 0.0]]);
/// # Ok::<(), normkit::Error>(())
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for Input<'a> {
    type Error = Error;

    fn try_from(view: ArrayView<'a, T, D>) -> Result<Self> {
        let (len, stride) = extent(view.shape(), view.strides(), view.is_standard_layout())?;
        // SAFETY: the view spans `len` elements, and `columns` confines reads to its own.
        let input = unsafe { Self::from_raw_parts(view.as_ptr().cast(), len, T::DTYPE) };
        Ok(stride.map_or(input, |stride| input.columns(stride, view.shape()[1])))
    }
}

/// As for [`Input`].
impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for Output<'a> {
    type Error = Error;

    fn try_from(mut view: ArrayViewMut<'a, T, D>) -> Result<Self> {
        let (len, stride) = extent(view.shape(), view.strides(), view.is_standard_layout())?;
        // SAFETY: the view spans `len` elements, and `columns` confines writes to its own.
        let output = unsafe { Self::from_raw_parts(view.as_mut_ptr().cast(), len, T::DTYPE) };
        Ok(match stride {
            Some(stride) => output.columns(stride, view.shape()[1]),
            None => output,
        })
    }
}
