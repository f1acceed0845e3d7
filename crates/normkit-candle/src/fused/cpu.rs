//! The CPU engine, on candle's threads.

use std::cell::RefCell;

use candle_core::utils::barrier_pool;
use normkit::{Engine, Executor};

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
    pub static ENGINE: RefCell<Engine> = RefCell::new(Engine::new().with_executor(CandleThreads));
}
