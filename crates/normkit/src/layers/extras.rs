//! The optional inputs of a layer's call, whatever holds the tensors.

use crate::problem::Input;

/// The optional inputs of a layer's call. Give the backward pass the same as the forward pass.
///
/// ```
/// use normkit::{Extras, InstanceNorm};
///
/// let mut layer = InstanceNorm::<f32>::new(1)?.with_eps(0.0);
/// let extras = Extras { mask: Some((&[true, true, false], &[1, 1, 3])), ..Extras::default() };
/// let mut y = [0.0f32; 3];
/// layer.forward_into(&[1.0f32, 3.0, 99.0], &[1, 1, 3], extras, &mut y)?;
/// assert_eq!(y, [-1.0, 1.0, 0.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
pub type Extras<'a> = ExtrasOf<'a, Input<'a>, (&'a [bool], &'a [usize]), (Input<'a>, &'a [usize])>;

/// [`Extras`] for layers whose tensors are of type `T`, whose masks of type `M`, and whose other
/// values that broadcast of type `B`.
#[derive(Clone, Copy, Debug)]
pub struct ExtrasOf<'a, T, M, B> {
    /// As [`Forward::residual`](crate::Forward::residual).
    pub residual: Option<T>,
    /// As [`Norm::mask`](crate::Norm::mask).
    pub mask: Option<M>,
    /// As [`Norm::offsets`](crate::Norm::offsets).
    pub offsets: Option<&'a [usize]>,
    /// As [`Norm::scale`](crate::Norm::scale).
    pub scale: Option<B>,
    /// As [`Norm::shift`](crate::Norm::shift).
    pub shift: Option<B>,
    /// As [`Norm::gate`](crate::Norm::gate).
    pub gate: Option<B>,
}

impl<T, M, B> Default for ExtrasOf<'_, T, M, B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T, M, B> ExtrasOf<'a, T, M, B> {
    /// Nothing extra.
    pub fn new() -> Self {
        Self { residual: None, mask: None, offsets: None, scale: None, shift: None, gate: None }
    }

    /// Whether there is nothing extra.
    pub fn is_empty(&self) -> bool {
        let Self { residual, mask, offsets, scale, shift, gate } = self;
        let is_modulated = scale.is_some() || shift.is_some() || gate.is_some();
        residual.is_none() && mask.is_none() && offsets.is_none() && !is_modulated
    }

    /// Adds a tensor of the input's shape and type before the activation.
    #[must_use]
    pub fn residual(self, residual: T) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Leaves out the positions that a mask does not mark.
    #[must_use]
    pub fn mask(self, mask: M) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Takes a `[rows, channels]` input as packed samples.
    #[must_use]
    pub fn offsets(self, offsets: &'a [usize]) -> Self {
        Self { offsets: Some(offsets), ..self }
    }

    /// Multiplies the value after the bias by `1 + scale`.
    #[must_use]
    pub fn scale(self, scale: B) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Adds a shift after the scale.
    #[must_use]
    pub fn shift(self, shift: B) -> Self {
        Self { shift: Some(shift), ..self }
    }

    /// Multiplies the branch of an add.
    #[must_use]
    pub fn gate(self, gate: B) -> Self {
        Self { gate: Some(gate), ..self }
    }
}
