//! What rewritten code does at each call. `_convert/running` sorts the callees once, and has the
//! rare cases.
//!
//! Between a model's operators the interpreter's caches are cold, and a Python function costs 2 µs.
//! In Python, these decisions would make a small transformer a sixth slower than its original.

pub mod arithmetic;
pub mod entering;
pub mod layers;
pub mod norm;
pub mod route;
pub mod trust;
pub mod views;
pub mod waiting;
