//! A scale, shift or gate, and which values of x share each of its rows.

use super::{DType, Input, Result, View};

/// What one row of a [`Modulation`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Span {
    /// One row, with a value for each parameter, serves all of x.
    Shared,
    /// Each sample of the view has such a row.
    Sample,
    /// It is a tensor like x, of the same type. Only layer and RMS norm take one.
    Element,
}

/// Values that broadcast against x. Their rows may have a stride.
#[derive(Clone, Copy, Debug)]
pub struct Modulation<'a> {
    /// Of any floating-point type, unless the span is [`Span::Element`].
    pub values: Input<'a>,
    /// What each row stands for.
    pub span: Span,
}

impl<'a> Modulation<'a> {
    /// The view whose rows are those of its values and of their gradient, beside the `view` of x.
    #[inline]
    pub fn view<'v>(&self, view: &View<'v>) -> View<'v> {
        match self.span {
            Span::Shared => View::matrix(1, view.parameters()),
            Span::Sample => View::matrix(view.axes.samples, view.parameters()),
            Span::Element => *view,
        }
    }

    /// Checks its own values, or their gradient, beside an x of this `view` and `dtype`.
    pub(crate) fn check_like(
        &self,
        name: &'static str,
        view: &View,
        dtype: DType,
        values: Input,
    ) -> Result<()> {
        let dtype = if self.span == Span::Element { dtype } else { values.dtype() };
        values.check_tensor(name, &self.view(view), dtype)
    }
}
