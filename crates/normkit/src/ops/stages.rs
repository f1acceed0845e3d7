//! The steps of a norm as separate calls.

use super::saved::Origin;
use super::{Family, Forward, Norm};
use crate::cpu::{BackwardTensors, Engine, ForwardTensors, Gradients, Normalizer};
use crate::math::Moments;
use crate::problem::{Input, Output, Problem, Result};

pub(super) const MEASURING: [Family; 4] =
    [Family::Batch, Family::Group, Family::Instance, Family::Layer];

/// The stages. Together they equal [`forward`](Self::forward) and [`backward`](Self::backward)
/// without a residual, which are faster because they finish each group while it is in cache.
impl Norm<'_> {
    /// Measures `x` into [`statistic_count`](Self::statistic_count) moments.
    ///
    /// ```
    /// use normkit::{Engine, Moments, Norm};
    ///
    /// let (mut engine, norm) = (Engine::new(), Norm::sparse(2, 1)?.eps(0.0));
    /// let (ours, theirs) = ([1.0f32, 1.0], [3.0f32, 3.0]);
    /// let (mut a, mut b) = ([Moments::default()], [Moments::default()]);
    /// norm.statistics(&mut engine, &ours, &mut a)?;
    /// norm.statistics(&mut engine, &theirs, &mut b)?;
    ///
    /// let mut y = [0.0f32; 2];
    /// norm.normalize(&mut engine, &ours, &[a[0].merge(b[0])], &mut y)?;
    /// assert_eq!(y, [-1.0, -1.0]);
    /// # Ok::<(), normkit::Error>(())
    /// ```
    pub fn statistics<'b>(
        &self,
        engine: &mut Engine,
        x: impl Into<Input<'b>>,
        moments: &mut [Moments],
    ) -> Result<()> {
        let x = x.into();
        self.check_stage(moments)?;
        self.problem.check()?;
        x.check_tensor("x", &self.problem.view, x.dtype())?;
        let tensors = ForwardTensors { x, y: None, residual: None, signs: None };
        engine.forward(&self.problem, tensors, Normalizer::Own, Some(moments))
    }

    /// Writes `xh = (x - mean) / sqrt(variance + eps)`, with no parameters, noise or activation.
    pub fn whiten<'b>(
        &self,
        engine: &mut Engine,
        x: impl Into<Input<'b>>,
        moments: &'b [Moments],
        xh: impl Into<Output<'b>>,
    ) -> Result<()> {
        let mut plain = self.clone().activation(crate::Activation::Identity);
        plain.problem = Problem { weight: None, bias: None, noise: None, ..plain.problem };
        plain.normalize(engine, x, moments, xh)
    }

    /// Writes `y = act(weight * xh + bias)`.
    pub fn normalize<'b>(
        &self,
        engine: &mut Engine,
        x: impl Into<Input<'b>>,
        moments: &'b [Moments],
        y: impl Into<Output<'b>>,
    ) -> Result<()> {
        self.forward(engine, Forward::new(x, y).measured(moments))
    }

    /// Writes the gradients of the weight and the bias.
    pub fn parameter_gradients<'b>(
        &self,
        engine: &mut Engine,
        x: impl Into<Input<'b>>,
        dy: impl Into<Input<'b>>,
        moments: &[Moments],
        dweight: impl Into<Output<'b>>,
        dbias: impl Into<Output<'b>>,
    ) -> Result<()> {
        let (dweight, dbias) = (Some(dweight.into()), Some(dbias.into()));
        let gradients = Gradients { dweight, dbias, ..Gradients::default() };
        self.gradient_stage(engine, x.into(), dy.into(), moments, gradients)
    }

    /// Writes the gradient of `x`, through `moments` too, which must be those of `x` alone.
    pub fn input_gradient<'b>(
        &self,
        engine: &mut Engine,
        x: impl Into<Input<'b>>,
        dy: impl Into<Input<'b>>,
        moments: &[Moments],
        dx: impl Into<Output<'b>>,
    ) -> Result<()> {
        let gradients = Gradients { dx: Some(dx.into()), ..Gradients::default() };
        self.gradient_stage(engine, x.into(), dy.into(), moments, gradients)
    }

    fn gradient_stage(
        &self,
        engine: &mut Engine,
        x: Input<'_>,
        dy: Input<'_>,
        moments: &[Moments],
        gradients: Gradients<'_>,
    ) -> Result<()> {
        self.check_stage(moments)?;
        let tensors = BackwardTensors { x, dy, residual: None, signs: None };
        self.run_backward(engine, tensors, gradients, moments, Origin::Measured)
    }

    pub(super) fn check_stage(&self, moments: &[Moments]) -> Result<()> {
        self.require("moments", &MEASURING)?;
        self.check_moments(moments)
    }
}

/// The last stage: `parameter += scale * gradient`. Gradient descent has a negative `scale`.
///
/// ```
/// let mut weight = [1.0f32, 1.0];
/// normkit::update(&mut weight, &[2.0f32, -4.0], -0.25)?;
/// assert_eq!(weight, [0.5, 2.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
pub fn update<'a>(
    parameter: impl Into<Output<'a>>,
    gradient: impl Into<Input<'a>>,
    scale: f64,
) -> Result<()> {
    let (mut parameter, gradient) = (parameter.into(), gradient.into());
    let len = parameter.as_input().len();
    parameter.as_input().check_vector("parameter", len)?;
    gradient.check_vector("gradient", len)?;
    crate::problem::ensure!(scale.is_finite(), "scale", "a finite number", "{scale}");
    parameter.modify(|index, value| value + scale * gradient.get(index));
    Ok(())
}
