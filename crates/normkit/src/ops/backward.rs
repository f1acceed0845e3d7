//! The backward pass.

use super::saved::{Origin, SavedCall};
use super::{Norm, Saved};
use crate::cpu::{BackwardTensors, Engine, Flow, Gradients, Normalizer};
use crate::math::Moments;
use crate::problem::{Activation, Input, Output, Result, ensure};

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
    pub(super) tensors: BackwardTensors<'a>,
    pub(super) gradients: Gradients<'a>,
    pub(super) saved: &'a Saved,
}

impl<'a> Backward<'a> {
    /// Takes the forward pass's input, the gradient of its output, and what it saved.
    pub fn new(x: impl Into<Input<'a>>, dy: impl Into<Input<'a>>, saved: &'a Saved) -> Self {
        let tensors = BackwardTensors { x: x.into(), dy: dy.into(), residual: None, signs: None };
        Self { tensors, gradients: Gradients::default(), saved }
    }

    /// Supplies the forward pass's residual. It is read only where
    /// [the activation needs it](Activation::backward_needs_residual).
    pub fn residual(mut self, residual: impl Into<Input<'a>>) -> Self {
        self.tensors.residual = Some(residual.into());
        self
    }

    /// Asks for the input's gradient.
    pub fn dx(mut self, dx: impl Into<Output<'a>>) -> Self {
        self.gradients.dx = Some(dx.into());
        self
    }

    /// Asks for the residual's gradient.
    pub fn dresidual(mut self, dresidual: impl Into<Output<'a>>) -> Self {
        self.gradients.dresidual = Some(dresidual.into());
        self
    }

    /// Asks for the weight's gradient.
    pub fn dweight(mut self, dweight: impl Into<Output<'a>>) -> Self {
        self.gradients.dweight = Some(dweight.into());
        self
    }

    /// Asks for the bias's gradient.
    pub fn dbias(mut self, dbias: impl Into<Output<'a>>) -> Self {
        self.gradients.dbias = Some(dbias.into());
        self
    }

    /// Asks for the gradient of PReLU's slopes.
    pub fn dslopes(mut self, dslopes: impl Into<Output<'a>>) -> Self {
        self.gradients.dslopes = Some(dslopes.into());
        self
    }
}

impl Norm<'_> {
    /// Runs the backward pass. The norm must have the settings and parameters of the forward pass.
    pub fn backward(&self, engine: &mut Engine, call: Backward<'_>) -> Result<()> {
        let Backward { mut tensors, gradients, saved } = call;
        ensure!(saved.device.is_none(), "saved", "the record of a pass on the CPU", "a GPU's");
        let origin = self.check_record(&mut tensors, saved)?;
        self.run_backward(engine, tensors, gradients, &saved.moments, origin)
    }

    /// Also leaves in `tensors` the residual or the signs, whichever the pass reads.
    pub(super) fn check_record<'b>(
        &self,
        tensors: &mut BackwardTensors<'b>,
        saved: &'b Saved,
    ) -> Result<Origin> {
        ensure!(saved.call.is_some(), "saved", "the record of a forward pass", "an empty one");
        let SavedCall { identity: found, origin, residual } = saved.call.expect("checked above");
        let expected = self.identity(tensors.x.dtype());
        ensure!(found == expected, "saved", "the record of {expected:?}", "that of {found:?}");

        let activation = self.problem.activation;
        let supplied = tensors.residual.is_some();
        ensure!(residual || !supplied, "residual", "none, as in the forward pass", "one");
        if !activation.backward_needs_residual() {
            tensors.residual = None;
            tensors.signs = (residual && activation.has_two_slopes()).then_some(&saved.signs);
        } else if residual {
            ensure!(supplied, "residual", "the forward pass's, which {activation:?} needs", "none");
        }
        Ok(origin)
    }

    pub(super) fn run_backward(
        &self,
        engine: &mut Engine,
        tensors: BackwardTensors<'_>,
        gradients: Gradients<'_>,
        moments: &[Moments],
        origin: Origin,
    ) -> Result<()> {
        self.problem.check()?;
        self.check_backward(&tensors, &gradients)?;
        if origin == Origin::Measured && gradients.dx.is_some() {
            self.check_own_moments(moments)?;
        }
        let normalizer = match origin {
            Origin::Nowhere => Normalizer::Nothing,
            _ => Normalizer::Moments(moments),
        };
        let flow = match origin {
            Origin::Constants | Origin::Nowhere => Flow::Frozen,
            Origin::Input | Origin::Measured => Flow::Own,
        };
        engine.backward(&self.problem_for(origin), tensors, gradients, normalizer, flow)
    }

    pub(super) fn check_backward(
        &self,
        tensors: &BackwardTensors,
        gradients: &Gradients,
    ) -> Result<()> {
        let view = &self.problem.view;
        for (name, tensor) in [
            ("x", Some(tensors.x)),
            ("dy", Some(tensors.dy)),
            ("residual", tensors.residual),
            ("dx", gradients.dx.as_ref().map(Output::as_input)),
            ("dresidual", gradients.dresidual.as_ref().map(Output::as_input)),
        ] {
            tensor.map_or(Ok(()), |tensor| tensor.check_tensor(name, view, tensors.x.dtype()))?;
        }
        let activation = self.problem.activation;
        ensure!(
            gradients.dslopes.is_none() || activation == Activation::Prelu,
            "dslopes",
            "PReLU as the activation",
            "{activation:?}"
        );
        for (name, gradient, len) in [
            ("dweight", &gradients.dweight, view.parameters()),
            ("dbias", &gradients.dbias, view.parameters()),
            ("dslopes", &gradients.dslopes, self.problem.slopes.map_or(0, |slopes| slopes.len())),
        ] {
            gradient.as_ref().map_or(Ok(()), |values| values.as_input().check_vector(name, len))?;
        }
        Ok(())
    }

    /// The input's gradient sums over every value behind a statistic, so all of them must be here.
    fn check_own_moments(&self, moments: &[Moments]) -> Result<()> {
        let view = &self.problem.view;
        let mut expected = view.elements();
        if let Some(mask) = &self.problem.mask {
            let mut live = 0;
            mask.for_each_run(&mut |run, repeats| {
                live += repeats * run.iter().filter(|&&value| value).count();
            });
            expected = live * view.axes.channels;
        }
        let found: f64 = moments.iter().map(Moments::count).sum();
        ensure!(
            found == expected as f64,
            "moments",
            "those of the {expected} values in x, for its gradient",
            "those of {found}"
        );
        Ok(())
    }
}
