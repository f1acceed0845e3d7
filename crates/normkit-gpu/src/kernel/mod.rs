//! The kernels, in CubeCL, and what the host needs to know to launch them.
//!
//! A tensor is a matrix of vectors. A *team* of threads works on a *unit*, a rectangle of it, and
//! a cube holds several teams. Whatever a unit keeps apart (each lane of a column, or the whole of
//! a plane or row) is a *slot*, and one thread does each slot's scalar arithmetic.

// CubeCL's macro reads `if` and `for` literally: what is known at compile time must stay apart.
#![allow(clippy::collapsible_if, clippy::needless_range_loop, clippy::manual_is_multiple_of)]

mod abi;
mod access;
mod activation;
mod backward;
mod band;
mod coefficients;
mod emit;
mod forward;
mod merge;
mod moments;
mod ptx;
mod ragged;
mod running;
mod summary;
mod team;
mod unit;
mod variant;

pub(crate) use abi::{Arguments, Number, Role, Size};
#[cfg(feature = "wgpu")]
pub(crate) use emit::wgsl_source;
#[cfg(feature = "cuda")]
pub(crate) use emit::{SOURCES, cuda_source};
pub(crate) use normkit::backend::Source;
pub(crate) use variant::{Buffer, Curve, Focus, Form, Job, MASK_AXES, Variant, Walk};
