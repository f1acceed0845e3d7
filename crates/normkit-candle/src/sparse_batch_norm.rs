//! SparseConvNet's BatchNorm.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{ModuleT, Result, Tensor};
use candle_nn::VarBuilder;
use fastrand::Rng;
use normkit::{Activation, Kind, Noise, Preset};

use crate::call::{Extras, Running};
use crate::error::{IntoCandle, require};
use crate::recipe::{Recipe, builders};

/// The settings of a [`SparseBatchNorm`]. An `f64` converts as its `eps`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SparseBatchNormConfig {
    /// Added to the variance under the square root. The default is 1e-5.
    pub eps: f64,
    /// The weight of the *old* running statistics, unlike BatchNorm's. The default is 0.9.
    pub momentum: f64,
    /// Whether there are a `weight` and a `bias`. The default is `true`.
    pub affine: bool,
    /// The slope of the activation below 0: 0 is ReLU, and 1, the default, is none.
    pub leakiness: f64,
    /// In training, `xh` becomes `xh * (1 + noise * a) + noise * b`, where each channel draws the
    /// standard normals `a` and `b` at each step. The default is 0.
    pub noise: f64,
    /// Decides the noise. The default is a random seed.
    pub seed: Option<u64>,
}

impl Default for SparseBatchNormConfig {
    fn default() -> Self {
        Preset::SPARSECONVNET_LUA.eps.into()
    }
}

impl From<f64> for SparseBatchNormConfig {
    fn from(eps: f64) -> Self {
        Self { eps, momentum: 0.9, affine: true, leakiness: 1.0, noise: 0.0, seed: None }
    }
}

/// BatchNorm over a matrix `[active sites, planes]`, with any number of sites.
#[derive(Clone, Debug)]
pub struct SparseBatchNorm {
    recipe: Recipe,
    running: Running,
    noise: f64,
    /// Gives each training step its seed.
    seeds: Arc<Mutex<Rng>>,
}

/// Makes a [`SparseBatchNorm`] from `running_mean` and `running_var` (or `runningMean` and
/// `runningVar`) and, if it is affine, `weight` and `bias`.
pub fn sparse_batch_norm<C: Into<SparseBatchNormConfig>>(
    planes: usize,
    config: C,
    vb: VarBuilder,
) -> Result<SparseBatchNorm> {
    let SparseBatchNormConfig { eps, momentum, affine, leakiness, noise, seed } = config.into();
    let mut recipe = Recipe::new(Kind::Batch, planes, eps).checked(momentum)?;
    recipe.fusion = Activation::from_leakiness(leakiness).candle()?.into();
    Noise { strength: noise, seed: 0 }.check().candle()?;
    let names =
        [["runningMean", "running_mean"], ["runningVar", "running_var"]].map(|[old, new]| {
            if vb.contains_tensor(old) && !vb.contains_tensor(new) { old } else { new }
        });
    Ok(SparseBatchNorm {
        running: Running::load(planes, names, 1.0 - momentum, &vb)?,
        recipe: recipe.load_affine(affine, &vb)?,
        noise,
        seeds: Arc::new(Mutex::new(seed.map_or_else(Rng::new, Rng::with_seed))),
    })
}

impl SparseBatchNorm {
    builders!(activation);

    /// The parameters, if it is affine.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.recipe.weight_and_bias()
    }

    /// The running mean.
    pub fn running_mean(&self) -> &Tensor {
        &self.running.mean
    }

    /// The running variance, which is unbiased.
    pub fn running_var(&self) -> &Tensor {
        &self.running.variance
    }

    /// [`forward_t`](ModuleT::forward_t) with a residual or a mask.
    pub fn forward_with(&self, x: &Tensor, extras: Extras, train: bool) -> Result<Tensor> {
        let shape = x.dims();
        require!(shape.len() == 2, "x", "the shape [sites, planes]", "{shape:?}");
        let statistics = self.running.statistics(train);
        if !train || self.noise == 0.0 {
            return self.recipe.run(x, extras, statistics);
        }
        // A refused call uses up no seed.
        let mut seeds = self.seeds.lock().unwrap_or_else(PoisonError::into_inner);
        let mut next = seeds.clone();
        let mut recipe = self.recipe.clone();
        recipe.spec.noise = Some(Noise { strength: self.noise, seed: next.u64(..) });
        let y = recipe.run(x, extras, statistics)?;
        *seeds = next;
        Ok(y)
    }
}

impl ModuleT for SparseBatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.forward_with(x, Extras::new(), train)
    }
}
