//! A layer's forward and backward passes.

use super::Layer;
use super::kind::Kind;
use crate::math::Momentum;
use crate::ops::{Backward, Forward, Norm, Saved};
use crate::problem::{Element, Input, Output, Result, Shape, ensure, try_resize};

/// The optional inputs of a layer's call. Give the backward pass the same as the forward pass.
///
/// ```
/// use normkit::{Extras, InstanceNorm};
///
/// let mut layer = InstanceNorm::<f32>::new(1)?.with_eps(0.0);
/// let extras = Extras { mask: Some((&[true, true, false], &[1, 1, 3])), ..Extras::default() };
/// let mut y = [0.0f32; 3];
/// layer.forward_into(&[1.0f32, 3.0, 99.0], &[1, 1, 3], extras, &mut y)?;
/// assert_eq!(y, [-1.0, 1.0, 0.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras<'a> {
    /// As [`Forward::residual`].
    pub residual: Option<Input<'a>>,
    /// The values and the shape for [`Norm::mask`].
    pub mask: Option<(&'a [bool], &'a [usize])>,
    /// As [`Norm::offsets`].
    pub offsets: Option<&'a [usize]>,
}

/// What the latest forward pass left for the backward pass.
#[derive(Clone, Debug, Default)]
pub(super) struct Step {
    saved: Saved,
    shape: Shape,
    noise: (f64, u64),
}

impl<K: Kind, P: Element> Layer<K, P> {
    /// Returns the output for `x`, whose axes are `shape` in memory order.
    pub fn forward<T: Element>(&mut self, x: &[T], shape: &[usize]) -> Result<Vec<T>> {
        let mut y = Vec::new();
        try_resize(&mut y, x.len())?;
        self.forward_into(x, shape, Extras::default(), &mut y).map(|()| y)
    }

    /// Returns the gradient of the latest forward pass's `x`, and overwrites the parameters'.
    pub fn backward<T: Element>(&mut self, x: &[T], dy: &[T]) -> Result<Vec<T>> {
        let mut dx = Vec::new();
        try_resize(&mut dx, x.len())?;
        self.backward_into(x, dy, Extras::default(), Some((&mut dx).into()), None).map(|()| dx)
    }

    /// As [`forward`](Self::forward), with extra inputs and into the caller's buffer.
    pub fn forward_into<'a>(
        &mut self,
        x: impl Into<Input<'a>>,
        shape: &[usize],
        extras: Extras<'a>,
        y: impl Into<Output<'a>>,
    ) -> Result<()> {
        let noise = if self.training { self.kind.noise() } else { (0.0, 0) };
        let mut norm = self.plain_norm(shape, extras, noise)?;
        if let Some(weight) = &self.weight {
            norm = norm.weight(&weight.values);
        }
        if let Some(bias) = &self.bias {
            norm = norm.bias(&bias.values);
        }
        if let Some(slopes) = &self.slopes {
            norm = norm.prelu(&slopes.values);
        }
        let mut call = Forward::new(x.into(), y.into()).save(&mut self.step.saved);
        if let Some(residual) = extras.residual {
            call = call.residual(residual);
        }
        match (&mut self.running, self.training) {
            (Some(running), true) => {
                let momentum = match self.preset.momentum {
                    Momentum::Cumulative { .. } => {
                        Momentum::Cumulative { batches_seen: running.batches }
                    }
                    fixed => fixed,
                };
                let estimator = self.preset.running_variance;
                call = call.track(&mut running.mean, &mut running.variance, momentum, estimator);
            }
            (Some(running), false) => call = call.given(&running.mean, &running.variance),
            (None, _) => {}
        }
        self.kind.run(&norm, &mut self.engine, call, self.training)?;

        // An empty batch must not dilute a cumulative average.
        if let Some(running) = self.running.as_mut().filter(|_| self.training) {
            running.batches +=
                u64::from(self.step.saved.moments().iter().any(|moments| moments.count() > 0.0));
        }
        (self.step.shape, self.step.noise) = (Shape::from_slice(shape), noise);
        Ok(())
    }

    /// As [`backward`](Self::backward), with extra inputs and into those of the caller's buffers
    /// that are given.
    pub fn backward_into<'a>(
        &mut self,
        x: impl Into<Input<'a>>,
        dy: impl Into<Input<'a>>,
        extras: Extras<'a>,
        dx: Option<Output<'a>>,
        dresidual: Option<Output<'a>>,
    ) -> Result<()> {
        let shape = &self.step.shape;
        ensure!(!shape.is_empty(), "backward", "a forward pass before it", "none");
        let mut norm = self.plain_norm(shape, extras, self.step.noise)?;
        let mut call = Backward::new(x.into(), dy.into(), &self.step.saved);
        if let Some(weight) = &mut self.weight {
            (norm, call) = (norm.weight(&weight.values), call.dweight(&mut weight.gradient));
        }
        if let Some(bias) = &mut self.bias {
            (norm, call) = (norm.bias(&bias.values), call.dbias(&mut bias.gradient));
        }
        if let Some(slopes) = &mut self.slopes {
            (norm, call) = (norm.prelu(&slopes.values), call.dslopes(&mut slopes.gradient));
        }
        if let Some(residual) = extras.residual {
            call = call.residual(residual);
        }
        if let Some(dx) = dx {
            call = call.dx(dx);
        }
        if let Some(dresidual) = dresidual {
            call = call.dresidual(dresidual);
        }
        norm.backward(&mut self.engine, call)
    }

    /// The layer's norm without its parameters.
    fn plain_norm<'a>(
        &self,
        shape: &[usize],
        extras: Extras<'a>,
        (strength, seed): (f64, u64),
    ) -> Result<Norm<'a>> {
        let mut norm = self.kind.norm(shape, self.layout)?;
        let (expected, found) = (self.features, norm.parameter_count());
        ensure!(found == expected, "shape", "{expected} channels", "{found} in {shape:?}");
        norm = norm.eps(self.preset.eps).activation(self.activation).noise(strength, seed);
        norm = norm.remove_mean(self.remove_mean).unbiased(self.unbiased);
        if let Some(offsets) = extras.offsets {
            norm = norm.offsets(offsets)?;
        }
        if let Some((mask, shape)) = extras.mask {
            norm = norm.mask(mask, shape)?;
        }
        Ok(norm)
    }
}
