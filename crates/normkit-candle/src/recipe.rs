//! The settings and parameters that every layer has.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use normkit::{Kind, Layout, Momentum, Plan, Spec};

use crate::error::IntoCandle;
use crate::fusion::Fusion;

#[derive(Clone, Debug)]
pub struct Recipe {
    /// Its activation is the fusion's.
    pub spec: Spec,
    pub features: usize,
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub fusion: Fusion,
}

/// Layer and RMS norm, unless they are given an axis.
pub const LAST_AXIS: Kind = Kind::Layer { axes: 1 };

impl Recipe {
    pub fn new(kind: Kind, features: usize, eps: f64) -> Self {
        let mut spec = Spec::new(kind);
        spec.eps = eps;
        Self { spec, features, weight: None, bias: None, fusion: Fusion::default() }
    }

    /// Checks that groups or slots divide the features, before a builder is asked to make anything.
    pub fn divided(self) -> Result<Self> {
        Plan::new(self.spec, &[0, self.features], &[0, 1]).candle().map(|_| self)
    }

    /// Checks the settings and a momentum, likewise.
    pub fn checked(self, momentum: f64) -> Result<Self> {
        self.spec.check().and(Momentum::New(momentum).check()).candle().map(|()| self)
    }

    pub fn set_layout(&mut self, layout: Layout) {
        self.spec.channel_axis = if layout == Layout::ChannelsFirst { 1 } else { -1 };
    }

    /// Takes `weight` and `bias` from the builder if `affine` is set.
    pub fn load_affine(mut self, affine: bool, vb: &VarBuilder) -> Result<Self> {
        if affine {
            self.weight = Some(vb.get_with_hints(self.features, "weight", Init::Const(1.0))?);
            self.bias = Some(vb.get_with_hints(self.features, "bias", Init::Const(0.0))?);
        }
        Ok(self)
    }

    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.weight.as_ref().zip(self.bias.as_ref())
    }
}

/// The builder methods of a layer with a `recipe` field.
macro_rules! builders {
    (activation) => {
        /// Applies an activation after the norm and the residual, in the same pass.
        #[must_use]
        pub fn with_activation(mut self, activation: impl Into<crate::Fusion>) -> Self {
            self.recipe.fusion = activation.into();
            self
        }
    };
    (activation, layout) => {
        builders!(activation);

        /// Sets which axis of an input holds the channels. The default is axis 1.
        #[must_use]
        pub fn with_layout(mut self, layout: crate::Layout) -> Self {
            self.recipe.set_layout(layout);
            self
        }
    };
}
pub(crate) use builders;
