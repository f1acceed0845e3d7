//! What a call asks for, checked once and independent of the back end that runs it.

mod activation;
mod buffer;
mod element;
mod error;
mod mask;
mod modulation;
mod view;

pub use activation::Activation;
pub use buffer::{Input, Output, Owner};
pub use element::{DType, Element, Stored};
pub use error::{Error, Result, ensure};
pub use mask::Mask;
pub use modulation::{Modulation, Span};
pub use view::{Axes, Layout, Strides, View};

pub(crate) use element::with_element;
pub(crate) use error::try_resize;
pub(crate) use view::{Shape, broadcasts, checked_product, ensure_broadcasts};

use crate::math::{Estimator, Noise};

/// Everything about a norm but its tensors. The settings are those of [`Norm`](crate::Norm).
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields repeat the builders of `Norm`")]
pub struct Problem<'a> {
    pub view: View<'a>,
    /// The type of x.
    pub dtype: DType,
    /// Whether statistics belong to a sample, even if there is only one.
    pub per_sample: bool,
    pub eps: f64,
    pub remove_mean: bool,
    pub unbiased: bool,
    pub activation: Activation,
    pub weight: Option<Input<'a>>,
    pub bias: Option<Input<'a>>,
    pub slopes: Option<Input<'a>>,
    pub noise: Option<Noise>,
    pub mask: Option<Mask<'a>>,
    /// As they were given. On the CPU the view has their values.
    pub offsets: Option<Input<'a>>,
    pub slot_dim: Option<usize>,
    /// Whether `r = 1 / max(sqrt(v), eps)`. Below that floor no gradient flows through `v`.
    pub eps_is_floor: bool,
    /// Added to the weight, which is 1 if there is none.
    pub weight_offset: f64,
    /// The value after the bias is multiplied by `1 + scale`.
    pub scale: Option<Modulation<'a>>,
    /// Added after that, and before the residual.
    pub shift: Option<Modulation<'a>>,
    /// Multiplies the branch that is added to x.
    pub gate: Option<Modulation<'a>>,
}

impl Problem<'_> {
    /// Whether some values may be left out, by a mask or by a dead slot.
    pub fn is_ragged(&self) -> bool {
        self.mask.is_some() || self.slot_dim.is_some()
    }

    /// Whether the activation is PReLU.
    pub fn has_slopes(&self) -> bool {
        self.activation == Activation::Prelu
    }

    /// The variance that normalises.
    pub fn estimator(&self) -> Estimator {
        if self.unbiased { Estimator::Unbiased } else { Estimator::Biased }
    }
}
