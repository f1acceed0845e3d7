//! Jobs on a thread pool that is written in C or C++.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};

/// An [`Executor`](crate::Executor)'s jobs, behind the pointer that such a pool hands to its
/// callback. A panic must not unwind through the pool, so it waits here for the calling thread.
pub struct ForeignJobs<'a> {
    job: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl ForeignJobs<'_> {
    /// Gives `pool` the pointer, and then goes on with any job's panic.
    pub fn lend<T>(job: &(dyn Fn(usize) + Sync), pool: impl FnOnce(*mut c_void) -> T) -> T {
        let jobs = ForeignJobs { job, panic: Mutex::new(None) };
        let outcome = pool((&raw const jobs).cast_mut().cast());
        let panic = jobs.panic.into_inner().unwrap_or_else(PoisonError::into_inner);
        panic.map_or(outcome, |payload| panic::resume_unwind(payload))
    }

    /// Runs some of the jobs, on any thread.
    ///
    /// # Safety
    ///
    /// `context` is the pointer from a [`lend`](Self::lend) that does not return before this does.
    pub unsafe fn call(context: *mut c_void, indices: Range<usize>) {
        // SAFETY: the caller's promise, and the jobs are `Sync`.
        let jobs = unsafe { &*context.cast::<Self>() };
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| indices.for_each(jobs.job))) {
            *jobs.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
}
