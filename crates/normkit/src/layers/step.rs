//! A layer's forward and backward passes.

use super::kind::Kind;
use super::{Extras, Layer};
use crate::call::{Operand, Spec};
use crate::math::{Noise, Preset};
use crate::ops::{Backward, Forward, Norm};
use crate::problem::{Element, Error, Input, Output, Result, ensure, try_resize};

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
        self.forward_with(Forward::new(x, y), shape, extras)
    }

    /// As [`forward_into`](Self::forward_into), for tensors that may include an [add](Forward::add).
    /// The layer supplies the statistics and the record.
    pub fn forward_with(&mut self, call: Forward, shape: &[usize], extras: Extras) -> Result<()> {
        ensure!(!call.has_state(), "call", "the layer's own statistics and record", "others");
        let noise = self.kind.noise().filter(|_| self.training);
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
        let mut call = call.save(&mut self.saved);
        if let Some(residual) = extras.residual {
            call = call.residual(residual);
        }
        match (&mut self.running, self.training) {
            (Some(running), true) => {
                let Preset { momentum, running_variance, .. } = self.preset;
                call = call.track(
                    &mut running.mean,
                    &mut running.variance,
                    momentum,
                    running_variance,
                );
                call = call.count(&mut running.batches);
            }
            (Some(running), false) => call = call.given(&running.mean, &running.variance),
            (None, _) => {}
        }
        self.kind.run(&norm, &mut self.engine, call, self.training)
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
        let call = dx.into_iter().fold(Backward::of_layer(x, dy), Backward::dx);
        self.backward_with(dresidual.into_iter().fold(call, Backward::dresidual), extras)
    }

    /// As [`backward_into`](Self::backward_into), for any gradients. The call comes from
    /// [`Backward::of_layer`], and the parameters' gradients go to the layer.
    pub fn backward_with(&mut self, call: Backward, extras: Extras) -> Result<()> {
        ensure!(!call.has_state(), "call", "the layer's own record and gradients", "others");
        let plan = self.saved.plan();
        let plan =
            plan.map_err(|_| Error::invalid("backward", "a forward pass before it", "none"))?;
        let mut norm = self.plain_norm(plan.shape(), extras, plan.spec().noise)?;
        let mut call = call.after(&self.saved);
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
        norm.backward(&mut self.engine, call)
    }

    /// The layer's norm without its parameters.
    fn plain_norm<'a>(
        &self,
        shape: &[usize],
        extras: Extras<'a>,
        noise: Option<Noise>,
    ) -> Result<Norm<'a>> {
        let spec = Spec { kind: self.kind.for_input(shape, self.layout)?, noise, ..self.spec };
        let mut norm = Norm::new(Spec { eps: self.preset.eps, ..spec }, shape, self.layout)?;
        let (expected, found) = (self.features, norm.parameter_count());
        ensure!(found == expected, "shape", "{expected} channels", "{found} in {shape:?}");
        if let Some(offsets) = extras.offsets {
            norm = norm.offsets(offsets)?;
        }
        if let Some((mask, shape)) = extras.mask {
            norm = norm.mask(mask, shape)?;
        }
        for (operand, given) in [
            (Operand::Scale, extras.scale),
            (Operand::Shift, extras.shift),
            (Operand::Gate, extras.gate),
        ] {
            if let Some((values, shape)) = given {
                norm = norm.broadcasting(operand, values, shape)?;
            }
        }
        Ok(norm)
    }
}
