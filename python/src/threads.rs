//! Running the engine beside Python's threads and processes.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::LocalKey;

use normkit::{Engine, Executor, Serial};
use pyo3::Python;

/// Smaller calls keep the interpreter's lock, since winning it back can take longer than they do.
const LONG_CALL: usize = 1 << 15;

pub fn with_engine<T: Send>(
    py: Python,
    engine: &'static LocalKey<RefCell<Engine>>,
    elements: usize,
    pass: impl FnOnce(&mut Engine) -> T + Send,
) -> T {
    let run = || engine.with_borrow_mut(pass);
    if elements < LONG_CALL { run() } else { py.detach(run) }
}

/// Uses a pool only in the process that first did. A fork has none of the pool's threads, and would
/// wait for them for ever.
pub struct ForkSafe<E> {
    pub pool: E,
    /// That process's id, or 0.
    pub owner: &'static AtomicU32,
}

impl<E: Executor> ForkSafe<E> {
    fn usable(&self) -> &dyn Executor {
        let process = std::process::id();
        match self.owner.compare_exchange(0, process, Ordering::Relaxed, Ordering::Relaxed) {
            Err(owner) if owner != process => &Serial,
            _ => &self.pool,
        }
    }
}

impl<E: Executor> Executor for ForkSafe<E> {
    fn threads(&self) -> usize {
        self.usable().threads()
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        self.usable().run(jobs, job);
    }
}
