//! The operations on slices: builders that fill in a call, its stages, and folding.

#[cfg(feature = "ndarray")]
mod arrays;
mod backward;
mod fold;
mod forward;
mod norm;
mod stages;
mod synchronized;

pub use backward::Backward;
pub use fold::{Folding, WeightLayout, fold_into_weights};
pub use forward::Forward;
pub use norm::Norm;
pub use stages::update;
