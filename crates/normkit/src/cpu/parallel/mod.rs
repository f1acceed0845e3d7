//! Threads: where they come from, and how tasks are shared among them.

mod crew;
mod executor;
mod shared;

#[cfg(feature = "rayon")]
pub use executor::Rayon;
pub use executor::{Executor, Serial};

pub(super) use crew::{Crew, Order, even_part};
pub(super) use shared::SharedSlice;
