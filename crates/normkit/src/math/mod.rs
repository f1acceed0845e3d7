//! Scalar formulas: nothing here loops over a tensor.

mod cost;
mod moments;
mod noise;
mod running;
mod summary;

pub use cost::{Cost, Costs};
pub use moments::Moments;
pub use noise::Noise;
pub use running::{Estimator, Momentum, Preset};
pub use summary::{Counting, Summary, check_decay};

pub(crate) use running::Running;
