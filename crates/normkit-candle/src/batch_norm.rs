//! BatchNorm.

use std::ops::Deref;

use candle_core::{ModuleT, Result, Tensor};
pub use candle_nn::BatchNormConfig;
use candle_nn::VarBuilder;
use normkit::Kind;

use crate::call::{Extras, Running};
use crate::recipe::{Recipe, builders};

/// One mean and variance a channel, over all other axes: `candle_nn::BatchNorm`, in one pass.
///
/// It dereferences to candle-nn's layer on the same tensors, which has no activation, so that
/// `Conv2d::absorb_bn` takes it.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    pub(crate) recipe: Recipe,
    running: Running,
    original: candle_nn::BatchNorm,
}

/// Makes a [`BatchNorm`] from `running_mean`, `running_var` and, if it is affine, `weight` and
/// `bias`. Training updates the running statistics in the builder's `VarMap`.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let config = config.into();
    let mut layer = BatchNorm::sharing(candle_nn::batch_norm(num_features, config, vb)?)?;
    layer.recipe.spec.remove_mean = config.remove_mean;
    Ok(layer)
}

impl BatchNorm {
    fn sharing(original: candle_nn::BatchNorm) -> Result<Self> {
        let (mean, variance) = (original.running_mean(), original.running_var());
        let mut recipe = Recipe::new(Kind::Batch, mean.elem_count(), original.eps());
        let (weight, bias) = original.weight_and_bias().unzip();
        (recipe.weight, recipe.bias) = (weight.cloned(), bias.cloned());
        Ok(Self { recipe, running: Running::new(mean, variance, original.momentum())?, original })
    }

    /// A layer with a weight and a bias, and a momentum of 0.1.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(num_features, running_mean, running_var, weight, bias, eps)
            .and_then(Self::sharing)
    }

    /// A layer with neither weight nor bias, and a momentum of 0.1.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(num_features, running_mean, running_var, eps)
            .and_then(Self::sharing)
    }

    /// A layer with a weight and a bias. `momentum` is the weight of each new batch.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let new = candle_nn::BatchNorm::new_with_momentum;
        Self::sharing(new(num_features, running_mean, running_var, weight, bias, eps, momentum)?)
    }

    /// A layer with neither weight nor bias. `momentum` is the weight of each new batch.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let new = candle_nn::BatchNorm::new_no_bias_with_momentum;
        Self::sharing(new(num_features, running_mean, running_var, eps, momentum)?)
    }

    builders!(activation, layout);

    /// The running mean.
    pub fn running_mean(&self) -> &Tensor {
        &self.running.mean
    }

    /// The running variance, which is unbiased.
    pub fn running_var(&self) -> &Tensor {
        &self.running.variance
    }

    /// What is added to the variance under the square root.
    pub fn eps(&self) -> f64 {
        self.recipe.spec.eps
    }

    /// The parameters, if it is affine.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.recipe.weight_and_bias()
    }

    /// The weight of each new batch in the running statistics.
    pub fn momentum(&self) -> f64 {
        self.running.momentum
    }

    /// Normalises by the batch's statistics, and updates the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }

    /// [`forward_t`](ModuleT::forward_t) with a residual or a mask.
    pub fn forward_with(&self, x: &Tensor, extras: Extras, train: bool) -> Result<Tensor> {
        self.recipe.run(x, extras, self.running.statistics(train))
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        // candle-nn evaluates a scalar or a vector as the values of a single feature.
        if x.rank() < 2 && !train && self.recipe.features == 1 {
            return self.forward_t(&x.reshape((x.elem_count(), 1))?, false)?.reshape(x.shape());
        }
        self.forward_with(x, Extras::new(), train)
    }
}

impl Deref for BatchNorm {
    type Target = candle_nn::BatchNorm;

    fn deref(&self) -> &Self::Target {
        &self.original
    }
}
