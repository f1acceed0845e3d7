//! The CPU back end, from the top down: [`schedule`] cuts a problem into pieces, [`driver`] runs
//! them on [`parallel`]'s threads, and [`kernel`] loops over each in [`simd`]'s vectors.

#![deny(unsafe_code)]

mod cache;
mod copy;
mod driver;
mod engine;
mod kernel;
mod parallel;
mod schedule;
mod short;
mod simd;

pub use engine::Engine;
#[cfg(feature = "rayon")]
pub use parallel::Rayon;
pub use parallel::{Executor, Serial};
pub use short::Short;
pub use simd::SimdLevel;

pub(crate) use driver::{
    BackwardTensors, Flow, ForwardTensors, Gradients, Measured, Normalizer, Signs,
};
pub(crate) use parallel::MOST_PARTS;
pub(crate) use simd::{Real, vectorized};
