//! Checks a back end against a reference that shares no arithmetic with any of them.
//!
//! A [`Case`] describes a call as plain data. [`check`] makes its [`Inputs`], has a [`Backend`]
//! fill its [`Outputs`], and holds every value to the documented bounds.
//!
//! ```
//! use normkit::{Activation, Engine};
//! use normkit_testkit::{Case, Operation, check, random_case};
//!
//! let case = Case { activation: Activation::Silu, ..Case::new(Operation::Batch, &[2, 3, 7, 7]) };
//! check(&mut Engine::new(), &case)?;
//! check(&mut Engine::new(), &random_case(17, 1000))?;
//! # Ok::<(), normkit_testkit::Failure>(())
//! ```

mod backend;
mod case;
mod conformance;
mod distribution;
mod geometry;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod inputs;
mod judge;
mod outputs;
mod random;
pub mod reference;
mod scenarios;
mod tensor;
mod timing;

pub use backend::{Backend, CpuCall};
pub use case::{
    Case, Gradients, Mask, MaskPattern, Modulation, Operation, Placements, Sharing, Statistics,
};
pub use conformance::{Conformance, conformance_cases, modulated_conformance_cases};
pub use distribution::Distribution;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub use gpu::{EverySchedule, GpuCall, supports};
pub use inputs::Inputs;
pub use judge::{Failure, check, judge, run, tolerance, unit_in_last_place};
pub use outputs::{Outputs, Quantity};
pub use random::{
    ACTIVATIONS, random_case, random_modulated_case, random_options, random_settings, random_shape,
};
pub use scenarios::{SCENARIOS, Scenario};
pub use tensor::{Placement, Tensor};
pub use timing::time_by_turns;
