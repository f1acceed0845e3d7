//! The steps of a norm as separate calls.

use super::{Forward, Norm};
use crate::call::{Operand, Operands};
use crate::cpu::Engine;
use crate::math::Moments;
use crate::problem::{Activation, Input, Output, Result};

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
        self.with_operands(|operands| {
            operands.read(Operand::X, x.into()).check_statistics(false)?.measure(engine, moments)
        })
    }

    /// Writes `xh = (x - mean) / sqrt(variance + eps)`, with no parameters, noise or activation.
    pub fn whiten<'b>(
        &self,
        engine: &mut Engine,
        x: impl Into<Input<'b>>,
        moments: &'b [Moments],
        xh: impl Into<Output<'b>>,
    ) -> Result<()> {
        let mut plain =
            self.clone().activation(Activation::Identity).noise(0.0, 0).weight_offset(0.0);
        plain.inputs[..Operand::Mask as usize].fill(None);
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
        self.with_operands(|operands| {
            operands.write(Operand::Dweight, dweight.into()).write(Operand::Dbias, dbias.into());
            gradient_stage(engine, operands, [x.into(), dy.into()], moments)
        })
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
        self.with_operands(|operands| {
            gradient_stage(
                engine,
                operands.write(Operand::Dx, dx.into()),
                [x.into(), dy.into()],
                moments,
            )
        })
    }
}

fn gradient_stage<'a>(
    engine: &mut Engine,
    operands: &mut Operands<'a>,
    [x, dy]: [Input<'a>; 2],
    moments: &'a [Moments],
) -> Result<()> {
    operands.read(Operand::X, x).read(Operand::Dy, dy).measured = Some(moments);
    operands.check_gradient_stage()?.backward(engine, moments, None)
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
    parameter.as_input().check_floats("parameter", len)?;
    gradient.check_floats("gradient", len)?;
    crate::problem::ensure!(scale.is_finite(), "scale", "a finite number", "{scale}");
    parameter.modify(|index, value| value + scale * gradient.get(index));
    Ok(())
}
