//! The settings and parameters that every layer has.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use normkit::{Layout, Norm};

use crate::Fusion;
use crate::error::require;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Batch,
    Group(usize),
    Instance,
    /// Over the last axis. RMSNorm too.
    Layer,
    Data {
        slot_dim: Option<usize>,
        per_step: bool,
    },
}

impl Kind {
    /// The core's norm over `shape`, which is in memory order.
    #[inline]
    pub fn norm<'a>(self, shape: &[usize], layout: Layout) -> normkit::Result<Norm<'a>> {
        match self {
            Self::Batch => Norm::batch(shape, layout),
            Self::Group(groups) => Norm::group(shape, layout, groups),
            Self::Instance => Norm::instance(shape, layout),
            Self::Layer => Norm::layer(shape, 1),
            Self::Data { slot_dim, per_step } => {
                let norm = Norm::data(shape, layout)?.per_step(per_step);
                slot_dim.into_iter().try_fold(norm, Norm::slots)
            }
        }
    }

    pub fn slot_dim(self) -> Option<usize> {
        if let Self::Data { slot_dim, .. } = self { slot_dim } else { None }
    }
}

#[derive(Clone, Debug)]
pub struct Recipe {
    pub kind: Kind,
    pub features: usize,
    /// Where the channels are among an input's axes, whatever its strides.
    pub layout: Layout,
    pub eps: f64,
    pub remove_mean: bool,
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub fusion: Fusion,
}

impl Recipe {
    pub fn new(kind: Kind, features: usize, eps: f64) -> Self {
        let layout = if kind == Kind::Layer { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        let fusion = Fusion::default();
        Self { kind, features, layout, eps, remove_mean: true, weight: None, bias: None, fusion }
    }

    /// Checks `eps` and a momentum, before a builder is asked to make anything.
    pub fn checked(self, momentum: f64) -> Result<Self> {
        let eps = self.eps;
        require!(eps >= 0.0 && eps.is_finite(), "eps", "a finite number of at least 0", "{eps}");
        require!((0.0..=1.0).contains(&momentum), "momentum", "0 to 1", "{momentum}");
        Ok(self)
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

    /// The weight, the bias and PReLU's slopes.
    pub fn parameters(&self) -> [Option<&Tensor>; 3] {
        [&self.weight, &self.bias, &self.fusion.slopes].map(Option::as_ref)
    }

    pub fn channel_axis(&self, rank: usize) -> usize {
        if self.layout == Layout::ChannelsFirst { 1 } else { rank.saturating_sub(1) }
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
            self.recipe.layout = layout;
            self
        }
    };
}
pub(crate) use builders;
