//! InstanceNorm.

use candle_core::{ModuleT, Result, Tensor};
use candle_nn::VarBuilder;
use normkit::{Kind, Preset};

use crate::call::{Extras, Running, Statistics};
use crate::recipe::{Recipe, builders};

/// The settings of an [`InstanceNorm`], with PyTorch's defaults. An `f64` converts as its `eps`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InstanceNormConfig {
    /// Added to the variance under the square root. The default is 1e-5.
    pub eps: f64,
    /// Whether there are a `weight` and a `bias`. The default is `false`.
    pub affine: bool,
    /// Whether training updates a `running_mean` and a `running_var`, which evaluation then uses.
    /// The default is `false`.
    pub track_running_stats: bool,
    /// The weight of each new batch in the running statistics. The default is 0.1.
    pub momentum: f64,
}

impl Default for InstanceNormConfig {
    fn default() -> Self {
        Preset::PYTORCH.eps.into()
    }
}

impl From<f64> for InstanceNormConfig {
    fn from(eps: f64) -> Self {
        Self { eps, affine: false, track_running_stats: false, momentum: 0.1 }
    }
}

/// One mean and variance for each sample and channel.
#[derive(Clone, Debug)]
pub struct InstanceNorm {
    recipe: Recipe,
    running: Option<Running>,
}

/// Makes an [`InstanceNorm`], with PyTorch's names for its tensors.
pub fn instance_norm<C: Into<InstanceNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<InstanceNorm> {
    let InstanceNormConfig { eps, affine, track_running_stats, momentum } = config.into();
    let recipe = Recipe::new(Kind::Instance, num_features, eps).checked(momentum)?;
    let load = || Running::load(num_features, ["running_mean", "running_var"], momentum, &vb);
    let running = track_running_stats.then(load).transpose()?;
    Ok(InstanceNorm { recipe: recipe.load_affine(affine, &vb)?, running })
}

impl InstanceNorm {
    builders!(activation, layout);

    /// The parameters, if it is affine.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.recipe.weight_and_bias()
    }

    /// The running mean, if it is tracked.
    pub fn running_mean(&self) -> Option<&Tensor> {
        self.running.as_ref().map(|running| running.mean.as_tensor())
    }

    /// The running variance, if it is tracked.
    pub fn running_var(&self) -> Option<&Tensor> {
        self.running.as_ref().map(|running| running.variance.as_tensor())
    }

    /// [`forward_t`](ModuleT::forward_t) with a residual, a mask or offsets.
    pub fn forward_with(&self, x: &Tensor, extras: Extras, train: bool) -> Result<Tensor> {
        let running = self.running.as_ref();
        self.recipe.run(x, extras, running.map_or(Statistics::Own, |of| of.statistics(train)))
    }
}

impl ModuleT for InstanceNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.forward_with(x, Extras::new(), train)
    }
}
