//! Threads: where they come from, and how tasks are shared among them.

mod executor;
mod workers;

#[cfg(feature = "rayon")]
pub use executor::Rayon;
pub use executor::{Executor, Serial};

pub(crate) use workers::MOST_PARTS;
pub(super) use workers::{Order, Workers, even_part};
