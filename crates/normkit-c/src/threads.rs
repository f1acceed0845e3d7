//! The caller's thread pool.

use std::ffi::c_void;
use std::ptr;

use normkit::backend::ForeignJobs;
use normkit::{Executor, Serial};

/// A thread pool. Results have the same bits for any pool and any number of threads.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NormkitThreads {
    /// How many jobs can run at once.
    pub count: usize,
    /// Calls `job(context, index)` for each index below `jobs`, and returns when all have finished.
    /// They never wait for each other, so they may run in any order and on any threads. It must not
    /// throw.
    pub run: Option<
        unsafe extern "C" fn(
            pool: *mut c_void,
            jobs: usize,
            job: unsafe extern "C" fn(context: *mut c_void, index: usize),
            context: *mut c_void,
        ),
    >,
    /// Passed to `run`.
    pub pool: *mut c_void,
}

// SAFETY: only the thread that is using the engine calls `run`.
unsafe impl Send for NormkitThreads {}
// SAFETY: as above.
unsafe impl Sync for NormkitThreads {}

impl Default for NormkitThreads {
    fn default() -> Self {
        Self { count: 1, run: None, pool: ptr::null_mut() }
    }
}

unsafe extern "C" fn run_one(context: *mut c_void, index: usize) {
    // SAFETY: the pool passes on the context that it was given.
    unsafe { ForeignJobs::call(context, index..index + 1) }
}

impl Executor for NormkitThreads {
    fn threads(&self) -> usize {
        if self.run.is_some() { self.count } else { 1 }
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        let Some(run) = self.run else { return Serial.run(jobs, job) };
        // SAFETY: the pool is alive, and returns only when every job has.
        ForeignJobs::lend(job, |context| unsafe { run(self.pool, jobs, run_one, context) });
    }
}
