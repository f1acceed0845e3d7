//! The backward pass.

use super::Norm;
use crate::call::{Operand, Operands, Saved};
use crate::cpu::Engine;
use crate::problem::{Error, Input, Output, Result};

/// The buffers of one backward pass. Only the gradients named are computed, and each overwrites
/// its output.
///
/// ```
/// use normkit::{Activation, Backward, Engine, Forward, Norm, Saved};
///
/// let (mut engine, mut saved) = (Engine::new(), Saved::new());
/// let norm = Norm::sparse(2, 1)?.activation(Activation::Relu);
/// let (x, skip, dy) = ([1.0f32, 3.0], [0.5f32; 2], [4.0f32, 7.0]);
/// let (mut y, mut dskip, mut dbias) = ([0.0f32; 2], [0.0f32; 2], [0.0f32]);
///
/// norm.forward(&mut engine, Forward::new(&x, &mut y).residual(&skip).save(&mut saved))?;
/// let call = Backward::new(&x, &dy, &saved).dresidual(&mut dskip).dbias(&mut dbias);
/// norm.backward(&mut engine, call)?;
/// assert_eq!((dskip, dbias), ([0.0, 7.0], [7.0]));
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Backward<'a> {
    saved: Option<&'a Saved>,
    /// The operands from `X` on, and from `Dx` on.
    inputs: [Option<Input<'a>>; Operand::Dtotal as usize - Operand::X as usize + 1],
    gradients: [Option<Output<'a>>; Operand::GRADIENTS.len()],
}

macro_rules! requests {
    ($($(#[$doc:meta])* $name:ident $operand:ident;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(mut self, $name: impl Into<Output<'a>>) -> Self {
            self.gradients[Operand::$operand as usize - Operand::Dx as usize] = Some($name.into());
            self
        }
    )*};
}

impl<'a> Backward<'a> {
    /// Takes the forward pass's input (after an [add](crate::Forward::add), its total), the
    /// gradient of its output, and what it saved.
    #[inline]
    pub fn new(x: impl Into<Input<'a>>, dy: impl Into<Input<'a>>, saved: &'a Saved) -> Self {
        Self::of_layer(x, dy).after(saved)
    }

    /// For [`Layer::backward_with`](crate::Layer::backward_with), which has the record.
    #[inline]
    pub fn of_layer(x: impl Into<Input<'a>>, dy: impl Into<Input<'a>>) -> Self {
        let call = Self { saved: None, inputs: Default::default(), gradients: Default::default() };
        call.reading(Operand::X, x.into()).reading(Operand::Dy, dy.into())
    }

    #[inline]
    pub(crate) fn after(self, saved: &'a Saved) -> Self {
        Self { saved: Some(saved), ..self }
    }

    /// Whether it has any of what a layer supplies.
    pub(crate) fn has_state(&self) -> bool {
        let wants = |at: Operand| self.gradients[at as usize - Operand::Dx as usize].is_some();
        self.saved.is_some()
            || [Operand::Dweight, Operand::Dbias, Operand::Dslopes].map(wants) != [false; 3]
    }

    #[inline]
    fn reading(mut self, operand: Operand, values: Input<'a>) -> Self {
        self.inputs[operand as usize - Operand::X as usize] = Some(values);
        self
    }

    /// Supplies the forward pass's residual. It is read only where
    /// [the activation needs it](crate::Activation::backward_needs_residual).
    pub fn residual(self, residual: impl Into<Input<'a>>) -> Self {
        self.reading(Operand::Residual, residual.into())
    }

    /// Supplies the forward pass's branch, which only the gate's gradient needs.
    pub fn branch(self, branch: impl Into<Input<'a>>) -> Self {
        self.reading(Operand::Branch, branch.into())
    }

    /// Supplies the gradient of the total, which joins the one that comes through the norm.
    pub fn dtotal(self, dtotal: impl Into<Input<'a>>) -> Self {
        self.reading(Operand::Dtotal, dtotal.into())
    }

    requests! {
        /// Asks for the input's gradient.
        dx Dx;
        /// Asks for the residual's gradient.
        dresidual Dresidual;
        /// Asks for the weight's gradient.
        dweight Dweight;
        /// Asks for the bias's gradient.
        dbias Dbias;
        /// Asks for the gradient of PReLU's slopes.
        dslopes Dslopes;
        /// Asks for the scale's gradient, in the scale's shape.
        dscale Dscale;
        /// Asks for the shift's gradient, in the shift's shape.
        dshift Dshift;
        /// Asks for the branch's gradient. Without a gate, that is the input's.
        dbranch Dbranch;
        /// Asks for the gate's gradient, in the gate's shape.
        dgate Dgate;
    }
}

impl Norm<'_> {
    /// Runs the backward pass. The norm must have the settings and parameters of the forward pass.
    #[inline]
    pub fn backward(&self, engine: &mut Engine, call: Backward<'_>) -> Result<()> {
        self.with_backward(call, |operands, saved| operands.backward(engine, saved))
    }

    /// Gives a back end's `pass` the operands of a backward pass, and its record.
    #[inline]
    pub fn with_backward<'a, T>(
        &'a self,
        mut call: Backward<'a>,
        pass: impl FnOnce(&mut Operands<'a>, &Saved) -> Result<T>,
    ) -> Result<T> {
        self.with_operands(|operands| {
            operands.read_from(Operand::X, &call.inputs);
            let gradients = Operand::ALL[Operand::Dx as usize..].iter().zip(&mut call.gradients);
            for (&operand, values) in gradients {
                if let Some(values) = values.take() {
                    operands.write(operand, values);
                }
            }
            pass(operands, call.saved.ok_or_else(|| Error::invalid("saved", "a record", "none"))?)
        })
    }
}
