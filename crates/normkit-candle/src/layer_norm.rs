//! LayerNorm and RMSNorm, over the last axis.

use candle_core::{D, Module, Result, Tensor};
pub use candle_nn::LayerNormConfig;
use candle_nn::VarBuilder;

use crate::call::{Extras, Statistics};
use crate::composed::activate;
use crate::recipe::{Kind, Recipe, builders};

/// `candle_nn::LayerNorm`, with a gradient for every input.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    recipe: Recipe,
}

/// Makes a [`LayerNorm`] from `weight` (or `gamma`) and, if it is affine, `bias` (or `beta`).
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(Into::into)
}

/// Makes a [`LayerNorm`] from `weight` (or `gamma`) alone.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(Into::into)
}

/// Makes an [`RmsNorm`] from `weight` (or `gamma`).
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    candle_nn::rms_norm(size, eps, vb).map(Into::into)
}

impl LayerNorm {
    fn of(weight: Tensor, bias: Option<Tensor>, remove_mean: bool, eps: f64) -> Self {
        let bare = Recipe::new(Kind::Layer, weight.elem_count(), eps);
        Self { recipe: Recipe { weight: Some(weight), bias, remove_mean, ..bare } }
    }

    /// A layer with a weight and a bias.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self::of(weight, Some(bias), true, eps)
    }

    /// A layer with a weight alone.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self::of(weight, None, true, eps)
    }

    /// A layer with a weight alone, which removes no mean.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self::of(weight, None, false, eps)
    }

    builders!(activation);

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        self.recipe.weight.as_ref().expect("every constructor takes a weight")
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.recipe.bias.as_ref()
    }

    /// What is added to the variance under the square root.
    pub fn eps(&self) -> f64 {
        self.recipe.eps
    }

    /// Whether it removes the mean.
    pub fn remove_mean(&self) -> bool {
        self.recipe.remove_mean
    }

    /// [`forward`](Module::forward) with a residual.
    pub fn forward_with(&self, x: &Tensor, extras: Extras) -> Result<Tensor> {
        let broadcasts = !(x.is_contiguous() && self.remove_mean() && self.bias().is_some());
        self.run(x, extras, broadcasts)
    }

    /// `broadcasts` is true where candle-nn takes parameters of any shape that broadcasts.
    pub(crate) fn run(&self, x: &Tensor, extras: Extras, broadcasts: bool) -> Result<Tensor> {
        let Recipe { eps, remove_mean, fusion, .. } = &self.recipe;
        let size = x.dim(D::Minus1)?;
        let is_vector = |parameter: &Tensor| parameter.dims() == [size];
        if !broadcasts || (is_vector(self.weight()) && self.bias().is_none_or(is_vector)) {
            return self.recipe.run(x, extras, Statistics::Own);
        }
        let bare = Recipe { remove_mean: *remove_mean, ..Recipe::new(Kind::Layer, size, *eps) };
        let normalized = bare.run(x, Extras { residual: None, ..extras }, Statistics::Own)?;
        let mut z = normalized.broadcast_mul(self.weight())?;
        z = self.bias().into_iter().try_fold(z, |z, bias| z.broadcast_add(bias))?;
        z = extras.residual.into_iter().try_fold(z, |z, residual| z + residual)?;
        fusion.finish(activate(&z, fusion.activation, fusion.slopes.as_ref())?)
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_with(x, Extras::new())
    }
}

impl From<candle_nn::LayerNorm> for LayerNorm {
    fn from(layer: candle_nn::LayerNorm) -> Self {
        Self::of(layer.weight().clone(), layer.bias().cloned(), layer.remove_mean(), layer.eps())
    }
}

/// `candle_nn::RmsNorm`, with a gradient for every input.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// A layer with this weight.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// Applies an activation after the norm and the residual, in the same pass.
    #[must_use]
    pub fn with_activation(self, activation: impl Into<crate::Fusion>) -> Self {
        Self(self.0.with_activation(activation))
    }

    /// The same layer as a [`LayerNorm`] that removes no mean.
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square under the square root.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// candle-nn's name for the form with gradients, which here [`forward`](Module::forward) has too.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.0.forward(xs)
    }

    /// [`forward`](Module::forward) with a residual.
    pub fn forward_with(&self, x: &Tensor, extras: Extras) -> Result<Tensor> {
        self.0.run(x, extras, !x.is_contiguous())
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward_with(xs, Extras::new())
    }
}

impl From<candle_nn::RmsNorm> for RmsNorm {
    fn from(layer: candle_nn::RmsNorm) -> Self {
        Self(layer.into_inner().into())
    }
}
