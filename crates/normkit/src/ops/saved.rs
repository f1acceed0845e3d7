//! What a forward pass leaves for its backward pass.

use std::sync::Arc;

use crate::backend::Owner;
use crate::cpu::Signs;
use crate::math::Moments;
use crate::problem::{Activation, Axes, DType};

/// The statistics of a forward pass and, after a residual and a ReLU, one bit an element.
///
/// Reuse one value across steps and it allocates only once.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub(super) moments: Vec<Moments>,
    pub(super) signs: Signs,
    pub(super) call: Option<SavedCall>,
    /// What a pass on a device keeps instead of moments and signs.
    pub(crate) device: Option<Arc<Owner>>,
}

/// The facts about the forward pass that decide what the backward pass does.
#[derive(Clone, Copy, Debug)]
pub(super) struct SavedCall {
    pub identity: Identity,
    pub origin: Origin,
    pub residual: bool,
}

/// What a backward pass must have in common with its forward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Identity {
    pub axes: Axes,
    pub dtype: DType,
    pub activation: Activation,
    pub ragged: bool,
}

/// Where the statistics came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The input itself, so gradients flow through them.
    Input,
    /// Moments that the caller measured, on this input or on more.
    Measured,
    /// Constants, one for each channel.
    Constants,
    /// There were none: the folded form.
    Nowhere,
}

impl Saved {
    /// An empty value for [`Forward::save`](crate::Forward::save) to fill.
    pub fn new() -> Self {
        Self::default()
    }

    /// The statistics that the pass normalised by. A given variance reads as one value's square sum.
    pub fn moments(&self) -> &[Moments] {
        &self.moments
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        self.moments.capacity() * size_of::<Moments>() + self.signs.bytes()
    }
}
