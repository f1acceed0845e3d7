//! LayerNorm and RMSNorm, over the last axis or another.

use candle_core::{D, Module, Result, Tensor};
pub use candle_nn::LayerNormConfig;
use candle_nn::VarBuilder;
use normkit::Kind;

use crate::call::{Extras, Statistics};
use crate::composed::activate;
use crate::fused::run_short;
use crate::recipe::{LAST_AXIS, Recipe, builders};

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
        let mut bare = Recipe::new(LAST_AXIS, weight.elem_count(), eps);
        bare.spec.remove_mean = remove_mean;
        Self { recipe: Recipe { weight: Some(weight), bias, ..bare } }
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

    /// Normalises over this axis, from the end if negative, instead of over the last.
    #[must_use]
    pub fn with_axis(mut self, axis: isize) -> Self {
        (self.recipe.spec.kind, self.recipe.spec.channel_axis) = (Kind::Channel, axis);
        self
    }

    /// Multiplies by `weight + offset`, added in F32 or wider.
    #[must_use]
    pub fn with_weight_offset(mut self, offset: f64) -> Self {
        self.recipe.spec.weight_offset = offset;
        self
    }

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
        self.recipe.spec.eps
    }

    /// Whether it removes the mean.
    pub fn remove_mean(&self) -> bool {
        self.recipe.spec.remove_mean
    }

    /// [`forward`](Module::forward) with a residual, a scale or a shift.
    pub fn forward_with(&self, x: &Tensor, extras: Extras) -> Result<Tensor> {
        let broadcasts = !(x.is_contiguous() && self.remove_mean() && self.bias().is_some());
        self.run(x, extras, broadcasts)
    }

    /// Returns the output for `total = x + gate * branch`, and that total.
    pub fn forward_after_add(
        &self,
        x: &Tensor,
        branch: &Tensor,
        extras: Extras,
    ) -> Result<(Tensor, Tensor)> {
        self.recipe.run_after_add(x, branch, extras)
    }

    /// `broadcasts` is true where candle-nn takes parameters of any shape that broadcasts.
    pub(crate) fn run(&self, x: &Tensor, extras: Extras, broadcasts: bool) -> Result<Tensor> {
        if extras.is_empty()
            && let Some(y) = run_short(&self.recipe, x)
        {
            return Ok(y);
        }
        let (Recipe { spec, fusion, .. }, size) = (&self.recipe, x.dim(D::Minus1)?);
        let is_vector = |parameter: &Tensor| matches!(*parameter.dims(), [len] if len == size);
        let has_vectors = is_vector(self.weight()) && self.bias().is_none_or(is_vector);
        let is_ours = spec.kind != LAST_AXIS
            || spec.weight_offset != 0.0
            || extras.scale.or(extras.shift).is_some();
        if !broadcasts || has_vectors || is_ours {
            return self.recipe.run(x, extras, Statistics::Own);
        }
        let bare = Recipe { spec: *spec, ..Recipe::new(LAST_AXIS, size, spec.eps) };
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

    /// As [`LayerNorm::with_axis`].
    #[must_use]
    pub fn with_axis(self, axis: isize) -> Self {
        Self(self.0.with_axis(axis))
    }

    /// As [`LayerNorm::with_weight_offset`].
    #[must_use]
    pub fn with_weight_offset(self, offset: f64) -> Self {
        Self(self.0.with_weight_offset(offset))
    }

    /// With `true`, it divides by `max(sqrt(v), eps)`, as a normalisation to unit length does.
    #[must_use]
    pub fn with_eps_as_floor(mut self, is_floor: bool) -> Self {
        self.0.recipe.spec.eps_is_floor = is_floor;
        self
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

    /// [`forward`](Module::forward) with a residual, a scale or a shift.
    pub fn forward_with(&self, x: &Tensor, extras: Extras) -> Result<Tensor> {
        self.0.run(x, extras, !x.is_contiguous())
    }

    /// As [`LayerNorm::forward_after_add`].
    pub fn forward_after_add(
        &self,
        x: &Tensor,
        branch: &Tensor,
        extras: Extras,
    ) -> Result<(Tensor, Tensor)> {
        self.0.forward_after_add(x, branch, extras)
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
