//! GroupNorm.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use normkit::Kind;

use crate::call::{Extras, Statistics};
use crate::recipe::{Recipe, builders};

/// One mean and variance for each sample and group of channels: `candle_nn::GroupNorm`, in one pass.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    recipe: Recipe,
}

/// Makes a [`GroupNorm`] from `weight` and `bias`.
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    Ok(GroupNorm { recipe: bare(num_channels, num_groups, eps)?.load_affine(true, &vb)? })
}

fn bare(channels: usize, groups: usize, eps: f64) -> Result<Recipe> {
    Recipe::new(Kind::Group { groups, strided: false }, channels, eps).divided()
}

impl GroupNorm {
    /// A layer whose weight and bias hold `num_channels` values, in any shape.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        let (weight, bias) = (Some(weight), Some(bias));
        Ok(Self { recipe: Recipe { weight, bias, ..bare(num_channels, num_groups, eps)? } })
    }

    builders!(activation, layout);

    /// [`forward`](Module::forward) with a residual, a scale, a shift, a mask or offsets.
    pub fn forward_with(&self, x: &Tensor, extras: Extras) -> Result<Tensor> {
        // Flattening may copy, so it is done anew for each call, to see an optimiser's updates.
        let flat = |vector: &Option<Tensor>| vector.as_ref().map(Tensor::flatten_all).transpose();
        let (weight, bias) = (flat(&self.recipe.weight)?, flat(&self.recipe.bias)?);
        let fusion = self.recipe.fusion.clone();
        Recipe { weight, bias, fusion, ..self.recipe }.run(x, extras, Statistics::Own)
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_with(x, Extras::new())
    }
}
