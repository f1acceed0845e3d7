//! Where the threads come from.

/// A source of threads. Implement it to run on a pool that the host program already has, since two
/// pools fight over the cores.
///
/// ```
/// use normkit::{Engine, Executor};
///
/// struct Scoped(usize);
///
/// impl Executor for Scoped {
///     fn threads(&self) -> usize {
///         self.0
///     }
///
///     fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
///         std::thread::scope(|scope| {
///             for index in 0..jobs {
///                 scope.spawn(move || job(index));
///             }
///         });
///     }
/// }
///
/// let engine = Engine::new().with_executor(Scoped(4));
/// assert_eq!(engine.threads(), 4);
/// ```
pub trait Executor: Send + Sync {
    /// How many jobs can run at once. It is asked anew for each large call.
    fn threads(&self) -> usize;

    /// Calls `job` with each index in `0..jobs`, and returns when all have finished. The jobs never
    /// wait for each other, so they may run in any order and on any threads, the caller's too.
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync));

    /// Whether idle threads spin between calls, as OpenMP's do. Smaller calls are then shared out.
    fn spins(&self) -> bool {
        false
    }
}

/// Runs everything on the calling thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serial;

impl Executor for Serial {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..jobs).for_each(job);
    }
}

/// Runs on the calling thread and on rayon's current pool.
#[cfg(feature = "rayon")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rayon {
    /// The most threads to use, if not all of the pool's.
    pub max_threads: Option<usize>,
}

#[cfg(feature = "rayon")]
impl Executor for Rayon {
    fn threads(&self) -> usize {
        rayon::current_num_threads().min(self.max_threads.unwrap_or(usize::MAX))
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        use std::sync::atomic::{AtomicUsize, Ordering};

        const SPINS: usize = 2000;
        let running = &AtomicUsize::new(jobs.saturating_sub(1));
        rayon::in_place_scope(|scope| {
            for index in 1..jobs {
                scope.spawn(move |_| {
                    job(index);
                    running.fetch_sub(1, Ordering::Relaxed);
                });
            }
            (0..jobs.min(1)).for_each(job);
            // The others finish at about the same time, and sleeping costs more than a small call.
            let unfinished = |_: &usize| running.load(Ordering::Relaxed) > 0;
            (0..SPINS).take_while(unfinished).for_each(|_| std::hint::spin_loop());
        });
    }
}
