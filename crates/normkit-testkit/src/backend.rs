//! What runs a case, and how the CPU engine does.

use normkit::{Backward, Engine, Error, Forward, Input, Norm, Result, Saved, Summary};

use crate::{Case, Inputs, Operation, Outputs, Statistics, Tensor};

/// Something that computes norms.
pub trait Backend {
    /// Runs the case's passes, and fills every buffer in `outputs`.
    fn run(&mut self, case: &Case, inputs: &Inputs, outputs: &mut Outputs) -> Result<()>;
}

impl Backend for Engine {
    fn run(&mut self, case: &Case, inputs: &Inputs, outputs: &mut Outputs) -> Result<()> {
        if let Some(draws) = &mut outputs.noise {
            // Where `xh` is 0 the output is the shift, and where it is 1, the shift plus the gain.
            let channels = draws.size()[1];
            let (zeros, ones) = (vec![0.0; channels], vec![1.0; channels]);
            let xh = [&zeros[..], &ones].concat();
            let probe = Norm::sparse(2, channels)?.eps(0.0).noise(case.noise, case.seed);
            probe.forward(self, Forward::new(&xh, draws.output()).given(&zeros, &ones))?;
            (0..channels).for_each(|at| draws.set(1, at, draws.get(1, at) - draws.get(0, at)));
        }
        CpuCall::new(case, inputs)?.run(self, outputs)
    }
}

impl Case {
    /// The norm with its sizes alone, or the error that they give. [`Inputs::of`] takes the sizes
    /// on trust, so call this first on a case from outside.
    pub fn outline(&self) -> Result<Norm<'_>> {
        self.offsets.as_deref().into_iter().try_fold(self.unpacked()?, Norm::offsets)
    }

    /// The norm with its settings, weight, bias and slopes, but without its mask and offsets.
    pub(crate) fn norm<'a>(
        &self,
        [weight, bias, slopes]: [Option<Input<'a>>; 3],
    ) -> Result<Norm<'a>> {
        let mut norm = match (self.operation, weight.zip(bias)) {
            (Operation::Folded, Some((scale, offset))) => {
                Norm::folded(&self.in_memory_order(&self.shape), self.layout, scale, offset)?
            }
            _ => self.unpacked()?,
        };
        norm = norm
            .eps(self.eps)
            .activation(self.activation)
            .unbiased(self.unbiased)
            .strided_groups(self.strided_groups)
            .eps_is_floor(self.eps_is_floor)
            .weight_offset(self.weight_offset)
            .noise(self.noise, self.seed)
            .per_step(self.per_step);
        if !self.remove_mean {
            norm = norm.remove_mean(false);
        }
        norm = weight.into_iter().fold(norm, Norm::weight);
        norm = bias.into_iter().fold(norm, Norm::bias);
        Ok(slopes.into_iter().fold(norm, Norm::prelu))
    }

    /// The same norm with the scale, the shift and the gate.
    pub(crate) fn modulate<'a>(
        &self,
        mut norm: Norm<'a>,
        values: [Option<Input<'a>>; 3],
    ) -> Result<Norm<'a>> {
        let setters = [Norm::scale, Norm::shift, Norm::gate];
        for ((set, of), values) in setters.into_iter().zip(&self.modulations).zip(values) {
            if let Some((of, values)) = of.as_ref().zip(values) {
                norm = set(norm, values, &self.in_memory_order(&self.shape_of(of)))?;
            }
        }
        Ok(norm)
    }

    fn unpacked<'a>(&self) -> Result<Norm<'a>> {
        let (shape, layout) = (&self.in_memory_order(&self.shape), self.layout);
        let norm = match self.operation {
            Operation::Batch | Operation::Folded => Norm::batch(shape, layout),
            Operation::Sparse => match shape[..] {
                [sites, planes] => Norm::sparse(sites, planes),
                _ => Err(Error::Invalid {
                    argument: "shape",
                    expected: "[sites, planes]".into(),
                    found: format!("{:?}", self.shape),
                }),
            },
            Operation::Data => Norm::data(shape, layout),
            Operation::Group => Norm::group(shape, layout, self.groups),
            Operation::Instance => Norm::instance(shape, layout),
            Operation::Layer if self.over_channels => Norm::channel(shape, layout),
            Operation::Rms if self.over_channels => {
                Norm::channel(shape, layout).map(|norm| norm.remove_mean(false))
            }
            Operation::Layer => Norm::layer(shape, self.normalized_axes),
            Operation::Rms => Norm::rms(shape, self.normalized_axes),
        }?;
        self.slot_dim.into_iter().try_fold(norm, Norm::slots)
    }
}

/// A case made ready for the CPU engine. Running it again allocates nothing of its own.
pub struct CpuCall<'a> {
    /// The norm, with the case's settings and parameters.
    pub norm: Norm<'a>,
    /// What the last forward pass kept for the backward pass.
    pub saved: Saved,
    case: &'a Case,
    inputs: &'a Inputs,
    increment: Summary,
}

impl<'a> CpuCall<'a> {
    /// Describes the case to the library.
    pub fn new(case: &'a Case, inputs: &'a Inputs) -> Result<Self> {
        let parameters =
            [&inputs.weight, &inputs.bias, &inputs.slopes].map(|at| at.as_ref().map(Tensor::input));
        let modulations = inputs.modulations.each_ref().map(|at| at.as_ref().map(Tensor::input));
        let mut norm = case.modulate(case.norm(parameters)?, modulations)?;
        norm = case.offsets.as_deref().into_iter().try_fold(norm, Norm::offsets)?;
        if let Some((mask, values)) = case.mask.as_ref().zip(inputs.mask.as_ref()) {
            norm = norm.mask(values, &case.in_memory_order(&mask.shape))?;
        }
        Ok(Self { norm, saved: Saved::new(), case, inputs, increment: Summary::default() })
    }

    /// Runs the forward pass, and the backward pass if the case has one.
    pub fn run(&mut self, engine: &mut Engine, outputs: &mut Outputs) -> Result<()> {
        self.forward(engine, outputs)?;
        self.inputs.dy.as_ref().map_or(Ok(()), |dy| self.backward(engine, dy, outputs))
    }

    fn forward(&mut self, engine: &mut Engine, outputs: &mut Outputs) -> Result<()> {
        let (case, inputs, y) = (self.case, self.inputs, outputs.y.output());
        let mut call =
            if case.in_place { Forward::in_place(y) } else { Forward::new(inputs.x.input(), y) };
        call = inputs.residual.iter().map(Tensor::input).fold(call, Forward::residual);
        if let Some((branch, total)) = inputs.branch.as_ref().zip(outputs.total.as_mut()) {
            call = call.add(branch.input(), total.output());
        }
        call = inputs.summary.iter().fold(call, Forward::summary);
        match (case.statistics, &inputs.running, &mut outputs.running) {
            (Statistics::Tracked(momentum, estimator), _, Some([mean, variance])) => {
                call = call.track(mean.output(), variance.output(), momentum, estimator);
            }
            (Statistics::Given, Some([mean, variance]), _) => {
                call = call.given(mean.input(), variance.input());
            }
            _ => {}
        }
        if case.increment {
            call = call.increment(&mut self.increment);
        }
        if case.has_backward() {
            call = call.save(&mut self.saved);
        }
        self.norm.forward(engine, call)?;
        if let Some(table) = &mut outputs.increment {
            let Summary { batch_size, batch_sum, batch_square_sum } = &self.increment;
            for (row, part) in [batch_size, batch_sum, batch_square_sum].into_iter().enumerate() {
                part.iter().enumerate().for_each(|(column, &value)| table.set(row, column, value));
            }
        }
        Ok(())
    }

    fn backward(&self, engine: &mut Engine, dy: &Tensor, outputs: &mut Outputs) -> Result<()> {
        let x = outputs.total.as_ref().unwrap_or(&self.inputs.x);
        let mut call = Backward::new(x.input(), dy.input(), &self.saved);
        call = self.inputs.branch.iter().map(Tensor::input).fold(call, Backward::branch);
        call = self.inputs.dtotal.iter().map(Tensor::input).fold(call, Backward::dtotal);
        call = outputs.dbranch.iter_mut().map(Tensor::output).fold(call, Backward::dbranch);
        let setters = [Backward::dscale, Backward::dshift, Backward::dgate];
        for (set, gradient) in setters.into_iter().zip(&mut outputs.dmodulations) {
            call = gradient.iter_mut().map(Tensor::output).fold(call, set);
        }
        if self.case.activation.backward_needs_residual() {
            call = self.inputs.residual.iter().map(Tensor::input).fold(call, Backward::residual);
        }
        call = outputs.dx.iter_mut().map(Tensor::output).fold(call, Backward::dx);
        call = outputs.dresidual.iter_mut().map(Tensor::output).fold(call, Backward::dresidual);
        call = outputs.dweight.iter_mut().map(Tensor::output).fold(call, Backward::dweight);
        call = outputs.dbias.iter_mut().map(Tensor::output).fold(call, Backward::dbias);
        call = outputs.dslopes.iter_mut().map(Tensor::output).fold(call, Backward::dslopes);
        self.norm.backward(engine, call)
    }
}
