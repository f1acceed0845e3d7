//! Sharing tasks among workers.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use smallvec::SmallVec;

use super::Executor;
use crate::cpu::simd::finish_streaming;

/// Up to this many parts, [`Workers::for_each`] allocates nothing.
pub const MOST_PARTS: usize = 64;

/// Part `index` of `0..len` cut into `parts` that differ by at most one.
#[inline]
pub fn even_part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let (size, longer) = if parts == 1 { (len, 0) } else { (len / parts, len % parts) };
    let start = |index: usize| index * size + index.min(longer);
    start(index)..start(index + 1)
}

/// The direction in which a worker goes through its share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Forward,
    /// For a second pass: it starts on what the first left in the cache.
    Reverse,
}

/// Workers, each with memory of its own.
#[derive(Default)]
pub struct Workers<W> {
    all: Vec<Worker<W>>,
    active: usize,
}

/// Aligned so that no two cursors share a pair of cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Worker<W> {
    taken: AtomicUsize,
    memory: Mutex<W>,
}

impl<W: Default + Send> Workers<W> {
    /// Sets the number of workers, and returns their memory.
    pub fn activate(&mut self, workers: usize) -> impl Iterator<Item = &mut W> {
        self.active = workers;
        if self.all.len() < workers {
            self.all.resize_with(workers, Worker::default);
        }
        self.all[..workers].iter_mut().map(Worker::memory)
    }

    /// The sum of `measure` over every worker's memory.
    pub fn total(&self, measure: impl Fn(&W) -> usize) -> usize {
        self.all.iter().filter_map(|worker| Some(measure(&*worker.memory.lock().ok()?))).sum()
    }

    /// Runs each task once. A worker does its own run of neighbouring tasks, which keeps data in
    /// the same core from pass to pass, and then helps the others.
    pub fn share(
        &mut self,
        executor: &dyn Executor,
        tasks: usize,
        order: Order,
        run: &(dyn Fn(&mut W, usize) + Sync),
    ) {
        let count = self.active.min(tasks).max(1);
        let workers = &mut self.all[..count];
        let nth = |share: &Range<usize>, taken: usize| match order {
            Order::Forward => share.start + taken,
            Order::Reverse => share.end - 1 - taken,
        };
        if let [only] = workers {
            (0..tasks).for_each(|taken| run(only.memory(), nth(&(0..tasks), taken)));
            return finish_streaming();
        }
        workers.iter_mut().for_each(|worker| *worker.taken.get_mut() = 0);
        let (workers, done) = (&*workers, AtomicUsize::new(0));
        let work = |index: usize| {
            let mut memory = workers[index].memory.lock().unwrap_or_else(PoisonError::into_inner);
            let mut finished = 0;
            for owner in (index..count).chain(0..index) {
                let (share, taken) = (even_part(tasks, count, owner), &workers[owner].taken);
                while taken.load(Ordering::Relaxed) < share.len() {
                    let taken = taken.fetch_add(1, Ordering::Relaxed);
                    if taken < share.len() {
                        run(&mut memory, nth(&share, taken));
                        finished += 1;
                    }
                }
            }
            finish_streaming();
            done.fetch_add(finished, Ordering::Release);
        };
        executor.run(count, &work);
        // An executor that failed to start any job must not leave the output unwritten.
        if done.load(Ordering::Acquire) < tasks {
            work(0);
        }
    }

    /// Shares out parts of some work that needs none of the workers' memory.
    #[inline]
    pub fn for_each<P: Send>(
        &mut self,
        executor: &dyn Executor,
        parts: impl ExactSizeIterator<Item = P>,
        work: impl Fn(P) + Sync,
    ) {
        if parts.len().min(self.active) <= 1 {
            return parts.for_each(work);
        }
        let parts: SmallVec<[_; MOST_PARTS]> = parts.map(|part| Mutex::new(Some(part))).collect();
        self.share(executor, parts.len(), Order::Forward, &|_, task| {
            let part = parts[task].lock().unwrap_or_else(PoisonError::into_inner).take();
            work(part.expect("each task runs once"));
        });
    }
}

impl<W> Worker<W> {
    fn memory(&mut self) -> &mut W {
        self.memory.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}
