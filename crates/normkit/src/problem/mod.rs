//! What a call asks for, checked once and independent of the back end that runs it.

mod activation;
mod buffer;
mod element;
mod error;
mod mask;
mod view;

pub use activation::Activation;
pub use buffer::{Input, Output};
pub use element::{DType, Element};
pub use error::{Error, Result};
pub use view::{Axes, Layout, Strides};

pub(crate) use element::with_element;
pub(crate) use error::{ensure, try_resize};
pub(crate) use mask::Mask;
pub(crate) use view::{Shape, View, checked_product};

use crate::math::{Estimator, Noise};

/// Everything about a norm but its tensors.
#[derive(Clone, Debug)]
pub(crate) struct Problem<'a> {
    pub view: View<'a>,
    pub eps: f64,
    pub remove_mean: bool,
    pub unbiased: bool,
    pub activation: Activation,
    pub weight: Option<Input<'a>>,
    pub bias: Option<Input<'a>>,
    pub slopes: Option<Input<'a>>,
    pub noise: Option<Noise>,
    pub mask: Option<Mask<'a>>,
    pub slot_dim: Option<usize>,
}

impl<'a> Problem<'a> {
    pub fn new(view: View<'a>, eps: f64) -> Self {
        Self {
            view,
            eps,
            remove_mean: true,
            unbiased: false,
            activation: Activation::Identity,
            weight: None,
            bias: None,
            slopes: None,
            noise: None,
            mask: None,
            slot_dim: None,
        }
    }

    /// Whether some values may be left out, by a mask or by a dead slot.
    pub fn is_ragged(&self) -> bool {
        self.mask.is_some() || self.slot_dim.is_some()
    }

    pub fn has_slopes(&self) -> bool {
        self.activation == Activation::Prelu
    }

    /// The variance that normalises.
    pub fn estimator(&self) -> Estimator {
        if self.unbiased { Estimator::Unbiased } else { Estimator::Biased }
    }

    /// Checks the settings that the builder methods took on trust.
    pub fn check(&self) -> Result<()> {
        let eps = self.eps;
        ensure!(eps >= 0.0 && eps.is_finite(), "eps", "a finite number of at least 0", "{eps}");
        self.activation.check()?;
        let count = self.view.parameters();
        for (name, values) in [("weight", self.weight), ("bias", self.bias)] {
            values.map_or(Ok(()), |values| values.check_vector(name, count))?;
        }
        if self.has_slopes() {
            let found = self.slopes.map_or(0, |slopes| slopes.len());
            ensure!(
                self.slopes.is_some() && (found == 1 || found == count),
                "slopes",
                "1 or {count} values for PReLU",
                "{found}"
            );
            self.slopes.map_or(Ok(()), |slopes| slopes.check_vector("slopes", found))?;
        }
        self.noise.map_or(Ok(()), Noise::check)
    }
}
