//! The questions that a converted model asks around each of its layers.
//!
//! Between a model's operators the interpreter's caches are cold, and a Python function costs 2 µs.
//! These would make a small transformer a sixth slower than its original.

mod trust;
mod waiting;

pub use trust::{Places, Watch, doubt};
pub use waiting::{Deferred, force, share};
