//! Paddle's DataNorm.

use candle_core::{DType, Device, ModuleT, Result, Tensor, Var};
use candle_nn::{Init, VarBuilder};
use normkit::backend::check_decay;
use normkit::{Kind, Summary};

use crate::call::{Extras, Statistics};
use crate::error::IntoCandle;
use crate::recipe::{Recipe, builders};

/// The settings of a [`DataNorm`], with Paddle's defaults. An `f64` converts as its `eps`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DataNormConfig {
    /// Added to the squared distances in an increment, from 0 to 1e-3. The default is 1e-4.
    pub eps: f64,
    /// Columns form blocks of this size. In each row, a block whose first value is below 1e-7 in
    /// magnitude is dead: it enters no sum, and its output and gradients are 0. The default is none.
    pub slot_dim: Option<usize>,
    /// The weight of the old summary at each step. The default is 0.9999999.
    pub decay: f64,
    /// Whether there are a `weight` and a `bias`. The default is `false`.
    pub affine: bool,
    /// Whether a batch counts as one, instead of as its rows. The default is `false`.
    pub per_step: bool,
}

impl Default for DataNormConfig {
    fn default() -> Self {
        1e-4.into()
    }
}

impl From<f64> for DataNormConfig {
    fn from(eps: f64) -> Self {
        Self { eps, slot_dim: None, decay: Summary::DECAY, affine: false, per_step: false }
    }
}

/// Normalises each column by a summary of earlier batches: `y = (x - mean) * scale`. A training
/// call then sets `summary = decay * summary + increment`.
#[derive(Clone, Debug)]
pub struct DataNorm {
    recipe: Recipe,
    decay: f64,
    /// The size, the sum and the square sum.
    sums: [Var; 3],
}

/// Makes a [`DataNorm`] from `batch_size`, `batch_sum`, `batch_square_sum` and, if it is affine,
/// `weight` and `bias`. The first three are in f64 on the CPU, whatever the builder's type and
/// device: in f32 the decay is lost in rounding.
pub fn data_norm<C: Into<DataNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<DataNorm> {
    let DataNormConfig { eps, slot_dim, decay, affine, per_step } = config.into();
    let recipe = Recipe::new(Kind::Data { slot_dim, per_step }, num_features, eps).divided()?;
    recipe.spec.check().and(check_decay(decay)).candle()?;

    let (host, start) = (vb.clone().set_device(Device::Cpu).set_dtype(DType::F64), Summary::new(1));
    let load = |name, start: Vec<f64>| {
        Var::from_tensor(&host.get_with_hints(num_features, name, Init::Const(start[0]))?)
    };
    let sums = [
        load("batch_size", start.batch_size)?,
        load("batch_sum", start.batch_sum)?,
        load("batch_square_sum", start.batch_square_sum)?,
    ];
    Ok(DataNorm { recipe: recipe.load_affine(affine, &vb)?, decay, sums })
}

impl DataNorm {
    builders!(activation, layout);

    /// The parameters, if it is affine.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.recipe.weight_and_bias()
    }

    /// A copy of the summary, which gives the [means](Summary::means) and [scales](Summary::scales).
    pub fn summary(&self) -> Result<Summary> {
        let [size, sum, square_sum] = self.sums.each_ref().map(|part| part.to_vec1());
        Ok(Summary { batch_size: size?, batch_sum: sum?, batch_square_sum: square_sum? })
    }

    /// [`forward_t`](ModuleT::forward_t) with a residual.
    pub fn forward_with(&self, x: &Tensor, extras: Extras, train: bool) -> Result<Tensor> {
        if !train {
            return self.recipe.run(x, extras, Statistics::Summary(&self.summary()?, None));
        }
        let (y, increment) = self.forward_deferred(x, extras)?;
        self.absorb(&increment).map(|()| y)
    }

    /// A training call that returns its increment and leaves the summary alone, so that workers can
    /// [add](Summary::add) their increments before each [absorbs](Self::absorb) the total.
    pub fn forward_deferred(&self, x: &Tensor, extras: Extras) -> Result<(Tensor, Summary)> {
        let (summary, mut increment) = (self.summary()?, Summary::default());
        let y = self.recipe.run(x, extras, Statistics::Summary(&summary, Some(&mut increment)))?;
        Ok((y, increment))
    }

    /// Sets `summary = decay * summary + increment`, but for the columns where that is not finite.
    pub fn absorb(&self, increment: &Summary) -> Result<()> {
        let mut summary = self.summary()?;
        summary.absorb(increment, self.decay).candle()?;
        let parts = [summary.batch_size, summary.batch_sum, summary.batch_square_sum];
        self.sums.iter().zip(parts).try_for_each(|(variable, part)| {
            variable.set(&Tensor::from_vec(part, self.recipe.features, variable.device())?)
        })
    }
}

impl ModuleT for DataNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.forward_with(x, Extras::new(), train)
    }
}
