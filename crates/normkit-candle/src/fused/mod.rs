//! A call on the CPU engine, as one node of candle's graph.

mod engine;
mod node;
mod plan;
mod storage;

use candle_core::{Result, Tensor};
use normkit::{Estimator, Forward, Momentum, Saved};

pub use engine::with_engine;
pub use storage::element_type;

use crate::call::{Call, Running, Statistics};
use plan::Plan;
use storage::{Buffer, Readable, Written};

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
            Statistics::Summary(summary, increment) => {
                pass = increment.into_iter().fold(pass.summary(summary), Forward::increment);
            }
        }
        if let Some(residual) = &residual {
            pass = pass.residual(residual.input());
        }
        if let Some(saved) = saved {
            pass = pass.save(saved);
        }
        with_engine(|engine| norm.forward(engine, pass))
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
