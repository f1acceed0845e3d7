//! One description of a call, for every adapter and every back end.
//!
//! A [`Spec`] says what is computed, a [`Plan`] fits it to an input, and [`Operands`] name the
//! buffers. `check` is the only validation, and `run` hands its result to the CPU engine.

mod bind;
mod check;
mod collective;
mod foreign;
mod operand;
mod operands;
mod plan;
mod run;
mod saved;
mod spec;
mod summaries;

pub use bind::Strided;
pub use check::{Checked, Source};
pub use collective::{Collective, ReplicaGroup};
pub use foreign::ForeignJobs;
pub use operand::Operand;
pub use operands::{Operands, Update};
pub use plan::Plan;
pub use saved::Saved;
pub use spec::{Kind, Spec};

pub(crate) use operand::{Pass, Role};
