//! A call on an engine, as one node of candle's graph.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod node;
mod plan;
mod storage;

use candle_core::{Device, Result, Tensor};
use normkit::{Estimator, Forward, Momentum, Saved, Summary};

pub use cpu::with_engine;
pub use storage::element_type;

use crate::call::{Call, Running, Statistics};
use plan::Plan;
use storage::{Buffer, Readable, Written};

/// DataNorm's summary, and where the batch's increment goes.
type Summarizing<'a> = Option<(&'a Summary, Option<&'a mut Summary>)>;

/// Calls a function of the back end that a plan's device has.
macro_rules! on_device {
    ($function:ident($plan:expr, $($argument:expr),*)) => {
        match $plan.x.tensor.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => crate::fused::cuda::$function($plan, $($argument),*),
            _ => crate::fused::cpu::$function($plan, $($argument),*),
        }
    };
}
use on_device;

pub fn has_kernels(device: &Device) -> Result<bool> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::open(device).map(|_| true),
        _ => Ok(device.is_cpu()),
    }
}

pub fn run(call: Call) -> Result<Tensor> {
    let plan = Plan::of(&call)?;
    let [weight, bias, slopes] = call.recipe.parameters();
    let sources = [Some(call.x), call.extras.residual, weight, bias, slopes];
    let sources = sources.map(|source| source.filter(|source| source.track_op()));
    let mut saved = sources.iter().any(Option::is_some).then(Saved::new);
    let (y, order) = (forward(&plan, call.statistics, saved.as_mut())?, plan.order);
    order.restore(match saved {
        Some(saved) => node::attach(y, plan.into_owned(), saved, sources)?,
        None => y.into(),
    })
}

fn forward(plan: &Plan, statistics: Statistics, saved: Option<&mut Saved>) -> Result<Written> {
    let mut y = Buffer::like(&plan.x.tensor)?;
    // The engine updates copies, so that no write lock is held beside the read locks.
    let mut updated: Option<(&Running, [Buffer; 2])> = None;
    plan.with_norm(|norm| {
        let (x, residual) = (plan.x.lock(), plan.residual.as_ref().map(Readable::lock));
        let (given, given_locks);
        let mut pass = Forward::new(x.input(), y.output());
        let mut summarizing = None;
        match statistics {
            Statistics::Own => {}
            Statistics::Tracked(running) => {
                let copies = [Buffer::copy_of(&running.mean)?, Buffer::copy_of(&running.variance)?];
                let (_, [mean, variance]) = updated.insert((running, copies));
                let momentum = Momentum::New(running.momentum);
                pass = pass.track(mean.output(), variance.output(), momentum, Estimator::Unbiased);
            }
            Statistics::Given(running) => {
                given = [Readable::vector(&running.mean)?, Readable::vector(&running.variance)?];
                given_locks = given.each_ref().map(Readable::lock);
                pass = pass.given(given_locks[0].input(), given_locks[1].input());
            }
            Statistics::Summary(summary, increment) => summarizing = Some((summary, increment)),
        }
        if let Some(residual) = &residual {
            pass = pass.residual(residual.input());
        }
        if let Some(saved) = saved {
            pass = pass.save(saved);
        }
        on_device!(forward(plan, norm, pass, summarizing))
    })?;
    if let Some((running, copies)) = updated {
        for (variable, copy) in [&running.mean, &running.variance].into_iter().zip(copies) {
            // SAFETY: it is a copy.
            variable.set(&unsafe { copy.written() }.into())?;
        }
    }
    // SAFETY: the pass succeeded.
    Ok(unsafe { y.written() })
}
