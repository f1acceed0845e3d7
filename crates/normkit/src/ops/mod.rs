//! The public operations: they check their arguments and hand the engine a problem.

#[cfg(feature = "ndarray")]
mod arrays;
mod backward;
mod collective;
pub(crate) mod device;
mod fold;
mod forward;
mod norm;
mod saved;
mod stages;
mod synchronized;

pub use backward::Backward;
pub use collective::{Collective, ReplicaGroup};
pub use fold::{Folding, WeightLayout, fold_into_weights};
pub use forward::Forward;
pub use norm::Norm;
pub use saved::Saved;
pub use stages::update;

use norm::Family;
use saved::Origin;
