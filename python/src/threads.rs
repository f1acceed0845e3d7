//! Running the engine beside Python's threads and processes.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::LocalKey;

use normkit::{Engine, Executor, Operands, Serial};
use pyo3::Python;

use crate::array::Pass;
use crate::collective::{Exchange, Link};
use crate::error::Result;

/// Smaller calls keep the interpreter's lock, since winning it back can take longer than they do.
const LONG_CALL: usize = 1 << 15;

/// Runs a pass on this thread's engine.
pub fn run_on(
    engine: &'static LocalKey<RefCell<Engine>>,
    py: Python,
    operands: &mut Operands,
    pass: Pass,
    exchange: Option<&Exchange>,
) -> Result<()> {
    let is_long = operands.plan().shape().iter().product::<usize>() >= LONG_CALL;
    let mut link = exchange.map(Link::to);
    let run = || {
        engine.with_borrow_mut(|engine| match (pass, &mut link) {
            (Pass::Forward(saved), None) => operands.forward(engine, saved),
            (Pass::Forward(saved), Some(link)) => {
                operands.forward_across(engine, saved, link).map(drop)
            }
            (Pass::Backward(saved), None) => operands.backward(engine, saved),
            (Pass::Backward(saved), Some(link)) => operands.backward_across(engine, saved, link),
            (Pass::Repeat(saved), _) => operands.repeat(engine, saved),
        })
    };
    let outcome = if is_long { py.detach(run) } else { run() };
    // If the collective failed, its own exception is the one raised.
    outcome
        .map_err(|error| link.and_then(|link| link.raised).map_or_else(|| error.into(), Into::into))
}

/// One more in a forked process than in its parent. Reading it needs no system call.
static GENERATION: AtomicU32 = AtomicU32::new(1);

pub fn watch_forks() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        // SAFETY: the handler only changes an atomic, and the module is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

/// Uses a pool only in the process that first did. A fork has none of the pool's threads, and would
/// wait for them for ever.
pub struct ForkSafe<E> {
    pub pool: E,
    /// That process's generation, or 0.
    pub owner: &'static AtomicU32,
}

impl<E: Executor> ForkSafe<E> {
    fn usable(&self) -> &dyn Executor {
        let process = GENERATION.load(Ordering::Relaxed);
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

    fn spins(&self) -> bool {
        self.pool.spins()
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        self.usable().run(jobs, job);
    }
}
