//! What a back end for another device needs.
//!
//! Its tensors convert into [`Input`](crate::Input) and [`Output`](crate::Output), which the CPU
//! engine then refuses. [`Operands::check_forward`](crate::Operands::check_forward) and its siblings
//! turn a call on them into a [`Checked`] one, and touch none of the memory.

pub use crate::call::{Checked, ForeignJobs, Source};
use crate::cpu::Real;
pub use crate::cpu::Short;
pub use crate::layers::ExtrasOf;
pub use crate::math::{Counting, check_decay};
pub use crate::problem::{
    Axes, Mask, Modulation, Owner, Problem, Span, Stored, Strides, View, ensure,
};

/// The `rate` and the polynomial `P`, highest power first, for arithmetic in `f64` or in `f32`. The
/// normal distribution's tail beyond `a` is `exp(-a^2 / 2) * u * P(u)` at `u = 1 / (1 + rate * a)`.
pub fn normal_tail(double: bool) -> (f64, &'static [f64]) {
    if double { (f64::TAIL_RATE, f64::TAIL) } else { (f32::TAIL_RATE, f32::TAIL) }
}
