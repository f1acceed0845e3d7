//! candle's tensors as the operands of one pass.

use candle_core::{Device, Result, Tensor};
use normkit::{Operand, Operands, Plan, Saved, Update};
use smallvec::SmallVec;

use super::cpu::ENGINE;
use super::storage::{Buffer, bind};

pub enum Direction<'a> {
    Forward(Update, Option<&'a mut Saved>),
    Backward(&'a Saved),
}

#[inline]
pub fn has_kernels(device: &Device) -> Result<bool> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => super::cuda::open(device).map(|_| true),
        _ => Ok(device.is_cpu()),
    }
}

/// Runs a pass while its inputs are locked. The inner result is the engine's.
#[inline]
pub fn run<'a>(
    plan: &Plan,
    device: &Device,
    inputs: impl Iterator<Item = (Operand, &'a Tensor)>,
    outputs: &mut [(Operand, Buffer)],
    direction: Direction,
) -> Result<normkit::Result<()>> {
    let (mut locks, mut copies) = (SmallVec::<[_; 8]>::new(), Vec::new());
    let mut operands = Operands::new(plan);
    for (operand, tensor) in inputs {
        let (storage, _) = tensor.storage_and_layout();
        // SAFETY: the lock is held until the pass has run.
        if unsafe { bind(&mut operands, operand, tensor, &storage) }? {
            locks.push(storage);
            continue;
        }
        drop(storage);
        let copy = arranged(plan, operand, tensor)?;
        // SAFETY: nothing else has the copy, which is kept until then.
        let bound = unsafe { bind(&mut operands, operand, &copy, &copy.storage_and_layout().0) }?;
        assert!(bound, "a copy has the plan's strides");
        copies.push(copy);
    }
    for (operand, buffer) in outputs {
        operands.write(*operand, buffer.output()?);
    }
    if let Direction::Forward(update, _) = direction {
        operands.update = update;
    }
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => super::cuda::on_stream(device, |gpu| match direction {
            Direction::Forward(_, saved) => gpu.run_forward(&mut operands, saved, None),
            Direction::Backward(saved) => gpu.run_backward(&mut operands, saved, None),
        }),
        _ => Ok(ENGINE.with_borrow_mut(|engine| match direction {
            Direction::Forward(_, saved) => operands.forward(engine, saved),
            Direction::Backward(saved) => operands.backward(engine, saved),
        })),
    }
}

/// A copy that the engine can walk.
fn arranged(plan: &Plan, operand: Operand, tensor: &Tensor) -> Result<Tensor> {
    if !operand.follows_x() {
        return tensor.detach().force_contiguous();
    }
    let rank = plan.shape().len();
    let whole = (tensor.rank()..rank).try_fold(tensor.detach(), |tensor, _| tensor.unsqueeze(0))?;
    let order: Vec<_> = (0..rank).map(|place| plan.axis_at(place)).collect();
    in_own_order(plan, whole.permute(order)?.force_contiguous()?)
}

/// A view with the caller's order of axes, of a tensor that has them in memory order.
#[inline]
pub fn in_own_order(plan: &Plan, tensor: Tensor) -> Result<Tensor> {
    if plan.is_in_order() {
        return Ok(tensor);
    }
    let mut places = vec![0; tensor.rank()];
    (0..tensor.rank()).for_each(|place| places[plan.axis_at(place)] = place);
    tensor.permute(places)
}
