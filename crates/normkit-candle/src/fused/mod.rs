//! A call on an engine, as one node of candle's graph.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod node;
mod pass;
mod short;
mod storage;

use candle_core::{DType, Result, Tensor};
use normkit::{Error, Operand, Saved, Summary};

pub use pass::has_kernels;
pub use short::run_short;

use crate::call::{Call, Named, Statistics};
use crate::error::IntoCandle;
use pass::{Direction, in_own_order};
use storage::Buffer;

/// Returns the output and, after an add, the total; or `None` if the engine lacks this form.
pub fn run(call: &mut Call) -> Result<Option<(Tensor, Option<Tensor>)>> {
    let (x, update) = (call.x, call.update());
    let mut saved = call.has_gradients().then(Saved::new);
    let (mut state, mut outputs) = (Vec::new(), Named::new());
    let offsets = call
        .offsets
        .map(|offsets| Tensor::from_iter(offsets.iter().map(|&at| at as i64), x.device()))
        .transpose()?;
    match &call.statistics {
        Statistics::Own => {}
        Statistics::Given(running) => {
            state = vec![
                (Operand::RunningMean, running.mean.detach()),
                (Operand::RunningVar, running.variance.detach()),
            ];
        }
        // The engine updates copies, so that no write lock is held beside the read locks.
        Statistics::Tracked(running) => {
            for (operand, variable) in
                [(Operand::RunningMean, &running.mean), (Operand::RunningVar, &running.variance)]
            {
                outputs.push((operand, Buffer::copy_of(operand, variable)?));
            }
        }
        Statistics::Summary(summary, increment) => {
            let parts = [&summary.batch_size, &summary.batch_sum, &summary.batch_square_sum];
            for (operand, part) in Operand::SUMMARY.into_iter().zip(parts) {
                state.push((operand, Tensor::new(&part[..], x.device())?));
            }
            if increment.is_some() {
                let shape = (3, call.features()).into();
                outputs.push((Operand::Increment, Buffer::new(shape, DType::F64, x.device())?));
            }
        }
    }
    let (plan, adds) = (&call.plan, call.get(Operand::Branch).is_some());
    for operand in adds.then_some(Operand::Total).into_iter().chain([Operand::Y]) {
        outputs.push((operand, Buffer::like(plan, operand, x)?));
    }

    let others = state.iter().map(|(operand, tensor)| (*operand, tensor));
    let inputs = call
        .inputs
        .iter()
        .copied()
        .chain(others)
        .chain(offsets.iter().map(|at| (Operand::Offsets, at)));
    match pass::run(
        plan,
        x.device(),
        inputs,
        &mut outputs,
        Direction::Forward(update, saved.as_mut()),
    )? {
        Err(Error::Unsupported(_)) => return Ok(None),
        outcome => outcome.candle()?,
    }

    // SAFETY: the pass succeeded.
    let mut last = || unsafe { outputs.pop().expect("one of those pushed").1.written() };
    let y = match saved {
        Some(saved) => node::attach(last(), saved, &call.inputs, offsets)?,
        None => last().into(),
    };
    let total = adds.then(|| in_own_order(plan, last().into())).transpose()?;
    match &mut call.statistics {
        Statistics::Tracked(running) => {
            running.variance.set(&last().into())?;
            running.mean.set(&last().into())?;
        }
        Statistics::Summary(_, Some(increment)) => {
            let [batch_size, batch_sum, batch_square_sum] =
                Tensor::from(last()).to_vec2()?.try_into().expect("three rows");
            **increment = Summary { batch_size, batch_sum, batch_square_sum };
        }
        _ => {}
    }
    Ok(Some((in_own_order(plan, y)?, total)))
}
