//! The slice interface against the test kit's reference, at every instruction set of this machine.
//!
//! `NORMKIT_TEST_EFFORT` scales the number of random cases, and `NORMKIT_TEST_SEED` is the first of
//! their seeds. Under an emulator, set the effort to 0.1 and pass `--skip large`.

mod activations;
#[cfg(feature = "ndarray")]
mod arrays;
mod bad_calls;
mod conformance;
mod data_norm;
mod description;
mod folding;
mod half_types;
mod harness;
mod huge;
mod layers;
mod memory;
mod modulation;
mod noise;
mod properties;
mod running;
mod stages;
mod synchronized;
mod threads;
