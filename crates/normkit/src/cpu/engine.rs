//! The value that runs calls: an instruction set, threads and scratch memory.

use std::fmt;
use std::sync::Arc;

use super::driver::Scratch;
use super::{Executor, Serial, SimdLevel};
use crate::math::Moments;
use crate::problem::{Error, Result};

/// Runs norms on the CPU. Keep one for each calling thread: it holds the scratch memory, so a call
/// like an earlier one allocates nothing.
///
/// ```
/// use normkit::{Engine, Serial};
///
/// let on_every_core = Engine::new();
/// let on_this_thread = Engine::new().with_executor(Serial);
/// assert!(on_every_core.threads() >= on_this_thread.threads());
/// ```
pub struct Engine {
    pub(super) level: SimdLevel,
    pub(super) executor: Arc<dyn Executor>,
    pub(super) single: Scratch<f32>,
    pub(super) double: Scratch<f64>,
    /// Room for the statistics that a call needs and its caller does not keep.
    pub(crate) spare: Vec<Moments>,
}

impl Engine {
    /// An engine on the best instruction set and, with the `rayon` feature, on rayon's threads.
    /// Small inputs stay on the calling thread.
    pub fn new() -> Self {
        let engine = Self::empty(SimdLevel::best(), Arc::new(Serial));
        #[cfg(feature = "rayon")]
        let engine = engine.with_executor(super::Rayon::default());
        engine
    }

    fn empty(level: SimdLevel, executor: Arc<dyn Executor>) -> Self {
        Self {
            level,
            executor,
            single: Scratch::default(),
            double: Scratch::default(),
            spare: Vec::new(),
        }
    }

    /// Takes its threads from `executor`.
    #[must_use]
    pub fn with_executor(self, executor: impl Executor + 'static) -> Self {
        Self { executor: Arc::new(executor), ..self }
    }

    /// Uses one instruction set, which the processor must have.
    pub fn with_level(self, level: SimdLevel) -> Result<Self> {
        if !level.is_available() {
            return Err(Error::Unsupported(level.to_string()));
        }
        Ok(Self { level, ..self })
    }

    /// The instruction set in use.
    pub fn level(&self) -> SimdLevel {
        self.level
    }

    /// The most threads that a call uses.
    pub fn threads(&self) -> usize {
        self.executor.threads().max(1)
    }

    /// The scratch memory held. A [clone](Clone) has the same settings and starts with none.
    pub fn scratch_bytes(&self) -> usize {
        self.single.bytes() + self.double.bytes() + self.spare.capacity() * size_of::<Moments>()
    }

    /// Shares out parts of some work that needs no scratch memory.
    #[inline]
    pub(crate) fn for_each<P: Send>(
        &mut self,
        parts: impl ExactSizeIterator<Item = P>,
        work: impl Fn(P) + Sync,
    ) {
        let threads = if parts.len() > 1 { self.threads() } else { 1 };
        self.single.workers(threads).for_each(&*self.executor, parts, work);
    }
}

impl Default for Engine {
    fn default() -> Self {
        Self::new()
    }
}

impl Clone for Engine {
    fn clone(&self) -> Self {
        Self::empty(self.level, Arc::clone(&self.executor))
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Engine").field("level", &self.level).finish_non_exhaustive()
    }
}
