//! The CPU engine, on candle's threads.

use std::cell::RefCell;

use candle_core::Result;
use candle_core::utils::barrier_pool;
use normkit::{Backward, Engine, Executor, Forward, Norm};

use super::Summarizing;
use super::plan::Plan;
use crate::error::IntoCandle;

/// The pool of candle's element-wise operations, whose threads still spin when a norm follows one.
struct CandleThreads;

impl Executor for CandleThreads {
    fn threads(&self) -> usize {
        barrier_pool().n_workers() + 1
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        barrier_pool().execute_chunked(jobs, |indices| indices.for_each(job));
    }
}

thread_local! {
    static ENGINE: RefCell<Engine> = RefCell::new(Engine::new().with_executor(CandleThreads));
}

pub fn with_engine(pass: impl FnOnce(&mut Engine) -> normkit::Result<()>) -> Result<()> {
    ENGINE.with_borrow_mut(pass).candle()
}

/// Gives `pass` the norm with the plan's mask and offsets.
fn run(
    plan: &Plan,
    norm: Norm,
    pass: impl FnOnce(&Norm, &mut Engine) -> normkit::Result<()>,
) -> Result<()> {
    let live: Vec<bool>;
    let mut norm = plan.offsets.as_deref().into_iter().try_fold(norm, Norm::offsets).candle()?;
    if let Some(mask) = &plan.mask {
        live = mask.flatten_all()?.to_vec1::<u8>()?.into_iter().map(|byte| byte != 0).collect();
        norm = norm.mask(&live, mask.dims()).candle()?;
    }
    with_engine(|engine| pass(&norm, engine))
}

pub fn forward<'a>(
    plan: &Plan,
    norm: Norm,
    mut pass: Forward<'a>,
    summarizing: Summarizing<'a>,
) -> Result<()> {
    if let Some((summary, increment)) = summarizing {
        pass = increment.into_iter().fold(pass.summary(summary), Forward::increment);
    }
    run(plan, norm, |norm, engine| norm.forward(engine, pass))
}

pub fn backward(plan: &Plan, norm: Norm, pass: Backward) -> Result<()> {
    run(plan, norm, |norm, engine| norm.backward(engine, pass))
}
