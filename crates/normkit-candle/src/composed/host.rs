//! What the CPU engine does for a call on another device: checks, noise and DataNorm's increment.

use candle_core::{DType, Device, Result};
use normkit::{Error, Forward, Noise, Norm, Operand, Operands, Summary};

use crate::call::{Call, Statistics, stored};
use crate::error::IntoCandle;
use crate::fused::{self, with_engine};
use crate::recipe::Recipe;

/// Makes the engine's own checks, on the call's shapes and types.
pub fn check(call: &Call) -> Result<()> {
    let (x, mut operands) = (call.x, Operands::new(&call.plan));
    operands.update = call.update();
    let outputs = [Operand::Y, Operand::Total].map(|output| (output, x));
    let outputs = &outputs[..1 + usize::from(call.get(Operand::Branch).is_some())];
    for &(operand, tensor) in call.inputs.iter().chain(outputs) {
        operands.describe(operand, stored(operand, tensor.dtype())?, tensor.dims()).candle()?;
    }
    let mut describe =
        |operand, dtype, len| operands.describe(operand, stored(operand, dtype)?, &[len]).candle();
    call.offsets
        .iter()
        .try_for_each(|offsets| describe(Operand::Offsets, DType::I64, offsets.len()))?;
    if let Statistics::Summary(..) = call.statistics {
        Operand::SUMMARY
            .into_iter()
            .try_for_each(|part| describe(part, DType::F64, call.features()))?;
    }
    match operands.check_forward(true) {
        Ok(_) | Err(Error::Unsupported(_)) => Ok(()),
        Err(error) => Err(error).candle(),
    }
}

/// Each channel's gain and shift of `xh`, which are read from the outputs for 0 and for 1.
pub fn noise(channels: usize, Noise { strength, seed }: Noise) -> Result<[Vec<f64>; 2]> {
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

/// Makes the increment from a copy of `x`, since its sums need f64.
pub fn summarize(call: &Call, summary: &Summary, increment: &mut Summary) -> Result<()> {
    let (x, spec) = (call.x.detach().to_device(&Device::Cpu)?, call.plan.spec());
    let mut recipe = Recipe::new(spec.kind, call.features(), spec.eps);
    recipe.spec.channel_axis = spec.channel_axis;
    let statistics = Statistics::Summary(summary, Some(increment));
    fused::run(&mut Call::new(&recipe, &x, None, statistics)?).map(drop)
}
