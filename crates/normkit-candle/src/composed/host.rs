//! What the CPU engine does for a call on another device: checks, noise and DataNorm's increment.

use candle_core::{DType, Device, Result, Tensor};
use normkit::{Estimator, Forward, Momentum, Norm, Summary};

use crate::call::{Call, Extras, Noise, Statistics};
use crate::error::IntoCandle;
use crate::fused::{self, with_engine};
use crate::recipe::Recipe;

/// Makes the engine's own checks, on the call's sizes and on its settings with no data.
pub fn check(call: &Call, mask: Option<&Tensor>) -> Result<()> {
    let recipe = call.recipe;
    let norm = recipe.kind.norm(call.x.dims(), recipe.layout).candle()?;
    let norm = call.extras.offsets.into_iter().try_fold(norm, Norm::offsets).candle()?;
    if let Some(mask) = mask {
        let _ = norm.mask(&vec![true; mask.elem_count()], mask.dims()).candle()?;
    }
    with_engine(|engine| {
        let mut norm = Norm::sparse(0, 1)?.eps(recipe.eps).activation(recipe.fusion.activation);
        if recipe.fusion.slopes.is_some() {
            norm = norm.prelu(&[0f32]);
        }
        let (mut nothing, mut mean, mut variance) = ([0f32; 0], [0f32], [0f32]);
        let mut pass = Forward::in_place(&mut nothing);
        if let Statistics::Tracked(running) = call.statistics {
            let momentum = Momentum::New(running.momentum);
            pass = pass.track(&mut mean, &mut variance, momentum, Estimator::Unbiased);
        }
        norm.forward(engine, pass)
    })
}

/// Each channel's gain and shift of `xh`, which are read from the outputs for 0 and for 1.
pub fn noise(channels: usize, (strength, seed): Noise) -> Result<[Vec<f64>; 2]> {
    let (zeros, ones) = (vec![0.0; channels], vec![1.0; channels]);
    let mut shifts = [&zeros[..], &ones].concat();
    with_engine(|engine| {
        let probe = Norm::sparse(2, channels)?.eps(0.0).noise(strength, seed);
        probe.forward(engine, Forward::in_place(&mut shifts).given(&zeros, &ones))
    })?;
    let gains =
        shifts.split_off(channels).iter().zip(&shifts).map(|(at_1, at_0)| at_1 - at_0).collect();
    Ok([gains, shifts])
}

/// Makes the engine's checks of a summary for inputs of this rank.
pub fn check_summary(recipe: &Recipe, rank: usize, summary: &Summary) -> Result<()> {
    let mut shape = vec![1; rank];
    shape[0] = 0;
    shape[recipe.channel_axis(rank)] = recipe.features;
    summarize(recipe, &Tensor::zeros(shape, DType::F32, &Device::Cpu)?, summary, None)
}

/// Makes the increment from a copy of `x`, since its sums need f64.
pub fn summarize(
    recipe: &Recipe,
    x: &Tensor,
    summary: &Summary,
    increment: Option<&mut Summary>,
) -> Result<()> {
    let x = x.detach().to_device(&Device::Cpu)?;
    let bare = Recipe::new(recipe.kind, recipe.features, recipe.eps);
    let recipe = &Recipe { layout: recipe.layout, ..bare };
    let statistics = Statistics::Summary(summary, increment);
    fused::run(Call { recipe, x: &x, extras: Extras::new(), statistics, noise: None }).map(drop)
}
