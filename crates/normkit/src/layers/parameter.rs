//! A learned vector.

use crate::problem::Element;

/// Learned values, and their gradient from the latest backward pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter<P = f32> {
    /// The values.
    pub values: Vec<P>,
    /// Overwritten by each backward pass.
    pub gradient: Vec<P>,
}

impl<P: Element> Parameter<P> {
    /// `len` copies of `value`, with a gradient of zeros.
    pub fn filled(len: usize, value: f64) -> Self {
        Self { values: vec![P::from_f64(value); len], gradient: vec![P::default(); len] }
    }
}
