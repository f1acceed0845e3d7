//! A token's layer or RMS norm, which costs less than describing the call would.

use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{DType, Layout, Storage, Tensor, WithDType};
use normkit::backend::Short;
use normkit::bf16;

use super::cpu::ENGINE;
use crate::recipe::Recipe;

/// The output, if the call is a short one on dense F32 or BF16 tensors that need no gradient.
pub fn run_short(recipe: &Recipe, x: &Tensor) -> Option<Tensor> {
    match x.dtype() {
        DType::F32 => run::<f32>(recipe, x),
        DType::BF16 => run::<bf16>(recipe, x),
        _ => None,
    }
}

fn run<T: Short + WithDType>(recipe: &Recipe, x: &Tensor) -> Option<Tensor> {
    let (weight, bias, width) = (recipe.weight.as_ref()?, recipe.bias.as_ref(), *x.dims().last()?);
    let is_constant =
        |vector: &Tensor| matches!(*vector.dims(), [len] if len == width) && !vector.track_op();
    if x.track_op()
        || !recipe.fusion.is_none()
        || !is_constant(weight)
        || !bias.is_none_or(is_constant)
    {
        return None;
    }
    let (input, weight, bias) =
        (x.storage_and_layout(), weight.storage_and_layout(), bias.map(Tensor::storage_and_layout));
    let (input, weight) = (values::<T>(&input.0, input.1)?, values(&weight.0, weight.1)?);
    let bias = match &bias {
        Some((storage, layout)) => Some(values(storage, layout)?),
        None => None,
    };
    let y =
        ENGINE.with_borrow(|engine| engine.normalize_short(&recipe.spec, input, weight, bias))?;
    Some(Tensor::from_storage(
        Storage::Cpu(T::to_cpu_storage_owned(y)),
        x.shape(),
        BackpropOp::none(),
        false,
    ))
}

fn values<'a, T: WithDType>(storage: &'a Storage, layout: &Layout) -> Option<&'a [T]> {
    let Storage::Cpu(all) = storage else { return None };
    // Asking for another type would build an error, with its backtrace.
    let all = (all.dtype() == T::DTYPE).then(|| T::cpu_storage_as_slice(all).ok())??;
    layout.contiguous_offsets().and_then(|(start, end)| all.get(start..end))
}
