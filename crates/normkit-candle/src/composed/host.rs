//! What the CPU engine does for a call on another device: checks and DataNorm's increment.

use candle_core::{DType, Device, Result};
use normkit::{Error, Operand, Operands, Summary};

use crate::call::{Call, Statistics, stored};
use crate::error::IntoCandle;
use crate::fused;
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

/// Makes the increment from a copy of `x`, since its sums need f64.
pub fn summarize(call: &Call, summary: &Summary, increment: &mut Summary) -> Result<()> {
    let (x, spec) = (call.x.detach().to_device(&Device::Cpu)?, call.plan.spec());
    let mut recipe = Recipe::new(spec.kind, call.features(), spec.eps);
    recipe.spec.channel_axis = spec.channel_axis;
    let statistics = Statistics::Summary(summary, Some(increment));
    fused::run(&mut Call::new(&recipe, &x, None, statistics)?).map(drop)
}
